//! Starting the text side from a pretrained BERT.

use std::path::Path;

use burn::module::Param;
use burn::nn::Embedding;
use burn::prelude::*;
use vcr_data::batch::InputShape;

use super::{MAX_POSITIONS, Uniter, UniterConfig};
use crate::Result;
use crate::error::require;
use crate::layers::{BertConfig, TextEmbeddings, indices};

impl UniterConfig {
    /// Builds the model with the text embeddings, first layers and pooler of the BERT in `folder`.
    ///
    /// As in UNITER, the answer's and the rationale's types start as copies of type 0, and the
    /// added tokens start at random.
    pub fn init_from_bert<B: Backend>(
        &self,
        folder: &Path,
        shape: &InputShape,
        device: &B::Device,
    ) -> Result<Uniter<B>> {
        let (bert, weights) = BertConfig::read(folder)?;
        let remedy = |size| {
            format!(
                "must be {size} to start from this BERT; or set `text.pretrained_weights=false`"
            )
        };
        require(self.width == bert.hidden_size, "width", remedy(bert.hidden_size.to_string()))?;
        require(
            self.heads == bert.num_attention_heads,
            "heads",
            remedy(bert.num_attention_heads.to_string()),
        )?;
        require(
            self.inner_width == bert.intermediate_size,
            "inner_width",
            remedy(bert.intermediate_size.to_string()),
        )?;
        require(
            self.layers <= bert.num_hidden_layers,
            "layers",
            remedy(format!("at most {}", bert.num_hidden_layers)),
        )?;
        if bert.vocab_size > shape.token_ids
            || bert.max_position_embeddings > MAX_POSITIONS
            || bert.type_vocab_size != 2
        {
            return Err(weights.error(format!(
                "needs its own tokeniser, two token types and at most {MAX_POSITIONS} positions"
            )));
        }

        let mut model = self.init(shape, device)?;
        let known = weights.load("embeddings.", TextEmbeddings::new(&bert, device))?;
        let types =
            known.token_type_embeddings.weight.val().select(0, indices([0, 1, 0, 0], device));
        model.embeddings = TextEmbeddings {
            word_embeddings: with_first_rows(
                model.embeddings.word_embeddings,
                known.word_embeddings,
            ),
            position_embeddings: with_first_rows(
                model.embeddings.position_embeddings,
                known.position_embeddings,
            ),
            token_type_embeddings: table(types),
            norm: known.norm,
        };
        model.layers = weights.load("encoder.layer.", model.layers)?;
        // A checkpoint saved from a masked language model has no pooler.
        if weights.has("pooler.dense.weight") {
            model.pooler = weights.load("pooler.dense.", model.pooler)?;
        }
        Ok(model)
    }
}

fn with_first_rows<B: Backend>(whole: Embedding<B>, first: Embedding<B>) -> Embedding<B> {
    let [rows, width] = first.weight.dims();
    table(whole.weight.val().slice_assign([0..rows, 0..width], first.weight.val()))
}

fn table<B: Backend>(rows: Tensor<B, 2>) -> Embedding<B> {
    Embedding { weight: Param::from_tensor(rows.detach()) }
}
