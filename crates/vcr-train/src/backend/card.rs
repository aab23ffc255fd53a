//! What Burn's `Backend` does not say about a GPU.

#![cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(unused_variables))]

use std::any::Any;

use burn::prelude::Backend;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
use cubecl::Runtime;
#[cfg(feature = "cuda")]
use cubecl::cuda::CudaRuntime;
#[cfg(feature = "wgpu")]
use cubecl::wgpu::WgpuRuntime;
use vcr_models::Precision;

/// Bytes of a GPU's memory.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Held by this thread's tensors.
    pub in_use: u64,
    /// What further tensors can take.
    pub available: u64,
    /// The pool's largest page, a quarter of the card. One large tensor makes it reserve all that.
    pub page: u64,
}

/// `None` for anything but a GPU.
pub fn memory(device: &dyn Any) -> Option<Memory> {
    #[cfg(feature = "cuda")]
    if let Some(device) = device.downcast_ref() {
        let client = CudaRuntime::client(device);
        let usage = client.memory_usage().ok()?;
        // Only the device's own thread has its context.
        let (free, _) = client.exclusive(cudarc::driver::result::mem_get_info).ok()?.ok()?;
        let available = free as u64 + usage.bytes_reserved - usage.bytes_in_use;
        let page = client.properties().memory.max_page_size;
        return Some(Memory { in_use: usage.bytes_in_use, available, page });
    }
    #[cfg(feature = "wgpu")]
    if let Some(device) = device.downcast_ref() {
        // WGPU does not tell a card's size. Most allow buffers of 2 GiB and have 8 GiB or more.
        let client = WgpuRuntime::client(device);
        let in_use = client.memory_usage().ok()?.bytes_in_use;
        let mut size = 4 * client.properties().memory.max_page_size.min(2 << 30);
        // A Mac's GPU shares the host's memory, and can give zeros without an error when it is full.
        if let Some(host) = crate::process::memory_limit().filter(|_| cfg!(target_os = "macos")) {
            size = size.min(host / 2);
        }
        return Some(Memory { in_use, available: size.saturating_sub(in_use), page: size / 4 });
    }
    None
}

/// Whether `device` can train in `precision`.
pub fn trains_in<B: Backend>(precision: Precision, device: &B::Device) -> bool {
    #[cfg(feature = "cuda")]
    if let Some(device) = (device as &dyn Any).downcast_ref() {
        // CubeCL claims bf16 for every card. It came with Ampere, as these copies did.
        return precision != Precision::Bf16 || CudaRuntime::client(device).features().copy_async;
    }
    // Loss scaling needs an overflow to give infinity, which WGSL does not promise.
    #[cfg(feature = "wgpu")]
    if precision == Precision::F16 && (device as &dyn Any).is::<cubecl::wgpu::WgpuDevice>() {
        return false;
    }
    B::supports_dtype(device, precision.dtype())
}

pub fn is_cuda(device: &dyn Any) -> bool {
    #[cfg(feature = "cuda")]
    if device.is::<cubecl::cuda::CudaDevice>() {
        return true;
    }
    false
}

/// Whether CubeCL will find NCCL, which it needs in order to copy from card to card.
pub fn has_nccl() -> bool {
    // SAFETY: this loads the library that CubeCL would load, and calls nothing in it.
    #[cfg(feature = "cuda")]
    if unsafe { cudarc::nccl::sys::is_culib_present() } {
        return true;
    }
    false
}
