//! Kills, signals, a full disk and a second process cost a run nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

use crate::support::{QWEN, SMOLVLM, Sandbox, VLMS, ended_with, files};

const RESTLESS: &str =
    "--data data --resume --epochs 3 --set train.batch=2 --set schedule.kind=linear";

/// `KILLS=20` gives the long form of the tests that kill.
fn kills() -> usize {
    std::env::var("KILLS").map_or(5, |count| count.parse().unwrap())
}

/// Starts `command` again and again, and kills it a random while after `progress` has changed.
/// Returns how often it was still running then.
fn keep_killing<T: PartialEq>(
    command: &mut Command,
    progress: impl Fn() -> T,
    longest: Duration,
) -> usize {
    let (mut rng, mut killed) = (ChaCha8Rng::seed_from_u64(0), 0);
    for round in 0..kills() {
        let (before, mut child) =
            (progress(), command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        // Every third kill falls into the start, where a run is being claimed or restored.
        while round % 3 != 0 && progress() == before && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(200));
        }
        std::thread::sleep(longest.mul_f64(rng.random()));
        child.kill().unwrap();
        let status = child.wait().unwrap();
        assert!(status.code().is_none_or(|code| code == 0), "{status}");
        killed += usize::from(!status.success());
    }
    killed
}

/// Removes the event files, and returns each step's messages without their times. A step that was
/// taken again has written the same ones.
fn take_events(files: &mut BTreeMap<PathBuf, Vec<u8>>) -> BTreeSet<Vec<u8>> {
    let mut messages = BTreeSet::new();
    for (_, bytes) in files.extract_if(.., |name, _| name.to_string_lossy().starts_with("events."))
    {
        let mut records = std::iter::successors(Some((&bytes[..0], &bytes[..])), |&(_, rest)| {
            let end = 12 + u64::from_le_bytes(*rest.first_chunk()?) as usize;
            Some((rest.get(12 + 9..end)?, rest.get(end + 4..)?))
        });
        // After the empty start, two records open a file.
        records.nth(2);
        messages.extend(records.map(|(message, _)| message.to_vec()));
    }
    assert!(messages.len() > 2);
    messages
}

fn assert_same_run(sandbox: &Sandbox, run: &str, other: &str) {
    let [mut ours, mut theirs] = [run, other].map(|run| files(&sandbox.path(run)));
    assert!(take_events(&mut ours) == take_events(&mut theirs), "{run}: TensorBoard's events");
    assert!(ours.keys().eq(theirs.keys()), "{:?}", ours.keys());
    for file in ["best.safetensors", "latest.safetensors"].map(Path::new) {
        assert!(ours[file] == theirs[file], "{run}: {}", file.display());
    }
    let [ours, theirs] = [run, other].map(|run| {
        let epoch = |line| {
            let mut epoch: Value = serde_json::from_str(line).unwrap();
            epoch["seconds"].take();
            epoch
        };
        sandbox.read(&format!("{run}/metrics.jsonl")).lines().map(epoch).collect::<Vec<_>>()
    });
    assert_eq!(ours, theirs);
}

#[test]
fn a_run_that_is_killed_and_resumed_ends_with_the_same_bytes() {
    let sandbox = Sandbox::with_model(SMOLVLM);
    sandbox.copy_in(&Sandbox::with_model(QWEN).path("qwen"), "qwen");
    std::fs::remove_dir_all(sandbox.path("data")).unwrap();
    sandbox.json(&format!("scenes --out data --train {} --val 6 --test 3", 12 * kills()));
    let dropping =
        ["tab-vcr", "villa"].map(|name| format!("scenes-{name} --set model.dropout=0.2"));
    for options in dropping.iter().map(String::as_str).chain(VLMS) {
        let preset = options.split(' ').next().unwrap();
        let [whole, parts] = ["whole", "parts"].map(|run| format!("{preset}-{run}"));
        sandbox.json(&format!("train --out {whole} --preset {options} {RESTLESS}"));
        let train = format!(
            "train --out {parts} --preset {options} {RESTLESS} --set train.checkpoint_steps=2"
        );
        let latest = sandbox.path(&format!("{parts}/latest.safetensors"));
        let saved = || latest.metadata().and_then(|file| file.modified()).ok();
        let killed = keep_killing(&mut sandbox.command(&train), saved, Duration::from_millis(25));
        println!("{preset}: killed {killed} times");
        assert!(killed > 0);
        sandbox.json(&train);
        assert_same_run(&sandbox, &parts, &whole);
    }
}

