//! Finding an installation of CUDA that suits the card, or saying how to get one.
//!
//! CubeCL takes NVRTC from the loader's path, and headers from `$CUDA_PATH/include` alone. Neither
//! pip nor conda puts them there, so a folder of links stands in for a toolkit.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs};

use anyhow::{Context, Result, bail};
use vcr_data::files::Fingerprint;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// The versions of NVRTC that can compile for a card, and whose PTX its driver loads.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Range {
    oldest: Version,
    newest: Version,
}

impl Range {
    fn of(capability: u32, driver: Version) -> Result<Self> {
        let oldest = match capability {
            ..100 => Version(12, 0),
            100 | 101 | 120 => Version(12, 8),
            103 | 121 => Version(12, 9),
            _ => Version(13, 0),
        };
        if driver < oldest {
            bail!(
                "update the driver: it knows CUDA {driver}, and this card needs {oldest} or later"
            );
        }
        // CUDA 13 has dropped everything before Turing, and cudarc loads nothing after it.
        let last = if capability < 75 { Version(12, 9) } else { Version(13, 99) };
        Ok(Self { oldest, newest: driver.min(last) })
    }

    fn holds(self, version: Version) -> bool {
        (self.oldest..=self.newest).contains(&version)
    }
}

/// What to do about an NVRTC or headers that are missing, or do not suit the card.
#[derive(Clone, Debug, PartialEq)]
pub enum Remedy {
    /// A toolkit of links to an installation that does.
    Use {
        toolkit: PathBuf,
        found_in: PathBuf,
    },
    Advice(String),
}

impl Remedy {
    pub fn find(capability: u32, driver: Version) -> Self {
        let find = || {
            let range = Range::of(capability, driver)?;
            if cfg!(windows) {
                bail!(
                    "install the CUDA Toolkit 13, which sets CUDA_PATH; 12 cannot be loaded on Windows"
                );
            }
            let mut installations = installations();
            installations.retain(|installation| range.holds(installation.version));
            for installation in installations.iter().filter(|own| own.has_headers()) {
                let toolkit = installation.link().context("cannot make links to CUDA's files")?;
                if env::var_os("CUDA_PATH").is_none_or(|tried| tried != toolkit) {
                    return Ok(Self::Use { toolkit, found_in: installation.libraries.clone() });
                }
            }
            // PyTorch pins its NVRTC, so the missing parts are to be of that version.
            let version = installations.first().map_or(range.newest, |own| own.version);
            bail!("run `{}`, and it will be found there", pip_command(version))
        };
        find().unwrap_or_else(|advice: anyhow::Error| Self::Advice(format!("{advice:#}")))
    }

    /// Runs this program again with the toolkit, since the loader reads its path only at the start.
    /// Returns only if there is none, or that has failed.
    pub fn restart(&self) {
        #[cfg(unix)]
        if let (Self::Use { toolkit, found_in }, Ok(program)) = (self, env::current_exe()) {
            use std::os::unix::process::CommandExt;

            note!("note: using the CUDA in {}", found_in.display());
            let mut libraries = OsString::from(toolkit.join("lib"));
            if let Some(others) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
                libraries.extend([":".into(), others]);
            }
            let mut command = Command::new(program);
            command.args(env::args_os().skip(1));
            _ = command.env("CUDA_PATH", toolkit).env("LD_LIBRARY_PATH", libraries).exec();
        }
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Advice(advice) => f.write_str(advice),
            Self::Use { toolkit, found_in } => write!(
                f,
                "to use the CUDA in {0}, run `export CUDA_PATH='{1}' LD_LIBRARY_PATH='{1}/lib'${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}`",
                found_in.display(),
                toolkit.display()
            ),
        }
    }
}

/// With an upper bound, since not every version that a driver names was released.
fn pip_command(Version(major, minor): Version) -> String {
    let crt = if major == 12 { "nvcc" } else { "crt" };
    format!("python3 -m pip install 'cuda-toolkit[nvrtc,cudart,{crt},cccl]<{major}.{}'", minor + 1)
}

struct Installation {
    version: Version,
    /// The folder of NVRTC.
    libraries: PathBuf,
    includes: Vec<PathBuf>,
}

