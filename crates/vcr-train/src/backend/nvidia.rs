//! Questions for NVIDIA's driver and compiler, none of which opens a context on a card.

use std::ffi::{CStr, c_char};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use cubecl::cuda::install::{cccl_include_path, cuda_path, include_path};
use cudarc::driver::result::{device, init};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};
use cudarc::nvrtc::result::{
    compile_program, create_program, destroy_program, get_program_log, get_ptx,
};

use super::toolkit::Version;

/// Why the driver offers no card.
pub struct NoCard {
    pub reason: String,
    /// Whether the machine has one all the same, which the user has not hidden.
    pub is_broken: bool,
}

pub fn card_count() -> Result<u16, NoCard> {
    // SAFETY: this loads the library that CubeCL would load, and calls nothing in it.
    let has_driver = unsafe { cudarc::driver::sys::is_culib_present() };
    let reason = match has_driver.then(|| init().and_then(|()| device::get_count())) {
        Some(Ok(count @ 1..)) => return Ok(count as u16),
        Some(Err(error)) if ![CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY].contains(&error.0) => {
            let reason = format!("the driver reports {:?}; see what `nvidia-smi` says", error.0);
            return Err(NoCard { reason, is_broken: true });
        }
        Some(_) => "the driver finds no card",
        None => "there is no libcuda",
    };
    let is_hidden = std::env::var("CUDA_VISIBLE_DEVICES")
        .is_ok_and(|cards| ["", "-1", "NoDevFiles"].contains(&cards.trim()));
    if is_hidden || !lists_a_card("/sys/bus/pci/devices".as_ref()) {
        return Err(NoCard { reason: reason.into(), is_broken: false });
    }
    let remedy = "install NVIDIA's driver, or give this job or container the card";
    Err(NoCard {
        reason: format!("{reason}, though this machine has one; {remedy}"),
        is_broken: true,
    })
}

/// Whether Linux's list of PCI devices has a display controller of NVIDIA's.
fn lists_a_card(devices: &Path) -> bool {
    devices.read_dir().into_iter().flatten().flatten().any(|device| {
        let read = |name| std::fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").starts_with("0x10de") && read("class").starts_with("0x03")
    })
}

#[derive(PartialEq)]
pub struct Card {
    pub name: String,
    /// Such as 90 for sm_90.
    pub capability: u32,
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} (sm_{})", self.name, self.capability)
    }
}

pub fn card(number: u16) -> Result<Card> {
    let card = device::get(number.into())?;
    // SAFETY: the driver has just returned this card.
    let ask = |attribute| unsafe { device::get_attribute(card, attribute) };
    let major = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Card { name: device::get_name(card)?, capability: (10 * major + minor).try_into()? })
}

/// The newest CUDA whose PTX the driver can load.
pub fn driver_version() -> Result<Version> {
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version).result()? };
    Ok(Version(version as u32 / 1000, version as u32 % 1000 / 10))
}

pub fn compiler_version() -> Result<Version> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the first call only loads the library, and the second writes two integers.
    unsafe {
        ensure!(
            cudarc::nvrtc::sys::is_culib_present(),
            "there is no libnvrtc on the loader's path"
        );
        cudarc::nvrtc::sys::nvrtcVersion(&mut major, &mut minor).result()?;
    }
    // cudarc loads these too.
    ensure!(!(9..12).contains(&major), "NVRTC {major}.{minor} is too old");
    Ok(Version(major as u32, minor as u32))
}

/// Fails if NVRTC does not know the card, or lacks a header. Without some, tuning would drop the
/// fastest kernels without a word.
pub fn check_compiler(capability: u32) -> Result<()> {
    ensure!(cuda_path().is_some(), "CUDA_PATH is not set");
    let source = c"#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <mma.h>
#if __CUDA_ARCH__ >= 700
#include <cooperative_groups/memcpy_async.h>
#include <cuda/barrier>
#endif";
    compile(source, capability).map(drop)
}

/// The PTX, with the options that CubeCL gives. The error is the compiler's first.
pub fn compile(source: &CStr, capability: u32) -> Result<Vec<c_char>> {
    let suffix = if capability >= 90 { "a" } else { "" };
    let mut options =
        vec![format!("--gpu-architecture=sm_{capability}{suffix}"), "-lineinfo".into()];
    for folder in [include_path(), cccl_include_path()] {
        options.push(format!("--include-path={}", folder.display()));
    }
    let program = create_program(source, None)?;
    // SAFETY: the program was just created, and is not used after it is destroyed.
    let outcome = unsafe {
        let outcome = match compile_program(program, &options) {
            Ok(()) => Ok(get_ptx(program)?),
            Err(_) => Err(text(&get_program_log(program)?)),
        };
        destroy_program(program)?;
        outcome
    };
    outcome.map_err(|log| {
        let error = log.lines().find_map(|line| line.rsplit_once("error: "));
        anyhow!("NVRTC says: {}", error.map_or("it does not compile", |error| error.1))
    })
}

/// Up to the first 0.
pub fn text(characters: &[c_char]) -> String {
    let bytes = characters.iter().map(|&own| own.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_nvidias_display_controllers_are_cards() {
        let devices = tempfile::tempdir().unwrap();
        // Another maker's card, NVIDIA's audio function, and its 3D controller.
        for (vendor, class, is_card) in [
            ("0x1002", "0x030000", false),
            ("0x10de", "0x040300", false),
            ("0x10de", "0x030200", true),
        ] {
            let device = devices.path().join(class);
            std::fs::create_dir(&device).unwrap();
            std::fs::write(device.join("vendor"), format!("{vendor}\n")).unwrap();
            std::fs::write(device.join("class"), format!("{class}\n")).unwrap();
            assert_eq!(super::lists_a_card(devices.path()), is_card);
        }
    }
}
