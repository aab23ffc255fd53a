//! Running text in short spans, for a language model that tokenises it itself.

use crate::Word;

/// A longer word takes several spans, so a limit on spans also limits a tokeniser's output.
const MOST_BYTES: usize = 16;

/// A word, a punctuation mark or a tagged object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// For a tag, a person's name or an object's class.
    pub text: String,
    /// Whether a space comes before it.
    pub is_spaced: bool,
    /// Whether it comes from a tag on a person.
    pub is_person: bool,
}

/// Each span with its region. VCR splits its text at every mark, and this joins it again. "and"
/// joins the objects of one tag.
pub fn spans(words: &[Word]) -> Vec<(Span, usize)> {
    let mut spans: Vec<(Span, usize)> = Vec::new();
    for word in words.iter().filter(|word| !word.text.is_empty()) {
        if matches!(word.tag, Some((_, 1..))) {
            spans.push((Span { text: "and".into(), is_spaced: true, is_person: false }, 0));
        }
        let (mut is_spaced, mut rest) = (is_spaced(&spans, word.text), word.text);
        while !rest.is_empty() {
            let text;
            (text, rest) = rest.split_at(rest.floor_char_boundary(MOST_BYTES));
            let region = if rest.is_empty() { word.region } else { 0 };
            spans.push((Span { text: text.into(), is_spaced, is_person: word.is_person }, region));
            is_spaced = false;
        }
    }
    if spans.is_empty() && !words.is_empty() {
        spans.push((Span { text: String::new(), is_spaced: false, is_person: false }, 0));
    }
    spans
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
    use super::*;
    use crate::Record;

    fn of(text: &str) -> Vec<(Span, usize)> {
        let objects = ["person", "dining table"].map(String::from).into();
        let record = Record::from_text(objects, text, &[], &[]).unwrap();
        spans(&record.words(&record.question))
    }

    #[test]
    fn typed_text_reads_as_it_was_typed() {
        let written = |text: &str| -> String {
            let space = |span: &Span| if span.is_spaced { " " } else { "" };
            of(text).iter().flat_map(|(span, _)| [space(span), &span.text]).collect()
        };
        for text in ["It's a well-known (and/or odd) 3.5%, at 10:30. Any left?", &"é".repeat(30)] {
            assert_eq!(written(text), text);
        }
        assert_eq!(written("Is [0, 1] by [0]'s?"), "Is Casey and dining table by Casey's?");
    }

    #[test]
    fn only_tags_have_regions_and_long_words_count_several_times() {
        let regions = Vec::from_iter(of("a [0, 1]").into_iter().map(|span| span.1));
        assert_eq!(regions, [0, 1, 0, 2]);
        assert_eq!(of(&"x".repeat(33)).len(), 3);
    }
}
