//! What a family says of its image tower.

use std::path::Path;

use crate::encoders::Preprocessor;
use crate::kernels::Gelu;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct TowerConfig {
    pub names: Names,
    pub width: usize,
    pub inner_width: usize,
    pub depth: usize,
    pub heads: usize,
    /// Pixels per side of a patch.
    pub patch: usize,
    /// Patches per side of a token.
    pub merged: usize,
    /// The frames that a tower for video embeds at once. A picture is all of them.
    pub frames: Option<usize>,
    /// Learnt positions per side of their square, which is stretched over each view.
    pub positions: usize,
    /// Present if attention also has rotary positions, down and across.
    pub rope_theta: Option<f32>,
    pub epsilon: f64,
    pub gelu: Gelu,
    /// The first gives the decoder's embeddings, and each other what is added after one of its layers.
    pub connectors: Vec<ConnectorConfig>,
    /// Of the decoder.
    pub token_width: usize,
    pub preprocessor: Preprocessor,
}

/// As in the checkpoint. The first three are under `prefix`, and the others under each block.
#[derive(Clone, Debug)]
pub struct Names {
    pub prefix: &'static str,
    pub patch_embed: &'static str,
    pub pos_embed: &'static str,
    pub blocks: &'static str,
    pub norm1: &'static str,
    pub attention: &'static str,
    /// Under `attention`: three layers, or one that joins them.
    pub qkv: &'static [&'static str],
    pub proj: &'static str,
    pub norm2: &'static str,
    /// Under `mlp`.
    pub mlp: [&'static str; 2],
}

/// A norm, and linear layers with GELU between them, which make a token of a square of patches.
#[derive(Clone, Debug)]
pub struct ConnectorConfig {
    /// The block whose output it reads.
    pub block: usize,
    pub norm: String,
    /// Whether the norm takes a token's patches together, and not one at a time.
    pub norms_tokens: bool,
    pub layers: Vec<String>,
    pub has_bias: bool,
}

impl TowerConfig {
    /// Refuses sizes that do not fit together. They are from the file `path`.
    pub fn checked(self, path: &Path) -> Result<Self> {
        let Self { width, inner_width, depth, heads, patch, merged, positions, .. } = self;
        let sizes =
            [width, inner_width, depth, heads, patch, merged, positions, self.frames.unwrap_or(1)];
        let parts = if self.rope_theta.is_some() { 4 } else { 1 };
        let fault = if !sizes.iter().all(|size| (1..=1 << 16).contains(size))
            || patch * merged > 512
        {
            "needs sizes from 1 to 65536, and tokens of at most 512 pixels a side"
        } else if !width.is_multiple_of(parts * heads) {
            "needs heads that divide `hidden_size`, into multiples of 4 if they have rotary positions"
        } else if self.connectors.iter().any(|own| own.block >= depth) {
            "takes features from a block that it lacks"
        } else {
            return Ok(self);
        };
        Err(Error::file(path, format!("`vision_config` {fault}")))
    }

    /// The values of a patch.
    pub fn patch_width(&self) -> usize {
        3 * self.patch.pow(2)
    }

    /// The values of a token, from all connectors.
    pub fn output_width(&self) -> usize {
        self.connectors.len() * self.token_width
    }
}
