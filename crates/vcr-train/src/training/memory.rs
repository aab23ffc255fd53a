//! Fitting the micro-batches into a device's memory.

use anyhow::{Context, Result};
use burn::module::AutodiffModule;
use burn::tensor::backend::AutodiffBackend;
use vcr_models::Backbone;

use super::{Learner, Pace};
use crate::Settings;
use crate::backend::faults::is_out_of_memory;
use crate::backend::{card, is_cpu};
use crate::inference::Questions;

/// The share of free memory that a pass may plan with. The rest is for the backward pass's own
/// tensors, and for the pool, whose pages each serve one range of sizes.
const USABLE: f64 = 0.6;
/// A gradient, its sum over the passes, and two moments.
const BYTES_PER_PARAMETER: f64 = 16.0;
const QUESTIONS_MEASURED: usize = 4;

impl<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>> Learner<B, M> {
    /// Sizes the micro-batches for a GPU, by the memory that a few questions' forward pass holds.
    pub fn fit_micro_batches(&mut self, train: &Questions, settings: &Settings) -> Result<()> {
        if is_cpu::<B>() || !settings.fits_micro_batch() {
            return Ok(());
        }
        let sample = train.grouping.sample(QUESTIONS_MEASURED);
        let held = match self.bytes_held_by(train.host_batch(&sample)?) {
            Err(error) if is_out_of_memory(&error) => return self.recover(),
            held => held?,
        };
        let free =
            self.devices().iter().filter_map(|device| Some(card::memory(device)?.available)).min();
        let Some((held, free)) = held.zip(free) else { return Ok(()) };
        // An adversarial pass holds the clean one's graph beside its own.
        let graphs = if settings.adversarial.steps > 0 { 2.0 } else { 1.0 };
        let per_token = graphs * held as f64 / train.grouping.tokens(&sample) as f64;
        let room = USABLE * free as f64 - BYTES_PER_PARAMETER * self.parameter_count() as f64;
        let tokens = train.grouping.fit((room / per_token) as usize);
        eprintln!(
            "micro-batches of up to {tokens} tokens fit the {:.1} GiB that are free; `train.micro_tokens` overrides that",
            free as f64 / f64::from(1 << 30)
        );
        Ok(())
    }

    /// If memory is going to run out, let it be now and not after hours.
    pub fn try_largest_micro_batch(
        &mut self,
        train: &Questions,
        settings: &Settings,
    ) -> Result<()> {
        let pace = Pace { lambda: settings.align.lambda, ..Pace::default() };
        loop {
            let longest = train.grouping.worst_case(settings.train.batch, self.devices().len());
            let advice =
                if is_cpu::<B>() { "; if memory runs out, lower `train.micro_tokens`" } else { "" };
            eprintln!("trying the largest micro-batch, {} questions{advice}", longest.len());
            match self.rehearse(train.host_batch(&longest)?, pace) {
                Err(error) if is_out_of_memory(&error) => self.shrink(train, &[longest], error)?,
                outcome => return outcome,
            }
        }
    }

    /// Makes ready to try again, after the micro-batches `failed` have run out of memory.
    pub fn shrink(
        &self,
        train: &Questions,
        failed: &[Vec<usize>],
        error: anyhow::Error,
    ) -> Result<()> {
        train.grouping.shrink(failed, error)?;
        self.recover().context("cannot go on with smaller micro-batches")
    }
}
