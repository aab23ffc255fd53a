//! Tuning launches each large product many times over, and a newer card runs most of an older one's
//! kernels. With the same source and inputs the emulator would find the same outputs, so it copies
//! those from the first time.

use std::cell::Cell;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, io, slice};

use regex::Regex;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::access::Array;
use super::{Launch, Module, OfLaunch, arena, fault};
use crate::card::CARD;

/// A launch is kept if it has taken this long, and as long again for each 32 kB of its outputs.
const WORTH_KEEPING: Duration = Duration::from_millis(1);

/// A copy would not repeat the finding, so nothing is kept after one.
pub static HAS_FINDINGS: OfLaunch<Cell<bool>> = OfLaunch(Cell::new(false));

/// The same for all forms of a kernel. CubeCL declares its variables, and so places its shared
/// arrays, in a random order.
pub fn identity(source: &str) -> u128 {
    static DECLARATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(\S+ l_\w+(\[\d+\])?;|// Shared .*|.*dynamic_shared_mem\[\d)").unwrap()
    });
    let (mut declarations, statements): (Vec<_>, Vec<_>) =
        source.lines().partition(|line| DECLARATION.is_match(line));
    for line in &mut declarations {
        *line = line.split("dynamic_shared_mem").next().unwrap_or_default();
    }
    declarations.sort_unstable();
    xxh3_128([declarations, statements].concat().join("\n").as_bytes())
}

pub fn run_unless_known(module: &Module, launch: &Launch, run: impl FnOnce()) {
    let kernel = module.kernel();
    let Some(folder) = &CARD.repeats else { return run() };
    let arguments = kernel.arrays().iter().filter(|array| !arena::is_shared(array.start.get()));
    let arguments: Vec<_> = arguments.collect();
    let mut outputs: Vec<_> = arguments.iter().copied().filter(|array| array.is_writable).collect();
    let mut inputs = arguments;
    // A product writes to its last array alone, and never reads that.
    if kernel.name().starts_with("matmul_entry") {
        outputs = Vec::from_iter(outputs.pop());
        inputs.retain(|input| !std::ptr::eq(*input, outputs[0]));
    }
    let file = folder.join(format!("{:032x}", digest(module, launch, &inputs, &outputs)));
    if restore(&file, &outputs).unwrap_or_else(|error| fault(0, &error.to_string())) {
        return;
    }
    let started = Instant::now();
    run();
    let bytes: usize = outputs.iter().map(|output| output.bytes.get()).sum();
    if started.elapsed() > WORTH_KEEPING * (1 + (bytes >> 15) as u32) && !HAS_FINDINGS.get() {
        // Without room on the disk, it is only computed again.
        _ = keep(folder, &file, &outputs);
    }
}

/// Of all that the outputs and the checks depend on, except the card.
fn digest(module: &Module, launch: &Launch, inputs: &[&Array], outputs: &[&Array]) -> u128 {
    let Launch { grid, block, shared_bytes, .. } = launch;
    let manner = (module.identity, grid, block, shared_bytes, CARD.is_exact, CARD.is_reversed);
    let mut digest = Xxh3::new();
    digest.update(format!("{manner:?}").as_bytes());
    for array in inputs.iter().chain(outputs) {
        digest.update(&array.bytes.get().to_le_bytes());
        if !array.is_on_host {
            digest.update(&[array.start.get() as u8, array.can_race.get().into()]);
        }
    }
    inputs.iter().for_each(|input| digest.update(input.content()));
    digest.digest128()
}

/// The file has the card's capability in one byte, and then the outputs.
fn keep(folder: &Path, file: &Path, outputs: &[&Array]) -> io::Result<()> {
    let mut kept = tempfile::NamedTempFile::new_in(folder)?;
    kept.write_all(&[CARD.capability as u8])?;
    outputs.iter().try_for_each(|output| kept.write_all(output.content()))?;
    Ok(kept.persist(file).map(drop)?)
}

/// Returns whether the launch is known.
fn restore(file: &Path, outputs: &[&Array]) -> io::Result<bool> {
    let Ok(mut kept) = fs::File::open(file) else { return Ok(false) };
    let mut capability = [0];
    kept.read_exact(&mut capability)?;
    // An older card may lack one of the kernel's instructions.
    if CARD.capability < capability[0].into() {
        return Ok(false);
    }
    for output in outputs {
        // SAFETY: `bind` has cut it to its allocation, and no kernel is running.
        kept.read_exact(unsafe {
            slice::from_raw_parts_mut(output.start.get() as *mut u8, output.bytes.get())
        })?;
    }
    Ok(true)
}
