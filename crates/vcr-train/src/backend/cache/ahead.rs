//! Compiling kernels before they are needed. CubeCL compiles one at a time, on the device's thread,
//! so only separate processes can share the work.
//!
//! The kernels come from a rehearsal against `xtask`'s stand-in for the card. Its archive has the
//! right keys, but in place of each kernel's PTX the name of a file with its source.

use std::ffi::{CString, c_char};
use std::path::Path;

use anyhow::{Context, Result};
use cubecl::Runtime;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cudarc::driver::result::module;
use serde::{Deserialize, Serialize};
use vcr_data::Part;

use super::archive::Archive;
use super::cache;
use super::records::Record;
use crate::backend::nvidia;

/// As `cubecl-cuda` writes them.
#[derive(Serialize, Deserialize)]
struct Entry {
    key: ciborium::Value,
    value: Kernel,
}

#[derive(Serialize, Deserialize)]
struct Kernel {
    entrypoint_name: String,
    shared_mem_bytes: usize,
    ptx: Vec<c_char>,
}

/// Adds a part of the `rehearsed` kernels to the cache of card 0, which must have been picked.
/// Returns how many it has compiled.
pub fn compile_ahead(rehearsed: &Path, sources: &Path, part: Part) -> Result<usize> {
    let archive = cache().as_ref().and_then(|cache| cache.archive.as_ref().map(Archive::names));
    let known = archive.context("there is no folder to keep kernels in; set XDG_CACHE_HOME")?;
    let mut kernels = Archive(rehearsed.into()).read()?;
    // The stand-in's tuning is noise.
    kernels.retain(|record| record.name.contains(".cbor/"));
    let (client, capability) =
        (CudaRuntime::client(&CudaDevice::new(0)), nvidia::card(0)?.capability);

    let mut compiled = 0;
    for Record { name, bytes } in part.of(kernels).filter(|record| !known.contains(&record.name)) {
        let mut entry: Entry = ciborium::from_reader(&bytes[..])?;
        let file = sources.join(format!("{}.cu", nvidia::text(&entry.value.ptx)));
        // The program itself reports a kernel that does not compile, if it needs it.
        let Ok(ptx) = nvidia::compile(&CString::new(std::fs::read(file)?)?, capability) else {
            continue;
        };
        // The driver compiles the PTX in its turn, and has a cache of its own.
        // SAFETY: the PTX ends with a 0, and only the device's own thread has its context.
        _ = client.exclusive(|| unsafe {
            _ = module::load_data(ptx.as_ptr().cast()).and_then(|loaded| module::unload(loaded));
        });
        entry.value.ptx = ptx;
        let mut bytes = Vec::new();
        ciborium::into_writer(&entry, &mut bytes)?;
        if let Some(cache) = cache().as_mut() {
            cache.unsaved.push(Record { name, bytes });
        }
        compiled += 1;
    }
    Ok(compiled)
}
