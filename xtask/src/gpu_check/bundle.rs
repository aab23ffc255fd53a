//! The archive that takes the checks to a GPU machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::peer_script;

const NAME: &str = "gpu-check";

#[derive(clap::Args)]
pub struct GpuCheck {
    /// The archive to write
    #[arg(long, value_name = "FILE.tar.gz", default_value = "target/gpu-check.tar.gz")]
    out: PathBuf,
}

impl GpuCheck {
    /// Packs this very program, so it must have been built with both GPU backends.
    pub fn run(self) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let folder = scratch.path().join(NAME);
        fs::create_dir_all(folder.join("peers"))?;
        fs::copy(std::env::current_exe()?, folder.join("xtask"))?;
        fs::write(folder.join("run.sh"), include_str!("../../gpu-check.sh"))?;
        #[cfg(target_os = "linux")]
        {
            fs::create_dir(folder.join("standin"))?;
            fs::copy(
                crate::standin::library()?,
                folder.join("standin").join(crate::standin::LIBRARY),
            )?;
        }
        for entry in fs::read_dir(peer_script(""))? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                fs::copy(entry.path(), folder.join("peers").join(entry.file_name()))?;
            }
        }
        fs::create_dir_all(self.out.parent().unwrap_or(Path::new(".")))?;
        let mut tar = Command::new("tar");
        tar.arg("-czf").arg(&self.out).arg("-C").arg(scratch.path()).arg(NAME);
        ensure!(tar.status().context("cannot start tar")?.success(), "tar failed; see above");
        println!(
            "wrote {} ({} MB). Unpack it on the GPU machine, and run `sh {NAME}/run.sh`.",
            self.out.display(),
            self.out.metadata()?.len() / 1_000_000
        );
        Ok(())
    }
}
