//! VILLA's adversarial fine-tuning (Gan et al., 2020).
//!
//! ```text
//! L = 1/K Σ_k [ CE(q_k, y) + κ/2 · (KL(p ‖ q_k) + KL(q_k ‖ p)) ]        δ ← δ + η · g / ‖g‖
//! ```
//!
//! `p` comes from a clean pass and `q_k` from one with the inputs shifted by δ, which starts at 0
//! and follows the gradient `g` of each term. Alignment is on the clean pass.

use anyhow::{Result, ensure};
use burn::module::AutodiffModule;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::activation::{sigmoid, softmax};
use burn::tensor::backend::AutodiffBackend;
use vcr_data::Task;
use vcr_models::{Backbone, Prediction};

use super::learner::Pass;
use super::objective::{Losses, task_loss};
use super::phases::Phase;
use crate::networks::Networks;
use crate::settings::AdversarialSettings;

impl<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>> Pass<'_, B, M> {
    /// Hands `add` the gradient in parts, and returns the clean pass's terms.
    pub fn adversarial(
        &self,
        settings: &AdversarialSettings,
        mut add: impl FnMut(GradientsParams),
    ) -> Result<Tensor<B, 1>> {
        // A backward pass uses up its graph. So the clean pass has a graph of its own, the others
        // see its output as a leaf, and their summed gradients go back through it at the end.
        let (twin, clean, Losses { others, terms, .. }) = Phase::Forward.during(|| {
            let twin = Networks(self.networks.0.clone().fork(&self.batch.answers.device()));
            let predictions = self.precision.during(|| twin.forward(&self.batch));
            let clean = predictions.each_ref().map(logits);
            anyhow::Ok((
                twin,
                clean,
                self.objective.forward(predictions, &self.batch, self.lambda)?,
            ))
        })?;
        let tasks = [Task::Answer, Task::Rationale(0)].into_iter().zip(&clean);
        let pulls =
            tasks.map(|(task, clean)| self.attack(task, clean.clone().inner(), settings, &mut add));
        let pulls = pulls.collect::<Result<Vec<_>>>()?;
        let loss = Phase::Forward.during(|| {
            let pulled = clean
                .into_iter()
                .zip(pulls)
                .map(|(logits, pull)| (logits * Tensor::from_inner(pull)).sum());
            pulled.chain(others.into_iter().map(|loss| loss * self.share)).reduce(Tensor::add)
        });
        let loss = loss.expect("there are two tasks");
        add(GradientsParams::from_grads(Phase::Backward.during(|| loss.backward()), &twin.0));
        Ok(terms)
    }

    /// The shifted passes of one task. Returns their gradient at the `clean` logits.
    fn attack(
        &self,
        task: Task,
        clean: Tensor<B::InnerBackend, 2>,
        settings: &AdversarialSettings,
        add: &mut impl FnMut(GradientsParams),
    ) -> Result<Tensor<B::InnerBackend, 2>> {
        let (input, labels) = match task {
            Task::Answer => (&self.batch.answers, &self.batch.answer_labels),
            _ => (&self.batch.rationales, &self.batch.rationale_labels),
        };
        let network = self.networks.for_task(task);
        let mut shifts: Vec<_> =
            network.zero_shifts(input).into_iter().map(Tensor::inner).collect();
        ensure!(
            !shifts.is_empty(),
            "this backbone cannot be trained adversarially; set `adversarial.steps=0`"
        );
        let mut pull = clean.zeros_like();
        for steps_left in (0..settings.steps).rev() {
            let (leaves, anchor, loss) = Phase::Forward.during(|| {
                let leaf = |shift: &Tensor<_, 3>| {
                    Tensor::from_inner(shift.clone()).set_require_grad(steps_left > 0)
                };
                let leaves: Vec<Tensor<B, 3>> = shifts.iter().map(leaf).collect();
                let anchor = Tensor::<B, 2>::from_inner(clean.clone()).require_grad();
                let shifted = self.precision.during(|| network.forward_shifted(input, &leaves));
                let loss = task_loss(&shifted, labels)
                    + divergence(anchor.clone(), &shifted) * (settings.kl_weight / 2.0);
                (leaves, anchor, loss * (self.share / settings.steps as f64))
            });
            let gradients = Phase::Backward.during(|| loss.backward());
            pull = anchor.grad(&gradients).into_iter().fold(pull, Tensor::add);
            for (shift, leaf) in shifts.iter_mut().zip(leaves) {
                if let Some(gradient) = leaf.grad(&gradients) {
                    let norm = gradient.clone().square().sum_dim(2).sum_dim(1).sqrt();
                    *shift = shift.clone() + gradient / norm.clamp_min(1e-8) * settings.step_size;
                }
            }
            add(GradientsParams::from_grads(gradients, &self.networks.0));
        }
        Ok(pull)
    }
}

/// What the task's loss is a function of.
fn logits<B: Backend>(prediction: &Prediction<B>) -> Tensor<B, 2> {
    prediction.log_odds.clone().unwrap_or_else(|| prediction.scores.clone())
}

/// The mean of `KL(p ‖ q) + KL(q ‖ p)`, which is `Σ (p − q)(a − b)` for the logits `a` and `b`.
fn divergence<B: Backend>(clean: Tensor<B, 2>, shifted: &Prediction<B>) -> Tensor<B, 1> {
    let (a, b) = (clean, logits(shifted));
    let gap = a.clone() - b.clone();
    match shifted.log_odds {
        Some(_) => ((sigmoid(a) - sigmoid(b)) * gap).mean(),
        None => ((softmax(a, 1) - softmax(b, 1)) * gap).sum_dim(1).mean(),
    }
}
