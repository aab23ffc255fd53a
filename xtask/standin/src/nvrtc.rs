//! `libnvrtc`. A kernel's "PTX" is only a digest, which names its source in `STANDIN_SOURCES`.

use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use regex::{Captures, Regex};
use xxhash_rust::xxh3::xxh3_64;

use crate::card::{CARD, variable};
use crate::{SUCCESS, answer, log};

/// CubeCL lists its vector types in a random order, which would give one kernel many digests.
fn in_one_order(source: &str) -> String {
    static VECTOR: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\nstruct __align__\(\d+\) \w+ \{[^}]*\};").unwrap());
    let mut vectors: Vec<_> = VECTOR.find_iter(source).map(|found| found.as_str()).collect();
    vectors.sort_unstable();
    let mut sorted = vectors.into_iter();
    VECTOR.replace_all(source, |_: &Captures| sorted.next().unwrap_or_default()).into()
}

fn keep(source: &str) -> std::io::Result<CString> {
    let source = in_one_order(source);
    let digest = format!("{:016x}", xxh3_64(source.as_bytes()));
    if let Some(folder) = &CARD.sources {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(source.as_bytes())?;
        file.persist(folder.join(format!("{digest}.cu")))?;
    }
    Ok(CString::new(digest)?)
}

export! {
    nvrtcVersion: (major: *mut i32, minor: *mut i32) {
        answer(major, 0);
        answer(minor, 0)
    }
    nvrtcCreateProgram: (program: *mut *mut c_char, source: *const c_char) {
        let digest = keep(&CStr::from_ptr(source).to_string_lossy());
        answer(program, digest.expect("STANDIN_SOURCES can be written").into_raw())
    }
    nvrtcDestroyProgram: (program: &*mut c_char) {
        drop(CString::from_raw(*program));
        SUCCESS
    }
    nvrtcCompileProgram: () {
        std::thread::sleep(Duration::from_millis(variable("STANDIN_COMPILE_MS", 0) as u64));
        log("compile")
    }
    nvrtcGetPTXSize: (program: *const c_char, bytes: *mut usize) {
        answer(bytes, libc::strlen(program) + 1)
    }
    nvrtcGetPTX: (program: *const c_char, ptx: *mut c_char) {
        libc::strcpy(ptx, program);
        SUCCESS
    }
}
