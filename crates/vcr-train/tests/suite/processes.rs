//! What shells, schedulers and calling programs do to a process.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use vcr_train::backend::Cpu;
use vcr_train::{Event, Interrupted, Run, Settings, Training};

use crate::support::{PRESETS, Sandbox, assert_close, ended_with, seeded};
use crate::survival::{signal, under_way};

/// `script` runs the binary as `"$0"`.
fn shell(sandbox: &Sandbox, script: &str) -> Command {
    let mut command = Command::new("sh");
    command.current_dir(sandbox.path(".")).args(["-c", script, env!("CARGO_BIN_EXE_vcr-train")]);
    command
}

#[test]
fn a_log_that_cannot_be_written_stops_nothing() {
    let sandbox = Sandbox::new();
    let (mut child, log) = under_way(&sandbox, "train --data data --out run --epochs 20");
    drop(log);
    assert!(child.wait().unwrap().success());
    let (mut child, log) = under_way(&sandbox, "train --data data --out long --epochs 100000");
    drop(log);
    assert_eq!(signal(&mut child, "INT"), Some(130));
    if cfg!(target_os = "linux") {
        ended_with(0, &mut shell(&sandbox, r#""$0" eval run --backend cpu 2>/dev/full"#));
        ended_with(1, &mut shell(&sandbox, r#""$0" eval absent --backend cpu 2>/dev/full"#));
    }
}

#[test]
fn a_hangup_saves_a_checkpoint_unless_it_is_ignored() {
    use std::os::unix::process::CommandExt;

    let sandbox = Sandbox::new();
    for (action, status) in [(libc::SIG_DFL, 129), (libc::SIG_IGN, 143)] {
        let mut command = sandbox.command("train --data data --out run --resume --epochs 100000");
        // SAFETY: `signal` may be called between `fork` and `exec`.
        unsafe { command.pre_exec(move || Ok(_ = libc::signal(libc::SIGHUP, action))) };
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let mut epochs = log.filter(|line| line.starts_with("epoch"));
        epochs.next().unwrap();
        ended_with(0, &mut shell(&sandbox, &format!("kill -HUP {}", child.id())));
        let goes_on = epochs.nth(50).is_some();
        let found = if goes_on {
            drop(epochs);
            signal(&mut child, "TERM")
        } else {
            child.wait().unwrap().code()
        };
        assert_eq!(found, Some(status));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn too_little_memory_is_an_error_that_names_the_setting() {
    let sandbox = Sandbox::new();
    // R2C's first weights are made at once, before the model's size is known.
    for (preset, cause) in [("scenes-vanilla", "GB of memory"), ("scenes-r2c", "MB more needed")] {
        let script = format!(
            r#"ulimit -v 4000000; exec "$0" train --data data --out run --backend cpu --preset {preset} --set model.width=60000"#
        );
        let log = String::from_utf8(ended_with(1, &mut shell(&sandbox, &script)).stderr).unwrap();
        assert!(log.contains(cause) && log.contains("`model.width`"), "{log}");
    }
}

#[test]
fn a_program_receives_each_step_and_goes_on_after_an_interruption() {
    let (sandbox, device) = (Sandbox::new(), Default::default());
    let _turn = seeded::<Cpu>(&device);
    vcr_train::checkpoint_on_signals().unwrap();
    let (folder, losses) = (sandbox.path("run"), Arc::new(Mutex::new(Vec::new())));
    let received = losses.clone();
    let _subscription = vcr_train::subscribe(move |event| match event {
        Event::Step { run, step, loss, .. } if run == folder => {
            received.lock().unwrap().push(loss);
            if step == 4 {
                signal_hook::low_level::raise(libc::SIGTERM).unwrap();
            }
        }
        Event::Epoch { run, loss, .. } if run == folder => {
            let steps = received.lock().unwrap();
            assert_close(&[loss], &[steps.iter().rev().take(3).sum::<f64>() / 3.0], 1e-9);
        }
        _ => {}
    });
    let mut settings = Settings::preset(PRESETS[0]).unwrap();
    (settings.train.epochs, settings.train.batch) = (2, 8);
    let train = || {
        Training::<Cpu>::new(sandbox.path("data"), sandbox.path("run"), settings.clone(), &device)
            .with_features(sandbox.path("features"))
            .with_resume(true)
            .run()
    };
    assert!(train().unwrap_err().is::<Interrupted>());
    let run = Run::open(sandbox.path("run")).unwrap();
    assert!(!run.is_finished().unwrap());
    run.load::<burn_flex::Flex>(&device).unwrap().evaluate(&run.source("val")).unwrap();
    assert!(train().unwrap().is_finished().unwrap());
    assert_eq!(losses.lock().unwrap().len(), 6);
}

#[test]
fn the_array_script_gives_each_task_its_own_shard() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/array.sbatch");
    let task = |[id, least, most, count]: [u32; 4], shards: &str| {
        let mut command = Command::new("bash");
        command.args([script, "prepare"]).env("VCR_TRAIN", "echo").env("SHARDS", shards);
        for (name, value) in [("ID", id), ("MIN", least), ("MAX", most), ("COUNT", count)] {
            command.env(format!("SLURM_ARRAY_TASK_{name}"), value.to_string());
        }
        let output = command.env("SLURM_CPUS_PER_TASK", "4").output().unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    };
    assert_eq!(task([3, 0, 7, 8], "").unwrap(), "prepare --shard 3/8\n");
    assert_eq!(task([8, 1, 8, 8], "").unwrap(), "prepare --shard 8/8\n");
    assert_eq!(task([3, 3, 3, 1], "8").unwrap(), "prepare --shard 3/8\n");
    assert_eq!([task([3, 3, 3, 1], ""), task([2, 0, 4, 3], "")], [None, None]);
    let text = std::fs::read_to_string(script).unwrap();
    for option in ["time=", "mem=", "cpus-per-task=", "signal=B:TERM@300"] {
        assert!(text.contains(&format!("\n#SBATCH --{option}")), "{option}");
    }
}
