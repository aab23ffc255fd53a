//! From a candidate's words to its tokens.

use std::collections::HashMap;

use super::InputShape;
use crate::text::spans::{Span, spans};
use crate::{Phrasing, Record, Sentence, Vocabulary, Word};

/// UNITER's added tokens `person_0` to `person_80`, which follow the vocabulary.
const PERSON_TOKENS: usize = 81;
/// The names that VL-BERT's checkpoints know people by.
const VL_BERT_NAMES: [&str; 13] = [
    "Casey", "Riley", "Jessie", "Jackie", "Avery", "Jaime", "Peyton", "Kerry", "Jody", "Kendall",
    "Frankie", "Pat", "Quinn",
];

/// A token, tied to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Its id in the vocabulary.
    pub id: u32,
    /// Its place in the object list: 0, the whole image, unless it comes from a tag.
    pub region: usize,
}

/// The tokens of one candidate, without special tokens. The query, which is the question and
/// then the given answer, has at least one, and so has the response.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// The question.
    pub question: Vec<Piece>,
    /// The answer that a rationale has to support; empty for Q→A.
    pub given_answer: Vec<Piece>,
    /// The choice to be scored.
    pub response: Vec<Piece>,
    /// Whether a length limit removed any of its text.
    pub is_cut: bool,
    /// Its whole text, for a backbone that has asked to tokenise it itself.
    pub text: Option<CandidateText>,
}

/// A candidate's sentences, with their tags written out. Typed text is as it was typed, and VCR's
/// tokens have spaces between them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CandidateText {
    /// The question.
    pub question: String,
    /// The answer that a rationale has to support; empty for Q→A.
    pub given_answer: String,
    /// The choice to be scored.
    pub response: String,
    /// With [`Units::Spans`], the text of each of the candidate's [tokens](Candidate::tokens).
    pub spans: Vec<Span>,
}

impl Candidate {
    /// The question, then the given answer.
    pub fn query(&self) -> impl Iterator<Item = &Piece> + Clone {
        self.question.iter().chain(&self.given_answer)
    }

    /// The query, then the response.
    pub fn tokens(&self) -> impl Iterator<Item = &Piece> + Clone {
        self.query().chain(&self.response)
    }
}

/// What a token is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Units {
    /// A whole word, to go with one row of frozen features; its id is its first piece's.
    Words,
    /// A word piece. A tag on person k is the added token `person_k`, as in UNITER.
    Pieces,
    /// A word piece, as in VL-BERT: people have names, "and" joins the objects of one tag, and a
    /// long text loses its end.
    NamedPieces,
    /// A [`Span`], for a language model with its own tokeniser. It has no id, and a long text
    /// loses its end.
    Spans,
}

enum Spelling<'a> {
    Token(u32),
    Text(&'a str),
}

/// How text becomes tokens.
#[derive(Debug)]
pub struct TextEncoding {
    vocabulary: Vocabulary,
    units: Units,
    max_pieces: usize,
    keeps_text: bool,
}

impl TextEncoding {
    /// The `[CLS]` and up to three `[SEP]` that a model adds to a candidate.
    const SPECIALS: usize = 4;
    /// The smallest limit that leaves room for text.
    pub const MIN_PIECES: usize = 8;

    /// `max_pieces` limits a candidate, special tokens included.
    pub fn new(vocabulary: Vocabulary, units: Units, max_pieces: usize) -> Self {
        Self { vocabulary, units, max_pieces: max_pieces.max(Self::MIN_PIECES), keeps_text: false }
    }

    /// Whether each candidate also gets its [`text`](Candidate::text).
    pub fn with_text(self, keeps_text: bool) -> Self {
        Self { keeps_text, ..self }
    }

    /// The tokeniser.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The sizes of batches with this text, and with features of these widths.
    pub fn input_shape(
        &self,
        object_width: usize,
        word_width: Option<usize>,
        sentence_width: Option<usize>,
    ) -> InputShape {
        InputShape {
            object_width,
            word_width,
            sentence_width,
            token_ids: self.vocabulary.size()
                + if self.units == Units::Pieces { PERSON_TOKENS } else { 0 },
            class_id: self.vocabulary.class(),
            separator_id: self.vocabulary.separator(),
        }
    }

    /// How many pieces to drop from a query and from a response so that both fit in
    /// `room`: the longer side gives way first.
    pub fn excess(query: usize, response: usize, room: usize) -> (usize, usize) {
        let kept_response = response.min((room / 2).max(room.saturating_sub(query)));
        (query.saturating_sub(room - kept_response), response - kept_response)
    }

