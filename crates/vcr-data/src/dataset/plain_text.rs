//! Questions as people type and read them: `Why is [0] pointing at [1, 2]?`

use std::fmt;
use std::num::IntErrorKind;

use crate::dataset::record::{Boxes, objects_fault, sentence_fault};
use crate::dataset::sentence::Typed;
use crate::{Record, Sentence, Token};

impl Sentence {
    /// Keeps `text` as it is. Whole numbers in brackets are a tag, unless a backslash comes first.
    pub fn from_text(text: &str) -> Self {
        Self::typed(text, true)
    }

    /// Without `has_objects` there is nothing to tag, and all brackets are text. Models that read
    /// words get each punctuation mark as one, as in VCR.
    pub(crate) fn typed(text: &str, has_objects: bool) -> Self {
        let tag_at = |rest| if has_objects { leading_tag(rest) } else { None };
        let (mut sentence, mut spans) = (Self::default(), Vec::new());
        let mut rest = text.trim_start_matches(is_space);
        while !rest.is_empty() {
            let escaped = rest.strip_prefix('\\').filter(|after| tag_at(after).is_some());
            rest = escaped.unwrap_or(rest);
            let start = text.len() - rest.len();
            if let Some((indices, after)) = tag_at(rest).filter(|_| escaped.is_none()) {
                sentence.push(Token::Tag(&indices));
                rest = after;
            } else {
                let end = rest.find(|c| is_space(c) || is_mark(c)).unwrap_or(rest.len());
                let word;
                (word, rest) = rest.split_at(end.max(rest.ceil_char_boundary(1)));
                sentence.push(Token::Word(word));
            }
            spans.push(start..text.len() - rest.len());
            rest = rest.trim_start_matches(is_space);
        }
        sentence.typed = Some(Box::new(Typed { text: text.into(), spans }));
        sentence
    }

    /// The white space that was typed before a token and, if it is the last, after it.
    pub(crate) fn spaces(&self, token: usize) -> Option<[&str; 2]> {
        let Typed { text, spans } = self.typed.as_deref()?;
        let start = token.checked_sub(1).map_or(0, |before| spans[before].end);
        let after = if token + 1 == spans.len() { &text[spans[token].end..] } else { "" };
        Some([text[start..spans[token].start].trim_end_matches('\\'), after])
    }

    /// The sentence as people read it, in parts: text, a tag, text, and so on.
    pub fn parts(&self) -> Vec<String> {
        let Some(Typed { text, spans }) = self.typed.as_deref() else { return self.joined_parts() };
        let (mut parts, mut done) = (Vec::new(), 0);
        for (token, span) in self.tokens().zip(spans) {
            if matches!(token, Token::Tag(_)) {
                parts.extend([text[done..span.start].into(), text[span.clone()].into()]);
                done = span.end;
            }
        }
        parts.push(text[done..].into());
        parts
    }

    fn joined_parts(&self) -> Vec<String> {
        let (mut parts, mut text, mut space) = (Vec::new(), String::new(), "");
        for token in self.tokens() {
            match token {
                Token::Word(mark @ ("." | "," | "?" | "!" | ":" | ";" | "'" | "’")) => {
                    text += mark
                }
                Token::Word(word) => text.extend([space, word]),
                Token::Tag(tag) => {
                    parts.extend([std::mem::take(&mut text) + space, format!("{tag:?}")])
                }
            }
            space = if matches!(token, Token::Word("'" | "’")) { "" } else { " " };
        }
        parts.push(text);
        parts
    }
}

/// BERT deletes the other control characters, and so joins what they separate.
fn is_space(c: char) -> bool {
    c.is_whitespace() && (!c.is_control() || "\t\n\r".contains(c))
}

fn is_mark(c: char) -> bool {
    c.is_ascii_punctuation() || "‘’“”–—…".contains(c)
}

fn leading_tag(text: &str) -> Option<(Vec<u32>, &str)> {
    let text = text.strip_prefix('[')?;
    // Stopping at the first letter or bracket keeps a run of `[` from taking quadratic time.
    let end = text.find(|c: char| !(c.is_ascii_digit() || c == ',' || c.is_whitespace()))?;
    let after = text[end..].strip_prefix(']')?;
    let indices = text[..end].split(',').map(|index| match index.trim().parse::<u32>() {
        // Still a tag, so that it is refused as out of range and not read as words.
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => Some(u32::MAX),
        index => index.ok(),
    });
    Some((indices.collect::<Option<_>>()?, after))
}

impl fmt::Display for Sentence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.parts().concat())
    }
}

impl Record {
    /// A question with any number of choices and no labels. `objects` names the class of each
    /// box. The error says which text is wrong.
    pub fn from_text(
        objects: Vec<String>,
        question: &str,
        answers: &[String],
        rationales: &[String],
    ) -> Result<Self, String> {
        if let Some(fault) = objects_fault(&objects) {
            return Err(format!("the object list: {fault}"));
        }
        let sentence = |text: &str| {
            let sentence = Sentence::typed(text, !objects.is_empty());
            match sentence_fault(&sentence, objects.len()) {
                Some(fault) => {
                    Err(format!("{:?}: {fault}", text.chars().take(80).collect::<String>()))
                }
                None => Ok(sentence),
            }
        };
        let choices =
            |texts: &[String]| texts.iter().map(|text| sentence(text)).collect::<Result<_, _>>();
        Ok(Self {
            line: 0,
            annot_id: String::new(),
            image_number: None,
            img_fn: String::new(),
            metadata_fn: String::new(),
            question: sentence(question)?,
            answer_choices: choices(answers)?,
            rationale_choices: choices(rationales)?,
            objects,
            labels: None,
            evidence: Vec::new(),
            explanations: Vec::new(),
            rationale_pool: 0,
            has_made_rationales: false,
            boxes: Boxes::Listed(Vec::new()),
            detected: None,
            labels_as_text: [None; 2],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typed_text_is_split_as_the_dataset_is_and_reads_back() {
        let sentence = Sentence::from_text("  Why's [0]'s café[1,2] [odd]?");
        let expected = serde_json::json!([
            "Why",
            "'",
            "s",
            [0],
            "'",
            "s",
            "café",
            [1, 2],
            "[",
            "odd",
            "]",
            "?"
        ]);
        assert_eq!(serde_json::to_value(&sentence).unwrap(), expected);
        assert_eq!(sentence.parts(), ["  Why's ", "[0]", "'s café", "[1,2]", " [odd]?"]);
    }

    #[test]
    fn brackets_are_text_without_objects_or_after_a_backslash() {
        let read = |objects: &[&str], text| {
            let objects = objects.iter().map(ToString::to_string).collect();
            let record = Record::from_text(objects, text, &[], &[]).unwrap();
            crate::Word::join(&record.words(&record.question))
        };
        assert_eq!(read(&[], r"in [0, 1] or \[1, 2]"), r"in [0, 1] or \[1, 2]");
        assert_eq!(read(&["cup"], r"[0] in \[0, 7], \[x\]"), r"cup in [0, 7], \[x\]");
    }
}