#[test]
fn a_prepare_that_is_killed_and_repeated_ends_with_the_same_bytes() {
    let sandbox = Sandbox::empty();
    // A shard holds 128 images, and an image three questions.
    sandbox.json(&format!("scenes --out data --train {} --val 3 --test 3", 3 * 128 * kills()));
    sandbox.json("prepare --data data --features whole");
    let prepare = "prepare --data data --features parts";
    let shards =
        || files(&sandbox.path("parts")).keys().filter(|file| file.extension().is_some()).count();
    let killed = keep_killing(&mut sandbox.command(prepare), shards, Duration::from_millis(25));
    println!("prepare: killed {killed} times");
    assert!(killed > 0);
    sandbox.json(prepare);
    assert!(files(&sandbox.path("parts")) == files(&sandbox.path("whole")));
}

/// Returns a training process once it has finished an epoch, and the rest of its log.
pub fn under_way(sandbox: &Sandbox, arguments: &str) -> (Child, impl Read + use<>) {
    let mut child =
        sandbox.command(arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap());
    assert!(log.by_ref().lines().any(|line| line.unwrap().starts_with("epoch")), "{arguments}");
    (child, log)
}

pub fn signal(child: &mut Child, name: &str) -> Option<i32> {
    ended_with(0, Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]));
    child.wait().unwrap().code()
}

#[test]
fn a_signal_saves_the_step_that_the_run_has_reached() {
    let sandbox = Sandbox::new();
    let train =
        "train --data data --out parts --resume --set train.batch=1 --set model.dropout=0.2";
    for (name, status) in
        [("INT", 130), ("TERM", 143), ("USR1", 128 + libc::SIGUSR1), ("USR2", 128 + libc::SIGUSR2)]
    {
        let (mut child, log) = under_way(&sandbox, &format!("{train} --epochs 100000"));
        assert_eq!(signal(&mut child, name), Some(status));
        assert!(std::io::read_to_string(log).unwrap().contains("--resume"));
    }
    let epochs = sandbox.read("parts/metrics.jsonl").lines().count() + 1;
    sandbox.json(&format!("{train} --epochs {epochs}"));
    sandbox.json(&format!("{train} --epochs {epochs}").replace("parts", "whole"));
    assert_same_run(&sandbox, "parts", "whole");
}

#[test]
fn a_signal_ends_a_study_and_not_just_its_run() {
    let sandbox = Sandbox::new();
    let (mut child, _log) =
        under_way(&sandbox, "study alignment --data data --out study --set train.epochs=100000");
    assert_eq!(signal(&mut child, "TERM"), Some(143));
    assert_eq!(sandbox.path("study/runs").read_dir().unwrap().count(), 1);
}

#[test]
fn time_alone_brings_checkpoints_within_an_epoch() {
    let sandbox = Sandbox::empty();
    sandbox.json("scenes --out data --train 1500 --val 3 --test 3");
    let train = "train --data data --out run --resume --epochs 1 --set train.batch=1";
    let mut command = sandbox.command(&format!("{train} --set train.checkpoint_minutes=1e-9"));
    let (mut child, started) = (command.stderr(Stdio::null()).spawn().unwrap(), Instant::now());
    while !sandbox.path("run/latest.safetensors").exists() && started.elapsed().as_secs() < 300 {
        std::thread::sleep(Duration::from_millis(1));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    let log = sandbox.log(&format!("{train} --set train.checkpoint_minutes=0"));
    assert!(log.contains("resuming after step"), "{log}");
}

#[test]
fn a_second_process_cannot_write_a_run() {
    let sandbox = Sandbox::new();
    let train = "train --data data --out run --resume --epochs 100000";
    let (mut child, _log) = under_way(&sandbox, train);
    let second = sandbox.command(train).output().unwrap();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(String::from_utf8(second.stderr).unwrap().contains("another process is training run"));
}

#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let sandbox = Sandbox::trained("scenes-vanilla");
    let mut before = files(&sandbox.path("run"));
    // Writing fails past this size as it does on a full disk; only a checkpoint is larger.
    let script = "trap '' XFSZ; ulimit -f 64; exec \"$0\" train --data data --out run --resume --epochs 2 --backend cpu";
    let mut limited = Command::new("sh");
    limited.current_dir(sandbox.path(".")).args(["-c", script, env!("CARGO_BIN_EXE_vcr-train")]);
    let log = String::from_utf8(ended_with(1, &mut limited).stderr).unwrap();
    assert!(log.contains(".safetensors") && log.contains("intact"), "{log}");
    let mut after = files(&sandbox.path("run"));
    assert!(take_events(&mut after).is_superset(&take_events(&mut before)));
    assert!(before.keys().eq(after.keys()));
    assert!(
        before.iter().all(
            |(name, bytes)| name.extension().unwrap() != "safetensors" || after[name] == *bytes
        )
    );

    sandbox.json("train --data data --out run --resume");
    sandbox.train("whole", "--epochs 2");
    assert_same_run(&sandbox, "run", "whole");
}
