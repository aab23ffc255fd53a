//! Telling when a split's text has changed.

use crate::files::Fingerprint;
use crate::{Sentence, Split, Token};

impl Split {
    /// A digest of the questions' words and labels, however the file spells them. Stored runs have
    /// recorded it, so it never changes: a word processor's marks count as the plain ones.
    pub fn text_fingerprint(&self) -> &str {
        self.text_fingerprint.get_or_init(|| self.digest_words(with_plain_marks))
    }

    /// The same with each mark as it is, for features of words.
    pub fn words_fingerprint(&self) -> String {
        if !self.is_plain() {
            return self.text_fingerprint().into();
        }
        self.digest_words(|sentence| sentence.tokens().collect())
    }

    /// A digest that changes with the [distinct sentences](Self::distinct_sentences).
    pub fn sentences_fingerprint(&self) -> String {
        if !self.is_plain() {
            return self.text_fingerprint().into();
        }
        let mut digest = Fingerprint::default();
        for text in self.distinct_sentences() {
            digest.add(text);
        }
        digest.hex()
    }

    /// A digest of what else a model can read in the records: typed text, every object's class, and
    /// the evidence.
    pub fn details_fingerprint(&self) -> String {
        let mut digest = Fingerprint::default();
        for record in &self.records {
            digest.add(record.objects.join("\n"));
            digest.add_number(record.evidence.map_or(0, |object| object as u64 + 1));
            for sentence in record.sentences().filter(|_| record.is_plain()) {
                digest.add(sentence.to_string());
            }
        }
        digest.hex()
    }

    fn digest_words(&self, tokens_of: fn(&Sentence) -> Vec<Token<'_>>) -> String {
        let mut digest = Fingerprint::default();
        for record in &self.records {
            if record.is_plain() {
                digest.add(record.choice_counts().map(|count| count as u8));
            }
            for tokens in record.sentences().map(tokens_of) {
                digest.add_number(tokens.len() as u64);
                for token in tokens {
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

fn with_plain_marks(sentence: &Sentence) -> Vec<Token<'_>> {
    let mut tokens = Vec::with_capacity(sentence.tokens().len());
    for token in sentence.tokens() {
        match token {
            _ if sentence.typed.is_none() => tokens.push(token),
            Token::Word("‘" | "’") => tokens.push(Token::Word("'")),
            Token::Word("“" | "”") => tokens.push(Token::Word("\"")),
            Token::Word("–" | "—") => tokens.push(Token::Word("-")),
            Token::Word("…") => tokens.extend([Token::Word("."); 3]),
            _ => tokens.push(token),
        }
    }
    tokens
}
