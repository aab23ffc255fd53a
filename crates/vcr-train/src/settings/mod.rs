//! Everything that decides a run, as presets and `config.toml` spell it.

mod limits;
mod resolve;

use align_losses::Gain;
pub(crate) use resolve::leaves;
pub use resolve::preset_names;
use serde::{Deserialize, Serialize};
use vcr_models::{ModelConfig, Precision};

/// The version of the run folder, whose `config.toml` these settings are.
pub(crate) const FORMAT_VERSION: u32 = 1;

/// Every setting of a run. Start from [`Settings::preset`] or [`Settings::read`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// The version of the run folder's format.
    pub format_version: u32,
    /// The preset that these settings started from.
    pub preset: String,
    /// `[objects]`
    #[serde(default)]
    pub objects: ObjectSettings,
    /// `[text]`
    #[serde(default)]
    pub text: TextSettings,
    /// `[model]`
    pub model: ModelConfig,
    /// `[align]`
    #[serde(default)]
    pub align: AlignSettings,
    /// `[train]`
    #[serde(default)]
    pub train: TrainSettings,
    /// `[optimizer]`
    #[serde(default)]
    pub optimizer: OptimizerSettings,
    /// `[schedule]`
    #[serde(default)]
    pub schedule: ScheduleSettings,
}

/// Declares a table of settings, each with its default beside it.
macro_rules! section {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    };
}

section! {
    /// How regions become features.
    ObjectSettings {
        /// `pixels`, or a ResNet's Hugging Face name or folder.
        encoder: String = ObjectSettings::PIXELS.into(),
        /// Annotated objects beyond this many are left out.
        max_objects: usize = 100,
    }
}

impl ObjectSettings {
    pub(crate) const PIXELS: &str = "pixels";
}

section! {
    /// How words become a model's input.
    TextSettings {
        /// What the model reads.
        input: TextInput = TextInput::Learnt,
        /// A BERT's Hugging Face name or folder; unused for learnt words.
        model: String = String::new(),
        /// Starts the transformer's text side from that BERT.
        pretrained_weights: bool = false,
        /// Keeps frozen word features on disk; otherwise they are computed for each batch.
        store_features: bool = true,
        /// A longer candidate loses word pieces from the front of its longer side.
        max_pieces: usize = 128,
    }
}

/// What a model reads of the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum TextInput {
    /// Ids in a vocabulary of the training split's words.
    Learnt,
    /// Ids of a BERT's word pieces.
    Pieces,
    /// A frozen BERT's features of each word.
    Features,
}

section! {
    /// The alignment loss.
    AlignSettings {
        /// How two maps are compared.
        similarity: Align = Align::Rank,
        /// Its weight λ in the objective.
        lambda: f64 = 1.0,
        /// λ rises from 0 over this many epochs.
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
    }
}

/// A similarity of attention maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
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
}

/// How the alignment loss sets the correct choice against the wrong ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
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
        /// Passes over the training split.
        epochs: usize = 10,
        /// Questions per update.
        batch: usize = 32,
        /// The most questions per forward pass; 0 for no limit.
        micro_batch: usize = 0,
        /// The most tokens and objects per forward pass, padding included; 0 for no limit.
        micro_tokens: usize = 0,
        /// The numbers that training multiplies matrices in.
        precision: Precision = Precision::F32,
        /// One network for both tasks, or one each.
        share_networks: bool = true,
        /// Stops after this many epochs without a better validation score; 0 never stops early.
        patience: usize = 0,
    }
}

section! {
    /// The optimiser.
    OptimizerSettings {
        /// Which one.
        kind: OptimizerKind = OptimizerKind::Adam,
        /// The peak learning rate.
        learning_rate: f64 = 1e-3,
        /// The decay of the gradient's mean.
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
#[non_exhaustive]
pub enum OptimizerKind {
    /// Weight decay is added to every gradient.
    Adam,
    /// Weight decay is decoupled, and spares biases and norms.
    AdamW,
}

section! {
    /// The learning rate over time.
    ScheduleSettings {
        /// What follows the warm-up.
        kind: ScheduleKind = ScheduleKind::Constant,
        /// The rate rises from 0 over this many epochs.
        warmup_epochs: f64 = 0.0,
        /// Epochs without a better validation score that a plateau may last.
        patience: usize = 1,
        /// Epochs after a cut that do not count toward the next.
        cooldown: usize = 2,
        /// What a plateau multiplies the rate by.
        factor: f64 = 0.5,
    }
}

/// What the learning rate does after its warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ScheduleKind {
    /// It stays.
    Constant,
    /// It is cut whenever the validation score stalls.
    Plateau,
    /// It falls to 0 at the end of the last epoch.
    Linear,
}
