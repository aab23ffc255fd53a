//! The steps' losses, which are read back in bulk, since each read stalls a GPU.

use anyhow::{Result, ensure};
use burn::prelude::*;

use super::objective::Tally;
use super::state::State;

const STEPS_PER_READ: usize = 32;
/// A run stops after this many steps in a row without a finite gradient.
const MAX_SKIPPED_IN_A_ROW: usize = 10;

#[derive(Default)]
pub struct Ledger<B: Backend> {
    /// What each step returned, with its number of questions.
    unread: Vec<(Tensor<B, 1>, usize)>,
}

impl<B: Backend> Ledger<B> {
    pub fn enter(&mut self, step: Tensor<B, 1>, questions: usize, state: &mut State) -> Result<()> {
        self.unread.push((step, questions));
        if self.unread.len() == STEPS_PER_READ { self.read(state) } else { Ok(()) }
    }

    /// Adds the unread steps to the current epoch's sums.
    pub fn read(&mut self, state: &mut State) -> Result<()> {
        if self.unread.is_empty() {
            return Ok(());
        }
        let (steps, sizes): (_, Vec<_>) = self.unread.drain(..).unzip();
        let values: Vec<f64> = Tensor::cat(steps, 0).try_into_data()?.iter().collect();
        crate::backend::faults::check()?;
        for (step, questions) in values.chunks(Tally::TERMS + 1).zip(sizes) {
            let epoch = &mut state.current;
            if step[Tally::TERMS].is_finite() {
                let terms = step.iter().map(|&term| if term.is_finite() { term } else { 0.0 });
                epoch
                    .sums
                    .iter_mut()
                    .zip(terms)
                    .for_each(|(sum, term)| *sum += term * questions as f64);
                (epoch.questions, state.skipped_in_a_row) = (epoch.questions + questions, 0);
            } else {
                epoch.skipped += 1;
                state.skipped_in_a_row += 1;
                keep_going(state.skipped_in_a_row < MAX_SKIPPED_IN_A_ROW, state)?;
            }
        }
        Ok(())
    }

    /// Reads the last steps of an epoch, which must have had a finite one.
    pub fn close(&mut self, state: &mut State) -> Result<()> {
        self.read(state)?;
        keep_going(state.current.questions > 0, state)
    }
}

fn keep_going(is_healthy: bool, state: &State) -> Result<()> {
    ensure!(
        is_healthy,
        "the gradient was not finite for {} steps in a row, so training has stopped; any checkpoint is intact. Try a lower `optimizer.learning_rate`",
        state.skipped_in_a_row
    );
    Ok(())
}
