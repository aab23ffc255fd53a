//! VILLA's adversarial fine-tuning ([Gan et al., 2020](https://arxiv.org/abs/2006.06195)).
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

use super::objective::{Losses, task_loss};
use super::replicas::Phase;
use super::update::MicroBatch;
use crate::settings::AdversarialSettings;

/// Hands `add` the gradient in parts, and returns the clean pass's terms.
pub fn forward_and_backward<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>>(
    micro_batch: &MicroBatch<B, M>,
    settings: &AdversarialSettings,
    mut add: impl FnMut(GradientsParams),
) -> Result<Tensor<B, 1>> {
    let MicroBatch { networks, objective, batch, precision, lambda, weight } = micro_batch;
    // A backward pass uses up its graph. So the clean pass has a graph of its own, the others
    // see its output as a leaf, and their summed gradients go back through it at the end.
    let (forked, clean, Losses { others, terms, .. }) = Phase::Forward.during(|| {
        let forked = networks.with_list(networks.list.clone().fork(&batch.answers.device()));
        let predictions = precision.during(|| forked.forward(batch));
        let clean = Vec::from_iter(predictions.iter().map(logits));
        anyhow::Ok((forked, clean, objective.forward(predictions, batch, *lambda)?))
    })?;
    let mut at_logits = Vec::new();
    for (task, clean) in batch.tasks().map(|task| task.0).zip(&clean) {
        at_logits.push(attack(micro_batch, task, clean.clone().inner(), settings, &mut add)?);
    }
    let loss = Phase::Forward.during(|| {
        let tasks = clean.into_iter().zip(at_logits);
        let tasks = tasks.map(|(logits, gradient)| (logits * Tensor::from_inner(gradient)).sum());
        tasks.chain(others.into_iter().map(|loss| loss * *weight)).reduce(Tensor::add)
    });
    let loss = loss.expect("there is a task");
    add(GradientsParams::from_grads(Phase::Backward.during(|| loss.backward()), &forked.list));
    Ok(terms)
}

/// The shifted passes of one task. Returns their gradient at the `clean` logits.
fn attack<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>>(
    MicroBatch { networks, batch, precision, weight, .. }: &MicroBatch<B, M>,
    task: Task,
    clean: Tensor<B::InnerBackend, 2>,
    settings: &AdversarialSettings,
    add: &mut impl FnMut(GradientsParams),
) -> Result<Tensor<B::InnerBackend, 2>> {
    let (input, labels) = match task {
        Task::Answer => (&batch.answers, &batch.answer_labels),
        _ => (&batch.rationales, &batch.rationale_labels),
    };
    let network = networks.for_task(task);
    let mut shifts: Vec<_> = network.zero_shifts(input).into_iter().map(Tensor::inner).collect();
    ensure!(
        !shifts.is_empty(),
        "this backbone cannot be trained adversarially; set `adversarial.steps=0`"
    );
    let mut at_logits = clean.zeros_like();
    for steps_left in (0..settings.steps).rev() {
        let (leaves, anchor, loss) = Phase::Forward.during(|| {
            let leaf = |shift: &Tensor<_, 3>| {
                Tensor::from_inner(shift.clone()).set_require_grad(steps_left > 0)
            };
            let leaves: Vec<Tensor<B, 3>> = shifts.iter().map(leaf).collect();
            let anchor = Tensor::<B, 2>::from_inner(clean.clone()).require_grad();
            let shifted = precision.during(|| network.forward_shifted(input, &leaves));
            let loss = task_loss(&shifted, labels)
                + divergence(anchor.clone(), &shifted) * (settings.kl_weight / 2.0);
            (leaves, anchor, loss * (weight / settings.steps as f64))
        });
        let gradients = Phase::Backward.during(|| loss.backward());
        if let Some(gradient) = anchor.grad(&gradients) {
            at_logits = at_logits + gradient;
        }
        for (shift, leaf) in shifts.iter_mut().zip(leaves) {
            if let Some(gradient) = leaf.grad(&gradients) {
                let norm = gradient.clone().square().sum_dim(2).sum_dim(1).sqrt();
                *shift = shift.clone() + gradient / norm.clamp_min(1e-8) * settings.step_size;
            }
        }
        add(GradientsParams::from_grads(gradients, &networks.list));
    }
    Ok(at_logits)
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
        // Burn's softmax cannot detach the maximum of a graph's leaf, and that maximum's gradient is a
        // serial kernel on a GPU. Multiplying by 1 makes a tensor that it can detach.
        None => ((softmax(a * 1.0, 1) - softmax(b, 1)) * gap).sum_dim(1).mean(),
    }
}
