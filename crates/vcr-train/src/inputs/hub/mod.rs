//! Finding a pretrained model's files: in a folder, in the Hugging Face cache, or on the hub.
//!
//! The cache and the variables are the Python client's. `hf-hub` 0.4 fails on mirrors, and 1.0
//! brings an async runtime.

pub mod dataset;
mod download;
mod environment;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use download::Repository;

/// The files of a model that something reads.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub required: &'a [&'a str],
    pub optional: &'a [&'a str],
    /// Judges the folder before any weights are fetched.
    pub check: &'a dyn Fn(&Path) -> vcr_models::Result<()>,
}

impl<'a> Files<'a> {
    pub const fn of(required: &'a [&'a str]) -> Self {
        Self { required, optional: &[], check: &|_| Ok(()) }
    }

    /// The required files, with the weights' shards if `folder` has an index of them.
    pub fn names(&self, folder: &Path) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for &name in self.required {
            if name == "model.safetensors" {
                names.extend(vcr_models::weight_files(folder)?);
            } else if name == "preprocessor_config.json" {
                names.push(vcr_models::encoders::preprocessor_file(folder).into());
            } else {
                names.push(name.into());
            }
        }
        Ok(names)
    }

    /// Gets each required file into `folder`, the weights last.
    fn gather(&self, folder: &Path, get: impl Fn(&str) -> Result<()>) -> Result<()> {
        let names = self.names(folder)?;
        let (weights, others): (Vec<&str>, _) =
            names.iter().map(String::as_str).partition(|file| file.ends_with(".safetensors"));
        others.into_iter().try_for_each(&get)?;
        (self.check)(folder)?;
        ensure!(
            !self.required.contains(&"model.safetensors")
                || !folder.join("adapter_config.json").exists(),
            "{} has an adapter_config.json beside its weights, and such an adapter is not applied; merge it with PEFT's `merge_and_unload`, or move it away",
            folder.display()
        );
        weights.into_iter().try_for_each(get)
    }
}

/// The folder that holds `files` of the model `name`, and for a hub's model its commit. `name` is
/// a folder, `owner/model` or `owner/model@revision`, and `commit` overrides any revision.
pub fn locate(name: &str, commit: Option<&str>, files: Files) -> Result<(PathBuf, Option<String>)> {
    if Path::new(name).is_dir() {
        files.gather(name.as_ref(), |file| {
            let needed = files.required.join(", ");
            ensure!(
                Path::new(name).join(file).is_file(),
                "{name} has no {file}; a model's folder needs {needed}"
            );
            Ok(())
        })?;
        return Ok((name.into(), None));
    }
    let (model, revision) = name.split_once('@').unwrap_or((name, "main"));
    let revision = commit.unwrap_or(revision);
    ensure!(
        model.split('/').count() <= 2 && model.split('/').chain(revision.split('/')).all(is_word),
        "`{name}` is neither a folder nor a Hugging Face name"
    );
    let repository = Repository::model(model);
    let failure = |file: &str| {
        format!(
            "cannot get {file} of `{model}@{revision}`; check the name, or name a folder that holds the model"
        )
    };

    // As long as the cache knows a revision, the hub is not asked again.
    let known = commit.filter(|commit| is_hexadecimal(commit)).map(String::from);
    let known = known.or_else(|| repository.known_commit(revision));
    let commit = match &known {
        Some(commit) => commit.clone(),
        None => {
            let file = files.required.first().context("a model needs at least one file")?;
            repository.commit_of(revision, file).with_context(|| failure(file))?
        }
    };
    let folder = repository.snapshot(&commit);
    if !files.names(&folder)?.iter().all(|file| folder.join(file).exists()) {
        for file in files.optional {
            repository.fetch_if_present(&commit, file).with_context(|| failure(file))?;
        }
    }
    files.gather(&folder, |file| repository.fetch(&commit, file).with_context(|| failure(file)))?;
    if known.is_none() {
        repository.remember(revision, &commit)?;
    }
    Ok((folder, Some(commit)))
}

/// `path` as a name on the hub, if it reads `owner/name` and there is no folder `owner`.
pub fn name_in(path: &Path) -> Option<&str> {
    let (owner, _) = path.to_str()?.split_once('/')?;
    path.to_str().filter(|_| owner.starts_with(char::is_alphanumeric) && !Path::new(owner).exists())
}

/// Whether it can be a part of a name on the hub, and so cannot leave the cache's folder.
fn is_word(part: &str) -> bool {
    part.starts_with(char::is_alphanumeric)
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_hexadecimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
