//! Finding a pretrained model's files: in a folder, in the Hugging Face cache, or on the hub.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressStyle};
use vcr_data::files::write_atomically;

/// The folder that holds `files` of the model `name`, which may itself be a folder.
pub fn locate(name: &str, files: &[&str]) -> Result<PathBuf> {
    if Path::new(name).is_dir() {
        for file in files {
            ensure!(
                Path::new(name).join(file).is_file(),
                "{name} has no {file}; a model's folder needs {}",
                files.join(", ")
            );
        }
        return Ok(name.into());
    }
    let is_word = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(
        name.split('/').count() <= 2 && name.split('/').all(is_word),
        "`{name}` is neither a folder nor a Hugging Face name"
    );

    let cache = std::env::var_os("HF_HUB_CACHE")
        .map_or_else(Cache::from_env, |path| Cache::new(path.into()));
    let mut folder = PathBuf::new();
    for file in files {
        folder = match cache.model(name.into()).get(file) {
            Some(path) => path,
            None => download(&cache, name, file)
                .with_context(|| format!("cannot get {file} of `{name}`; check the name, or name a folder that holds the model"))?,
        };
        folder.pop();
    }
    Ok(folder)
}

/// `hf-hub`'s light client expects the revision on a ranged GET, where mirrors leave it out. So
/// this asks with HEAD, as the Python client does, and files the download in the shared cache.
fn download(cache: &Cache, name: &str, file: &str) -> Result<PathBuf> {
    let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ensure!(
        !["1", "true", "yes", "on"].contains(&&*offline),
        "it is not in {}, and HF_HUB_OFFLINE is set",
        cache.path().display()
    );

    let endpoint = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let token = std::env::var("HF_TOKEN").ok().or_else(|| cache.token());
    let request = |method: &str, revision: &str, redirects: u32| {
        let agent = ureq::builder()
            .try_proxy_from_env(true)
            .redirects(redirects)
            .timeout_read(Duration::from_secs(300))
            .build();
        let request = agent.request(
            method,
            &format!("{}/{name}/resolve/{revision}/{file}", endpoint.trim_end_matches('/')),
        );
        anyhow::Ok(
            token
                .iter()
                .fold(request, |request, token| {
                    request.set("Authorization", &format!("Bearer {token}"))
                })
                .call()?,
        )
    };
    // A model's files must all come from one revision.
    let repository = cache.path().join(Repo::model(name.into()).folder_name());
    let revision = match std::fs::read_to_string(repository.join("refs/main")) {
        Ok(revision) => revision,
        Err(_) => request("HEAD", "main", 0)?.header("x-repo-commit").unwrap_or_default().into(),
    };
    ensure!(
        !revision.is_empty() && revision.chars().all(|c| c.is_ascii_hexdigit()),
        "the hub named no revision; give the name in full, as owner/model"
    );

    eprintln!("downloading {file} of {name}");
    let response = request("GET", &revision, 5)?;
    let size = response.header("content-length").and_then(|size| size.parse().ok());
    let style = ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
    )?;
    let mut body =
        ProgressBar::new(size.unwrap_or(0)).with_style(style).wrap_read(response.into_reader());
    let path = repository.join("snapshots").join(&revision).join(file);
    write_atomically(&path, |out| std::io::copy(&mut body, out).map(drop))?;
    cache.model(name.into()).create_ref(&revision)?;
    Ok(path)
}
