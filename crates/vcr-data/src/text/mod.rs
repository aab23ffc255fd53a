//! From a record's sentences to words, and from words to token ids.

pub mod overlap;
pub mod sentences;
pub mod spans;
pub mod vocabulary;
pub mod words;
