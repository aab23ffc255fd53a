//! How hard the scenes are. The levels were fixed by unaligned runs alone.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// How hard generated scenes are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    /// A few objects, named by a tag or by an attribute.
    #[default]
    Easy,
    /// More and similar objects, references through a relation, and a shortcut in the words.
    Medium,
    /// More of each of those, and fewer tags.
    Hard,
}

pub(super) struct Difficulty {
    pub objects: RangeInclusive<usize>,
    /// The share of objects that copy two attributes of another.
    pub twins: f64,
    /// The share of questions that point at their object with a tag.
    pub tagged: f64,
    /// The share of the other questions that refer to it through another object.
    pub related: f64,
    /// The share of tasks in which one choice has the shortcut's word.
    pub shortcut: f64,
}

impl Level {
    /// Every level's name, from the easiest.
    pub const NAMES: [&str; 3] = ["easy", "medium", "hard"];

    pub(super) fn difficulty(self) -> Difficulty {
        let (objects, twins, tagged, related, shortcut) = match self {
            Self::Easy => (5..=8, 0.0, 0.6, 0.0, 0.0),
            Self::Medium => (7..=10, 0.15, 0.55, 0.3, 0.05),
            Self::Hard => (9..=12, 0.3, 0.45, 0.65, 0.15),
        };
        Difficulty { objects, twins, tagged, related, shortcut }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(Self::NAMES[*self as usize])
    }
}

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut levels = [Self::Easy, Self::Medium, Self::Hard].into_iter();
        levels.find(|level| level.to_string() == name).ok_or("expected easy, medium or hard")
    }
}

/// Draws nothing for a share of 0, so that a level's files do not depend on what it lacks.
pub(super) fn happens(share: f64, rng: &mut impl rand::RngExt) -> bool {
    share > 0.0 && rng.random_bool(share)
}
