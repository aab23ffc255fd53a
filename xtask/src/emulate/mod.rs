//! `gpu-emulate`: the CUDA build's kernels, run on an emulated card and compared with the CPU.

mod bench;
mod cases;
mod inputs;
mod results;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::process::{cores, in_parallel};
use crate::standin::{self, Counts, StandIn, workspace};
use bench::{Bench, Card, Verdict};
use cases::{Case, Data, Kind, Mode, Training};

const FAULTS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct GpuEmulate {
    /// What to run; `all` for every case, and any other word to have them listed
    #[arg(value_name = "CASE", default_value = "uniter")]
    cases: Vec<String>,
    /// The cards' compute capabilities
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "75,80,90")]
    #[arg(value_parser = clap::value_parser!(u32).range(70..=90))]
    sm: Vec<u32>,
    /// Only these [default: all that a card has]
    #[arg(long, value_name = "MODE,…", value_delimiter = ',', value_enum)]
    modes: Vec<Mode>,
    /// A VCR dataset for the `real-` cases [default: ../shared/real/vcr-sample]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Keeps the kernels and the runs [default: target/emulator]
    #[arg(long, value_name = "DIR")]
    work: Option<PathBuf>,
    /// How many cases run at once
    #[arg(long, value_name = "N", default_value_t = cores())]
    jobs: usize,
    /// In place of the cases, any command to run on the first of the cards
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl GpuEmulate {
    pub fn run(self) -> Result<()> {
        let kept = self.work.clone().unwrap_or(workspace().join("target/emulator"));
        let (kept, library) = (std::path::absolute(kept)?, standin::library()?);
        fs::create_dir_all(&kept)?;
        let scratch = tempfile::tempdir()?;
        if !self.command.is_empty() {
            return self.run_command(
                &kept,
                &StandIn::new(scratch.path(), &library, &["cuda", "nvrtc", "nccl"])?,
            );
        }
        let real_data = self.data.clone().unwrap_or(workspace().join("../shared/real/vcr-sample"));
        let (cases, real_data) = (self.chosen(&real_data)?, std::path::absolute(real_data)?);
        inputs::write(scratch.path())?;

        let failures = in_parallel(self.jobs, &cases, |case| {
            let runs = kept.join("runs").join(case.name);
            _ = fs::remove_dir_all(&runs);
            let repeats = tempfile::tempdir_in(&kept)?;
            let bench = Bench {
                kept: &kept,
                inputs: scratch.path(),
                runs,
                repeats: repeats.path(),
                library: &library,
                real_data: &real_data,
            };
            Ok(self.run_case(case, &bench))
        });
        let runs: usize = cases.iter().map(|case| self.cards(case).len()).sum();
        let failed = failures.into_iter().sum::<Result<usize>>()?;
        ensure!(runs > 0, "none of these cases has such a mode on these cards");
        ensure!(
            failed == 0,
            "{failed} of {runs} runs failed; {0}/runs has their logs, and {0}/sources the kernels",
            kept.display()
        );
        println!("all {runs} runs pass");
        Ok(())
    }

    fn chosen(&self, real_data: &Path) -> Result<Vec<Case>> {
        let mut all = cases::all();
        let names: Vec<_> = all.iter().map(|case| case.name).collect();
        for name in self.cases.iter().filter(|name| *name != "all") {
            ensure!(
                names.contains(&&**name),
                "there is no case `{name}`; there are {}",
                names.join(", ")
            );
        }
        all.retain(|case| self.cases.iter().any(|name| name == "all" || name == case.name));
        let is_real =
            |case: &Case| matches!(case.kind, Kind::Training(Training { data: Data::Real, .. }));
        if !real_data.is_dir() && all.iter().any(is_real) {
            let absent =
                format!("there is no {}; name a VCR dataset with --data", real_data.display());
            ensure!(self.cases == ["all"] && self.data.is_none(), "{absent}");
            println!("SKIPPED the cases on real data: {absent}");
            all.retain(|case| !is_real(case));
        }
        Ok(all)
    }

    fn cards(&self, case: &Case) -> Vec<Card> {
        let modes =
            case.modes.iter().filter(|mode| self.modes.is_empty() || self.modes.contains(mode));
        let cards = modes
            .flat_map(|&mode| self.sm.iter().map(move |&capability| Card { capability, mode }));
        cards.filter(|card| card.mode.runs_on(card.capability)).collect()
    }

    /// Prints each run's result, and returns how many have failed.
    fn run_case(&self, case: &Case, bench: &Bench) -> usize {
        let cards = self.cards(case);
        if cards.is_empty() {
            return 0;
        }
        let reference = match bench.reference(&case.kind) {
            Ok(reference) => reference,
            Err(error) => {
                println!("FAILED {} on the CPU: {error:#}", case.name);
                return cards.len();
            }
        };
        let mut failed = 0;
        for card in cards {
            let started = Instant::now();
            let Verdict { mut figures, faults } =
                bench.judge(&case.kind, &reference, card).unwrap_or_else(|error| Verdict {
                    faults: vec![format!("{error:#}")],
                    ..Verdict::default()
                });
            figures.push(format!("{} s", started.elapsed().as_secs()));
            let verdict = if faults.is_empty() { "ok" } else { "FAILED" };
            let run = format!("{}, sm_{}, {}", case.name, card.capability, card.mode.name());
            let shown: String =
                faults.iter().take(FAULTS_SHOWN).map(|own| format!("\n    {own}")).collect();
            println!("{verdict} {run}: {}{shown}", figures.join(", "));
            failed += usize::from(!faults.is_empty());
        }
        failed
    }

    fn run_command(&self, kept: &Path, stand_in: &StandIn) -> Result<()> {
        let mut command = Command::new(&self.command[0]);
        stand_in.emulate(&mut command, kept)?.env("STANDIN_SM", self.sm[0].to_string());
        let repeats = tempfile::tempdir_in(kept)?;
        command.env("STANDIN_REPEATS", repeats.path());
        command.env("STANDIN_EXACT", if self.modes == [Mode::Exact] { "1" } else { "0" });
        let status =
            command.args(&self.command[1..]).status().context("cannot start the command")?;
        let counts =
            Counts::read(&stand_in.log(), 0).context("the command has not used the card")?;
        counts.findings.iter().for_each(|finding| eprintln!("{finding}"));
        ensure!(
            counts.findings.is_empty(),
            "a card might give other values; {}/sources has the kernels",
            kept.display()
        );
        ensure!(status.success(), "the command failed ({status})");
        Ok(())
    }
}
