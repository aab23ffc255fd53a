//! VL-BERT's settings.

use crate::Result;
use crate::error::{require, require_size};
use crate::layers::{BertConfig, Loss, Maps};

/// The settings of a [`VlBert`](super::VlBert). The default is the published base model.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VlBertConfig {
    /// The width of a token's state.
    pub width: usize,
    /// Transformer layers.
    pub layers: usize,
    /// Attention heads, which must divide the width.
    pub heads: usize,
    /// The width inside each feed-forward block.
    pub inner_width: usize,
    /// Dropout on the regions, embeddings, attention weights, each block's output and the head.
    pub dropout: f64,
    /// The standard deviation of the initial weights.
    pub init_std: f64,
    /// Sinusoids per coordinate of a box.
    pub frequencies: usize,
    /// The first gain of the visual vector in a word. At 0, a BERT starts undisturbed.
    pub text_gain: f64,
    /// The same in a box.
    pub object_gain: f64,
    /// Adds the embedding of each tag's words to its box.
    pub mark_regions: bool,
    /// How the scores are trained.
    pub loss: Loss,
    /// The weight of the loss on each box's class.
    pub class_loss: f64,
    /// Which attention maps to return.
    pub maps: Maps,
}

impl Default for VlBertConfig {
    fn default() -> Self {
        Self {
            width: 768,
            layers: 12,
            heads: 12,
            inner_width: 3072,
            dropout: 0.1,
            init_std: 0.02,
            frequencies: 256,
            text_gain: 0.0,
            object_gain: 0.0,
            mark_regions: false,
            loss: Loss::TwoClass,
            class_loss: 1.0,
            maps: Maps::Last,
        }
    }
}

impl VlBertConfig {
    pub(crate) fn validate(&self) -> Result<()> {
        self.as_bert(0).validate()?;
        require_size("frequencies", self.frequencies)?;
        let is_weight = |value: f64| value.is_finite() && value >= 0.0;
        require(is_weight(self.text_gain), "text_gain", "must be 0 or more")?;
        require(is_weight(self.object_gain), "object_gain", "must be 0 or more")?;
        require(is_weight(self.class_loss), "class_loss", "must be 0 or more")
    }

    pub(super) fn as_bert(&self, token_ids: usize) -> BertConfig {
        let sizes = [self.width, self.layers, self.heads, self.inner_width];
        BertConfig::new(sizes, [token_ids, super::sequences::TYPES], self.init_std, self.dropout)
    }
}
