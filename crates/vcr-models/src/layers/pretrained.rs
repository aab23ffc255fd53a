//! Starting a transformer's text side from a pretrained BERT.

use std::path::Path;

use burn::module::Param;
use burn::nn::{Embedding, Linear};
use burn::prelude::*;

use super::{BertConfig, MAX_POSITIONS, TextEmbeddings, TransformerLayer, select_rows};
use crate::Result;
use crate::error::require;

/// The parts of a model that a BERT has too.
pub type TextSide<B> = (TextEmbeddings<B>, Vec<TransformerLayer<B>>, Linear<B>);

impl BertConfig {
    /// Fills a text side of these sizes from the BERT in `folder`. Its first token types become
    /// BERT's `types`, and rows that BERT lacks stay as they are.
    pub fn load_text_side<B: Backend>(
        &self,
        folder: &Path,
        (own, layers, mut pooler): TextSide<B>,
        types: &[usize],
        device: &B::Device,
    ) -> Result<TextSide<B>> {
        let (bert, weights) = Self::read(folder)?;
        let remedy = "to start from this BERT; or set `text.pretrained_weights=false`";
        for (key, own, needed) in [
            ("width", self.hidden_size, bert.hidden_size),
            ("heads", self.num_attention_heads, bert.num_attention_heads),
            ("inner_width", self.intermediate_size, bert.intermediate_size),
        ] {
            require(own == needed, key, format!("must be {needed} {remedy}"))?;
        }
        let most = bert.num_hidden_layers;
        require(layers.len() <= most, "layers", format!("must be at most {most} {remedy}"))?;
        if bert.vocab_size > self.vocab_size
            || bert.max_position_embeddings > MAX_POSITIONS
            || bert.type_vocab_size != 2
        {
            return Err(weights.error(format!(
                "needs its own tokeniser, two token types and at most {MAX_POSITIONS} positions"
            )));
        }

        let known = weights.load("embeddings.", TextEmbeddings::new(&bert, device))?;
        let table = |whole: Embedding<B>, first| Embedding {
            weight: Param::from_tensor(with_first_rows(whole.weight.val(), first).detach()),
        };
        let embeddings = TextEmbeddings {
            word_embeddings: table(own.word_embeddings, known.word_embeddings.weight.val()),
            position_embeddings: table(
                own.position_embeddings,
                known.position_embeddings.weight.val(),
            ),
            token_type_embeddings: table(
                own.token_type_embeddings,
                select_rows(known.token_type_embeddings.weight.val(), types.iter().copied()),
            ),
            norm: known.norm,
        };
        // A checkpoint saved from a masked language model has no pooler.
        if weights.has("pooler.dense.weight") {
            pooler = weights.load("pooler.dense.", pooler)?;
        }
        let layer = |(index, layer)| weights.load(&format!("encoder.layer.{index}."), layer);
        let layers = layers.into_iter().enumerate().map(layer).collect::<Result<_>>()?;
        Ok((embeddings, layers, pooler))
    }
}

pub fn with_first_rows<B: Backend>(whole: Tensor<B, 2>, first: Tensor<B, 2>) -> Tensor<B, 2> {
    let [rows, width] = first.dims();
    whole.slice_assign([0..rows, 0..width], first)
}
