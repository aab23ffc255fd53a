//! What Burn's `Backend` does not say about a GPU.

#![cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(unused_variables))]

use std::any::Any;

use burn::prelude::Backend;
use burn::tensor::DType;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
use cubecl::Runtime;
#[cfg(feature = "cuda")]
use cubecl::cuda::CudaRuntime;
#[cfg(feature = "wgpu")]
use cubecl::wgpu::WgpuRuntime;

/// Bytes of a GPU's memory.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Held by this thread's tensors.
    pub in_use: u64,
    /// What further tensors can take.
    pub available: u64,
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
        return Some(Memory { in_use: usage.bytes_in_use, available });
    }
    #[cfg(feature = "wgpu")]
    if let Some(device) = device.downcast_ref() {
        // WGPU does not tell a card's size. Most allow buffers of 2 GiB and have 8 GiB or more.
        let client = WgpuRuntime::client(device);
        let (in_use, size) = (
            client.memory_usage().ok()?.bytes_in_use,
            4 * client.properties().memory.max_page_size.min(2 << 30),
        );
        return Some(Memory { in_use, available: size.saturating_sub(in_use) });
    }
    None
}

/// Whether a device computes in bf16. CubeCL claims that for every CUDA card.
pub fn has_bf16<B: Backend>(device: &B::Device) -> bool {
    #[cfg(feature = "cuda")]
    if let Some(device) = (device as &dyn Any).downcast_ref() {
        // Both came with Ampere.
        return CudaRuntime::client(device).features().copy_async;
    }
    B::supports_dtype(device, DType::BF16)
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
