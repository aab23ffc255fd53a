//! From a candidate's words to its tokens.

use super::InputShape;
use crate::{Phrasing, Vocabulary, Word};

/// UNITER's added tokens `person_0` to `person_80`, which follow the vocabulary.
const PERSON_TOKENS: usize = 81;

/// A token, tied to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
#[non_exhaustive]
pub enum Units {
    /// A whole word, to go with one row of frozen features; its id is its first piece's.
    Words,
    /// A word piece. A tag on person k is the added token `person_k`, as in UNITER.
    Pieces,
}

/// How text becomes tokens.
#[derive(Debug)]
pub struct TextEncoding {
    vocabulary: Vocabulary,
    units: Units,
    max_pieces: usize,
}

impl TextEncoding {
    /// The `[CLS]` and up to three `[SEP]` that a model adds to a candidate.
    const SPECIALS: usize = 4;
    /// The smallest limit that leaves room for text.
    pub const MIN_PIECES: usize = 8;

    /// `max_pieces` limits a candidate, special tokens included.
    pub fn new(vocabulary: Vocabulary, units: Units, max_pieces: usize) -> Self {
        Self { vocabulary, units, max_pieces: max_pieces.max(Self::MIN_PIECES) }
    }

    /// The tokeniser.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The sizes of batches with this text, and with features of these widths.
    pub fn input_shape(&self, object_width: usize, word_width: Option<usize>) -> InputShape {
        InputShape {
            object_width,
            word_width,
            token_ids: self.vocabulary.size()
                + if self.units == Units::Pieces { PERSON_TOKENS } else { 0 },
            class_id: self.vocabulary.class(),
            separator_id: self.vocabulary.separator(),
        }
    }

    /// How many pieces to drop from the front of a query and of a response so that both fit in
    /// `room`: the longer side gives way first.
    pub fn excess(query: usize, response: usize, room: usize) -> (usize, usize) {
        let kept_response = response.min((room / 2).max(room.saturating_sub(query)));
        (query.saturating_sub(room - kept_response), response - kept_response)
    }

    /// The tokens of a candidate. A tag beyond the first `regions` objects points at the whole image.
    pub fn encode(&self, phrasing: &Phrasing, regions: usize) -> Candidate {
        let mut pieces = 0;
        let mut encode = |words: &[Word]| {
            let mut tokens = Vec::with_capacity(words.len());
            for word in words {
                let mut ids = match self.units == Units::Pieces && word.is_person {
                    true => {
                        vec![(self.vocabulary.size() + (word.region - 1) % PERSON_TOKENS) as u32]
                    }
                    false => self.vocabulary.pieces(word.text),
                };
                pieces += ids.len();
                if self.units == Units::Words {
                    ids.resize(1, self.vocabulary.unknown());
                }
                let region = if word.region < regions { word.region } else { 0 };
                tokens.extend(ids.into_iter().map(|id| Piece { id, region }));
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
            Units::Pieces => {
                let query = question.len() + given_answer.len();
                let excess = Self::excess(query, response.len(), self.max_pieces - Self::SPECIALS);
                let from_question = excess.0.min(question.len());
                question.drain(..from_question);
                given_answer.drain(..excess.0 - from_question);
                response.drain(..excess.1);
                excess != (0, 0)
            }
        };
        Candidate { question, given_answer, response, is_cut }
    }
}
