//! Running text in short spans, for a language model that tokenises it itself.

use crate::Word;

/// A longer word takes several spans, so a limit on spans also limits a tokeniser's output.
const MOST_BYTES: usize = 16;

/// A word, a punctuation mark, a tagged object, or white space other than a single space.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// For a tag, a person's name or an object's class.
    pub text: String,
    /// Whether a space comes before it.
    pub is_spaced: bool,
    /// Whether it comes from a tag on a person.
    pub is_person: bool,
    /// Whether it begins a sentence and was not typed, so that it is to get a capital.
    pub needs_capital: bool,
    /// For the last span of a tag, the number of its object, even if that has no box in the batch.
    pub object: Option<usize>,
}

/// Each span with its region. Typed text keeps its spaces. VCR splits its text at every mark, and
/// this joins it again. "and" joins the objects of one tag.
pub fn spans(words: &[Word]) -> Vec<(Span, usize)> {
    let mut spans: Vec<(Span, usize)> = Vec::new();
    for word in words.iter().filter(|word| !word.text.is_empty()) {
        if matches!(word.tag, Some((_, 1..))) {
            push(&mut spans, "and", Span { is_spaced: true, ..Span::default() }, 0);
        }
        let guess = || [if is_spaced(&spans, word.text) { " " } else { "" }, ""];
        let [before, after] = word.spaces.unwrap_or_else(guess);
        let own = Span {
            is_spaced: before == " ",
            is_person: word.is_person,
            needs_capital: spans.is_empty() && (word.spaces.is_none() || word.tag.is_some()),
            object: word.tag.map(|(object, _)| object),
            ..Span::default()
        };
        if !own.is_spaced {
            push(&mut spans, before, Span::default(), 0);
        }
        push(&mut spans, word.text, own, word.region);
        push(&mut spans, after, Span::default(), 0);
    }
    if spans.is_empty() && !words.is_empty() {
        spans.push(Default::default());
    }
    spans
}

pub fn join(spans: &[(Span, usize)]) -> String {
    let space = |span: &Span| if span.is_spaced { " " } else { "" };
    spans.iter().flat_map(|(span, _)| [space(span), &span.text]).collect()
}

/// The first span of `text` is like `first`, and the last has its object and the `region`.
fn push(spans: &mut Vec<(Span, usize)>, mut text: &str, mut first: Span, region: usize) {
    while !text.is_empty() {
        let own;
        (own, text) = text.split_at(text.floor_char_boundary(MOST_BYTES));
        let object = first.object.filter(|_| text.is_empty());
        let next = Span { is_person: first.is_person, object: first.object, ..Span::default() };
        let span = Span { text: own.into(), object, ..std::mem::replace(&mut first, next) };
        spans.push((span, if text.is_empty() { region } else { 0 }));
    }
}

fn is_spaced(before: &[(Span, usize)], word: &str) -> bool {
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let mut before = before.iter().rev().map(|(span, _)| span.text.as_str());
    match (before.next(), word) {
        (None | Some("'" | "’" | "-" | "/" | "(" | "$"), _) => false,
        (_, "." | "," | "?" | "!" | ":" | ";" | "'" | "’" | "-" | "/" | ")" | "%") => false,
        (Some("." | "," | ":"), _) => !(is_number(word) && before.next().is_some_and(is_number)),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::{Record, Sentence, Task, Token};

    fn of(text: &str) -> Vec<(Span, usize)> {
        let objects = ["person", "dining table"].map(String::from).into();
        let record = Record::from_text(objects, text, &[], &[]).unwrap();
        spans(&record.words(&record.question))
    }

    #[test]
    fn any_typed_text_comes_back_unchanged() {
        let pieces = [
            " ", " ", "  ", "\n", "\t", "\u{a0}", "\u{b}", "'", "’", "\"", "“", "-", "—", "…", ":",
            ",", ".", "$", "%", "(", "[", "]", "\\", "0", "58", "am", "dogs", "iPhone", "é",
            "e\u{301}", "图", "🙂", "<image>",
        ];
        let random = &mut ChaCha8Rng::seed_from_u64(0);
        for _ in 0..2000 {
            let length = random.random_range(0..12);
            let mut text =
                Vec::from_iter((0..length).map(|_| pieces[random.random_range(0..pieces.len())]));
            text.insert(random.random_range(0..=length), "x");
            let text = text.concat();
            assert_eq!(Sentence::from_text(&text).to_string(), text);
            let record =
                Record::from_text(Vec::new(), "?", std::slice::from_ref(&text), &[]).unwrap();
            let words = record.words(&record.answer_choices[0]);
            assert_eq!([join(&spans(&words)), Word::join(&words)], [&*text; 2]);
            assert!(spans(&words).iter().all(|(span, _)| !span.needs_capital));
            assert_eq!(record.written_out(Task::Answer)[2], Some(text.to_lowercase()));
        }
    }

    #[test]
    fn tags_are_written_out_and_only_the_tokens_of_vcr_are_joined() {
        assert_eq!(join(&of("Is [0, 1] by ([0])'s ?")), "Is Casey and dining table by (Casey)'s ?");
        let record = Record::from_text(Vec::new(), "?", &[], &[]).unwrap();
        let tokens = "it ' s a well - known 3 . 5 % , no ?".split(' ').map(Token::Word).collect();
        assert_eq!(join(&spans(&record.words(&tokens))), "it's a well-known 3.5%, no?");
    }

    #[test]
    fn only_tags_have_regions_and_long_words_count_several_times() {
        let regions = Vec::from_iter(of("a [0, 1]").into_iter().map(|span| span.1));
        assert_eq!(regions, [0, 1, 0, 2]);
        assert_eq!(of(&"x".repeat(33)).len(), 3);
    }
}
