//! Questions for NVIDIA's driver and compiler, none of which opens a context on a card.

use anyhow::{Result, bail, ensure};
use cubecl::cuda::install::{cccl_include_path, cuda_path, include_path};
use cudarc::driver::result::{device, init};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::nvrtc::result::{compile_program, create_program, destroy_program, get_program_log};

pub fn card_count() -> Result<u16> {
    // SAFETY: this loads the library that CubeCL would load, and calls nothing in it.
    ensure!(unsafe { cudarc::driver::sys::is_culib_present() }, "there is no libcuda");
    init()?;
    Ok(device::get_count()?.try_into()?)
}

/// Such as "NVIDIA H100 80GB HBM3 (sm_90)".
pub fn card(number: u16) -> Result<String> {
    let card = device::get(number.into())?;
    // SAFETY: the driver has just returned this card.
    let ask = |attribute| unsafe { device::get_attribute(card, attribute) };
    let major = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(format!("{} (sm_{major}{minor})", device::get_name(card)?))
}

/// Such as "NVRTC 12.9".
pub fn compiler() -> Result<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the first call only loads the library, and the second writes two integers.
    unsafe {
        ensure!(cudarc::nvrtc::sys::is_culib_present(), "there is no libnvrtc");
        cudarc::nvrtc::sys::nvrtcVersion(&mut major, &mut minor).result()?;
    }
    Ok(format!("NVRTC {major}.{minor}"))
}

/// Without these headers, tuning would drop the fastest kernels without a word.
pub fn check_headers() -> Result<()> {
    ensure!(cuda_path().is_some(), "CUDA_PATH is not set");
    let source = c"#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <mma.h>
#include <cooperative_groups/memcpy_async.h>
#include <cuda/barrier>";
    let folders = [include_path(), cccl_include_path()];
    let mut options = folders.map(|folder| format!("--include-path={}", folder.display())).to_vec();
    options.push("--gpu-architecture=sm_80".into());
    let program = create_program(source, None)?;
    // SAFETY: the program was just created, and is not used after it is destroyed.
    let log = unsafe {
        let log = compile_program(program, &options).err().map(|_| get_program_log(program));
        destroy_program(program)?;
        log.transpose()?
    };
    if let Some(log) = log {
        let log: String = log.iter().map(|&byte| char::from(byte as u8)).collect();
        bail!(
            "{}",
            log.lines().find(|line| line.contains("error")).unwrap_or("the headers do not compile")
        );
    }
    Ok(())
}
