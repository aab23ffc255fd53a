//! A dataset on the hub, at one commit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use vcr_data::files::write_atomically;

use super::download::Repository;
use super::environment::Environment;
use super::{is_hexadecimal, is_word};

/// Where we keep what we make of published files, by the convention of `huggingface_hub`.
pub fn assets_folder() -> PathBuf {
    Environment::read().assets.join("vcr-train")
}

/// What the hub says of a revision.
#[derive(Deserialize)]
struct Description {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
    size: Option<u64>,
}

pub struct HubDataset {
    /// `owner/name`
    repository: String,
    commit: String,
    /// The folder within it that `files` start from, with its `/`.
    prefix: String,
    /// Its whole name, with the commit.
    pub pinned: String,
    /// Each with its size, if the hub has told it.
    pub files: BTreeMap<String, Option<u64>>,
}

impl HubDataset {
    /// `name` is `owner/name`, then any folder or file in it, and then any `@revision`. As long as
    /// the cache knows the revision, the hub is not asked again.
    pub fn find(name: &str) -> Result<Self> {
        let (path, revision) = name.split_once('@').unwrap_or((name, "main"));
        let parts = Vec::from_iter(path.trim_end_matches('/').splitn(3, '/'));
        ensure!(
            parts.len() > 1 && parts[..2].iter().copied().chain(revision.split('/')).all(is_word),
            "it is no Hugging Face name"
        );
        let (repository, inner) = (parts[..2].join("/"), parts.get(2).copied().unwrap_or_default());
        let Description { sha, siblings } = describe(&Repository::dataset(&repository), revision)?;

        let is_file = siblings.iter().any(|file| file.rfilename == inner);
        let prefix = match inner.rsplit_once('/') {
            _ if !is_file && !inner.is_empty() => format!("{inner}/"),
            Some((folder, _)) => format!("{folder}/"),
            None => String::new(),
        };
        let mut files = BTreeMap::new();
        for Sibling { rfilename, size } in siblings {
            let stays_inside =
                !rfilename.split('/').any(|part| part.is_empty() || part.starts_with('.'))
                    && !rfilename.contains(['\\', ':']);
            if stays_inside && (!is_file || rfilename == inner) {
                files.extend(rfilename.strip_prefix(&prefix).map(|file| (file.into(), size)));
            }
        }
        Ok(Self {
            pinned: format!("{}@{sha}", parts.join("/")),
            repository,
            commit: sha,
            prefix,
            files,
        })
    }

    /// Where its files are, once they have been fetched.
    pub fn folder(&self) -> PathBuf {
        Repository::dataset(&self.repository).snapshot(&self.commit).join(&self.prefix)
    }

    /// Goes on where any earlier download broke off.
    pub fn fetch(&self, file: &str) -> Result<()> {
        let repository = Repository::dataset(&self.repository);
        (repository.fetch(&self.commit, &format!("{}{file}", self.prefix))).with_context(|| {
            format!("cannot get {file} of `{}`; the same command goes on with it", self.pinned)
        })?;
        let path = self.folder().join(file);
        let size = path.metadata()?.len();
        ensure!(
            self.files[file].is_none_or(|stated| stated == size),
            "{} has not the size that the hub states; delete it to have it downloaded again",
            path.display()
        );
        Ok(())
    }
}

fn describe(repository: &Repository, revision: &str) -> Result<Description> {
    let file = |commit: &str| assets_folder().join("listings").join(format!("{commit}.json"));
    let read = |path: &Path| serde_json::from_slice(&std::fs::read(path).ok()?).ok();
    let known = repository.known_commit(revision);
    if let Some(description) = known.as_ref().and_then(|commit| read(&file(commit))) {
        return Ok(description);
    }
    let json = repository.describe(known.as_deref().unwrap_or(revision))?;
    let description =
        serde_json::from_str(&json).ok().filter(|own: &Description| is_hexadecimal(&own.sha));
    let description = description.context("the hub named no revision; check HF_ENDPOINT")?;
    write_atomically(&file(&description.sha), |file| file.write_all(json.as_bytes()))?;
    if known.is_none() {
        repository.remember(revision, &description.sha)?;
    }
    Ok(description)
}
