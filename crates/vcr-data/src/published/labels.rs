//! A label may be a choice's place, its letter or its text. All of a split's labels decide which.

use super::choices::Choices;
use super::columns::LABEL_ENDINGS;

const KINDS: [&str; 3] = ["places", "letters", "texts"];
const PLACE: usize = 0;

/// What one label would mean as each of the [`KINDS`].
pub struct Label {
    text: String,
    choices: [Option<usize>; 3],
}

impl Label {
    /// `kind` is the one that the label's key states, if any. `None` for the −1 of a hidden label.
    pub fn new(text: String, choices: &Choices, kind: Option<usize>) -> Option<Self> {
        let at = |place: usize| choices.0.iter().position(|choice| choice.0 == place);
        let is_same = |choice: &str| {
            choice.trim() == text.trim()
                || number(choice).is_some_and(|own| Some(own) == number(&text))
        };
        let mut readings = [
            place(&text).and_then(at),
            letter(&text).and_then(at),
            choices.0.iter().position(|choice| is_same(&choice.1)),
        ];
        for (own, reading) in readings.iter_mut().enumerate() {
            *reading = reading.filter(|_| kind.is_none_or(|kind| kind == own));
        }
        let is_hidden = number(&text) == Some(-1.0) && readings == [None; 3];
        (!is_hidden).then_some(Self { text, choices: readings })
    }

    /// The place of the right choice. One that is past the last is left to the records' own checks,
    /// which notice labels that count from 1.
    pub fn place(&self, kind: usize) -> Result<usize, String> {
        self.choices[kind].or(place(&self.text).filter(|_| kind == PLACE)).ok_or_else(|| {
            format!(
                "{:?} names no choice, where the labels are taken as the choices' {}",
                self.text, KINDS[kind]
            )
        })
    }
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok()
}

fn place(text: &str) -> Option<usize> {
    number(text).filter(|&own| f64::from(own as u32) == own).map(|own| own as usize)
}

/// From `B`, `b`, `(B)` or `B.`
pub fn letter(text: &str) -> Option<usize> {
    match text.trim().trim_start_matches('(').trim_end_matches([')', '.']).as_bytes() {
        [letter] if letter.is_ascii_alphabetic() => {
            Some(usize::from(letter.to_ascii_uppercase() - b'A'))
        }
        _ => None,
    }
}

/// The kind that fits the most labels of a `task`. It is refused if another fits as many, and means
/// other choices.
pub fn kind_of(labels: &[&Label], task: &str) -> Result<usize, String> {
    let counts =
        [0, 1, 2].map(|kind| labels.iter().filter(|label| label.choices[kind].is_some()).count());
    let mut best = (0..KINDS.len()).filter(|&kind| Some(&counts[kind]) == counts.iter().max());
    let first = best.next().expect("one count is the largest");
    match best
        .find(|&other| labels.iter().any(|label| label.choices[other] != label.choices[first]))
    {
        None => Ok(first),
        Some(other) => Err(format!(
            "its labels may be the choices' {} or their {}, which mean other choices; say which with --column {task}{}=NAME or --column {task}{}=NAME",
            KINDS[first],
            KINDS[other],
            LABEL_ENDINGS[1 + first],
            LABEL_ENDINGS[1 + other]
        )),
    }
}
