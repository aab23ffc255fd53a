//! Choosing a backend at run time. No other module names a concrete one.

#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod cache;
pub(crate) mod card;
pub(crate) mod faults;
#[cfg(feature = "cuda")]
mod nvidia;
mod probe;
#[cfg(feature = "cuda")]
mod toolkit;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod tuning;

use std::any::TypeId;

use anyhow::{Error, Result, ensure};
use burn::backend::Autodiff;
use burn::tensor::backend::{AutodiffBackend, Backend, Device, DeviceId};
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use cache::ahead::compile_ahead;
use vcr_models::Precision;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
pub(crate) use {
    cache::close as close_cache, cache::save as save_cache, tuning::show_progress as show_tuning,
};

/// The CPU backend, with gradients.
pub type Cpu = Autodiff<burn_flex::Flex>;

// Burn's aliases of these names come under `Fusion` if any crate asks for it. The layers' kernels
// leave it little to fuse, and it would compile thousands of kernels, one of them wrong.
#[cfg(feature = "wgpu")]
pub(crate) type Wgpu = burn_cubecl::CubeBackend<cubecl::wgpu::WgpuRuntime, f32, i32, u32>;
#[cfg(feature = "cuda")]
pub(crate) type Cuda = burn_cubecl::CubeBackend<cubecl::cuda::CudaRuntime, f32, i32, u8>;

#[cfg(not(any(feature = "wgpu", feature = "cuda")))]
pub(crate) fn save_cache() {}

/// Where worker threads make batches.
pub(crate) type Host = burn_flex::Flex;

/// Whether this build has any GPU backend.
pub(crate) const HAS_GPU: bool = cfg!(any(feature = "wgpu", feature = "cuda"));

pub(crate) fn is_cpu<B: Backend>() -> bool {
    TypeId::of::<B::Device>() == TypeId::of::<burn_flex::FlexDevice>()
}

/// The discrete GPUs with these numbers. On the CPU, each number is one more replica.
pub fn devices<B: Backend>(numbers: &[u16]) -> Result<Vec<B::Device>> {
    const DISCRETE: u16 = 0;
    let device = |(place, &number): (usize, &u16)| {
        ensure!(!numbers[..place].contains(&number), "--devices names {number} twice");
        if is_cpu::<B>() {
            return Ok(Default::default());
        }
        let count = B::device_count(DISCRETE);
        ensure!(
            usize::from(number) < count,
            "--devices names GPU {number}, but this machine has {count} discrete GPUs, counted from 0"
        );
        Ok(B::Device::from_id(DeviceId::new(DISCRETE, number)))
    };
    numbers.iter().enumerate().map(device).collect()
}

/// Refuses a precision that `device` lacks, and says if training there will be slow.
pub(crate) fn check_device<B: Backend>(precision: Precision, device: &B::Device) -> Result<()> {
    if !is_cpu::<B>() && fused_ops::target::<B>().is_none() {
        warning!(
            "this backend runs none of the layers' kernels, which is far slower; under Burn's `Fusion`, turn on the `fusion` feature of vcr-train"
        );
    }
    let (name, needs) = match precision {
        Precision::Bf16 => {
            ("bf16", "--precision f16 or f32, or the cuda backend on an Ampere GPU or later")
        }
        Precision::F16 => ("f16", "--precision f32, or the cuda backend"),
        _ => return Ok(()),
    };
    ensure!(
        card::trains_in::<B>(precision, device),
        "this device has no {name} for training; use {needs}"
    );
    if is_cpu::<B>() {
        note!("note: the CPU emulates {name}, which is slower than f32");
    }
    Ok(())
}

/// If `error` is for want of a CUDA that has been found elsewhere, runs this program again with it.
#[doc(hidden)]
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn restart_if_cuda_was_found(error: &Error) {
    #[cfg(feature = "cuda")]
    if let Some(probe::Unusable { remedy: Some(remedy), .. }) = error.downcast_ref() {
        remedy.restart();
    }
}

