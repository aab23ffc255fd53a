//! Downloading into the cache: once for all processes, and going on where an attempt broke off.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use ureq::{ErrorKind, Response};
use url::Url;
use vcr_data::files::write_atomically;

use super::environment::{Environment, proxy_for};
use super::is_hexadecimal;
use crate::process::Progress;

/// Failures in a row that bring no new byte.
const MAX_RETRIES: u32 = 5;
const MAX_REDIRECTS: usize = 10;
/// The hub's rate limit has windows of five minutes.
const MAX_WAIT_SECONDS: u64 = 301;
const MEGABYTE: usize = 1_000_000;

pub struct Repository<'a> {
    name: &'a str,
    is_dataset: bool,
    environment: Environment,
    /// Until then, a failed connection most likely means that there is no network.
    has_answered: Cell<bool>,
}

/// The connection has broken off.
#[derive(Debug)]
struct Broken(io::Error);

impl std::fmt::Display for Broken {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the download broke off ({})", self.0)
    }
}

impl std::error::Error for Broken {}

impl<'a> Repository<'a> {
    pub fn model(name: &'a str) -> Self {
        Self {
            name,
            is_dataset: false,
            environment: Environment::read(),
            has_answered: Cell::new(false),
        }
    }

    pub fn dataset(name: &'a str) -> Self {
        Self { is_dataset: true, ..Self::model(name) }
    }

    pub fn folder(&self) -> PathBuf {
        self.environment.cache.join(self.folder_name())
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder().join("snapshots").join(commit)
    }

    fn folder_name(&self) -> String {
        format!(
            "{}--{}",
            if self.is_dataset { "datasets" } else { "models" },
            self.name.replace('/', "--")
        )
    }

    /// `revision` if it is a commit, and otherwise what the cache has for it.
    pub fn known_commit(&self, revision: &str) -> Option<String> {
        if revision.len() == 40 && is_hexadecimal(revision) {
            return Some(revision.into());
        }
        let known = fs::read_to_string(self.folder().join("refs").join(revision)).ok()?;
        is_hexadecimal(known.trim()).then(|| known.trim().into())
    }

    pub fn remember(&self, revision: &str, commit: &str) -> Result<()> {
        let reference = self.folder().join("refs").join(revision);
        Ok(write_atomically(&reference, |file| file.write_all(commit.as_bytes()))?)
    }

    /// The commit that a branch or a tag stands for.
    pub fn commit_of(&self, revision: &str, file: &str) -> Result<String> {
        let response = self.with_retries(|| 0, || self.request("HEAD", revision, file, 0))?;
        let commit = response.header("x-repo-commit").unwrap_or_default();
        ensure!(is_hexadecimal(commit), "the hub named no revision; check HF_ENDPOINT");
        Ok(commit.into())
    }

    /// The hub's JSON about a dataset at a revision, which has its commit and its files.
    pub fn describe(&self, revision: &str) -> Result<String> {
        let mut url = self.url(&["api/datasets", self.name, "revision"], revision, "")?;
        url.set_query(Some("blobs=true"));
        self.with_retries(|| 0, || Ok(self.send("GET", &url, 0)?.into_string().map_err(Broken)?))
    }

