//! Fitting the model and its micro-batches into a device's memory.

use anyhow::{Context, Result, bail};
use burn::module::{AutodiffModule, ModuleVisitor, Param};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use indicatif::DecimalBytes;
use vcr_data::batch::Batch;
use vcr_models::{Backbone, with_fixed_weights, with_gradient_checkpointing};

use super::parameters::Flat;
use super::replicas::Phase;
use super::update::Trainer;
use crate::Settings;
use crate::backend::faults::{self, is_out_of_memory};
use crate::backend::{Host, card, is_cpu};
use crate::inputs::DataLoader;
use crate::run::{Hyperparameters, Networks};
use crate::settings::{Checkpointing, TextInput};

/// The share of the room that a pass may plan with. The rest is for the backward pass's own tensors.
const USABLE: f64 = 0.8;
/// A block that is computed again adds its inner states to what the forward pass has kept.
const WITH_REPLAY: f64 = 1.5;
/// A gradient, its sum over the passes, and two moments.
const BYTES_PER_PARAMETER: f64 = 16.0;
const QUESTIONS_MEASURED: usize = 4;
/// Without gradient checkpointing, a decoder holds at least this many times as much.
const CHECKPOINTING_SAVES: usize = 4;
/// Beyond this many parameters, a CPU is slow.
const FULL_SIZE: u64 = 5_000_000;

/// Notes the model's size, and refuses one that the host cannot hold. Burn makes weights only when
/// they are first used, so this comes in time.
pub fn check_model_size<B: Backend, M: Module<B>>(
    networks: &Networks<M>,
    settings: &Settings,
) -> Result<()> {
    struct Counter(u64);
    impl<B: Backend> ModuleVisitor<B> for Counter {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
            self.0 += param.lazy_shape().num_elements() as u64;
        }
    }
    let mut counter = Counter(0);
    networks.list.visit(&mut counter);
    let (parameters, millions) = (counter.0, counter.0 as f64 / 1e6);
    let is_adapted = settings.text.input == TextInput::Chat;
    note!(
        "model: {millions:.2} M parameters{}",
        if is_adapted { " beside the frozen ones" } else { "" }
    );
    if !is_cpu::<B>() {
        return Ok(());
    }
    // Each weight with its gradient and two moments, unless it is not trained.
    let is_all_trained = settings.train.epochs > 0 && !networks.has_frozen();
    let needed = parameters * if is_all_trained { 16 } else { 4 };
    if let Some(limit) = crate::process::memory_limit().filter(|&limit| needed > limit) {
        bail!(
            "a model of {millions:.0} M parameters needs {} of memory or more, and this process can have {}; lower `model.width` or the other sizes in `[model]`",
            DecimalBytes(needed),
            DecimalBytes(limit)
        );
    }
    if (parameters > FULL_SIZE || is_adapted) && !crate::backend::HAS_GPU {
        note!(
            "note: this build computes on the CPU only, which is slow for a model of this size. \
             For a GPU, build with `--features cuda` (NVIDIA) or `--features wgpu` (any)."
        );
    }
    Ok(())
}

/// Sizes the micro-batches for a GPU, by the memory that a few questions' forward pass holds.
pub fn fit_micro_batches<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>>(
    trainer: &mut Trainer<B, M>,
    train: &DataLoader,
    settings: &Settings,
) -> Result<()> {
    if is_cpu::<B>() || !settings.fits_micro_batch() || card::memory(trainer.device()).is_none() {
        return Ok(());
    }
    let may_checkpoint = settings.train.gradient_checkpointing == Checkpointing::Auto
        && settings.text.input == TextInput::Chat;
    // Measuring without checkpointing could fill a small card, so it is done only where it may fit.
    trainer.is_checkpointing |= may_checkpoint;
    let mut fit = measure(trainer, train, settings)?;
    if may_checkpoint && fit.is_some_and(|fit| CHECKPOINTING_SAVES * fit.update <= fit.tokens) {
        trainer.is_checkpointing = false;
        let plain = measure(trainer, train, settings)?.filter(|fit| fit.update <= fit.tokens);
        (trainer.is_checkpointing, fit) = (plain.is_none(), plain.or(fit));
    }
    if may_checkpoint && trainer.is_checkpointing {
        note!("an update does not fit in one pass, so gradient checkpointing is on");
    }
    let Some(Fit { tokens, free, .. }) = fit else { return Ok(()) };
    let tokens = train.planner.fit(tokens);
    note!(
        "micro-batches of up to {tokens} tokens fit the {:.1} GiB that are free; `train.micro_tokens` overrides that",
        free as f64 / f64::from(1 << 30)
    );
    Ok(())
}

