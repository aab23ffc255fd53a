//! Why a network could not be built.

use std::path::{Path, PathBuf};

/// The result of building or loading a network.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a network could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A pretrained model's file is unreadable or holds something else.
    #[error("{}: {message}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        message: String,
    },
    /// A setting is out of range, or contradicts another.
    #[error("setting `model.{key}` {message}")]
    Setting {
        /// The setting, within `[model]`.
        key: &'static str,
        /// What it must be.
        message: String,
    },
    /// A tokeniser could not be read.
    #[error(transparent)]
    Data(#[from] vcr_data::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, message: impl ToString) -> Self {
        Self::File { path: path.into(), message: message.to_string() }
    }
}

pub(crate) fn require(holds: bool, key: &'static str, message: impl ToString) -> Result<()> {
    holds.then_some(()).ok_or_else(|| Error::Setting { key, message: message.to_string() })
}

pub(crate) fn require_size(key: &'static str, size: usize) -> Result<()> {
    require((1..=1 << 16).contains(&size), key, "must be from 1 to 65536")
}

/// For a width that two LSTM directions share.
pub(crate) fn require_even_size(key: &'static str, size: usize) -> Result<()> {
    require_size(key, size).and(require(size.is_multiple_of(2), key, "must be even"))
}

pub(crate) fn require_dropout(key: &'static str, rate: f64) -> Result<()> {
    require((0.0..1.0).contains(&rate), key, "must be at least 0 and below 1")
}