    pub fn fetch_if_present(&self, commit: &str, file: &str) -> Result<()> {
        match self.fetch(commit, file) {
            Err(error)
                if self.environment.is_offline || matches!(status(&error), Some(403 | 404)) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Puts a file into its snapshot, unless it is there.
    pub fn fetch(&self, commit: &str, file: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        if path.exists() {
            return Ok(());
        }
        self.check_is_online()?;
        let name = format!("{commit}-{}", file.replace('/', "-"));
        let locks = self.environment.cache.join(".locks").join(self.folder_name());
        let lock = open_to_write(&locks.join(format!("{name}.lock")))?;
        // Without locks, two processes would append to one file.
        let owner =
            if lock.lock().is_ok() { String::new() } else { std::process::id().to_string() };
        if path.exists() {
            return Ok(());
        }
        let partial = self.folder().join("blobs").join(format!("{name}{owner}.incomplete"));
        let size = || partial.metadata().map_or(0, |file| file.len());
        self.with_retries(size, || self.download(commit, file, &partial, size()))?;
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::rename(&partial, &path).with_context(|| path.display().to_string())
    }

    /// Appends to `partial` what follows its first `have` bytes.
    fn download(&self, commit: &str, file: &str, partial: &Path, have: u64) -> Result<()> {
        let response = match self.request("GET", commit, file, have) {
            // The file is no longer than what we have.
            Err(error) if status(&error) == Some(416) => self.request("GET", commit, file, 0)?,
            response => response?,
        };
        let mut out = open_to_write(partial)?;
        if response.status() == 206 {
            let range = response.header("content-range").unwrap_or_default();
            ensure!(
                range.starts_with(&format!("bytes {have}-")),
                "the hub sent another part than was asked for"
            );
            out.seek(SeekFrom::End(0))?;
        } else {
            out.set_len(0)?;
        }
        note!("downloading {file} of {}", self.name);
        let size = response.header("content-length").and_then(|size| size.parse::<usize>().ok());
        let progress = Progress::new(file, size.unwrap_or(0).div_ceil(MEGABYTE), "MB");
        let (mut body, mut part) = (response.into_reader(), Vec::new());
        loop {
            part.clear();
            let read = body.by_ref().take(MEGABYTE as u64).read_to_end(&mut part);
            out.write_all(&part).with_context(|| partial.display().to_string())?;
            if read.map_err(Broken)? == 0 {
                return Ok(out.sync_all()?);
            }
            progress.advance(1);
        }
    }

    fn request(&self, method: &str, revision: &str, file: &str, from: u64) -> Result<Response> {
        let kind = if self.is_dataset { "datasets" } else { "" };
        self.send(method, &self.url(&[kind, self.name, "resolve"], revision, file)?, from)
    }

    /// A `/` in the revision is escaped, and elsewhere separates folders.
    fn url(&self, before: &[&str], revision: &str, file: &str) -> Result<Url> {
        let mut url = Url::parse(&self.environment.endpoint).context("HF_ENDPOINT is no URL")?;
        let parts =
            before.iter().flat_map(|path| path.split('/')).chain([revision]).chain(file.split('/'));
        (url.path_segments_mut().ok().context("HF_ENDPOINT is no URL")?)
            .pop_if_empty()
            .extend(parts.filter(|part| !part.is_empty()));
        Ok(url)
    }

    /// Follows redirects itself, since each host has its own proxy, and only the hub gets the token.
    fn send(&self, method: &str, first: &Url, from: u64) -> Result<Response> {
        self.check_is_online()?;
        let Environment { token, timeouts, .. } = &self.environment;
        let (mut url, timeout) = (first.clone(), timeouts[usize::from(method == "GET")]);
        for _ in 0..MAX_REDIRECTS {
            let mut agent = ureq::builder().redirects(0).timeout_read(timeout);
            if let Some(proxy) = proxy_for(&url) {
                agent =
                    agent.proxy(ureq::Proxy::new(proxy).context("the proxy variable is wrong")?);
            }
            let mut request =
                agent.build().request_url(method, &url).set("Accept-Encoding", "identity");
            if let Some(token) = token.as_ref().filter(|_| url.origin() == first.origin()) {
                request = request.set("Authorization", &format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.set("Range", &format!("bytes={from}-"));
            }
            let answer = request.call();
            if !matches!(answer, Err(ureq::Error::Transport(_))) {
                self.has_answered.set(true);
            }
            let response = match answer {
                Err(error @ ureq::Error::Status(401 | 403, _)) => {
                    let advice = match token {
                        Some(_) => "the token may have expired, or lack access to it",
                        None => "if it is private or gated, set HF_TOKEN",
                    };
                    return Err(Error::from(error).context(advice));
                }
                response => response?,
            };
            // The hub names the commit when it redirects to a large file's store, which does not.
            let is_answered = method == "HEAD" && response.has("x-repo-commit");
            match response.header("location") {
                Some(next) if response.status() >= 300 && !is_answered => url = url.join(next)?,
                _ => return Ok(response),
            }
        }
        bail!("the hub redirects without end")
    }

    /// Repeats `attempt` after a failure that may pass. It keeps going while `progress` grows.
    fn with_retries<T>(
        &self,
        progress: impl Fn() -> u64,
        attempt: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let (mut failures, mut furthest) = (0, progress());
        loop {
            let error = match attempt() {
                Ok(outcome) => return Ok(outcome),
                Err(error) => error,
            };
            if progress() > furthest {
                (failures, furthest) = (0, progress());
            }
            let (may_pass, asked) = match error.downcast_ref() {
                Some(ureq::Error::Status(status, response)) => {
                    (matches!(status, 408 | 429 | 500 | 502..=504), wait_asked_by(response))
                }
                Some(error) => match error.kind() {
                    ErrorKind::Io => (true, None),
                    ErrorKind::ConnectionFailed | ErrorKind::Dns | ErrorKind::ProxyConnect => {
                        (self.has_answered.get(), None)
                    }
                    _ => (false, None),
                },
                None => (error.is::<Broken>(), None),
            };
            if !may_pass || failures == MAX_RETRIES {
                return Err(error);
            }
            let seconds = asked.unwrap_or(1 << failures.min(3)).min(MAX_WAIT_SECONDS);
            warning!("{error}; trying again in {seconds} s");
            std::thread::sleep(Duration::from_secs(seconds));
            failures += 1;
        }
    }

    fn check_is_online(&self) -> Result<()> {
        let Environment { is_offline, cache, .. } = &self.environment;
        ensure!(
            !is_offline,
            "it is not in {}, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set",
            cache.display()
        );
        Ok(())
    }
}

/// In seconds. The hub itself says `RateLimit: "api";r=0;t=55`, for no requests left and 55 s to go.
fn wait_asked_by(response: &Response) -> Option<u64> {
    let field = |name| {
        let mut fields = response.header("ratelimit")?.split([';', ',']);
        fields.find_map(|field| field.trim().strip_prefix(name)?.parse::<u64>().ok())
    };
    match (response.status(), field("t=")) {
        (429, Some(seconds)) => Some(seconds.saturating_add(1)),
        _ => response.header("retry-after")?.parse().ok(),
    }
}

fn status(error: &Error) -> Option<u16> {
    if let Some(ureq::Error::Status(status, _)) = error.downcast_ref() {
        Some(*status)
    } else {
        None
    }
}

/// Windows can neither lock nor shorten a file that is open only for appending.
fn open_to_write(path: &Path) -> Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| {
            File::options().read(true).write(true).create(true).truncate(false).open(path)
        })
        .with_context(|| path.display().to_string())
}
