//! How far a sentence repeats the words of a query, in the ways that a model could notice.

use std::collections::HashMap;

use crate::{Sentence, Token};

/// English words that say nothing.
const MINOR_WORDS: &str = "a an and are as at be by can cannot for if in is it not of on or that \
    the this to was were with";
/// Those that say little.
const WEAK_WORDS: &str = "about all also any because been being both but could did do does down \
    from had has have he her here his i into its just may might one only other out over s same \
    she so some t than their then there they true under up very we what which while who will \
    would you";
/// Those that are an answer by themselves.
const REPLIES: &str = "yes no";

/// Content words count at the first, and then the weak ones, the replies and the minor ones join them.
pub const LEVELS: usize = 4;
/// At each level, the number of shared words and then their Jaccard index.
pub type Overlaps = [f32; 2 * LEVELS];
/// The places among those of the Jaccard index of the content words, and of all but the minor ones.
pub const OF_CONTENT: usize = 1;
pub const WITHOUT_MINOR: usize = 5;

/// Numbers words in lower case, and knows the first level at which each counts.
pub struct Lexicon {
    ids: HashMap<String, u32>,
    levels: Vec<usize>,
}

/// The distinct words of a text, in order.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WordSet {
    pub ids: Vec<u32>,
    /// How many count at each level.
    pub sizes: [u16; LEVELS],
}

impl Lexicon {
    pub fn new() -> Self {
        let mut lexicon = Self { ids: HashMap::new(), levels: Vec::new() };
        for (level, words) in [(1, WEAK_WORDS), (2, REPLIES), (3, MINOR_WORDS)] {
            for word in words.split(' ') {
                lexicon.id(word, level);
            }
        }
        lexicon
    }

    pub fn len(&self) -> usize {
        self.levels.len()
    }

    fn id(&mut self, word: &str, level: usize) -> u32 {
        *self.ids.entry(word.to_lowercase()).or_insert_with(|| {
            self.levels.push(level);
            self.levels.len() as u32 - 1
        })
    }

    pub fn words(&mut self, sentences: &[&Sentence]) -> WordSet {
        let mut ids = Vec::new();
        for token in sentences.iter().flat_map(|sentence| sentence.tokens()) {
            if let Token::Word(word) = token
                && word.contains(char::is_alphanumeric)
            {
                ids.push(self.id(word, 0));
            }
        }
        ids.sort_unstable();
        ids.dedup();
        WordSet { sizes: self.count(ids.iter().copied()), ids }
    }

    /// How many of these words count at each level.
    pub fn count(&self, ids: impl IntoIterator<Item = u32>) -> [u16; LEVELS] {
        let mut counts = [0; LEVELS];
        for id in ids {
            counts[self.levels[id as usize]..].iter_mut().for_each(|count| *count += 1);
        }
        counts
    }

    pub fn overlaps(&self, query: &WordSet, other: &WordSet) -> Overlaps {
        let shared = other.ids.iter().copied().filter(|id| query.ids.binary_search(id).is_ok());
        overlaps(self.count(shared), query, other)
    }
}

pub fn overlaps(shared: [u16; LEVELS], query: &WordSet, other: &WordSet) -> Overlaps {
    let mut all = Overlaps::default();
    for (level, shared) in shared.into_iter().enumerate() {
        let either = (query.sizes[level] + other.sizes[level] - shared).max(1);
        all[2 * level] = shared.into();
        all[2 * level + 1] = f32::from(shared) / f32::from(either);
    }
    all
}
