//! The card that the variables describe.

use std::path::PathBuf;
use std::sync::LazyLock;

pub const WARP: usize = 32;
pub const MOST_THREADS: usize = 1024;

pub struct Card {
    pub count: usize,
    /// Such as 75 for sm_75.
    pub capability: usize,
    pub multiprocessors: usize,
    /// The last size also holds for any further cards.
    mebibytes: Vec<usize>,
    pub driver_version: usize,
    pub sources: Option<PathBuf>,
    /// Where the emulator keeps its kernels. Without it, nothing is computed.
    pub emulated: Option<PathBuf>,
    /// Where it keeps the outputs of slow launches.
    pub repeats: Option<PathBuf>,
    pub is_exact: bool,
    pub is_reversed: bool,
}

pub static CARD: LazyLock<Card> = LazyLock::new(|| {
    let capability = variable("STANDIN_SM", 90);
    // A T4's, an A100's and an H100's.
    let multiprocessors = match capability {
        ..80 => 40,
        80..90 => 108,
        90.. => 132,
    };
    let sizes = std::env::var("STANDIN_MIB").unwrap_or("81920".into());
    let size = |size: &str| size.parse().expect("STANDIN_MIB holds numbers");
    Card {
        count: variable("STANDIN_CARDS", 1),
        capability,
        multiprocessors: variable("STANDIN_MULTIPROCESSORS", multiprocessors),
        mebibytes: sizes.split(',').map(size).collect(),
        driver_version: variable("STANDIN_DRIVER", 13_000),
        sources: std::env::var_os("STANDIN_SOURCES").map(Into::into),
        emulated: std::env::var_os("STANDIN_EMULATE").map(Into::into),
        repeats: std::env::var_os("STANDIN_REPEATS").map(Into::into),
        is_exact: variable("STANDIN_EXACT", 0) == 1,
        is_reversed: variable("STANDIN_REVERSE", 0) == 1,
    }
});

impl Card {
    pub fn bytes(&self, card: usize) -> usize {
        self.mebibytes[card.min(self.mebibytes.len() - 1)] << 20
    }

    /// The most that a block can ask for, from the programming guide's table of capabilities.
    pub fn shared_bytes(&self) -> usize {
        let kibibytes = match self.capability {
            ..70 => 48,
            70 | 72 => 96,
            75 => 64,
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        };
        kibibytes << 10
    }

    pub fn computes(&self) -> bool {
        self.emulated.is_some()
    }
}

pub fn variable(name: &str, default: usize) -> usize {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is no number"));
    std::env::var(name).map_or(default, parse)
}
