//! What VL-BERT needs, and how it starts from a BERT or from one of VL-BERT's checkpoints.

use std::path::Path;

use burn::prelude::*;
use vcr_data::batch::{InputShape, Units};

use super::sequences::TYPES;
use super::{VlBert, VlBertConfig};
use crate::backbones::{BuiltIn, FindBert};
use crate::encoders::CNN_PARTS;
use crate::layers::{BertConfig, MAX_POSITIONS, select_rows};
use crate::weights::Naming;
use crate::weights::Weights;
use crate::{Loaded, Model, Needs, Published, Result};

const TYPE_TABLE: &str = "vlbert.token_type_embeddings.weight";
/// Spelt as the checkpoints spell it.
const MATCHING_HEAD: &str = "vlbert.relationsip_head.caption_image_relationship.";

const NAMING: Naming = Naming {
    family: "VL-BERT",
    prefixes: &[
        ("obj_downsample.", "image_feature_extractor.obj_downsample.1."),
        ("object_embedding.", "object_linguistic_embeddings."),
        ("embeddings.norm.", "vlbert.embedding_LayerNorm."),
        ("embeddings.", "vlbert."),
        ("layers.", "vlbert.encoder.layer."),
        ("pooler.", "vlbert.pooler.dense."),
        ("output.", "final_mlp.1."),
        ("class_head.0.", "cnn_loss_reg.0.dense."),
        ("class_head.1.", "cnn_loss_reg.2."),
        ("", "vlbert."),
    ],
};

impl BuiltIn for VlBertConfig {
    fn needs(&self) -> Needs {
        Needs {
            units: Units::NamedPieces,
            reads_word_features: false,
            // The boxes and the end take a position each.
            max_pieces: MAX_POSITIONS - 1,
            published: Some(Published::OwnCnn),
            ..Needs::default()
        }
    }

    /// Builds the model with the text embeddings, first layers and pooler of the BERT in `folder`.
    fn load_bert<B: Backend>(
        &self,
        folder: &Path,
        shape: &InputShape,
        device: &B::Device,
    ) -> Result<Model<B>> {
        let model = self.init(shape, device)?;
        let own = (model.embeddings, model.layers, model.pooler);
        let (embeddings, layers, pooler) =
            self.as_bert(shape.token_ids).load_text_side(folder, own, &[0, 1], device)?;
        Ok(Model::VlBert(VlBert { embeddings, layers, pooler, ..model }))
    }

    /// The file's CNN is for [`MaskedEncoder`](crate::encoders::MaskedEncoder) to load.
    fn load_checkpoint<B: Backend>(
        &self,
        file: &Path,
        find_bert: FindBert,
        shape: &InputShape,
        device: &B::Device,
    ) -> Result<(Model<B>, Loaded)> {
        let mut weights = Weights::read_pytorch(file)?;
        let is_fine_tuned = weights.rename("vlbert._module.", "vlbert.");
        NAMING.check_sizes(&weights, &self.as_bert(shape.token_ids))?;
        CNN_PARTS.iter().for_each(|(prefix, _)| weights.discard(prefix));
        let mut notes = if is_fine_tuned {
            Vec::new()
        } else {
            self.adapt_pretrained::<B>(&mut weights, device)?
        };
        // The published pre-training has no pooler, and the original then keeps BERT's.
        if !weights.has("vlbert.pooler.dense.weight")
            && let Some(folder) = find_bert()?
        {
            let (_, bert) = BertConfig::read(&folder)?;
            if let Some(shape) =
                bert.shape("pooler.dense.bias").filter(|&shape| shape != [self.width])
            {
                return Err(bert.error(format!("has a pooler of {shape:?}, and the checkpoint needs [{}]; name a BERT of its size in `text.model`", self.width)));
            }
            weights.insert::<B, 2>(
                "vlbert.pooler.dense.weight",
                bert.tensor("pooler.dense.weight", device)?,
            );
            weights.insert::<B, 1>(
                "vlbert.pooler.dense.bias",
                bert.tensor("pooler.dense.bias", device)?,
            );
            notes.push("`vlbert.pooler` is BERT's".into());
        }
        let (model, loaded) = NAMING.load(weights, self.init(shape, device)?, notes)?;
        Ok((Model::VlBert(model), loaded))
    }
}

impl VlBertConfig {
    fn adapt_pretrained<B: Backend>(
        &self,
        weights: &mut Weights,
        device: &B::Device,
    ) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        if weights.rename("vlbert.mvrc_head.transform.", "cnn_loss_reg.0.") {
            notes.push("`vlbert.mvrc_head.transform` has become `cnn_loss_reg.0`".into());
        }
        // Pre-training has seen one sentence at a time.
        if weights.shape(TYPE_TABLE) == Some(&[TYPES, self.width]) {
            let types: Tensor<B, 2> = weights.tensor(TYPE_TABLE, device)?;
            weights.insert(TYPE_TABLE, select_rows(types, [0, 0, 2]));
            notes.push(format!("row 1 of `{TYPE_TABLE}` is now a copy of row 0"));
        }
        let [weight, bias] = ["weight", "bias"].map(|part| format!("{MATCHING_HEAD}{part}"));
        if weights.shape(&weight) == Some(&[2, self.width]) && weights.shape(&bias) == Some(&[2]) {
            weights
                .insert("final_mlp.1.weight", log_odds::<B, 2>(weights.tensor(&weight, device)?));
            weights.insert("final_mlp.1.bias", log_odds::<B, 1>(weights.tensor(&bias, device)?));
            weights.discard(MATCHING_HEAD);
            notes.push("`final_mlp.1` starts as the head that matched captions to images".into());
        }
        Ok(notes)
    }
}

fn log_odds<B: Backend, const D: usize>(two_classes: Tensor<B, D>) -> Tensor<B, D> {
    two_classes.clone().narrow(0, 1, 1) - two_classes.narrow(0, 0, 1)
}
