//! What a backbone says about itself before it is built.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use vcr_data::batch::Units;

use crate::encoders::{ImageEncoder, RegionEncoder, SharedEncoder};
use crate::layers::MAX_POSITIONS;

/// What a backbone reads, and what it can do. Training checks the settings against this, and
/// prepares the inputs that it names. The default takes any input that the settings describe.
#[derive(Clone)]
#[non_exhaustive]
pub struct Needs {
    /// How its word pieces spell a tag.
    pub units: Units,
    /// Whether it tokenises each candidate's [`text`](vcr_data::batch::Candidate::text) itself.
    pub reads_text: bool,
    /// Whether it can read a frozen BERT's word features in place of token ids.
    pub reads_word_features: bool,
    /// Whether it needs SigLIP's vector of each [sentence](vcr_data::batch::TaskInput::sentences).
    pub reads_sentences: bool,
    /// Whether its scores mean something before any training.
    pub is_zero_shot: bool,
    /// Whether it can [`generate`](crate::Backbone::generate) text.
    pub can_write: bool,
    /// The most word pieces that a candidate may have.
    pub max_pieces: usize,
    /// Whether it returns attention maps, without which it cannot be aligned.
    pub has_maps: bool,
    /// Whether it has [`zero_shifts`](crate::Backbone::zero_shifts), for adversarial training.
    pub has_shifts: bool,
    /// Whether what it learns depends on which questions share a pass, as with a batch norm.
    pub has_batch_norm: bool,
    /// Present if it can start from a BERT, or from a checkpoint of its original implementation.
    pub published: Option<Published>,
    /// Takes the place of `objects.encoder`, under a name.
    pub region_encoder: Option<(String, Arc<dyn RegionEncoder>)>,
    /// Each fills its name in [`image_inputs`](vcr_data::batch::TaskInput::image_inputs).
    pub image_inputs: Vec<(String, Arc<dyn ImageEncoder>)>,
    /// The same for those that are made for each batch, and never stored.
    pub pixels: Vec<(String, SharedEncoder)>,
    /// Its field that holds an image tower, which is trained at `optimizer.tower_learning_rate`.
    pub trained_tower: Option<String>,
    /// The weights that it loads and never trains.
    pub frozen: Option<Frozen>,
}

/// The region features that a backbone's published checkpoints were trained on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Published {
    /// Its authors' own, which have to be imported.
    ImportedFeatures,
    /// Those of a CNN in the checkpoint itself.
    OwnCnn,
}

/// Pretrained weights that training leaves alone. A checkpoint holds only their fingerprint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Frozen {
    /// A folder or a Hugging Face name; `None` for the one in the setting `text.model`.
    pub model: Option<String>,
    /// The files of it that the backbone reads.
    pub files: Vec<String>,
    /// Those that are fetched too, if the model has them.
    pub optional_files: &'static [&'static str],
    /// Judges the folder before any weights are fetched, and returns the further files that it reads.
    pub inspect: fn(&Path) -> crate::Result<Vec<PathBuf>>,
    /// Names how the files are used, and is part of their fingerprint.
    pub recipe: &'static str,
    /// The backbone's fields that hold them, such as `tower` or `layers.0`.
    pub modules: Vec<String>,
    /// The name of an image input: what the model's own tower computes or, if that is
    /// [trained](Needs::trained_tower), what it reads.
    pub tower: Option<&'static str>,
    /// What the settings change in that input, such as `-marks`. Each has a store of its own.
    pub tower_variant: String,
}

impl Frozen {
    pub(crate) fn of(files: &[&str]) -> Self {
        Self {
            model: None,
            files: files.iter().map(ToString::to_string).collect(),
            optional_files: &[],
            inspect: |_| Ok(Vec::new()),
            recipe: "frozen",
            modules: Vec::new(),
            tower: None,
            tower_variant: String::new(),
        }
    }
}

impl Default for Needs {
    fn default() -> Self {
        Self {
            units: Units::Pieces,
            reads_text: false,
            reads_word_features: true,
            reads_sentences: false,
            is_zero_shot: false,
            can_write: false,
            max_pieces: MAX_POSITIONS,
            has_maps: true,
            has_shifts: false,
            has_batch_norm: false,
            published: None,
            region_encoder: None,
            image_inputs: Vec::new(),
            pixels: Vec::new(),
            trained_tower: None,
            frozen: None,
        }
    }
}

impl Needs {
    /// Describes the regions with an encoder of your own. Its features are stored under `name` and
    /// its files' fingerprint, so change the name when you change what it computes.
    pub fn with_region_encoder(self, name: &str, encoder: impl RegionEncoder + 'static) -> Self {
        Self { region_encoder: Some((name.into(), Arc::new(encoder))), ..self }
    }

    /// Adds an input that is computed once for each image, and stored in the same way.
    pub fn with_image_input(mut self, name: &str, encoder: impl ImageEncoder + 'static) -> Self {
        self.image_inputs.push((name.into(), Arc::new(encoder)));
        self
    }

    /// Adds an input that worker threads make for each batch, ahead of its step: for a tower that is
    /// trained. Its values are rounded to f16, which holds bytes exactly.
    pub fn with_pixels(
        mut self,
        name: &str,
        cutter: impl ImageEncoder + Send + Sync + 'static,
    ) -> Self {
        self.pixels.push((name.into(), Arc::new(cutter)));
        self
    }

    /// Says that the backbone loads its fields `modules` from these `files` of `model`.
    pub fn with_frozen(self, model: &str, files: &[&str], modules: &[&str]) -> Self {
        let modules = modules.iter().map(ToString::to_string).collect();
        Self {
            frozen: Some(Frozen { model: Some(model.into()), modules, ..Frozen::of(files) }),
            ..self
        }
    }
}
