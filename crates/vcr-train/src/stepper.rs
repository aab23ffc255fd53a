//! Training and evaluation one step at a time, for `cargo xtask bench-train`. Not a stable API.

use std::path::Path;

use anyhow::Result;
use burn::tensor::backend::AutodiffBackend;
use vcr_data::batch::Examples;
use vcr_models::Model;

use crate::Settings;
use crate::ahead::ahead;
use crate::inference::Questions;
use crate::networks::Networks;
use crate::run::Checkpoint;
use crate::training::{Learner, Objective, Pace};

pub struct Stepper<B: AutodiffBackend> {
    learner: Learner<B, Model<B>>,
    questions: Questions,
    pace: Pace,
}

impl<B: AutodiffBackend> Stepper<B> {
    /// Starts from random weights.
    pub fn new(examples: Examples, settings: &Settings, device: &B::Device) -> Result<Self> {
        crate::backend::check_precision::<B>(settings.train.precision, device)?;
        let build = || Ok(settings.model.init(&examples.shape(), device)?);
        let networks = Networks::build(settings.train.share_networks, build)?;
        let objective = Objective::new(&settings.align, None);
        let (learning_rate, lambda) = (settings.optimizer.learning_rate, settings.align.lambda);
        Ok(Self {
            learner: Learner::new(networks, objective, settings, std::slice::from_ref(device))?,
            questions: Questions::new::<B>(examples, &settings.train),
            pace: Pace { learning_rate, lambda, dropout_seed: 0 },
        })
    }

    /// How training would split one update's questions.
    pub fn micro_batches(&self, questions: &[usize]) -> Vec<Vec<usize>> {
        self.questions.grouping.micro_batches(questions, 1)
    }

    /// Takes a step for each list of micro-batches, and returns the last one's loss.
    pub fn train(&mut self, updates: &[Vec<Vec<usize>>]) -> Result<f64> {
        let Self { learner, questions, pace } = self;
        let last = ahead::<B, _, _, _>(
            updates,
            |groups| questions.host_batches(groups),
            |updates| {
                let mut last = None;
                for batches in updates {
                    last = Some(learner.step(batches?, *pace)?);
                }
                anyhow::Ok(last)
            },
        )?;
        Ok(last.and_then(|terms| terms.into_data().iter().next()).unwrap_or(f64::NAN))
    }

    pub fn evaluate(&self, batches: &[Vec<usize>]) -> Result<()> {
        let networks = self.learner.networks.valid();
        self.questions.judge_batches(batches, &networks, self.learner.device()).map(drop)
    }

    pub fn write_weights(&self, path: &Path) -> Result<()> {
        Checkpoint { tensors: self.learner.networks.weights()?, state: Default::default() }
            .write(path)
    }
}
