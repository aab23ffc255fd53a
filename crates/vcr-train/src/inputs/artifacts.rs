//! The pretrained files that a run depends on: found and fingerprinted, but not yet loaded.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vcr_data::files::Fingerprint;
use vcr_data::store::IMPORTED;
use vcr_models::encoders::{
    ImageModel, check_bert_folder, check_bert_tokenizer, check_detector_folder,
    check_sentence_folder,
};
use vcr_models::{Frozen, Needs};

use super::hub::{self, Files};
use crate::Settings;
use crate::settings::{ObjectSettings, Pooling, TextInput};

const BERT: Files = Files {
    check: &check_bert_folder,
    ..Files::of(&["config.json", "tokenizer.json", "model.safetensors"])
};
const IMAGE_MODEL: Files = Files {
    required: &["model.safetensors"],
    optional: &["config.json", "preprocessor_config.json"],
    check: &|folder| ImageModel::of(folder).map(drop),
};
const WITH_PREPROCESSOR: Files =
    Files::of(&["config.json", "preprocessor_config.json", "model.safetensors"]);
const SENTENCE_MODEL: Files = Files {
    check: &check_sentence_folder,
    ..Files::of(&["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
};

pub fn find_detector(name: &str) -> Result<Artifact> {
    Artifacts::default().find_model(
        name,
        "detr 1",
        Files { check: &check_detector_folder, ..WITH_PREPROCESSOR },
    )
}

/// The folder of `name`, a local one or a model on the hub, with these files in it.
pub fn find_files(name: &str, required: &[&str], optional: &[&str]) -> Result<PathBuf> {
    Ok(hub::locate(name, None, Files { optional, ..Files::of(required) })?.0)
}

/// The `model_type` in a pretrained model's `config.json`.
pub fn model_type(name: &str) -> Result<String> {
    let file = find_files(name, &["config.json"], &[])?.join("config.json");
    Ok(vcr_models::encoders::read_json(&file)?["model_type"].as_str().unwrap_or_default().into())
}

/// One encoder, tokeniser or set of weights, exactly.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Artifact {
    pub name: String,
    /// The commit of a hub's model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    pub fingerprint: String,
    /// Its folder or file on this machine.
    #[serde(skip)]
    pub path: PathBuf,
    #[serde(skip)]
    pub role: Role,
}

/// What an encoder that has been found is to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    #[default]
    None,
    Regions,
    Words,
    Sentences,
    /// The image input of the backbone's frozen model.
    Tower,
    /// This one of the backbone's own image inputs.
    ImageInput(usize),
    /// This one of those that are made for each batch.
    Pixels(usize),
}

impl Artifact {
    /// `recipe` names how the files are used. Stored runs rely on it: an encoder that computes
    /// something else is a new recipe beside the old one.
    pub fn of_files(name: &str, recipe: &str, files: &[PathBuf]) -> Result<Self> {
        let mut digest = Fingerprint::default();
        digest.add(recipe);
        for file in files {
            digest.add_file(file)?;
        }
        let path = files.first().cloned().unwrap_or_default();
        Ok(Self {
            name: name.into(),
            revision: None,
            fingerprint: digest.hex(),
            path,
            role: Role::None,
        })
    }

    /// What names the stores of its features.
    pub fn store_fingerprint(&self) -> String {
        self.corrected_if(self.path.is_dir() && vcr_models::encoders::was_misread(&self.path))
    }

    /// Features that an earlier release computed wrongly must not be found, so they get another name.
    pub fn corrected_if(&self, was_misread: bool) -> String {
        format!("{}{}", self.fingerprint, if was_misread { "-2" } else { "" })
    }

    /// Its name without any `@revision`, if it is from the hub.
    pub fn hub_name(&self) -> Option<&str> {
        self.revision.as_ref()?;
        self.name.split('@').next()
    }

    /// An encoder of the user's own may not keep to the sizes that it has stated.
    pub fn check_sizes(
        &self,
        features: &[Vec<f32>],
        expected: impl Iterator<Item = usize>,
    ) -> Result<()> {
        ensure!(
            features.iter().map(Vec::len).eq(expected),
            "the encoder `{}` must return, for each image, the rows and the width that it states",
            self.name
        );
        Ok(())
    }

