//! Finding a pretrained model's files: in a folder, in the Hugging Face cache, or on the hub.
//!
//! The cache and the variables are the Python client's. `hf-hub` 0.4 fails on mirrors, and 1.0
//! brings an async runtime.

mod download;
mod environment;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vcr_data::files::write_atomically;

use download::Repository;
use environment::Environment;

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
    let is_word = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(
        model.split('/').count() <= 2 && model.split('/').chain(revision.split('/')).all(is_word),
        "`{name}` is neither a folder nor a Hugging Face name"
    );
    let repository = Repository::new(model, Environment::read());
    let failure = |file: &str| {
        format!(
            "cannot get {file} of `{model}@{revision}`; check the name, or name a folder that holds the model"
        )
    };

    // As long as the cache knows a revision, the hub is not asked again.
    let reference = repository.folder().join("refs").join(revision);
    let is_commit = commit.is_some() || (revision.len() == 40 && is_hexadecimal(revision));
    let known =
        if is_commit { Some(revision.into()) } else { std::fs::read_to_string(&reference).ok() };
    let known =
        known.map(|commit| commit.trim().to_owned()).filter(|commit| is_hexadecimal(commit));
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
        write_atomically(&reference, |file| file.write_all(commit.as_bytes()))?;
    }
    Ok((folder, Some(commit)))
}

fn is_hexadecimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
