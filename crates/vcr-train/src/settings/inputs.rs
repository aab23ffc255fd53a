//! What a model sees of the objects and of the text.

use serde::{Deserialize, Serialize};

section! {
    /// How regions become features.
    ObjectSettings {
        /// `pixels`, `boxes`, `none`, the Hugging Face name or folder of a ResNet, SigLIP, ViT or DINOv2,
        /// a checkpoint of VL-BERT, or `imported:NAME`.
        encoder: String = ObjectSettings::PIXELS.into(),
        /// How a ResNet describes a region.
        pooling: Pooling = Pooling::Box,
        /// Annotated objects beyond this many are left out.
        max_objects: usize = 100,
        /// The most imported detections that follow the annotated objects.
        detections: usize = 0,
        /// Ties words to detections, by TAB-VCR's imported matches.
        new_tags: bool = false,
    }
}

impl ObjectSettings {
    pub(crate) const PIXELS: &str = "pixels";
    pub(crate) const BOXES: &str = "boxes";
    pub(crate) const NONE: &str = "none";

    /// Whether the encoder needs no files.
    pub(crate) fn is_built_in(&self) -> bool {
        [Self::PIXELS, Self::BOXES, Self::NONE].contains(&self.encoder.as_str())
    }

    pub(crate) fn reads_outlines(&self) -> bool {
        self.pooling == Pooling::Mask && !self.is_built_in() && self.imported().is_none()
    }

    /// The name that the features were imported under.
    pub(crate) fn imported(&self) -> Option<&str> {
        self.encoder.strip_prefix(vcr_data::store::IMPORTED)
    }
}

/// How a ResNet describes a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pooling {
    /// R2C's way: the mean over its box.
    Box,
    /// VL-BERT's way: at twice the resolution, and within its outline.
    Mask,
}

section! {
    /// How words become a model's input.
    TextSettings {
        /// What the model reads.
        input: TextInput = TextInput::Learnt,
        /// The Hugging Face name or folder of a BERT, a SigLIP for sentences, or a SmolVLM or Qwen3-VL for chat; unused for learnt words.
        model: String = String::new(),
        /// Starts the transformer's text side from that BERT.
        pretrained_weights: bool = false,
        /// Keeps frozen word features, or a language model's image tokens, on disk; otherwise they are computed for each batch.
        store_features: bool = true,
        /// The name of imported word features, to read in place of that BERT's.
        imported: String = String::new(),
        /// A longer candidate loses word pieces from its longer side.
        max_pieces: usize = 128,
    }
}

impl TextSettings {
    pub(crate) fn imported(&self) -> Option<&str> {
        (!self.imported.is_empty()).then_some(&self.imported)
    }
}

/// What a model reads of the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TextInput {
    /// Ids in a vocabulary of the training split's words.
    Learnt,
    /// Ids of a BERT's word pieces.
    Pieces,
    /// A frozen BERT's features of each word.
    Features,
    /// A frozen SigLIP's vector of each sentence.
    Sentences,
    /// A conversation with a language model, which also sees the image.
    Chat,
}