    fn imported(name: &str) -> Self {
        let name = format!("{IMPORTED}{name}");
        Self {
            fingerprint: name.clone(),
            name,
            revision: None,
            path: PathBuf::new(),
            role: Role::None,
        }
    }
}

/// All the files that a run depends on. A method that finds one takes it at the revision that `self` has recorded for its
/// name, if any.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Artifacts {
    /// Of the regions, then of any words, sentences or image tokens, then of the backbone's own inputs.
    pub encoders: Vec<Artifact>,
    /// The weights that the backbone never trains.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Artifact>,
    /// Where the run's own copy came from, unless it was learnt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<Artifact>,
    /// The initial weights, unless they were random.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Artifact>,
}

impl Artifacts {
    /// Finds what every use of a run needs: its encoders and its frozen weights.
    pub fn find(&self, Settings { objects, text, .. }: &Settings, needs: &Needs) -> Result<Self> {
        let own =
            |name: &str, files: Vec<_>| Artifact::of_files(name, &format!("own {name}"), &files);
        let regions = match &needs.region_encoder {
            Some((name, encoder)) => own(name, encoder.files())?,
            None => self.find_region_encoder(objects)?,
        };
        let frozen = needs
            .frozen
            .as_ref()
            .map(|frozen| self.find_frozen(frozen, &text.model))
            .transpose()?;
        if needs.reads_sentences && self.encoders.is_empty() && regions.path.is_dir() {
            self.check_is_one_model(&regions, &text.model)?;
        }
        let mut encoders = vec![(Role::Regions, regions)];
        if let Some(name) = text.imported() {
            encoders.push((Role::None, Artifact::imported(name)));
        } else if text.input == TextInput::Features {
            let recipe = format!("bert 1, {} pieces", text.max_pieces);
            encoders.push((Role::Words, self.find_model(&text.model, &recipe, BERT)?));
        } else if needs.reads_sentences {
            encoders.push((
                Role::Sentences,
                self.find_model(&text.model, "sentences 1", SENTENCE_MODEL)?,
            ));
        }
        if let Some(Frozen { tower: Some(name), tower_variant, .. }) = &needs.frozen
            && let Some(model) = frozen.clone().filter(|_| objects.encoder != ObjectSettings::NONE)
        {
            let fingerprint = format!("{}{tower_variant}", model.fingerprint);
            encoders.push((Role::Tower, Artifact { name: name.to_string(), fingerprint, ..model }));
        }
        for (index, (name, encoder)) in needs.image_inputs.iter().enumerate() {
            encoders.push((Role::ImageInput(index), own(name, encoder.files())?));
        }
        for (index, (name, cutter)) in needs.pixels.iter().enumerate() {
            encoders.push((Role::Pixels(index), own(name, cutter.files())?));
        }
        let encoders =
            encoders.into_iter().map(|(role, input)| Artifact { role, ..input }).collect();
        Ok(Self { encoders, frozen, ..Self::default() })
    }

    /// The vectors of one SigLIP's images mean nothing beside another's text.
    fn check_is_one_model(&self, images: &Artifact, text_model: &str) -> Result<()> {
        let (folder, _) = self.locate(text_model, SENTENCE_MODEL)?;
        let weights = |folder: &Path| {
            let files = Vec::from_iter(
                vcr_models::weight_files(folder)?.iter().map(|file| folder.join(file)),
            );
            anyhow::Ok(Artifact::of_files("", "", &files)?.fingerprint)
        };
        ensure!(
            folder == images.path || weights(&folder)? == weights(&images.path)?,
            "`objects.encoder` is {} and `text.model` is {text_model}, but both towers must be of one model; set them together with --model NAME",
            images.name
        );
        Ok(())
    }

    fn find_frozen(&self, frozen: &Frozen, text_model: &str) -> Result<Artifact> {
        let name = frozen.model.as_deref().unwrap_or(text_model);
        let required = Vec::from_iter(frozen.files.iter().map(String::as_str));
        let check = &|folder: &Path| (frozen.inspect)(folder).map(drop);
        let files = Files { required: &required, optional: frozen.optional_files, check };
        let (path, revision) = self.locate(name, files)?;
        let files = files.names(&path)?.into_iter().map(|file| path.join(file));
        let files = Vec::from_iter(files.chain((frozen.inspect)(&path)?));
        Ok(Artifact { path, revision, ..Artifact::of_files(name, frozen.recipe, &files)? })
    }