/// In the order of how plainly the user has chosen them.
fn installations() -> Vec<Installation> {
    let named = ["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let mut found: Vec<_> = named.filter_map(|root| Installation::under(root.as_ref())).collect();
    for nvidia in python_path().iter().map(|packages| packages.join("nvidia")) {
        found.extend(Installation::under(&nvidia.join("cu13")));
        // CUDA 12's wheels have a folder each.
        let parts = ["cuda_runtime", "cuda_nvcc", "cuda_cccl"];
        let includes = parts.map(|part| nvidia.join(part).join("include"));
        found.extend(Installation::new(nvidia.join("cuda_nvrtc/lib"), includes.into()));
    }
    let system = entries("/usr/local".as_ref()).into_iter().rev().chain(["/opt/cuda".into()]);
    let is_cuda = |root: &PathBuf| file_name(root).starts_with("cuda");
    found.extend(system.filter(is_cuda).filter_map(|root| Installation::under(&root)));
    found
}

/// Where the `python3` on the path looks for packages, apart from the working directory.
fn python_path() -> Vec<PathBuf> {
    let script = "import sys; print(*sys.path, sep='\\n')";
    let printed = Command::new("python3").args(["-c", script]).output();
    let printed = printed.map(|output| output.stdout).unwrap_or_default();
    let folders = String::from_utf8_lossy(&printed);
    folders.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}

impl Installation {
    /// A toolkit, a conda environment, or the folder that CUDA 13's wheels share.
    fn under(root: &Path) -> Option<Self> {
        let root = std::path::absolute(root).ok()?;
        let mut folders = entries(&root.join("targets")).into_iter().chain([root]);
        folders.find_map(|folder| {
            let includes = vec![folder.join("include")];
            ["lib", "lib64"].iter().find_map(|lib| Self::new(folder.join(lib), includes.clone()))
        })
    }

    /// `None` if it has no NVRTC.
    fn new(libraries: PathBuf, includes: Vec<PathBuf>) -> Option<Self> {
        let version = entries(&libraries).iter().find_map(|file| {
            let mut numbers = file_name(file).strip_prefix("libnvrtc-builtins.so.")?.split('.');
            Some(Version(numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
        })?;
        Some(Self { version, libraries, includes })
    }

    /// One of each package: the runtime, the compiler's own and CCCL.
    fn has_headers(&self) -> bool {
        let has = |header| self.includes.iter().any(|folder| folder.join(header).exists());
        has("cuda_runtime.h")
            && has("crt/mma.h")
            && (has("cuda/barrier") || has("cccl/cuda/barrier"))
    }

    /// Makes a folder with `include` and `lib`, in the user's cache.
    fn link(&self) -> Result<PathBuf> {
        let Self { version, libraries, includes } = self;
        let in_libraries = |name: String| (Path::new("lib").join(&name), libraries.join(name));
        let (_, nvrtc) = in_libraries(format!("libnvrtc.so.{}", version.0));
        // cudarc tries the name without a version first, so this one hides any other NVRTC.
        let mut links = vec![
            ("lib/libnvrtc.so".into(), nvrtc),
            in_libraries(format!("libnvrtc-builtins.so.{version}")),
        ];
        for header in includes.iter().flat_map(|folder| entries(folder)) {
            let link = Path::new("include").join(file_name(&header));
            if links.iter().all(|earlier| earlier.0 != link) {
                links.push((link, header));
            }
        }

        let home = dirs::cache_dir().context("set XDG_CACHE_HOME")?.join("vcr-train").join("cuda");
        let name = Fingerprint::default().add(format!("{links:?}")).hex();
        let toolkit = home.join(format!("{version}-{name}"));
        if toolkit.exists() {
            return Ok(toolkit);
        }
        fs::create_dir_all(&home)?;
        let partial = tempfile::tempdir_in(&home)?;
        ["lib", "include"].iter().try_for_each(|part| fs::create_dir(partial.path().join(part)))?;
        #[cfg(unix)]
        for (link, file) in links {
            std::os::unix::fs::symlink(file, partial.path().join(link))?;
        }
        // Another job may have been first.
        match fs::rename(partial.path(), &toolkit) {
            Err(error) if !toolkit.exists() => Err(error.into()),
            _ => Ok(toolkit),
        }
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_versions_follow_the_card_and_its_driver() {
        let range =
            |capability, driver| Range::of(capability, driver).map(|r| (r.oldest, r.newest));
        assert_eq!(range(75, Version(13, 0)).unwrap(), (Version(12, 0), Version(13, 0)));
        assert_eq!(range(70, Version(13, 0)).unwrap(), (Version(12, 0), Version(12, 9)));
        assert_eq!(range(120, Version(12, 8)).unwrap(), (Version(12, 8), Version(12, 8)));
        for (capability, driver, needed) in
            [(121, Version(12, 8), "12.9"), (80, Version(11, 8), "12.0")]
        {
            let advice = range(capability, driver).unwrap_err().to_string();
            assert!(advice.contains(&format!("needs {needed}")), "{advice}");
        }
    }
}
