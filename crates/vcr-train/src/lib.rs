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

pub mod backend;
mod check;
mod cli;
mod features;
mod grouping;
mod hub;
mod inference;
mod networks;
mod progress;
mod run;
mod scores;
pub mod settings;
mod trained;
mod training;

pub use check::{CheckReport, SplitReport, check};
pub use cli::main;
pub use features::prepare;
pub use run::{Run, Source};
pub use scores::{Scores, score_file};
pub use settings::Settings;
pub use trained::Trained;
pub use training::Training;
