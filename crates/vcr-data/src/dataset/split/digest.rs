//! Telling when a split's text has changed.

use crate::files::Fingerprint;
use crate::{Split, Token};

impl Split {
    /// A digest of the questions' text and labels, however the file spells them.
    pub fn text_fingerprint(&self) -> &str {
        self.text_fingerprint.get_or_init(|| self.digest_text())
    }

    fn digest_text(&self) -> String {
        let mut digest = Fingerprint::default();
        for record in &self.records {
            if record.is_plain() {
                digest.add(record.choice_counts().map(|count| count as u8));
            }
            for sentence in record.sentences() {
                digest.add_number(sentence.tokens().len() as u64);
                for token in sentence.tokens() {
                    match token {
                        Token::Word(word) => _ = digest.add(word),
                        Token::Tag(tag) => {
                            for &index in tag {
                                digest
                                    .add_number(index.into())
                                    .add(&record.objects[index as usize]);
                            }
                        }
                    }
                }
            }
            if let Some(labels) = record.labels {
                digest.add([labels.answer as u8, labels.rationale as u8]);
            }
        }
        digest.hex()
    }
}
