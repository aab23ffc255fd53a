//! What UNITER needs, and how it starts from a BERT or from one of UNITER's or VILLA's checkpoints.

use std::path::Path;

use burn::prelude::*;
use vcr_data::batch::InputShape;

use super::{Uniter, UniterConfig};
use crate::backbones::{BuiltIn, FindBert};
use crate::layers::{select_rows, with_first_rows};
use crate::weights::Naming;
use crate::weights::Weights;
use crate::{Loaded, Model, Needs, Published, Result};

/// The answer's and the rationale's types start as copies of type 0.
const GROWN_TYPES: [usize; 4] = [0, 1, 0, 0];
const PERSON_TOKENS: usize = 81;
const WORDS: &str = "uniter.embeddings.word_embeddings.weight";
const TYPES: &str = "uniter.embeddings.token_type_embeddings.weight";

const NAMING: Naming = Naming {
    family: "UNITER or VILLA",
    prefixes: &[
        ("layers.", "uniter.encoder.layer."),
        ("pooler.", "uniter.pooler.dense."),
        ("head_hidden.", "vcr_output.0."),
        ("head_norm.", "vcr_output.2."),
        ("head_output.", "vcr_output.3."),
        ("", "uniter."),
    ],
};

impl BuiltIn for UniterConfig {
    fn needs(&self) -> Needs {
        Needs {
            reads_word_features: false,
            has_shifts: true,
            published: Some(Published::ImportedFeatures),
            ..Needs::default()
        }
    }

    /// Builds the model with the text embeddings, first layers and pooler of the BERT in `folder`.
    ///
    /// As in UNITER, the answer's and the rationale's types start as copies of type 0, and the
    /// added tokens start at random.
    fn load_bert<B: Backend>(
        &self,
        folder: &Path,
        shape: &InputShape,
        device: &B::Device,
    ) -> Result<Model<B>> {
        let model = self.init(shape, device)?;
        let own = (model.embeddings, model.layers, model.pooler);
        let (embeddings, layers, pooler) =
            self.as_bert(shape.token_ids).load_text_side(folder, own, &GROWN_TYPES, device)?;
        Ok(Model::Uniter(Uniter { embeddings, layers, pooler, ..model }))
    }

    /// Builds the model from a `.pt` file: pre-trained, second-stage or fine-tuned. Tables that
    /// VCR has not grown yet grow as in `load_bert`.
    fn load_checkpoint<B: Backend>(
        &self,
        file: &Path,
        _: FindBert,
        shape: &InputShape,
        device: &B::Device,
    ) -> Result<(Model<B>, Loaded)> {
        let mut weights = Weights::read_pytorch(file)?;
        // VILLA's code does the same on every load.
        weights.rename("bert.", "uniter.");
        NAMING.check_sizes(&weights, &self.as_bert(shape.token_ids))?;
        let (model, mut notes) = (self.init(shape, device)?, Vec::new());
        if weights.shape(TYPES) == Some(&[2, self.width]) {
            let types: Tensor<B, 2> = weights.tensor(TYPES, device)?;
            weights.insert(TYPES, select_rows(types, GROWN_TYPES));
            notes.push(format!("`{TYPES}` has grown by two copies of its first row"));
        }
        if weights.shape(WORDS)
            == Some(&[shape.token_ids.saturating_sub(PERSON_TOKENS), self.width])
        {
            let random = model.embeddings.word_embeddings.weight.val();
            weights.insert(WORDS, with_first_rows(random, weights.tensor(WORDS, device)?));
            notes.push(format!("`{WORDS}` has grown by {PERSON_TOKENS} random rows"));
        }
        if self.tag_grounding || self.mark_regions {
            notes.push("the published checkpoints know no tag grounding; the preset `paper-uniter` has none".into());
        }
        let (model, loaded) = NAMING.load(weights, model, notes)?;
        Ok((Model::Uniter(model), loaded))
    }
}
