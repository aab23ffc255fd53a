//! How a model is trained.

use align_losses::Gain;
use serde::{Deserialize, Serialize};
use vcr_models::Precision;

section! {
    /// The alignment loss.
    AlignSettings {
        /// How two maps are compared.
        similarity: Align = Align::Rank,
        /// Its weight λ in the objective.
        lambda: f64 = 1.0,
        /// λ is 0 for this many epochs, so that each task first learns where to look.
        delay_epochs: f64 = 0.0,
        /// After that, λ rises from 0 over this many epochs.
        warmup_epochs: f64 = 0.0,
        /// The temperature τ.
        temperature: f64 = 0.1,
        /// How the correct choice is set against the wrong ones.
        criterion: Criterion = Criterion::CrossEntropy,
        /// The margin of that criterion.
        margin: f64 = 0.1,
        /// Align-Rank's steepness α.
        alpha: f64 = 10.0,
        /// Multiplies α by the number of objects.
        scale_alpha: bool = false,
        /// Align-Rank's gain.
        gain: Gain = Gain::Pow2,
        /// Whether attention on the whole image counts toward the similarity.
        whole_image: bool = true,
        /// A control: aligns each question's answers with another question's rationales.
        shuffle_partner: bool = false,
    }
}

/// A similarity of attention maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Align {
    /// No alignment: the baseline.
    None,
    /// Align-Dot.
    Dot,
    /// Align-Rank.
    Rank,
    /// The cosine.
    Cosine,
    /// Minus the Kullback–Leibler divergence.
    Kl,
    /// Minus the mean squared error.
    Mse,
    /// A control that aligns nothing: a penalty on each map's entropy.
    Entropy,
    /// A ceiling that aligns nothing: both correct choices are taught the evidence that the data names.
    Evidence,
}

impl Align {
    /// Whether it compares one task's maps with the other's.
    pub(crate) fn is_similarity(self) -> bool {
        !matches!(self, Self::None | Self::Entropy | Self::Evidence)
    }
}

/// How the alignment loss sets the correct choice against the wrong ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Criterion {
    /// A softmax over the choices.
    CrossEntropy,
    /// A hinge against each wrong choice.
    Margin,
}

section! {
    /// The training loop.
    TrainSettings {
        /// Decides the initial weights, the order of questions and dropout.
        seed: u64 = 0,
        /// What to start from: one of our runs, or a checkpoint of the original UNITER, VILLA or VL-BERT.
        init: String = String::new(),
        /// Passes over the training split; 0 only scores `init`.
        epochs: usize = 10,
        /// Stops after this many updates, if that is sooner; 0 for no limit.
        steps: usize = 0,
        /// Questions per update.
        batch: usize = 32,
        /// The most questions per forward pass; 0 for no limit.
        micro_batch: usize = 0,
        /// The most tokens and objects per forward pass, padding included; 0 for no limit.
        micro_tokens: usize = 0,
        /// On a GPU, its memory takes the place of the preset's `micro_tokens`.
        fit_micro_batch: bool = true,
        /// Whether a language model's states are computed again in the backward pass, and not kept.
        gradient_checkpointing: Checkpointing = Checkpointing::Auto,
        /// The numbers that training multiplies matrices in.
        precision: Precision = Precision::F32,
        /// In f16, what the loss is first multiplied by. Training then adapts it.
        loss_scale: f64 = 65_536.0,
        /// Whether several NVIDIA GPUs use NCCL where it is installed.
        nccl: bool = true,
        /// One network for both tasks, or one each.
        share_networks: bool = true,
        /// Stops after this many epochs without a better validation score; 0 never stops early.
        patience: usize = 0,
        /// Also saves a checkpoint every so many updates; 0 never does.
        checkpoint_steps: usize = 0,
        /// Also saves one this many minutes after the last; 0 never does.
        checkpoint_minutes: f64 = 20.0,
        /// Leaves out the questions whose record or image is wrong, and counts them.
        skip_invalid: bool = false,
        /// Chooses the checkpoint on this share of the training split, held out by clip, and not on val.
        holdout: f64 = 0.0,
        /// Makes rationales to choose from, for data that has only explanations. Every preset does.
        use_explanations: bool = false,
        /// The weight of a language model's loss for writing the correct rationale.
        writing_weight: f64 = 0.0,
    }
}

/// When to trade time for memory. It changes no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Checkpointing {
    /// On a GPU that cannot otherwise hold an update in one pass.
    Auto,
    /// On every device.
    Always,
    /// On none.
    Never,
}

section! {
    /// VILLA's adversarial training.
    AdversarialSettings {
        /// Shifted passes K per micro-batch; 0 turns it off.
        steps: usize = 0,
        /// The length η of each step of a shift.
        step_size: f64 = 0.01,
        /// The weight κ of the divergence from the clean pass.
        kl_weight: f64 = 1.5,
    }
}

section! {
    /// The optimiser.
    OptimizerSettings {
        /// Which one.
        kind: OptimizerKind = OptimizerKind::Adam,
        /// The peak learning rate.
        learning_rate: f64 = 1e-3,
        /// That of an image tower that is trained, and of its connector.
        tower_learning_rate: f64 = 2e-5,
        /// The decay of the gradient's mean, which is SGD's momentum.
        beta1: f64 = 0.9,
        /// The decay of its square's mean.
        beta2: f64 = 0.999,
        /// Keeps the divisor from 0.
        epsilon: f64 = 1e-8,
        /// Weight decay.
        weight_decay: f64 = 0.0,
        /// The most that the norm of the whole gradient may be; 0 for no clipping.
        clip_norm: f64 = 1.0,
    }
}

/// An optimiser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    /// Weight decay is added to every gradient.
    Adam,
    /// Weight decay is decoupled, and spares biases and norms.
    AdamW,
    /// Momentum, with weight decay added to every gradient.
    Sgd,
}

section! {
    /// The learning rate over time.
    ScheduleSettings {
        /// What follows the warm-up.
        kind: ScheduleKind = ScheduleKind::Constant,
        /// The rate rises from 0 over this many epochs.
        warmup_epochs: f64 = 0.0,
        /// And over this many updates more.
        warmup_steps: usize = 0,
        /// The epochs after which `milestones` cuts the rate.
        milestones: Vec<usize> = Vec::new(),
        /// Epochs without a better validation score that a plateau may last.
        patience: usize = 1,
        /// Epochs after a cut that do not count toward the next.
        cooldown: usize = 2,
        /// What a plateau or a milestone multiplies the rate by.
        factor: f64 = 0.5,
    }
}

/// What the learning rate does after its warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ScheduleKind {
    /// It stays.
    Constant,
    /// It is cut whenever the validation score stalls.
    Plateau,
    /// It falls to 0 at the last update.
    Linear,
    /// It is cut after fixed epochs.
    Milestones,
}
