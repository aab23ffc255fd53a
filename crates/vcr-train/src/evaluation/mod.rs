//! What a trained model makes of questions, and how that is scored.

mod ask;
mod baselines;
mod ensemble;
mod explanations;
mod groups;
mod heads;
mod hiding;
pub mod inference;
mod measures;
pub mod predictions;
pub mod reasoning;
mod reliance;
mod results;
mod splits;
mod subject;
mod trained;
mod verdict;

pub use ask::{Effects, Question, Reply};
pub(crate) use ensemble::mean_predictions;
pub(crate) use explanations::MOST_TOKENS;
pub(crate) use groups::{groups, question_types};
pub use heads::HeadScore;
pub use reliance::{PairedDrop, Reliance};
pub use results::Evaluation;
pub(crate) use results::judge_file;
pub(crate) use subject::Subject;
pub use trained::Trained;
pub use verdict::{ScoredQuestion, Verdict};
