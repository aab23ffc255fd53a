//! Everything that decides a run, as presets and `config.toml` spell it.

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

pub(crate) mod arguments;
mod inputs;
mod keys;
mod learning;
mod limits;
mod presets;
mod resolve;

pub use inputs::*;
pub(crate) use keys::{Binds, binds};
pub use learning::*;
pub use presets::preset_names;
pub(crate) use presets::preset_summaries;
pub(crate) use resolve::{FIT, leaves, plain, read_toml, whole_if_possible, without_folders};
use serde::{Deserialize, Serialize};
use vcr_models::ModelConfig;

/// The version of the run folder, whose `config.toml` these settings are.
pub(crate) const FORMAT_VERSION: u32 = 3;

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
    /// `[adversarial]`
    #[serde(default)]
    pub adversarial: AdversarialSettings,
    /// `[optimizer]`
    #[serde(default)]
    pub optimizer: OptimizerSettings,
    /// `[schedule]`
    #[serde(default)]
    pub schedule: ScheduleSettings,
}
