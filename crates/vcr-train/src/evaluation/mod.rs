//! What a trained model makes of questions, and how that is scored.

mod ask;
mod ensemble;
mod faithfulness;
mod groups;
mod heads;
pub mod inference;
mod reliance;
mod scores;
mod verdict;

pub use ask::{Question, Reply};
pub(crate) use ensemble::mean_predictions;
pub use faithfulness::{Drops, Faithfulness, faithfulness};
pub(crate) use groups::{groups, question_types};
pub use heads::HeadScore;
pub use reliance::{Loss, Reliance};
pub use scores::Scores;
pub(crate) use scores::{ACCURACIES, judge_file, mean, present};
pub use verdict::{Evaluation, Judged, Verdict};
