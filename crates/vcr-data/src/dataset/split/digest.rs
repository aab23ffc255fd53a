//! Telling when a split's text has changed.

use crate::files::Fingerprint;
use crate::{Record, Sentence, Split, Token};

impl Split {
    /// A digest of the questions' words and labels, however the file spells them. Stored runs have
    /// recorded it, so it never changes: a word processor's marks count as the plain ones, and
    /// rationales that were made from explanations are left out.
    pub fn text_fingerprint(&self) -> &str {
        self.text_fingerprint.get_or_init(|| self.digest_words(with_plain_marks, false))
    }

    /// The same with each mark as it is and with all rationales, for features of words.
    pub fn words_fingerprint(&self) -> String {
        if !self.is_plain() {
            return self.text_fingerprint().into();
        }
        self.digest_words(|sentence| sentence.tokens().collect(), true)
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

    /// A digest of what else a model can read in the records: typed text, every object's class, the
    /// evidence and the explanations.
    pub fn details_fingerprint(&self) -> String {
        let mut digest = Fingerprint::default();
        for record in &self.records {
            digest.add(record.objects.join("\n"));
            digest.add_number(record.evidence.first().map_or(0, |&object| object as u64 + 1));
            for &object in record.evidence.iter().skip(1) {
                digest.add_number(object as u64);
            }
            let own =
                record.sentences().take(1 + choice_counts(record, false).iter().sum::<usize>());
            for sentence in own.chain(&record.explanations).filter(|_| record.is_plain()) {
                digest.add(sentence.to_string());
            }
        }
        digest.hex()
    }

    fn digest_words(&self, tokens_of: fn(&Sentence) -> Vec<Token<'_>>, with_made: bool) -> String {
        let mut digest = Fingerprint::default();
        for record in &self.records {
            let [answers, rationales] = choice_counts(record, with_made);
            if record.is_plain() {
                digest.add([answers as u8, rationales as u8]);
            }
            for tokens in record.sentences().take(1 + answers + rationales).map(tokens_of) {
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
                digest.add([
                    labels.answer as u8,
                    if rationales > 0 { labels.rationale as u8 } else { 0 },
                ]);
            }
        }
        digest.hex()
    }
}

fn choice_counts(record: &Record, with_made: bool) -> [usize; 2] {
    let [answers, rationales] = record.choice_counts();
    [answers, if with_made || !record.has_made_rationales { rationales } else { 0 }]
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
