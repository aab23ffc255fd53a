//! The commands. Results go to standard output, progress to standard error.

mod allocator;
mod arguments;
mod ask;
mod compare;
mod demo;
mod detect;
mod eval;
mod export;
mod heads;
mod import;
mod output;
mod predict;
mod presets;
mod score;
mod study;
mod terminal;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use clap::{CommandFactory, Parser};
use serde_json::json;
use vcr_data::Part;
use vcr_data::scenes::Scenes;

use crate::backend::{BackendChoice, Job};
use crate::process::Progress;
use crate::{Interrupted, Training};
pub use allocator::Allocator;
use arguments::{Cli, Command, Demo, Prepare, Train};
use output::Output;
pub use terminal::print_events;
use terminal::{print_line, printable_lines};

/// Runs the command line. The status is 0, 1 for bad input, 2 for a wrong call, or 128 plus
/// the signal that has interrupted training.
pub fn main() -> ExitCode {
    let Cli { command, backend, json } = Cli::parse();
    let _subscription = print_events();
    #[cfg(any(feature = "wgpu", feature = "cuda"))]
    crate::backend::show_tuning();
    if let Err(error) = crate::checkpoint_on_signals() {
        warning!("a signal will end a run without a checkpoint ({error})");
    }
    let outcome = match command.unwrap_or(Command::Demo(Demo::default())) {
        Command::Demo(demo) => compute(backend, &[], demo),
        Command::Prepare(prepare) => compute(backend, &[], prepare),
        Command::Train(train) => compute(backend, &train.devices.clone(), train),
        Command::Eval(eval) => compute(backend, &[], eval),
        Command::Predict(predict) => compute(backend, &[], predict),
        Command::Compare(compare) => compute(backend, &[], compare),
        Command::Study(study) => compute(backend, &[], study),
        Command::Report(report) => compute(backend, &[], report),
        Command::Ask(ask) => compute(backend, &[], ask),
        Command::Detect(detect) => compute(backend, &[], detect),
        Command::Heads(heads) => compute(backend, &[], heads),
        Command::Export(export) => export.write(),
        Command::Presets(presets) => presets.run(),
        Command::Scenes(a) => {
            write_scenes(Scenes::new(a.train, a.val, a.test, a.seed).with_level(a.level), &a.out)
        }
        Command::Completions { shell } => Ok(completions(shell)),
        Command::Import(source) => source.import(),
        Command::Check(a) => a
            .data
            .dataset()
            .folder()
            .and_then(|data| crate::check(&data, a.records_only))
            .map(|report| Output::check(&report)),
        Command::Score(score) => score.run(),
    };
    #[cfg(any(feature = "wgpu", feature = "cuda"))]
    crate::backend::close_cache();
    if let Err(error) = &outcome {
        crate::backend::restart_if_cuda_was_found(error);
    }
    match outcome.and_then(|output| print(output, json)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let signal = error.downcast_ref::<Interrupted>();
            print_line(&format!("{}{error:#}", if signal.is_none() { "error: " } else { "" }));
            signal.map_or(1, |signal| signal.exit_status()).into()
        }
    }
}

fn compute(backend: BackendChoice, gpus: &[u16], job: impl Job<Output = Output>) -> Result<Output> {
    let picked = backend.pick(gpus)?;
    if picked.choice == BackendChoice::Cpu {
        crate::keep_freed_memory();
    } else {
        crate::keep_freed_memory_per_thread();
    }
    picked.run(job)
}

fn print(output: Output, as_json: bool) -> Result<()> {
    let text = if as_json {
        // JSON escapes only the first 32 control characters itself.
        let escape =
            |c: char| if c.is_control() { format!("\\u{:04x}", c as u32) } else { c.into() };
        output.json.to_string().chars().map(escape).collect()
    } else if output.is_script {
        output.text
    } else {
        printable_lines(&output.text)
    };
    if let Err(error) = writeln!(std::io::stdout(), "{text}") {
        // `| head` has simply seen enough.
        ensure!(error.kind() == std::io::ErrorKind::BrokenPipe, "cannot print the result: {error}");
    }
    output.failure.map_or(Ok(()), |failure| Err(anyhow::Error::msg(failure)))
}

fn completions(shell: clap_complete::Shell) -> Output {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "vcr-train", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    Output { is_script: true, ..Output::new(script.clone(), json!({"script": script})) }
}

fn write_scenes(scenes: Scenes, out: &Path) -> Result<Output> {
    let Scenes { train, val, test, .. } = scenes;
    let progress = Progress::new("drawing scenes", train + val + test, "questions");
    scenes.write(out, |done| progress.advance(done))?;
    let out = out.display().to_string();
    let text = format!("wrote {train} train, {val} val and {test} test questions to {out}");
    Ok(Output::new(text, json!({"out": out, "train": train, "val": val, "test": test})))
}

impl Job for Prepare {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let stores = crate::prepare::<B::InnerBackend>(
            &self.setup.data.dataset().folder()?,
            &self.setup.features,
            &self.setup.settings(None)?,
            self.shard.unwrap_or(Part::WHOLE),
            device,
        )?;
        let stores: Vec<_> = stores.iter().map(|store| store.display().to_string()).collect();
        Ok(Output::new(stores.join("\n"), json!({"stores": stores})))
    }
}

impl Job for Train {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let devices = crate::backend::devices::<B>(&self.devices)?;
        let (main, replicas) = devices.split_first().unwrap_or((device, &[]));
        let data = self.setup.data.dataset();
        if let Some(file) = &self.predict {
            predict::check_out(file, false)?;
            ensure!(
                data.has("test")?,
                "{} has no test split to predict; leave out --predict",
                data.name.display()
            );
        }
        let run = Training::<B>::new(&data.name, &self.out, self.settings()?, main)
            .with_columns(&data.columns)
            .with_features(&self.setup.features)
            .with_replicas(replicas)
            .with_resume(self.resume)
            .run()?;
        let mut output = Output::scores("val", &run.validation_scores()?);
        if let Some(file) = &self.predict {
            let source = run.source("test");
            let written =
                predict::write::<B::InnerBackend>(file, &[(&run.into(), source)], None, main)?;
            output.text += &format!("\n\n{}", written.text);
            output.json["predictions"] = written.json;
        }
        Ok(output)
    }
}
