//! Trains, evaluates and submits Visual Commonsense Reasoning models with GIST.
//!
//! ```no_run
//! use vcr_train::backend::Cpu;
//! use vcr_train::{Settings, Training};
//!
//! let _progress = vcr_train::print_events();
//! let device = Default::default();
//! let settings = Settings::preset("scenes-vanilla")?.with("train.epochs", "4")?;
//! let run = Training::<Cpu>::new("scenes", "runs/first", settings, &device).run()?;
//! let scores = run.load::<burn_flex::Flex>(&device)?.evaluate(&run.source("test"))?;
//! println!("Q→AR {:.3}", scores.q_ar);
//! # anyhow::Ok(())
//! ```

#[macro_use]
mod process;

pub mod backend;
mod cli;
mod drawing;
mod evaluation;
mod export;
mod inputs;
mod report;
mod run;
mod scores;
pub mod settings;
mod statistics;
mod study;
mod training;

#[doc(hidden)]
pub use cli::Allocator;
pub use cli::{main, print_events};
pub use evaluation::{Effects, Evaluation, Question, Reply, ScoredQuestion, Trained, Verdict};
use evaluation::{PairedDrop, Reliance};
use inputs::detection::ObjectDetector;
#[doc(hidden)]
pub use inputs::prepare;
use inputs::{CheckReport, Images, check};
pub use process::{
    Event, Interrupted, Subscription, checkpoint_on_signals, keep_freed_memory,
    keep_freed_memory_per_thread, subscribe,
};
use report::Report;
pub use run::{Run, Source};
pub use scores::{Baseline, ExplanationScores, Scores};
pub use settings::Settings;
pub use training::Training;
#[doc(hidden)]
pub use training::stepper;
