//! What a trained model makes of questions, and how that is scored.

mod ask;
mod ensemble;
mod explanations;
mod faithfulness;
mod groups;
mod heads;
pub mod inference;
mod measures;
pub mod predictions;
mod reliance;
mod results;
mod splits;
mod subject;
mod trained;
mod verdict;

pub use ask::{Question, Reply};
pub(crate) use ensemble::mean_predictions;
pub(crate) use explanations::MOST_TOKENS;
pub use faithfulness::{AccuracyDrops, Faithfulness, faithfulness};
pub(crate) use groups::{groups, question_types};
pub use heads::HeadScore;
pub use reliance::{PairedDrop, Reliance};
pub use results::Evaluation;
pub(crate) use results::judge_file;
pub(crate) use subject::Subject;
pub use trained::Trained;
pub use verdict::{ScoredQuestion, Verdict};
