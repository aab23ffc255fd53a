//! Networks for Visual Commonsense Reasoning, generic over Burn's backend.
//!
//! A [`Backbone`] scores one task's candidates and says which objects it looked at. [`Model`]
//! lists the built-in ones, and [`encoders`] holds the frozen networks that feed them.

mod backbone;
pub mod encoders;
mod error;
mod kernels;
mod layers;
mod model;
mod published;
pub mod r2c;
pub mod tab_vcr;
pub mod uniter;
pub mod vanilla;
pub mod vl_bert;
mod weights;

pub use backbone::{Backbone, Prediction};
pub use error::{Error, Result};
pub use kernels::with_fixed_weights;
pub use layers::{Precision, masked_softmax};
pub use model::{Model, ModelConfig};
pub use published::Loaded;
