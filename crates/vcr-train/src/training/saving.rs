//! The trainer's checkpoints. One file holds all that resuming needs, so a kill can never leave
//! it inconsistent.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use burn::module::AutodiffModule;
use burn::tensor::backend::AutodiffBackend;
use serde::{Deserialize, Serialize};
use vcr_models::Backbone;

use super::epochs::Trainer;
use super::state::State;
use crate::run::{Checkpoint, Identity};

const UNSAVED: &str =
    "cannot save a checkpoint; any earlier one is intact, and --resume goes on from it";

/// The note in the latest checkpoint.
#[derive(Serialize, Deserialize)]
struct Saved {
    run: State,
    updates: BTreeMap<String, usize>,
    #[serde(default)]
    identity: Option<Identity>,
}

impl<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>> Trainer<'_, B, M> {
    pub(super) fn save(&self) -> Result<()> {
        let mut tensors = self.learner.networks.weights()?;
        let updates = self.learner.optimizer.store(&mut tensors);
        let saved =
            Saved { updates, run: self.state.clone(), identity: Some(self.run.identity()?) };
        (Checkpoint { tensors, state: serde_json::to_value(saved)? }.write(&self.run.latest()))
            .context(UNSAVED)?;
        crate::backend::save_cache();
        self.save_if_best()
    }

    pub(super) fn save_if_best(&self) -> Result<()> {
        if self.state.best_epoch == self.state.epoch && self.state.current.steps == 0 {
            let state = serde_json::to_value(self.run.identity()?)?;
            Checkpoint { tensors: self.learner.networks.weights()?, state }
                .write(&self.run.best())
                .context(UNSAVED)?;
        }
        Ok(())
    }

    pub(super) fn restore(&mut self) -> Result<()> {
        let identity =
            Checkpoint::read(&self.run.latest(), |Checkpoint { mut tensors, state }| {
                let saved: Saved =
                    serde_json::from_value(state).context("it holds no state to resume from")?;
                self.state = saved.run;
                let device = self.learner.device().clone();
                self.learner.optimizer.restore(&mut tensors, saved.updates, &device)?;
                self.learner.networks.load(tensors).map(|()| saved.identity)
            })?;
        identity.iter().try_for_each(|identity| identity.check_resumed(self.run))?;
        // The last process may have been killed between the two files.
        self.save_if_best()
    }
}
