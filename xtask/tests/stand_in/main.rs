//! The CUDA build against a stand-in for the card. Every test has `stand_in` in its name.

#![cfg(all(feature = "cuda", target_os = "linux"))]

mod cache;
mod cards;
mod counts;
mod emulator;
mod faults;
mod installations;
mod mistakes;
mod stages;
#[path = "../../src/standin.rs"]
#[allow(dead_code)]
mod standin;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use standin::{Counts, StandIn};
use vcr_data::scenes::Scenes;

const TRAIN: &str = "train --data data --out run --epochs 1";
/// One update takes several times the 96 MiB of a tiny card, and one question a fraction.
const WIDE: &str = "--preset scenes-uniter --set model.inner_width=4096 --set train.batch=24";

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| standin::library().unwrap());

/// A machine with generated scenes in `data`.
struct Machine {
    folder: tempfile::TempDir,
    stand_in: StandIn,
}

impl Machine {
    fn with(libraries: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Scenes::new(24, 24, 3, 0).write(&folder.path().join("data"), |_| ()).unwrap();
        Self { stand_in: StandIn::new(folder.path(), &LIBRARY, libraries).unwrap(), folder }
    }

    fn new() -> Self {
        Self::with(&["cuda", "nvrtc"])
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `xtask`, after any `NAME=VALUE` in front.
    fn xtask(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
        self.stand_in.clear_log();
        self.stand_in.attach(&mut command).current_dir(&self.folder);
        let mut words = line.split_whitespace().peekable();
        while let Some(variable) = words.next_if(|word| word.contains('=')) {
            command.envs(variable.split_once('='));
        }
        command.args(words);
        command
    }

    fn vcr_train(&self, line: &str) -> Command {
        self.xtask(&format!("XTASK_AS_VCR_TRAIN=1 {line}"))
    }

    /// Runs `vcr-train`, and returns its log.
    fn ends_with(&self, status: i32, line: &str) -> String {
        let output = self.vcr_train(line).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{line}\n{log}");
        assert!(!log.contains("panicked"), "{log}");
        log
    }

    /// Asserts that a command fails with one short line, which has `words`.
    fn fails(&self, line: &str, words: &str) {
        let log = self.ends_with(1, line);
        let (_, message) = log.split_once("error: ").unwrap();
        assert!(
            message.contains(words) && message.lines().count() == 1 && message.len() < 400,
            "{log}"
        );
    }

    fn count(&self, event: &str) -> usize {
        Counts::read(&self.stand_in.log(), 0).unwrap().of(event)
    }
}

/// The limit only ends a test that would otherwise hang.
fn wait_until(is_so: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(600));
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn files_of(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    let within =
        |path: PathBuf| if path.is_dir() { files_of(&path, extension) } else { vec![path] };
    paths
        .flat_map(within)
        .filter(|path| path.extension().is_some_and(|end| end == extension))
        .collect()
}
