//! From a kernel's CUDA source to a library of the host's, which is kept for the next run.

use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use regex::Regex;
use xxhash_rust::xxh3::xxh3_64;

use super::translate::translate;
use super::{Kernel, fault};
use crate::card::CARD;

const HEADER: &str = include_str!("kernel.h");
/// A local variable that nothing has set holds a pattern, and not zero.
const FLAGS: &str = "-std=c++17 -mf16c -fPIC -fwrapv -fno-strict-aliasing -fno-exceptions \
    -fno-asynchronous-unwind-tables -fno-stack-protector -fno-threadsafe-statics \
    -ftrivial-auto-var-init=pattern -pipe";

/// About what optimising a kernel takes, for each byte of its source.
const OPTIMISING: Duration = Duration::from_micros(20);
const PLAIN: &str = "-O0";
const OPTIMISED: &str = "-O1";

static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| prepare().unwrap_or_else(|error| fault(0, &error.to_string())));

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Most kernels run for less time than optimising them would take, so one is only optimised once it
/// has run for that long.
pub struct Module {
    file: String,
    source: String,
    pub(super) identity: u128,
    kernel: Cell<&'static Kernel>,
    /// `None` once it is optimised.
    time_left: Cell<Option<Duration>>,
}

impl Module {
    /// The one whose source has this digest.
    pub fn load(digest: &str) -> &'static Self {
        let file = format!("{digest}.cu");
        // An error would only make tuning choose another kernel.
        let module = Self::try_load(&file);
        Box::leak(module.unwrap_or_else(|error| fault(0, &format!("{file}: {error}"))).into())
    }

    fn try_load(file: &str) -> Result<Self> {
        let sources = CARD.sources.as_ref().ok_or("STANDIN_SOURCES is not set")?;
        let source = planted(fs::read_to_string(sources.join(file))?)?;
        let is_optimised = library_of(&source, OPTIMISED).exists();
        let kernel = kernel_of(&source, file, if is_optimised { OPTIMISED } else { PLAIN })?;
        let uses_tensor_cores = source.contains("mma_sync(") || source.contains("mma.sync");
        crate::log(&format!("load {} {uses_tensor_cores}", kernel.name()));
        let time_left = (!is_optimised).then(|| OPTIMISING * (HEADER.len() + source.len()) as u32);
        let (identity, time_left) = (super::repeats::identity(&source), time_left.into());
        Ok(Self { file: file.into(), source, identity, kernel: kernel.into(), time_left })
    }

    pub fn kernel(&self) -> &'static Kernel {
        self.kernel.get()
    }

    pub(super) fn has_run_for(&self, time: Duration) {
        let Some(left) = self.time_left.get() else { return };
        self.time_left.set(left.checked_sub(time));
        if time > left {
            let optimised = kernel_of(&self.source, &self.file, OPTIMISED);
            self.kernel.set(optimised.unwrap_or_else(|error| fault(0, &error.to_string())));
        }
    }
}

fn library_of(source: &str, level: &str) -> PathBuf {
    FOLDER.join(format!("{:016x}{level}.so", xxh3_64(source.as_bytes())))
}

fn kernel_of(source: &str, file: &str, level: &str) -> Result<&'static Kernel> {
    let library = library_of(source, level);
    if !library.exists() {
        let header = FOLDER.join("kernel.h").display().to_string();
        let flags = [level, "-w", "-include", &header, "-shared", "-nostdlib", "-x", "c++"];
        compile(&translate(source, file)?, &flags, &library)?;
    }
    let handle = open(&CString::new(library.as_os_str().as_encoded_bytes())?, libc::RTLD_LOCAL)?;
    // SAFETY: the translation has defined it, and the library stays loaded.
    let kernel = unsafe { libc::dlsym(handle, c"emu_kernel".as_ptr()).cast::<Kernel>().as_ref() };
    Ok(kernel.ok_or("it has no kernel")?)
}

/// Makes the folder of this emulator's kernels, and lets them find what they call.
fn prepare() -> Result<PathBuf> {
    let version = xxh3_64([HEADER, FLAGS, include_str!("translate.rs")].concat().as_bytes());
    let folder = CARD.emulated.clone().unwrap_or_default().join(format!("{version:016x}"));
    let precompiled = folder.join("kernel.h.gch");
    if !precompiled.exists() {
        fs::create_dir_all(&folder)?;
        // For the optimised kernels, which cannot use the precompiled form.
        let mut header = tempfile::NamedTempFile::new_in(&folder)?;
        header.write_all(HEADER.as_bytes())?;
        header.persist(folder.join("kernel.h"))?;
        compile(HEADER, &["-Wall", "-Wextra", "-Werror", "-x", "c++-header"], &precompiled)?;
    }
    open(c"libm.so.6", libc::RTLD_GLOBAL)?;
    open(c"libcuda.so", libc::RTLD_GLOBAL | libc::RTLD_NOLOAD | libc::RTLD_NODELETE)?;

    extern "C" fn divided_by_zero(_: i32) {
        fault(0, "integer division by zero, which a card would survive with any value");
    }
    // SAFETY: the handler ends the process.
    unsafe { libc::signal(libc::SIGFPE, divided_by_zero as *const () as usize) };
    Ok(folder)
}

fn open(library: &CStr, flags: i32) -> Result<*mut libc::c_void> {
    // SAFETY: these libraries run nothing when they are loaded, and a failure leaves a message.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW | flags);
        if handle.is_null() {
            return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
        }
        Ok(handle)
    }
}

/// The output appears whole, since other processes may share its folder.
fn compile(source: &str, flags: &[&str], output: &Path) -> Result<()> {
    let scratch = tempfile::tempdir_in(output.parent().ok_or("a kernel has a folder")?)?;
    let (input, built) = (scratch.path().join("source"), scratch.path().join("built"));
    fs::write(&input, source)?;
    let compiler = env::var("CXX").unwrap_or("g++".into());
    let mut command = Command::new(&compiler);
    command.args(FLAGS.split_whitespace()).args(flags).arg(input).arg("-o").arg(&built);
    let status = command.status().map_err(|error| format!("cannot start {compiler}: {error}"))?;
    if !status.success() {
        return Err(format!("{compiler} failed; the emulator needs g++ 12 or later").into());
    }
    Ok(fs::rename(built, output)?)
}

/// With the mistake that `STANDIN_PLANT` asks for.
fn planted(source: String) -> Result<String> {
    let Ok(plant) = env::var("STANDIN_PLANT") else { return Ok(source) };
    let [kernel, pattern, replacement] = plant.split("|||").collect::<Vec<_>>()[..] else {
        return Err("STANDIN_PLANT must be KERNEL|||PATTERN|||REPLACEMENT".into());
    };
    if !Regex::new(&format!(r"__launch_bounds__\(\d+\) ?(?:{kernel})\w* \("))?.is_match(&source) {
        return Ok(source);
    }
    Ok(Regex::new(pattern)?.replace(&source, replacement).into())
}
