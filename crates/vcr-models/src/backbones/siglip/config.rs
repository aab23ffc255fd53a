//! The settings of a SigLIP head, and building one.

use burn::module::Param;
use burn::nn::{DropoutConfig, Initializer, LinearConfig};
use burn::prelude::*;
use vcr_data::batch::InputShape;

use super::cues::OBJECT_CUES;
use super::{SENTENCES, Siglip, gated, ungated};
use crate::error::{require, require_dropout, require_size};
use crate::{Needs, Result};

/// The settings of a [`Siglip`] head.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SiglipConfig {
    /// The width that SigLIP's vectors are projected to.
    pub width: usize,
    /// Dropout on SigLIP's vectors before they are projected.
    pub dropout: f64,
    /// Multiplies the cues, so that their few weights learn faster than the network's many.
    pub cue_gain: f64,
    /// Whether a response decides what it means that the query fits the picture. Runs of format 2
    /// were trained without.
    pub gated: bool,
}

impl Default for SiglipConfig {
    fn default() -> Self {
        Self { width: 256, dropout: 0.3, cue_gain: 100.0, gated: false }
    }
}

impl crate::backbones::BuiltIn for SiglipConfig {
    fn needs(&self) -> Needs {
        Needs {
            reads_text: true,
            reads_word_features: false,
            reads_sentences: true,
            is_zero_shot: true,
            ..Needs::default()
        }
    }
}

impl SiglipConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        require_size("width", self.width)?;
        require(
            self.cue_gain.is_finite() && self.cue_gain >= 0.0,
            "cue_gain",
            "must be 0 or more",
        )?;
        require_dropout("dropout", self.dropout)
    }

    /// Builds the head, whose scores are the zero-shot ones whatever its random weights.
    pub fn init<B: Backend>(&self, shape: &InputShape, device: &B::Device) -> Result<Siglip<B>> {
        self.validate()?;
        require(shape.sentence_width.is_some(), "kind", "needs `text.input` to be \"sentences\"")?;
        let (vectors, width) = (shape.sentence_width.unwrap_or_default(), self.width);
        let random = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        let zeros = |inputs, outputs| {
            LinearConfig::new(inputs, outputs)
                .with_bias(false)
                .with_initializer(Initializer::Zeros)
                .init(device)
        };
        let statistic =
            |width| Param::from_tensor(Tensor::zeros([1, width], device)).set_require_grad(false);
        let (joined, cues) = if self.gated { (2, gated::CUES) } else { (3, ungated::CUES) };
        Ok(Siglip {
            // Without a bias, a model that sees no image starts with equal scores.
            adapter: (shape.object_width != vectors).then(|| {
                LinearConfig::new(shape.object_width, vectors).with_bias(false).init(device)
            }),
            typical_image: statistic(shape.object_width),
            dropout: DropoutConfig::new(self.dropout).init(),
            response: random(vectors, width),
            query: random(2 * vectors, width),
            object: random(vectors, width),
            matcher: zeros(2 * width, width),
            object_cues: zeros(SENTENCES + OBJECT_CUES, 1),
            hidden: random(joined * width, width),
            output: zeros(width, 1),
            cues: zeros(cues, 1),
            gates: self.gated.then(|| gated::Gates {
                linear: zeros(width, 2 * SENTENCES),
                typical_sentence: statistic(vectors),
            }),
            cue_gain: self.cue_gain,
        })
    }
}
