//! The list of built-in backbones.

use burn::prelude::*;
use vcr_data::batch::{InputShape, TaskInput};

use crate::uniter::{Uniter, UniterConfig};
use crate::vanilla::{Vanilla, VanillaConfig};
use crate::{Backbone, Prediction, Result};

/// The settings of a built-in backbone.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ModelConfig {
    /// A BiLSTM with re-attention.
    Vanilla(VanillaConfig),
    /// A single-stream transformer.
    Uniter(UniterConfig),
}

impl ModelConfig {
    /// Names the first setting that is out of range.
    pub fn validate(&self) -> Result<()> {
        match self {
            Self::Vanilla(config) => config.validate(),
            Self::Uniter(config) => config.validate(),
        }
    }

    /// Builds the backbone with random weights.
    pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<Model<B>> {
        Ok(match self {
            Self::Vanilla(config) => Model::Vanilla(config.init(shape, device)?),
            Self::Uniter(config) => Model::Uniter(config.init(shape, device)?),
        })
    }
}

pub use module::Model;

// Burn's derive adds an undocumented record enum with variants as large as these.
#[allow(missing_docs, clippy::large_enum_variant)]
mod module {
    use super::*;

    /// Any built-in backbone.
    #[derive(Module, Debug)]
    #[non_exhaustive]
    pub enum Model<B: Backend> {
        /// A BiLSTM with re-attention.
        Vanilla(Vanilla<B>),
        /// A single-stream transformer.
        Uniter(Uniter<B>),
    }
}

impl<B: Backend> Backbone<B> for Model<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        match self {
            Self::Vanilla(model) => model.forward(input),
            Self::Uniter(model) => model.forward(input),
        }
    }
}
