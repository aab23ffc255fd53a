//! The list of built-in backbones.

use std::path::Path;

use burn::prelude::*;
use vcr_data::batch::{InputShape, TaskInput};

use crate::{Backbone, Error, Loaded, Prediction, Result};

/// Makes [`ModelConfig`] and [`Model`] of a line per backbone.
macro_rules! backbones {
    ($($(#[$doc:meta])* $module:ident::{$name:ident, $config:ident},)*) => {
        /// The settings of a built-in backbone.
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(tag = "kind", rename_all = "kebab-case")]
        #[non_exhaustive]
        pub enum ModelConfig {
            $($(#[$doc])* $name(crate::$module::$config),)*
        }

        impl ModelConfig {
            /// Names the first setting that is out of range.
            pub fn validate(&self) -> Result<()> {
                match self {
                    $(Self::$name(config) => config.validate(),)*
                }
            }

            /// Builds the backbone with random weights.
            pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<Model<B>> {
                match self {
                    $(Self::$name(config) => config.init(shape, device).map(Model::$name),)*
                }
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
                $($(#[$doc])* $name(crate::$module::$name<B>),)*
            }
        }

        impl<B: Backend> Backbone<B> for Model<B> {
            fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
                match self {
                    $(Self::$name(model) => model.forward(input),)*
                }
            }

            fn zero_shifts(&self, input: &TaskInput<B>) -> Vec<Tensor<B, 3>> {
                match self {
                    $(Self::$name(model) => model.zero_shifts(input),)*
                }
            }

            fn forward_shifted(&self, input: &TaskInput<B>, shifts: &[Tensor<B, 3>]) -> Prediction<B> {
                match self {
                    $(Self::$name(model) => model.forward_shifted(input, shifts),)*
                }
            }
        }
    };
}

backbones! {
    /// A BiLSTM with re-attention.
    vanilla::{Vanilla, VanillaConfig},
    /// UNITER, which is VILLA's network too.
    uniter::{Uniter, UniterConfig},
    /// VL-BERT.
    vl_bert::{VlBert, VlBertConfig},
    /// TAB-VCR, which has no attention.
    tab_vcr::{TabVcr, TabVcrConfig},
    /// R2C.
    r2c::{R2c, R2cConfig},
}

impl ModelConfig {
    /// Whether it reads word pieces, and can start from a BERT or a published checkpoint.
    pub fn is_transformer(&self) -> bool {
        matches!(self, Self::Uniter(_) | Self::VlBert(_))
    }

    /// Builds a transformer whose text side is the BERT in `folder`.
    pub fn init_from_bert<B: Backend>(
        &self,
        folder: &Path,
        shape: &InputShape,
        device: &B::Device,
    ) -> Result<Model<B>> {
        match self {
            Self::Uniter(config) => config.init_from_bert(folder, shape, device).map(Model::Uniter),
            Self::VlBert(config) => config.init_from_bert(folder, shape, device).map(Model::VlBert),
            _ => Err(Error::file(folder, "only a transformer can start from a BERT")),
        }
    }

    /// Builds a transformer from a checkpoint of its original implementation.
    pub fn init_from_checkpoint<B: Backend>(
        &self,
        file: &Path,
        shape: &InputShape,
        device: &B::Device,
    ) -> Result<(Model<B>, Loaded)> {
        match self {
            Self::Uniter(config) => (config.init_from_checkpoint(file, shape, device))
                .map(|(model, loaded)| (Model::Uniter(model), loaded)),
            Self::VlBert(config) => (config.init_from_checkpoint(file, shape, device))
                .map(|(model, loaded)| (Model::VlBert(model), loaded)),
            _ => Err(Error::file(file, "only a transformer can start from a checkpoint")),
        }
    }
}
