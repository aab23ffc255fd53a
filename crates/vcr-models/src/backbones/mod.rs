//! The built-in backbones. Nothing outside a backbone's folder asks which one it is.

pub mod r2c;
pub mod siglip;
pub mod tab_vcr;
pub mod uniter;
pub mod vanilla;
pub mod vl_bert;
pub mod vlm;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use vcr_data::batch::{InputShape, TaskInput};

use crate::encoders::SharedEncoder;
use crate::{Backbone, Error, Loaded, Needs, Prediction, Result};

/// Finds the folder of the BERT that a checkpoint's missing parts come from, if there is one.
type FindBert<'a> = &'a dyn Fn() -> Result<Option<PathBuf>>;

/// What a backbone's settings have beside `validate` and `init`.
trait BuiltIn {
    fn needs(&self) -> Needs;

    fn forget_model(&mut self) {}

    fn load_tower<B: Backend>(&self, folder: &Path, _: &B::Device) -> Result<SharedEncoder> {
        Err(Error::file(folder, "this backbone has no image tower"))
    }

    fn load_bert<B: Backend>(
        &self,
        folder: &Path,
        _: &InputShape,
        _: &B::Device,
    ) -> Result<Model<B>> {
        Err(Error::file(folder, "only a transformer can start from a BERT"))
    }

    fn load_checkpoint<B: Backend>(
        &self,
        file: &Path,
        _: FindBert,
        _: &InputShape,
        _: &B::Device,
    ) -> Result<(Model<B>, Loaded)> {
        Err(Error::file(file, "only a transformer can start from a checkpoint"))
    }
}

/// Makes [`ModelConfig`] and [`Model`] of a line per backbone. One with frozen weights is built `by`
/// a method that loads them, and may have had another name in stored runs.
macro_rules! backbones {
    (@init $config:ident, $frozen:ident, $shape:ident, $device:ident) => { $config.init($shape, $device) };
    (@init $config:ident, $frozen:ident, $shape:ident, $device:ident, $load:ident) => { $config.$load($frozen, $device) };
    ($($(#[$doc:meta])* $module:ident::{$name:ident, $config:ident} $(by $load:ident, stored as $stored:literal)?,)*) => {
        /// The settings of a built-in backbone.
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(tag = "kind", rename_all = "kebab-case")]
        pub enum ModelConfig {
            $($(#[$doc])* $(#[serde(alias = $stored)])? $name($module::$config),)*
        }

        impl ModelConfig {
            /// Names the first setting that is out of range.
            pub fn validate(&self) -> Result<()> {
                match self {
                    $(Self::$name(config) => config.validate(),)*
                }
            }


            /// Builds the backbone with random weights, around any frozen ones in the folder `frozen`.
            pub fn init<B: Backend>(
                &self,
                frozen: &Path,
                shape: &InputShape,
                device: &B::Device,
            ) -> Result<Model<B>> {
                match self {
                    $(Self::$name(config) => backbones!(@init config, frozen, shape, device $(, $load)?).map(Model::$name),)*
                }
            }

            /// What the backbone reads, and what it can do.
            pub fn needs(&self) -> Needs {
                match self {
                    $(Self::$name(config) => config.needs(),)*
                }
            }

            /// Loads the [tower](crate::Frozen::tower) of the frozen model in `folder`.
            pub fn load_tower<B: Backend>(&self, folder: &Path, device: &B::Device) -> Result<SharedEncoder> {
                match self {
                    $(Self::$name(config) => config.load_tower::<B>(folder, device),)*
                }
            }

            /// Forgets the settings that were chosen for one pretrained model, and mean nothing in another.
            pub fn forget_model(&mut self) {
                match self {
                    $(Self::$name(config) => config.forget_model(),)*
                }
            }

            /// Builds a transformer whose text side is the BERT in `folder`.
            pub fn init_from_bert<B: Backend>(
                &self,
                folder: &Path,
                shape: &InputShape,
                device: &B::Device,
            ) -> Result<Model<B>> {
                match self {
                    $(Self::$name(config) => config.load_bert(folder, shape, device),)*
                }
            }

            /// Builds a transformer from a checkpoint of its original implementation. Where that takes
            /// from BERT what the file lacks, this calls `find_bert` for the BERT's folder.
            pub fn init_from_checkpoint<B: Backend>(
                &self,
                file: &Path,
                find_bert: impl Fn() -> Result<Option<PathBuf>>,
                shape: &InputShape,
                device: &B::Device,
            ) -> Result<(Model<B>, Loaded)> {
                match self {
                    $(Self::$name(config) => config.load_checkpoint(file, &find_bert, shape, device),)*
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
            pub enum Model<B: Backend> {
                $($(#[$doc])* $name($module::$name<B>),)*
            }
        }

        impl<B: Backend> Backbone<B> for Model<B> {
            fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
                match self {
                    $(Self::$name(model) => model.forward(input),)*
                }
            }

            fn encode_images(&self, input: &TaskInput<B>) -> Option<BTreeMap<String, Tensor<B, 3>>> {
                match self {
                    $(Self::$name(model) => model.encode_images(input),)*
                }
            }

            fn calibrate(self, inputs: &mut dyn Iterator<Item = TaskInput<B>>) -> Self {
                match self {
                    $(Self::$name(model) => Self::$name(model.calibrate(inputs)),)*
                }
            }

            fn generate(&self, input: &TaskInput<B>, most_tokens: usize) -> Option<Vec<String>> {
                match self {
                    $(Self::$name(model) => model.generate(input, most_tokens),)*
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
    /// A small head on a frozen SigLIP.
    siglip::{Siglip, SiglipConfig},
    /// SmolVLM or Qwen3-VL, with LoRA adapters.
    vlm::{Vlm, VlmConfig} by load, stored as "smolvlm",
}