#[derive(Clone, Copy)]
struct Fit {
    /// The most that a pass can have.
    tokens: usize,
    /// The tokens of a device's share of an update.
    update: usize,
    /// In bytes.
    free: u64,
}

/// `None` if the device does not tell, or cannot hold even the measurement.
fn measure<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>>(
    trainer: &mut Trainer<B, M>,
    train: &DataLoader,
    settings: &Settings,
) -> Result<Option<Fit>> {
    let sample = train.planner.sample(QUESTIONS_MEASURED);
    let held = match bytes_held(trainer, train.host_batch(&sample)?, settings) {
        Err(error) if is_out_of_memory(&error) => return trainer.replicas.recover().map(|()| None),
        held => held?,
    };
    let devices = trainer.replicas.devices.iter();
    let fullest = devices.filter_map(|device| card::memory(device)).min_by_key(|own| own.available);
    let Some((held, memory)) = held.zip(fullest) else { return Ok(None) };
    // An adversarial pass holds the clean one's graph beside its own.
    let graphs = if settings.adversarial.steps > 0 { 2.0 } else { 1.0 };
    let replay = if trainer.is_checkpointing { WITH_REPLAY } else { 1.0 };
    let per_token = graphs * replay * held as f64 / train.planner.tokens(&sample) as f64;
    let room =
        room_for_a_pass(memory) - BYTES_PER_PARAMETER * trainer.networks.list.num_params() as f64;
    let questions = settings.train.batch.div_ceil(trainer.replicas.devices.len());
    let update = train.planner.tokens(&sample) * questions / sample.len();
    Ok(Some(Fit { tokens: (room / per_token) as usize, update, free: memory.available }))
}

/// Small tensors cannot use the pool's largest page, so it is set aside. On a card that is mostly
/// full, half is set aside instead, since the passes are then too small to need that page.
fn room_for_a_pass(memory: card::Memory) -> f64 {
    USABLE * (memory.available - memory.page.min(memory.available / 2)) as f64
}

/// The bytes that a forward pass keeps on a GPU for its backward pass.
fn bytes_held<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>>(
    trainer: &mut Trainer<B, M>,
    batch: Batch<Host>,
    settings: &Settings,
) -> Result<Option<u64>> {
    let (device, statistics) = (trainer.device(), Flat::statistics(&trainer.networks.list));
    let forward = || {
        let batch = batch.clone().into_backend(device);
        let predictions = settings.train.precision.during(|| trainer.networks.forward(&batch));
        drop(batch);
        (predictions, card::memory(device).map(|memory| memory.in_use))
    };
    // The first pass also makes what all passes share, such as the weights in bf16.
    let passes = || Phase::Forward.during(|| with_fixed_weights(|| [forward(), forward()]));
    let held = faults::checked::<B, _>(device, || {
        let [(_, once), (_, twice)] = with_gradient_checkpointing(trainer.is_checkpointing, passes);
        Ok(twice.zip(once).map(|(twice, once)| twice.saturating_sub(once)))
    });
    trainer.undo(&statistics);
    held.inspect(|_| trainer.replicas.release())
}

/// If memory is going to run out, let it be now and not after hours.
pub fn try_largest_micro_batch<B: AutodiffBackend, M: Backbone<B> + AutodiffModule<B>>(
    trainer: &mut Trainer<B, M>,
    train: &DataLoader,
    settings: &Settings,
) -> Result<()> {
    let step = Hyperparameters { lambda: settings.align.lambda, ..Default::default() };
    let advice =
        if is_cpu::<B>() { "; if memory runs out, lower `train.micro_tokens`" } else { "" };
    loop {
        let longest =
            train.planner.worst_case(settings.train.batch, trainer.replicas.devices.len());
        note!("trying the largest micro-batch, {} questions{advice}", longest.len());
        match trainer.dry_run(train.host_batch(&longest)?, step) {
            Err(error) if is_out_of_memory(&error) => shrink(trainer, train, &[longest], error)?,
            outcome => return outcome,
        }
    }
}

/// Makes ready to try again, after the micro-batches `failed` have run out of memory.
pub fn shrink<B: AutodiffBackend, M>(
    trainer: &Trainer<B, M>,
    train: &DataLoader,
    failed: &[Vec<usize>],
    error: anyhow::Error,
) -> Result<()> {
    if train.has_fixed_passes {
        return Err(error.context("this backbone's batch norm makes its results depend on the micro-batch, so that is not lowered unasked; set a smaller `train.micro_batch`"));
    }
    train.planner.shrink(failed, error)?;
    trainer.replicas.recover().context("cannot go on with smaller micro-batches")
}
