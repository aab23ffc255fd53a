//! Choosing a backend at run time. No other module names a concrete one.

use std::any::TypeId;

use anyhow::{Result, anyhow, ensure};
use burn::backend::Autodiff;
use burn::tensor::DType;
use burn::tensor::backend::{AutodiffBackend, Backend, Device, DeviceId};
use vcr_models::Precision;

/// The CPU backend, with gradients.
pub type Cpu = Autodiff<burn_flex::Flex>;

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

pub(crate) fn check_precision<B: Backend>(precision: Precision, device: &B::Device) -> Result<()> {
    if precision == Precision::Bf16 {
        ensure!(
            B::supports_dtype(device, DType::BF16),
            "this device has no bf16; use --precision f32, or the cuda backend on an Ampere GPU or later"
        );
        if is_cpu::<B>() {
            eprintln!("note: the CPU emulates bf16, which is slower than f32");
        }
    }
    Ok(())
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
    /// CUDA, else a hardware GPU through WGPU, else the CPU.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// Vulkan, Metal or DirectX; needs the `wgpu` feature.
    Wgpu,
    /// An NVIDIA GPU; needs the `cuda` feature.
    Cuda,
}

impl BackendChoice {
    /// Runs `job`, after saying on standard error which device it gets.
    pub fn run<J: Job>(self, job: J) -> Result<J::Output> {
        let (choice, description) = self.resolve()?;
        eprintln!("device: {description}");
        match choice {
            #[cfg(feature = "wgpu")]
            Self::Wgpu => job.run::<Autodiff<burn::backend::Wgpu>>(&Default::default()),
            #[cfg(feature = "cuda")]
            Self::Cuda => job.run::<Autodiff<burn::backend::Cuda>>(&Default::default()),
            _ => job.run::<Cpu>(&Default::default()),
        }
    }

    /// The backend that this choice comes to, and its device in words.
    pub fn resolve(self) -> Result<(Self, String)> {
        let found = |name: &str, probe: Probe| {
            probe.map_err(|reason| anyhow!("the {name} backend is not available: {reason}"))
        };
        match self {
            Self::Cpu => Ok((self, format!("CPU, threads: {}", rayon::current_num_threads()))),
            Self::Wgpu => Ok((self, found("wgpu", probe_wgpu())?.description)),
            Self::Cuda => Ok((self, found("cuda", probe_cuda())?.description)),
            Self::Auto => {
                let probes = [(Self::Cuda, probe_cuda as fn() -> Probe), (Self::Wgpu, probe_wgpu)];
                // A software GPU is tens of times slower than the CPU backend.
                let gpu = probes.into_iter().find_map(|(choice, probe)| {
                    probe().ok().filter(|gpu| !gpu.is_software).map(|gpu| (choice, gpu.description))
                });
                gpu.map_or_else(|| Self::Cpu.resolve(), Ok)
            }
        }
    }
}

#[derive(Clone)]
struct Gpu {
    description: String,
    is_software: bool,
}

type Probe = Result<Gpu, String>;

#[cfg(not(feature = "wgpu"))]
fn probe_wgpu() -> Probe {
    Err("this build lacks it; build with `--features wgpu`".into())
}

#[cfg(not(feature = "cuda"))]
fn probe_cuda() -> Probe {
    Err("this build lacks it; build with `--features cuda`".into())
}

#[cfg(feature = "wgpu")]
fn probe_wgpu() -> Probe {
    use burn::backend::wgpu::{graphics::AutoGraphicsApi, init_setup};

    // A device can be set up only once.
    static PROBE: std::sync::OnceLock<Probe> = std::sync::OnceLock::new();
    let describe = || {
        let info = init_setup::<AutoGraphicsApi>(&Default::default(), Default::default())
            .adapter
            .get_info();
        let is_software = format!("{:?}", info.device_type) == "Cpu";
        let mut description = format!("WGPU, {} ({})", info.name, info.backend);
        if is_software && cfg!(feature = "autotune") {
            description += "; autotuning takes many minutes on a software device, \
                            and `--no-default-features` builds without it";
        }
        Gpu { description, is_software }
    };
    PROBE
        .get_or_init(|| {
            try_kernel::<burn::backend::Wgpu>(
                "it needs a Vulkan, Metal or DirectX driver",
                describe,
            )
        })
        .clone()
}

#[cfg(feature = "cuda")]
fn probe_cuda() -> Probe {
    static PROBE: std::sync::OnceLock<Probe> = std::sync::OnceLock::new();
    let needs = "it needs an NVIDIA driver, NVRTC and the toolkit's headers under CUDA_PATH";
    let describe = || Gpu { description: "CUDA".into(), is_software: false };
    PROBE.get_or_init(|| try_kernel::<burn::backend::Cuda>(needs, describe)).clone()
}

/// The GPU runtimes report a missing driver only by panicking, some on a thread of their own.
#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn try_kernel<B: Backend>(needs: &str, describe: fn() -> Gpu) -> Probe {
    use burn::prelude::{ElementConversion, Tensor};

    let (sender, panics) = std::sync::mpsc::channel();
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        _ = sender.send(panic.payload_as_str().unwrap_or_default().to_owned())
    }));
    let outcome = std::panic::catch_unwind(|| {
        let gpu = describe();
        let sum = (Tensor::<B, 1>::from_floats([1.0, 2.0], &Default::default()) * 2.0).sum();
        (sum.into_scalar().elem::<f32>() == 6.0).then_some(gpu)
    });
    std::panic::set_hook(hook);
    outcome.ok().flatten().ok_or_else(|| {
        let cause = panics.try_recv().unwrap_or("a test kernel gave a wrong result".into());
        let end = ["\n", ". ", " - "].iter().filter_map(|end| cause.find(end)).min();
        format!("{needs} ({})", &cause[..end.unwrap_or(cause.len())])
    })
}
