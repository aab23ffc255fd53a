//! Networks for Visual Commonsense Reasoning, generic over Burn's backend.
//!
//! A [`Backbone`] scores one task's candidates and says which objects it looked at, and its
//! [`Needs`] say what it reads. [`Model`] lists the built-in ones, and [`encoders`] holds the frozen
//! networks that feed them.

mod backbone;
mod backbones;
mod decoder;
pub mod encoders;
mod error;
mod kernels;
mod layers;
mod needs;
mod tower;
mod weights;

pub use backbone::{Backbone, Prediction};
pub use backbones::{Model, ModelConfig, r2c, siglip, tab_vcr, uniter, vanilla, vl_bert, vlm};
pub use error::{Error, Result};
#[doc(hidden)]
pub use kernels::checks;
pub use kernels::{with_fixed_weights, with_gradient_checkpointing};
pub use layers::{Precision, masked_softmax};
pub use needs::{Frozen, Needs, Published};
pub use weights::{Loaded, weight_files, with_shared_weights};
