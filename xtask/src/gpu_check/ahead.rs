//! Compiling a stage's kernels on all cores before it runs.
//!
//! A process compiles its kernels one after another, as it meets them. So the stage first runs
//! against a stand-in of the same card, which takes seconds and leaves each kernel's source.

use std::any::Any;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use burn::tensor::backend::AutodiffBackend;
use cubecl::Runtime;
use cubecl::cuda::CudaRuntime;
use vcr_data::Part;
use vcr_train::backend::{Job, compile_ahead};

use super::stages::{Device, Task, xtask};
use crate::process::in_parallel;
use crate::standin::{self, StandIn};

/// A process that compiles holds a context on the card.
const MIB_PER_CONTEXT: usize = 768;

/// Fills in what the stand-in needs in order to pass for the card, if `device` is CUDA's.
pub fn describe_card(device: &dyn Any, described: &mut Device) -> Result<()> {
    use cudarc::driver::result::{device, mem_get_info};
    use cudarc::driver::sys::CUdevice_attribute::*;

    let Some(device) = device.downcast_ref() else { return Ok(()) };
    // SAFETY: the driver has just returned this card.
    let ask = |attribute| unsafe { device::get_attribute(device::get(0)?, attribute) };
    let major = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    described.capability =
        (10 * major + ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?).try_into()?;
    described.multiprocessors = ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.try_into()?;
    // Only the device's own thread has its context.
    described.free_mib = CudaRuntime::client(device).exclusive(mem_get_info)??.0 >> 20;
    Ok(())
}

/// Returns how many kernels were new.
pub fn compile(tasks: &[Task], card: &Device, jobs: usize, log: &File) -> Result<usize> {
    let scratch = tempfile::tempdir()?;
    let (folder, sources) = (scratch.path(), scratch.path().join("sources"));
    let stand_in = StandIn::new(folder, &standin::library()?, &["cuda", "nvrtc"])?;
    fs::create_dir(&sources)?;
    let rehearsals = in_parallel(jobs, tasks, |task| {
        let mut command = xtask(task, "cuda")?;
        if ["check-models", "bench-train"].contains(&&*task[0]) {
            command.arg("--rehearse");
        }
        // The card may itself be a stand-in, whose settings are not this one's.
        for (name, _) in
            std::env::vars_os().filter(|own| own.0.to_string_lossy().starts_with("STANDIN_"))
        {
            command.env_remove(name);
        }
        stand_in.attach(&mut command).env_remove(standin::LOG).env("STANDIN_SOURCES", &sources);
        command.env("STANDIN_SM", card.capability.to_string());
        command.env("STANDIN_MULTIPROCESSORS", card.multiprocessors.to_string());
        command.env("STANDIN_MIB", card.free_mib.to_string());
        // Its values are all wrong, so its verdict says nothing.
        anyhow::Ok(
            command.current_dir(folder).stdout(Stdio::null()).stderr(Stdio::null()).status()?,
        )
    });
    rehearsals.into_iter().try_for_each(|status| status.map(drop))?;
    let mut kept = folder.join("vcr-train/kernels").read_dir()?.flatten().map(|entry| entry.path());
    let rehearsed = kept.find(|file| file.extension().is_some_and(|end| end == "zip"));
    let rehearsed = rehearsed.context("the rehearsal has left no kernels")?;

    let jobs = jobs.min(card.free_mib / MIB_PER_CONTEXT).max(1);
    let counts = in_parallel(jobs, &Vec::from_iter(0..jobs), |job| {
        let mut command = xtask(&["compile-ahead", &format!("{job}/{jobs}")], "cuda")?;
        let output = command.args([&rehearsed, &sources]).stderr(log.try_clone()?).output()?;
        ensure!(output.status.success(), "a process has failed; see log.txt");
        Ok(String::from_utf8(output.stdout)?.trim().parse::<usize>()?)
    });
    counts.into_iter().sum()
}

#[derive(clap::Args)]
pub struct CompileAhead {
    part: Part,
    rehearsed: PathBuf,
    sources: PathBuf,
}

impl Job for CompileAhead {
    type Output = ();

    fn run<B: AutodiffBackend>(self, _: &B::Device) -> Result<()> {
        println!("{}", compile_ahead(&self.rehearsed, &self.sources, self.part)?);
        Ok(())
    }
}
