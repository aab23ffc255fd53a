//! What a trained model makes of questions, and how that is scored.

mod ask;
mod faithfulness;
pub mod inference;
mod scores;
mod verdict;

pub use ask::{Question, Reply};
pub use faithfulness::{Drops, Faithfulness, faithfulness};
pub(crate) use scores::mean;
pub use scores::{Scores, score_file};
pub use verdict::{Evaluation, Judged, Verdict};
