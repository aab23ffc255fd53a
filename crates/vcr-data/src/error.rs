//! Errors that say where the input is wrong and what to do about it.

use std::fmt;
use std::path::{Path, PathBuf};

/// The result of anything in this crate that reads or writes files.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How many problems an [`Error`] spells out.
const PROBLEMS_SHOWN: usize = 10;
/// The longest message, in bytes. A message may quote a value of any length.
const MAX_MESSAGE_BYTES: usize = 1_500;

/// Why a file could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: std::io::Error,
    },
    /// The content is wrong, in each of these ways.
    #[error("{}", list(.0))]
    Invalid(Vec<Problem>),
}

impl Error {
    /// For `map_err`: attaches `path` to an I/O error.
    pub fn io(path: &Path) -> impl Fn(std::io::Error) -> Self + '_ {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn unless_empty(problems: Vec<Problem>) -> Result<()> {
        if problems.is_empty() { Ok(()) } else { Err(Self::Invalid(problems)) }
    }
}

fn list(problems: &[Problem]) -> String {
    let mut lines: Vec<_> = problems.iter().take(PROBLEMS_SHOWN).map(Problem::to_string).collect();
    if problems.len() > PROBLEMS_SHOWN {
        lines.push(format!("and {} more", problems.len() - PROBLEMS_SHOWN));
    }
    lines.join("\n")
}

/// One fault in a file.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Problem {
    /// The file.
    pub file: String,
    /// The line or the row, counted from 1.
    pub line: Option<usize>,
    /// Whether the file has rows and columns, and no lines.
    #[serde(skip)]
    pub(crate) is_row: bool,
    /// The key or column.
    pub field: Option<String>,
    /// What is wrong, and the remedy.
    pub message: String,
}

impl Problem {
    pub(crate) fn new(file: &Path, message: impl fmt::Display) -> Self {
        let (file, message) = (file.display().to_string(), shorten(message.to_string()));
        Self { file, line: None, is_row: false, field: None, message }
    }

    pub(crate) fn on_line(self, line: usize) -> Self {
        Self { line: Some(line), ..self }
    }

    pub(crate) fn on_row(self, row: usize) -> Self {
        Self { is_row: true, ..self.on_line(row) }
    }

    pub(crate) fn in_field(self, field: impl Into<String>) -> Self {
        Self { field: Some(field.into()), ..self }
    }
}

/// Cuts out the middle, since the cause comes first and the remedy last.
fn shorten(message: String) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message;
    }
    let head = message.floor_char_boundary(MAX_MESSAGE_BYTES / 4);
    let tail = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 4);
    format!("{} … {}", &message[..head], &message[tail..])
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Invalid(vec![problem])
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.file)?;
        let [across, down] = if self.is_row { ["row", "column"] } else { ["line", "field"] };
        if let Some(line) = self.line {
            write!(f, ", {across} {line}")?;
        }
        if let Some(field) = &self.field {
            write!(f, ", {down} `{field}`")?;
        }
        write!(f, ": {}", self.message)
    }
}
