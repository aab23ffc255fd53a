//! Questions as people type and read them: `Why is [0] pointing at [1, 2]?`

use std::fmt;
use std::num::IntErrorKind;

use crate::dataset::record::{Boxes, objects_fault, sentence_fault};
use crate::{Record, Sentence, Token};

impl Sentence {
    /// Splits text as VCR does, with each punctuation mark a word of its own. Brackets around
    /// anything but numbers are text, and a word processor's quotes and dashes are the plain ones.
    pub fn from_text(text: &str) -> Self {
        let text = (text.replace(['‘', '’'], "'").replace(['“', '”'], "\""))
            .replace(['–', '—'], "-")
            .replace('…', "...");
        let (mut sentence, mut rest) = (Self::default(), text.trim_start());
        while let Some(first) = rest.chars().next() {
            if let Some((indices, after)) = leading_tag(rest) {
                sentence.push(Token::Tag(&indices));
                rest = after.trim_start();
                continue;
            }
            let end = rest
                .find(|c: char| c.is_whitespace() || c.is_ascii_punctuation())
                .unwrap_or(rest.len());
            let (word, after) = rest.split_at(end.max(first.len_utf8()));
            sentence.push(Token::Word(word));
            rest = after.trim_start();
        }
        sentence
    }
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
        let mut space = "";
        for token in self.tokens() {
            match token {
                Token::Word(mark @ ("." | "," | "?" | "!" | ":" | ";" | "'" | "’")) => {
                    f.write_str(mark)
                }
                Token::Word(word) => write!(f, "{space}{word}"),
                Token::Tag(indices) => write!(f, "{space}{indices:?}"),
            }?;
            space = if matches!(token, Token::Word("'" | "’")) { "" } else { " " };
        }
        Ok(())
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
            let sentence = Sentence::from_text(text);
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
            evidence: None,
            boxes: Boxes::MetadataFile,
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
        assert_eq!(Sentence::from_text("“It’s – no…”"), Sentence::from_text("\"It's - no...\""));
        assert_eq!(sentence.to_string(), "Why's [0]'s café [1, 2] [ odd ]?");
    }
}
