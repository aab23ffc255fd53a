//! Whether a GPU backend works here, and on which card.

#[cfg(any(feature = "wgpu", feature = "cuda"))]
use anyhow::{Result, ensure};
#[cfg(any(feature = "wgpu", feature = "cuda"))]
use burn::prelude::*;

#[cfg(any(feature = "wgpu", feature = "cuda"))]
use super::{cache, faults};
#[cfg(feature = "cuda")]
use super::{nvidia, toolkit::Remedy};

#[derive(Clone)]
pub struct Gpu {
    pub description: String,
    pub is_software: bool,
}

/// Why a backend cannot be used.
#[derive(Clone, Debug, Default)]
pub struct Unusable {
    reason: String,
    /// Whether there is a card that the user will have meant to train on.
    pub has_card: bool,
    #[cfg(feature = "cuda")]
    pub remedy: Option<Remedy>,
}

impl Unusable {
    fn because(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), ..Self::default() }
    }
}

impl std::fmt::Display for Unusable {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.reason)?;
        #[cfg(feature = "cuda")]
        if let Some(remedy) = &self.remedy {
            write!(f, "; {remedy}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Unusable {}

pub type Probe = Result<Gpu, Unusable>;

#[cfg(not(feature = "wgpu"))]
pub fn wgpu(_: &[u16]) -> Probe {
    Err(Unusable::because("this build lacks it; build with `--features wgpu`"))
}

#[cfg(not(feature = "cuda"))]
pub fn cuda(_: &[u16]) -> Probe {
    Err(Unusable::because("this build lacks it; build with `--features cuda`"))
}

/// Tries the first of the discrete GPUs `numbers`, or else the default device.
#[cfg(feature = "wgpu")]
pub fn wgpu(numbers: &[u16]) -> Probe {
    use burn::backend::wgpu::{graphics::AutoGraphicsApi, init_setup};

    // A device can be set up only once.
    static PROBE: std::sync::OnceLock<Probe> = std::sync::OnceLock::new();
    let probe = || {
        cache::configure(true)?;
        // A wrong number is reported later, and is no reason to pass the backend over.
        let devices = super::devices::<super::Wgpu>(numbers).unwrap_or_default();
        let device = devices.first().cloned().unwrap_or_default();
        let info = init_setup::<AutoGraphicsApi>(&device, Default::default()).adapter.get_info();
        let description = format!("WGPU, {} ({})", info.name, info.backend);
        cache::load(
            &format!("{description} {} {} {numbers:?}", info.driver, info.driver_info),
            None,
        )?;
        try_kernel::<super::Wgpu>(&device)?;
        Ok(Gpu { description, is_software: format!("{:?}", info.device_type) == "Cpu" })
    };
    let explain = |error| {
        let cause = cause(&error);
        Unusable::because(format!("it needs a Vulkan driver, or Metal on macOS ({cause})"))
    };
    PROBE.get_or_init(|| faults::catching(probe).map_err(explain)).clone()
}

/// Tries the first of the cards `numbers`, or else card 0, and opens no other.
#[cfg(feature = "cuda")]
pub fn cuda(numbers: &[u16]) -> Probe {
    static PROBE: std::sync::OnceLock<Probe> = std::sync::OnceLock::new();
    let probe = || {
        let count = nvidia::card_count().map_err(|none| Unusable {
            has_card: none.is_broken,
            ..Unusable::because(none.reason)
        })?;
        // A wrong number is reported later, and is no reason to pass the backend over.
        let mut numbers: Vec<_> =
            numbers.iter().copied().filter(|&number| number < count).collect();
        if numbers.is_empty() {
            numbers.push(0);
        }
        faults::catching(|| start_cuda(&numbers)).map_err(|error| Unusable {
            reason: cause(&error),
            has_card: true,
            remedy: remedy(numbers[0]),
        })
    };
    PROBE.get_or_init(probe).clone()
}

#[cfg(feature = "cuda")]
fn start_cuda(numbers: &[u16]) -> Result<Gpu> {
    let mut cards =
        numbers.iter().map(|&number| nvidia::card(number)).collect::<Result<Vec<_>>>()?;
    cards.dedup();
    let (compiler, headers) = (nvidia::compiler_version()?, cubecl::cuda::install::cuda_path());
    let names = Vec::from_iter(cards.iter().map(ToString::to_string)).join(" and ");
    // CubeCL has one cache of kernels for all cards, and one of tuning for each card's number.
    let (description, are_alike) = (format!("CUDA, {names}"), cards.len() == 1);
    cache::configure(are_alike)?;
    let places = if are_alike { String::new() } else { format!("{numbers:?}") };
    let is_first = !cache::load(&format!("{description} NVRTC {compiler} {places}"), headers)?;
    if is_first {
        cards.iter().try_for_each(|card| nvidia::check_compiler(card.capability))?;
    }
    try_kernel::<super::Cuda>(&cubecl::cuda::CudaDevice::new(numbers[0].into()))?;
    if is_first {
        note!("first start on this card: compiling its kernels takes some minutes, once");
    }
    Ok(Gpu { description, is_software: false })
}

/// After a failure on this card. `None` if NVRTC and its headers are not to blame.
#[cfg(feature = "cuda")]
fn remedy(number: u16) -> Option<Remedy> {
    let (capability, driver) =
        (nvidia::card(number).ok()?.capability, nvidia::driver_version().ok()?);
    let compiles = nvidia::compiler_version().is_ok_and(|compiler| compiler <= driver)
        && nvidia::check_compiler(capability).is_ok();
    (!compiles).then(|| Remedy::find(capability, driver))
}

/// The GPU runtimes report a missing driver only by panicking, some on a thread of their own.
#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn cause(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(faults::Fault::OutOfMemory) => "its card has no free memory".into(),
        Some(faults::Fault::Other(cause)) => cause.split(". ").next().unwrap_or(cause).into(),
        _ => format!("{error:#}"),
    }
}

#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn try_kernel<B: Backend>(device: &B::Device) -> Result<()> {
    let sum = (Tensor::<B, 1>::from_floats([1.0, 2.0], device) * 2.0).sum();
    ensure!(sum.into_scalar().elem::<f32>() == 6.0, "a test kernel gave a wrong result");
    Ok(())
}
