//! What a record's fields must satisfy, and the limits on their size.

use crate::dataset::sentence::Whole;
use crate::{Sentence, Token};

pub(super) const UNPAIRED: &str = "is missing; give both labels or neither";
/// Ends the fault of a label that is one past the last choice.
pub(crate) const COUNTED_FROM_0: &str = ", since the first is 0";

/// The most words and tagged objects in one sentence. Real VCR stays near 100.
const MAX_WORDS: usize = 2_000;
/// The most characters in a word or a class name.
const MAX_WORD_LENGTH: usize = 1_000;
/// The most objects in one image. Real VCR stays below 100.
const MAX_OBJECTS: usize = 2_000;

/// Judges `path` as both Unix and Windows would read it, so a dataset is valid on both or neither.
pub(crate) fn path_fault(path: &str, folder: &str) -> Option<String> {
    const SEPARATORS: [char; 2] = ['/', '\\'];
    let has_drive = matches!(path.as_bytes(), [letter, b':', ..] if letter.is_ascii_alphabetic());
    let leaves = has_drive
        || path.starts_with(SEPARATORS)
        || path.split(SEPARATORS).any(|part| part.trim_end_matches(' ') == "..");
    (leaves || path.is_empty() || path.contains('\0'))
        .then(|| format!("{path:?} must be a relative path inside {folder}"))
}

pub(crate) fn object_count_fault(objects: usize) -> Option<String> {
    (objects > MAX_OBJECTS).then(|| format!("{objects} objects; the limit is {MAX_OBJECTS}"))
}

/// A class name is held to a word's limit, since each tag on its object becomes that word.
pub(crate) fn objects_fault(names: &[String]) -> Option<String> {
    object_count_fault(names.len()).or_else(|| names.iter().find_map(|name| word_fault(name)))
}

pub(super) fn label_fault(label: Option<Whole>, choices: usize) -> Option<String> {
    let Whole(label) = label.filter(|label| label.0 as usize >= choices)?;
    let hint = if label as usize == choices { COUNTED_FROM_0 } else { "" };
    Some(format!("{label} is not a choice; use 0 to {}{hint}", choices.saturating_sub(1)))
}

pub(super) fn index_fault(index: u32, objects: usize) -> Option<String> {
    (index as usize >= objects).then(|| {
        format!("tag {index} is out of range: `objects` has {objects} entries, counted from 0")
    })
}

pub(crate) fn sentence_fault(sentence: &Sentence, objects: usize) -> Option<String> {
    let mut length = 0;
    for token in sentence.tokens() {
        match token {
            Token::Tag([]) => {
                return Some("has an empty tag; name an object or remove the tag".into());
            }
            Token::Tag(indices) => length += indices.len(),
            Token::Word(word) => match word_fault(word) {
                None => length += 1,
                fault => return fault,
            },
        }
    }
    match length {
        0 => Some("is empty; give at least one word".into()),
        1..=MAX_WORDS => {
            let fault = sentence.tagged().find_map(|index| index_fault(index, objects))?;
            let hint = r"; if it is no tag, write a backslash before it, as in \[0, 1]";
            Some(if sentence.spaces(0).is_some() { fault + hint } else { fault })
        }
        _ => Some(format!("{length} words; the limit is {MAX_WORDS}")),
    }
}

fn word_fault(word: &str) -> Option<String> {
    // Bytes are free to count, and never fewer than the characters.
    let length = (word.len() > MAX_WORD_LENGTH).then(|| word.chars().count())?;
    (length > MAX_WORD_LENGTH)
        .then(|| format!("has a word of {length} characters; the limit is {MAX_WORD_LENGTH}"))
}
