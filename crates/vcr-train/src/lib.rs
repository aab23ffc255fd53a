//! Trains, evaluates and submits Visual Commonsense Reasoning models with GIST.
//!
//! ```no_run
//! use vcr_train::backend::Cpu;
//! use vcr_train::{Settings, Training};
//!
//! let device = Default::default();
//! let settings = Settings::preset("scenes-vanilla")?.with("train.epochs", "4")?;
//! let run = Training::<Cpu>::new("scenes", "runs/first", settings, &device).run()?;
//! let scores = run.load::<burn_flex::Flex>(&device)?.evaluate(&run.source("test"))?;
//! println!("Q→AR {:.3}", scores.q_ar);
//! # anyhow::Ok(())
//! ```

mod ahead;
mod ask;
pub mod backend;
mod check;
mod cli;
mod faithfulness;
mod features;
mod font;
mod grouping;
mod hub;
mod inference;
mod interrupt;
mod memory;
mod networks;
mod progress;
mod report;
mod run;
mod scores;
pub mod settings;
#[doc(hidden)]
pub mod stepper;
mod study;
mod trained;
mod training;
mod verdict;

pub use ask::{Question, Reply};
pub use check::{CheckReport, SplitReport, check};
pub use cli::main;
pub use faithfulness::{Drops, Faithfulness};
pub use features::{prepare, prepare_part};
pub use interrupt::{Interrupted, checkpoint_on_signals};
pub use memory::keep_freed_memory;
pub use report::Report;
pub use run::{Run, Source};
pub use scores::{Scores, score_file};
pub use settings::Settings;
pub use study::{Findings, Study};
pub use trained::Trained;
pub use training::Training;
pub use verdict::{Evaluation, Judged, Verdict};
