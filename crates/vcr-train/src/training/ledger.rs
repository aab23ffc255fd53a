//! An epoch's losses and skipped steps. They are read back in bulk, since each read stalls a GPU.

use anyhow::{Result, ensure};
use burn::prelude::*;

use super::objective::Tally;

const STEPS_PER_READ: usize = 32;
/// A run stops after this many steps in a row without a finite gradient.
const MAX_SKIPPED_IN_A_ROW: usize = 10;

pub struct Ledger<B: Backend> {
    /// What each step returned, with its number of questions.
    unread: Vec<(Tensor<B, 1>, usize)>,
    sums: [f64; Tally::TERMS],
    counted: usize,
    steps_in_epoch: usize,
    pub skipped: usize,
    pub skipped_in_a_row: usize,
}

impl<B: Backend> Ledger<B> {
    pub fn new(steps_in_epoch: usize, skipped_in_a_row: usize) -> Self {
        let (unread, sums) = Default::default();
        Self { unread, sums, counted: 0, steps_in_epoch, skipped: 0, skipped_in_a_row }
    }

    pub fn enter(&mut self, step: Tensor<B, 1>, questions: usize) -> Result<()> {
        self.unread.push((step, questions));
        if self.unread.len() == STEPS_PER_READ { self.read() } else { Ok(()) }
    }

    /// The means over the steps that were taken.
    pub fn tally(&mut self) -> Result<Tally> {
        self.read()?;
        Ok(Tally::new(self.sums.map(|sum| sum / self.counted as f64)))
    }

    fn read(&mut self) -> Result<()> {
        if self.unread.is_empty() {
            return Ok(());
        }
        let (steps, sizes): (_, Vec<_>) = self.unread.drain(..).unzip();
        let values: Vec<f64> = Tensor::cat(steps, 0).try_into_data()?.iter().collect();
        for (step, questions) in values.chunks(Tally::TERMS + 1).zip(sizes) {
            if step[Tally::TERMS].is_finite() {
                self.sums
                    .iter_mut()
                    .zip(step)
                    .for_each(|(sum, term)| *sum += term * questions as f64);
                (self.counted, self.skipped_in_a_row) = (self.counted + questions, 0);
                continue;
            }
            self.skipped += 1;
            self.skipped_in_a_row += 1;
            ensure!(
                self.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW && self.skipped < self.steps_in_epoch,
                "the gradient was not finite for {} steps in a row, so training has stopped; any checkpoint is intact. Try a lower `optimizer.learning_rate`",
                self.skipped_in_a_row
            );
        }
        Ok(())
    }
}
