//! A question or a choice: words, and tags that point at objects.

use std::fmt;
use std::ops::Range;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};

/// One element of a [`Sentence`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(untagged)]
pub enum Token<'a> {
    /// A word, which may be empty.
    Word(&'a str),
    /// Indices into the record's objects, counted from 0.
    Tag(&'a [u32]),
}

/// A list of words and tags. It is stored flat, because a split holds millions of words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sentence {
    letters: String,
    /// For a word, its length in bytes. For a tag, its length plus [`IS_TAG`], and then its indices.
    numbers: Vec<u32>,
    tokens: usize,
    /// Absent for VCR's own tokens, of which nobody knows how they were spaced.
    pub(crate) typed: Option<Box<Typed>>,
}

/// The text as it was typed, and the bytes of it that each token spans.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Typed {
    pub text: String,
    pub spans: Vec<Range<usize>>,
}

const IS_TAG: u32 = 1 << 31;

impl Sentence {
    /// Appends a word or a tag.
    pub fn push(&mut self, token: Token) {
        self.tokens += 1;
        match token {
            Token::Word(word) => {
                self.numbers.push(word.len() as u32);
                self.letters.push_str(word);
            }
            Token::Tag(indices) => {
                self.numbers.push(indices.len() as u32 | IS_TAG);
                self.numbers.extend(indices);
            }
        }
    }

    /// The words and tags, in order.
    pub fn tokens(&self) -> impl ExactSizeIterator<Item = Token<'_>> {
        let (mut letters, mut numbers) = (&self.letters[..], &self.numbers[..]);
        (0..self.tokens).map(move |_| {
            let (is_tag, length) = (numbers[0] & IS_TAG != 0, (numbers[0] & !IS_TAG) as usize);
            numbers = &numbers[1..];
            if is_tag {
                let tag;
                (tag, numbers) = numbers.split_at(length);
                Token::Tag(tag)
            } else {
                let word;
                (word, letters) = letters.split_at(length);
                Token::Word(word)
            }
        })
    }

    /// Every object index in every tag.
    pub(crate) fn tagged(&self) -> impl Iterator<Item = u32> {
        self.tokens()
            .flat_map(|token| if let Token::Tag(indices) = token { indices } else { &[] })
            .copied()
    }
}

impl<'a> FromIterator<Token<'a>> for Sentence {
    fn from_iter<I: IntoIterator<Item = Token<'a>>>(tokens: I) -> Self {
        let mut sentence = Self::default();
        tokens.into_iter().for_each(|token| sentence.push(token));
        sentence
    }
}

impl serde::Serialize for Sentence {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.tokens())
    }
}

impl<'de> Deserialize<'de> for Sentence {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(SentenceVisitor)
    }
}

struct SentenceVisitor;

impl<'de> Visitor<'de> for SentenceVisitor {
    type Value = Sentence;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(r#"a list of words and tags, such as ["Why", "is", [0], "here", "?"]"#)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut tokens: A) -> Result<Sentence, A::Error> {
        let mut sentence = Sentence::default();
        while tokens.next_element_seed(NextToken(&mut sentence))?.is_some() {}
        // A clone has no spare capacity, and unlike shrinking leaves no gaps in the heap.
        Ok(sentence.clone())
    }
}

struct NextToken<'a>(&'a mut Sentence);

impl<'de> de::DeserializeSeed<'de> for NextToken<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for NextToken<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a word, or a tag such as [0]")
    }

    fn visit_str<E>(self, word: &str) -> Result<(), E> {
        self.0.push(Token::Word(word));
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, tag: A) -> Result<(), A::Error> {
        let indices = Vec::<Whole>::deserialize(de::value::SeqAccessDeserializer::new(tag))?;
        self.0.push(Token::Tag(&indices.iter().map(|index| index.0).collect::<Vec<_>>()));
        Ok(())
    }
}

/// A count or an index. pandas writes 3 as `3.0` once a column has a gap.
#[derive(Clone, Copy)]
pub(crate) struct Whole(pub u32);

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_f64(WholeVisitor)
    }
}

struct WholeVisitor;

impl Visitor<'_> for WholeVisitor {
    type Value = Whole;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a whole number from 0 up, without quotes")
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Whole, E> {
        if f64::from(number as u32) == number {
            Ok(Whole(number as u32))
        } else {
            Err(E::custom(format!("expected a whole number from 0 up, found {number}")))
        }
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Whole, E> {
        self.visit_f64(number as f64)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Whole, E> {
        self.visit_f64(number as f64)
    }
}
