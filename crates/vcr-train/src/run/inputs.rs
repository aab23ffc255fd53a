//! `inputs.json`: the one record of what a run was trained on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vcr_data::BoxOrigin;
use vcr_data::batch::InputShape;

use crate::inputs::{Artifacts, DataDigest, Dataset};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inputs {
    pub data: PathBuf,
    /// What `data` was unpacked from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub published: Option<Dataset>,
    pub features: PathBuf,
    pub train_fingerprint: String,
    pub val_fingerprint: String,
    /// Of both splits: see [`DataDigest::details`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<[String; 2]>,
    /// A digest of the rationales that were made for the training split from its explanations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_rationales: Option<String>,
    /// `None` where an older format has not said, and its dataset is gone.
    #[serde(default)]
    pub boxes: Option<BoxOrigin>,
    /// Whether the text that it was trained on tags any object.
    #[serde(default)]
    pub has_tags: bool,
    /// Whether the data was generated scenes.
    #[serde(default)]
    pub is_generated: bool,
    #[serde(flatten)]
    pub artifacts: Artifacts,
    pub shape: InputShape,
    /// Whether code outside our crates took the place of `[model]`.
    pub custom_backbone: bool,
    /// Whether it took the place of `align.similarity`.
    pub custom_similarity: bool,
    /// Whether the data had no rationales of its own, so that only Q→A was trained.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub answers_only: bool,
}

impl Inputs {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
        read().with_context(|| format!("{} cannot be read; restore it from a copy", path.display()))
    }

    pub fn to_json(&self) -> Result<String> {
        for path in [&self.data, &self.features] {
            ensure!(
                path.to_str().is_some(),
                "{} is not UTF-8, so a run cannot record it; rename it",
                path.display()
            );
        }
        Ok(serde_json::to_string_pretty(self)?)
    }

    fn digests(&self) -> [DataDigest; 2] {
        [0, 1].map(|split| DataDigest {
            fingerprint: [&self.train_fingerprint, &self.val_fingerprint][split].clone(),
            details: self.details.as_ref().map(|details| details[split].clone()),
        })
    }

    /// Refuses other digests of the train and the val split.
    pub fn check_data(&self, found: &[DataDigest; 2]) -> Result<()> {
        for ((name, own), found) in
            ["train split", "val split"].iter().zip(self.digests()).zip(found)
        {
            let details = own.details.as_ref().zip(found.details.as_ref());
            check_same(
                name,
                own.fingerprint == found.fingerprint
                    && details.is_none_or(|(own, found)| own == found),
            )?;
        }
        Ok(())
    }

    /// Refuses `other` unless it would train the same thing, wherever its files are.
    pub fn check_same(&self, other: &Self) -> Result<()> {
        self.check_data(&other.digests())?;
        let made = self.made_rationales.as_ref().zip(other.made_rationales.as_ref());
        check_same("choice of wrong rationales", made.is_none_or(|(own, other)| own == other))?;
        check_same("backbone", self.custom_backbone == other.custom_backbone)?;
        check_same("similarity", self.custom_similarity == other.custom_similarity)?;
        self.artifacts.check_same(&other.artifacts)
    }
}

fn check_same(what: &str, is_same: bool) -> Result<()> {
    ensure!(
        is_same,
        "the {what} is not the one that it was started with; restore that, or name a new folder"
    );
    Ok(())
}