    pub fn find_bert(&self, name: &str) -> Result<Artifact> {
        self.find_model(name, "bert", BERT)
    }

    pub fn find_tokenizer(&self, name: &str) -> Result<Artifact> {
        let found = self.find_model(
            name,
            "tokenizer",
            Files { check: &check_bert_tokenizer, ..Files::of(&["tokenizer.json"]) },
        )?;
        Ok(Artifact { path: found.path.join("tokenizer.json"), ..found })
    }

    fn find_region_encoder(&self, objects: &ObjectSettings) -> Result<Artifact> {
        let name = objects.encoder.as_str();
        if let Some(name) = objects.imported() {
            return Ok(Artifact::imported(name));
        }
        if objects.is_built_in() {
            return Artifact::of_files(name, &format!("{name} 1"), &[]);
        }
        if Path::new(name).is_file() || name.ends_with(".model") {
            ensure!(
                objects.pooling == Pooling::Mask,
                "`objects.encoder` names a file, as only VL-BERT's CNN does; set `objects.pooling=mask`, or name a ResNet's folder"
            );
            return Artifact::of_files(name, "masked caffe 1", &[name.into()]);
        }
        let (folder, _) = self.locate(name, IMAGE_MODEL)?;
        match (ImageModel::of(&folder)?, objects.pooling) {
            (ImageModel::ResNet, Pooling::Box) => self.find_model(name, "resnet 1", IMAGE_MODEL),
            (ImageModel::ResNet, Pooling::Mask) => self.find_model(name, "masked 1", IMAGE_MODEL),
            (_, Pooling::Box) => self.find_model(name, "transformer 1", WITH_PREPROCESSOR),
            (_, Pooling::Mask) => {
                bail!("{name} is no ResNet, and pools by box only; set `objects.pooling=box`")
            }
        }
    }

    fn find_model(&self, name: &str, recipe: &str, files: Files) -> Result<Artifact> {
        let (path, revision) = self.locate(name, files)?;
        let files: Vec<_> = files.names(&path)?.iter().map(|file| path.join(file)).collect();
        Ok(Artifact { path, revision, ..Artifact::of_files(name, recipe, &files)? })
    }

    fn locate(&self, name: &str, files: Files) -> Result<(PathBuf, Option<String>)> {
        let recorded = self
            .encoders
            .iter()
            .chain([&self.frozen, &self.tokenizer, &self.start].into_iter().flatten());
        let pinned =
            recorded.filter(|input| input.name == name).find_map(|input| input.revision.as_deref());
        hub::locate(name, pinned, files)
    }

    /// The folder of any frozen weights.
    pub fn frozen_folder(&self) -> &Path {
        self.frozen.as_ref().map_or(Path::new(""), |frozen| &frozen.path)
    }

    /// Refuses `found` unless it is what these were. A tokeniser or a start that either side has
    /// not recorded is not compared.
    pub fn check_same(&self, found: &Self) -> Result<()> {
        ensure!(
            (self.encoders.len(), self.frozen.is_some())
                == (found.encoders.len(), found.frozen.is_some()),
            "`text.input`, or what the backbone needs, is not what this run was trained with"
        );
        let encoders =
            self.encoders.iter().zip(&found.encoders).map(|pair| ("encoder", Some(pair)));
        let others = [
            ("set of frozen weights", self.frozen.as_ref().zip(found.frozen.as_ref())),
            ("tokeniser", self.tokenizer.as_ref().zip(found.tokenizer.as_ref())),
            ("start", self.start.as_ref().zip(found.start.as_ref())),
        ];
        for (kind, pair) in encoders.chain(others) {
            let Some((was, now)) = pair else { continue };
            ensure!(
                was.fingerprint == now.fingerprint,
                "this run was trained with {} ({}), and {} ({}) is another {kind}; restore the original",
                was.name,
                was.fingerprint,
                now.name,
                now.fingerprint
            );
        }
        Ok(())
    }
}