/// Work that can run on any backend.
pub trait Job {
    /// What the work gives.
    type Output;

    /// Does the work.
    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Self::Output>;
}

/// Where to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum BackendChoice {
    /// CUDA if there is an NVIDIA card, else a hardware GPU through WGPU, else the CPU.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// Vulkan, or Metal on macOS; needs the `wgpu` feature.
    Wgpu,
    /// An NVIDIA GPU; needs the `cuda` feature.
    Cuda,
}

impl BackendChoice {
    /// Runs `job`, after a note of which device it gets. Any failure of a GPU is an
    /// error, and its compiled kernels are kept for the next start.
    pub fn run<J: Job>(self, job: J) -> Result<J::Output> {
        self.pick(&[])?.run(job)
    }

    /// The backend that this choice comes to, and its device in words.
    pub fn resolve(self) -> Result<(Self, String)> {
        let picked = self.pick(&[])?;
        Ok((picked.choice, picked.description()))
    }

    /// Whether it comes to a GPU that is no software device.
    #[doc(hidden)]
    pub fn is_hardware(self) -> Result<bool> {
        Ok(self.pick(&[])?.gpu.is_some_and(|gpu| !gpu.is_software))
    }

    /// For work on the discrete GPUs `numbers`, or else on the default device.
    pub(crate) fn pick(self, numbers: &[u16]) -> Result<Picked> {
        let mut picked = Picked {
            choice: Self::Cpu,
            gpu: None,
            number: numbers.first().copied(),
            notes: Vec::new(),
        };
        let backends = [
            (Self::Cuda, "cuda", cfg!(feature = "cuda"), probe::cuda as fn(&[u16]) -> probe::Probe),
            (Self::Wgpu, "wgpu", cfg!(feature = "wgpu"), probe::wgpu),
        ];
        for (choice, name, is_built, probe) in backends {
            if self != choice && !(self == Self::Auto && is_built) {
                continue;
            }
            let reason = match probe(numbers) {
                Ok(gpu) if gpu.is_software && self == Self::Auto => {
                    format!(
                        "{} is a software device, far slower than the CPU backend",
                        gpu.description
                    )
                }
                Ok(gpu) => return Ok(Picked { choice, gpu: Some(gpu), ..picked }),
                Err(unusable) if self == Self::Auto && !unusable.has_card => unusable.to_string(),
                Err(unusable) => {
                    let other =
                        if self == Self::Auto { " (--backend cpu does without it)" } else { "" };
                    let failure = format!("the {name} backend is not available{other}");
                    return Err(Error::new(unusable).context(failure));
                }
            };
            picked.notes.push(format!("passing over the {name} backend: {reason}"));
        }
        Ok(picked)
    }
}

/// What a [`BackendChoice`] has come to.
pub(crate) struct Picked {
    pub choice: BackendChoice,
    gpu: Option<probe::Gpu>,
    number: Option<u16>,
    /// Why other backends were not taken.
    notes: Vec<String>,
}

impl Picked {
    fn description(&self) -> String {
        match &self.gpu {
            Some(gpu) => gpu.description.clone(),
            None => format!("CPU, threads: {}", rayon::current_num_threads()),
        }
    }

    pub fn run<J: Job>(self, job: J) -> Result<J::Output> {
        self.notes.iter().for_each(|note| note!("note: {note}"));
        note!("device: {}", self.description());
        match self.choice {
            #[cfg(feature = "wgpu")]
            BackendChoice::Wgpu => self.run_on::<Autodiff<Wgpu>, J>(job),
            #[cfg(feature = "cuda")]
            BackendChoice::Cuda => self.run_on::<Autodiff<Cuda>, J>(job),
            _ => self.run_on::<Cpu, J>(job),
        }
    }

    fn run_on<B: AutodiffBackend, J: Job>(&self, job: J) -> Result<J::Output> {
        let device = devices::<B>(self.number.as_slice())?.pop().unwrap_or_default();
        let outcome = faults::checked::<B, _>(&device, || job.run::<B>(&device));
        save_cache();
        outcome
    }
}