    /// The most tokens that [`encode`](Self::encode) gives a candidate of `record`, and whether it
    /// cuts any: under the correct answer or, without labels, under each. Counting alone is many
    /// times faster, and `counts` remembers each word's pieces.
    pub(super) fn longest_candidate<'a>(
        &self,
        record: &'a Record,
        counts: &mut HashMap<&'a str, usize>,
    ) -> (usize, bool) {
        let mut measure = |sentence: &'a Sentence| {
            let words = record.words(sentence);
            if self.units == Units::Spans {
                return [spans(&words).len(); 2];
            }
            let count = |(spelling, _)| match spelling {
                Spelling::Token(_) => 1,
                Spelling::Text(text) => {
                    *counts.entry(text).or_insert_with(|| self.vocabulary.pieces(text).len())
                }
            };
            let pieces: usize = words.iter().flat_map(|word| self.spell(word)).map(count).sum();
            [if self.units == Units::Words { words.len() } else { pieces.max(1) }, pieces]
        };
        let question = measure(&record.question);
        let answers: Vec<_> = record.answer_choices.iter().map(&mut measure).collect();
        let rationales: Vec<_> = record.rationale_choices.iter().map(&mut measure).collect();
        let given = record.labels.map_or(&answers[..], |labels| &answers[labels.answer..][..1]);
        let [tokens, pieces] = [0, 1].map(|unit| {
            let most = |sizes: &[[usize; 2]]| sizes.iter().map(|size| size[unit]).fold(0, Ord::max);
            question[unit] + most(&answers).max(most(given) + most(&rationales))
        });
        let room = self.max_pieces - Self::SPECIALS;
        match self.units {
            Units::Words => (tokens, pieces > room + 1),
            _ => (tokens.min(room), tokens > room),
        }
    }

    /// What stands for a word, each part with its region.
    fn spell<'a>(&self, word: &Word<'a>) -> impl Iterator<Item = (Spelling<'a>, usize)> + use<'a> {
        let own = match (self.units, word.tag.filter(|_| word.is_person)) {
            (Units::Pieces, Some((object, _))) => {
                Spelling::Token((self.vocabulary.size() + object % PERSON_TOKENS) as u32)
            }
            (Units::NamedPieces, Some((object, _))) => {
                Spelling::Text(VL_BERT_NAMES[object % VL_BERT_NAMES.len()])
            }
            _ => Spelling::Text(word.text),
        };
        let is_joined = self.units == Units::NamedPieces && matches!(word.tag, Some((_, 1..)));
        is_joined.then_some((Spelling::Text("and"), 0)).into_iter().chain([(own, word.region)])
    }

    /// The tokens of a candidate. A tag beyond the first `regions` objects points at the whole image.
    pub fn encode(&self, phrasing: &Phrasing, regions: usize) -> Candidate {
        let (mut pieces, mut texts) = (0, Vec::new());
        let piece = |id, region| Piece { id, region: if region < regions { region } else { 0 } };
        let mut encode = |words: &[Word]| {
            if self.units == Units::Spans {
                let (spans, regions): (Vec<_>, Vec<_>) = spans(words).into_iter().unzip();
                texts.push(spans);
                return regions.into_iter().map(|region| piece(0, region)).collect();
            }
            let mut tokens = Vec::with_capacity(words.len());
            for (spelling, region) in words.iter().flat_map(|word| self.spell(word)) {
                let mut ids = match spelling {
                    Spelling::Token(id) => vec![id],
                    Spelling::Text(text) => self.vocabulary.pieces(text),
                };
                pieces += ids.len();
                if self.units == Units::Words {
                    ids.resize(1, self.vocabulary.unknown());
                }
                tokens.extend(ids.into_iter().map(|id| piece(id, region)));
            }
            if tokens.is_empty() && !words.is_empty() {
                tokens.push(Piece { id: self.vocabulary.unknown(), region: 0 });
            }
            tokens
        };
        let mut question = encode(&phrasing.question);
        let mut given_answer = encode(&phrasing.given_answer);
        let mut response = encode(&phrasing.response);

        let is_cut = match self.units {
            // Every word keeps its row; the encoder, with one `[SEP]` fewer, does the cutting.
            Units::Words => pieces > self.max_pieces - (Self::SPECIALS - 1),
            _ => {
                let query = question.len() + given_answer.len();
                let excess = Self::excess(query, response.len(), self.max_pieces - Self::SPECIALS);
                let cuts_end = self.units != Units::Pieces;
                let from_question = excess.0.min(question.len().saturating_sub(cuts_end.into()));
                for (tokens, count) in [
                    (&mut question, from_question),
                    (&mut given_answer, excess.0 - from_question),
                    (&mut response, excess.1),
                ] {
                    let start = if cuts_end { tokens.len() - count } else { 0 };
                    tokens.drain(start..start + count);
                }
                excess != (0, 0)
            }
        };
        let text = self.keeps_text.then(|| CandidateText {
            question: Word::join(&phrasing.question),
            given_answer: Word::join(&phrasing.given_answer),
            response: Word::join(&phrasing.response),
            spans: (texts.into_iter().zip([&question, &given_answer, &response]))
                .flat_map(|(spans, kept)| spans.into_iter().take(kept.len()))
                .collect(),
        });
        Candidate { question, given_answer, response, is_cut, text }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenes::Scenes;
    use crate::{Split, Task};

    #[test]
    fn counting_agrees_with_encoding() {
        let folder = tempfile::tempdir().unwrap();
        Scenes::new(30, 1, 1, 0).write(folder.path(), |_| ()).unwrap();
        let split = Split::read(folder.path(), "train").unwrap();
        for (units, limit) in [Units::Words, Units::Pieces, Units::NamedPieces]
            .into_iter()
            .flat_map(|u| (8..32).map(move |l| (u, l)))
        {
            let text = TextEncoding::new(Vocabulary::learn(&split), units, limit);
            for record in split.records() {
                let tasks = [Task::Answer, Task::Rationale(record.labels.unwrap().answer)];
                let phrasings = tasks.into_iter().flat_map(|task| record.phrasings(task));
                let encoded = phrasings.map(|phrasing| text.encode(&phrasing, 9));
                let expected = encoded.fold((0, false), |(longest, is_cut), candidate| {
                    (candidate.tokens().count().max(longest), is_cut || candidate.is_cut)
                });
                assert_eq!(text.longest_candidate(record, &mut HashMap::new()), expected);
            }
        }
    }
}
