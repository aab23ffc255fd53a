//! Whether a GPU backend works here, and on which card.

#[cfg(any(feature = "wgpu", feature = "cuda"))]
use anyhow::{Result, ensure};
#[cfg(any(feature = "wgpu", feature = "cuda"))]
use burn::prelude::*;

#[cfg(any(feature = "wgpu", feature = "cuda"))]
use super::{cache, faults};

#[derive(Clone)]
pub struct Gpu {
    pub description: String,
    pub is_software: bool,
}

/// The error says why the backend cannot be used.
pub type Probe = Result<Gpu, String>;

#[cfg(not(feature = "wgpu"))]
pub fn wgpu(_: &[u16]) -> Probe {
    Err("this build lacks it; build with `--features wgpu`".into())
}

#[cfg(not(feature = "cuda"))]
pub fn cuda(_: &[u16]) -> Probe {
    Err("this build lacks it; build with `--features cuda`".into())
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
        cache::load(&format!("{description} {} {} {numbers:?}", info.driver, info.driver_info))?;
        try_kernel::<super::Wgpu>(&device)?;
        Ok(Gpu { description, is_software: format!("{:?}", info.device_type) == "Cpu" })
    };
    PROBE.get_or_init(|| explained("it needs a Vulkan, Metal or DirectX driver", probe)).clone()
}

/// Tries the first of the cards `numbers`, or else card 0, and opens no other.
#[cfg(feature = "cuda")]
pub fn cuda(numbers: &[u16]) -> Probe {
    use super::nvidia;

    static PROBE: std::sync::OnceLock<Probe> = std::sync::OnceLock::new();
    let probe = || {
        // A wrong number is reported later, and is no reason to pass the backend over.
        let count = nvidia::card_count()?;
        let mut numbers: Vec<_> =
            numbers.iter().copied().filter(|&number| number < count).collect();
        if numbers.is_empty() {
            numbers.push(0);
        }
        let mut cards =
            numbers.iter().map(|&number| nvidia::card(number)).collect::<Result<Vec<_>>>()?;
        cards.dedup();
        let compiler = nvidia::compiler()?;
        // CubeCL has one cache of kernels for all cards, and one of tuning for each card's number.
        let (description, are_alike) = (format!("CUDA, {}", cards.join(" and ")), cards.len() == 1);
        cache::configure(are_alike)?;
        let places = if are_alike { String::new() } else { format!("{numbers:?}") };
        if !cache::load(&format!("{description} {compiler} {places}"))? {
            nvidia::check_headers()?;
            note!("first start on this card: compiling its kernels takes some minutes, once");
        }
        try_kernel::<super::Cuda>(&cubecl::cuda::CudaDevice::new(numbers[0].into()))?;
        Ok(Gpu { description, is_software: false })
    };
    let needs = "it needs NVRTC 12 or later on the loader's path, its headers under CUDA_PATH, and an NVIDIA driver at least as new";
    PROBE.get_or_init(|| explained(needs, probe)).clone()
}

/// The GPU runtimes report a missing driver only by panicking, some on a thread of their own.
#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn explained(needs: &str, probe: impl FnOnce() -> Result<Gpu>) -> Probe {
    faults::catching(probe).map_err(|error| match error.downcast_ref() {
        Some(faults::Fault::OutOfMemory) => "its card has no free memory".into(),
        Some(faults::Fault::Other(cause)) => {
            format!("{needs} ({})", cause.split(". ").next().unwrap_or(cause))
        }
        None => format!("{needs} ({error:#})"),
    })
}

#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn try_kernel<B: Backend>(device: &B::Device) -> Result<()> {
    let sum = (Tensor::<B, 1>::from_floats([1.0, 2.0], device) * 2.0).sum();
    ensure!(sum.into_scalar().elem::<f32>() == 6.0, "a test kernel gave a wrong result");
    Ok(())
}
