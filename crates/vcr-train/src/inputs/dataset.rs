//! From what `--data` names to a dataset folder. Published files are downloaded and unpacked once.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::DecimalBytes;
use serde::{Deserialize, Serialize};
use vcr_data::files::{Fingerprint, write_atomically};
use vcr_data::published::{self, FORMAT_VERSION};

use super::hub::dataset::{HubDataset, assets_folder};
use super::stores::free_space;
use crate::process::Progress;

/// In an unpacked folder, it says what that was made from.
const SOURCE_FILE: &str = "source.json";
const MEGABYTE: u64 = 1_000_000;

/// A dataset as its user names it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dataset {
    /// A folder, a file, or a name on the hub.
    pub name: PathBuf,
    /// Our keys, each with the column that holds it.
    pub columns: Vec<(String, String)>,
}

/// The files of a published dataset.
struct Published {
    /// With an absolute path, or with the commit.
    source: Dataset,
    /// Of the files, once they are here.
    folder: PathBuf,
    sizes: BTreeMap<String, u64>,
    splits: BTreeMap<&'static str, Vec<String>>,
    hub: Option<HubDataset>,
}

impl Dataset {
    /// What the dataset `folder` was unpacked from, if anything.
    pub fn behind(folder: &Path) -> Option<Self> {
        let is_unpacked =
            vcr_data::SPLITS.iter().any(|split| published::is_unpacked(folder, split));
        serde_json::from_slice(
            &std::fs::read(folder.join(SOURCE_FILE)).ok().filter(|_| is_unpacked)?,
        )
        .ok()
    }

    /// A dataset folder with all of its splits.
    pub fn folder(&self) -> Result<PathBuf> {
        self.folder_with(None)
    }

    /// The same with at least this split. Train needs the others, since it is compared with them.
    pub fn folder_with(&self, split: Option<&str>) -> Result<PathBuf> {
        let Some(published) = self.published()? else { return Ok(self.name.clone()) };
        let has = |name: &&str| published.splits.contains_key(name);
        let mut names = Vec::from_iter(["val", "test", "train"].into_iter().filter(has));
        if let Some(split) = split {
            ensure!(
                has(&split),
                "{} has no {split} split, only {}; a single file is val",
                self.name.display(),
                names.join(" and ")
            );
            names.retain(|&name| name == split || split == "train");
        }
        published.unpack(names)
    }

    /// Whether it has this split, without unpacking anything.
    pub fn has(&self, split: &str) -> Result<bool> {
        Ok(match self.published()? {
            Some(published) => published.splits.contains_key(split),
            None => vcr_data::Split::names_in(&self.name)?.contains(&split),
        })
    }

    /// `None` for a folder that can be read as it is.
    fn published(&self) -> Result<Option<Published>> {
        let Self { name, columns } = self;
        ensure!(
            !name.as_os_str().is_empty(),
            "an exported run names no dataset; say where one is with --data"
        );
        if columns.is_empty() && published::is_dataset_folder(name) {
            return Ok(None);
        }
        let missing =
            || format!("there is no dataset at {}; say where it is with --data", name.display());
        let (source, folder, sizes, hub) = if name.exists() {
            let path = std::path::absolute(name)?;
            let (folder, files) =
                match path.parent().zip(path.file_name()).filter(|_| !path.is_dir()) {
                    Some((folder, file)) => {
                        (folder.to_owned(), vec![file.to_string_lossy().into()])
                    }
                    None => (path.clone(), published::list_files(&path)?),
                };
            let sized = |file: String| {
                Some((folder.join(&file).metadata().ok()?.len(), file))
                    .map(|(size, file)| (file, size))
            };
            let sizes = BTreeMap::from_iter(files.into_iter().filter_map(sized));
            (path, folder, sizes, None)
        } else {
            let hub = HubDataset::find(super::hub::name_in(name).with_context(missing)?);
            let hub = hub.with_context(|| {
                format!("{} is no file or folder, nor a dataset on the hub", name.display())
            })?;
            let sizes =
                hub.files.iter().map(|(file, size)| (file.clone(), size.unwrap_or(0))).collect();
            (hub.pinned.clone().into(), hub.folder(), sizes, Some(hub))
        };
        let files = Vec::from_iter(sizes.keys().cloned());
        let mut splits =
            published::splits_of(&files).map_err(|fault| anyhow!("{} {fault}", name.display()))?;
        if name.is_file() {
            splits = [("val", files)].into();
        } else if splits.is_empty() {
            ensure!(hub.is_none(), "{} has no parquet, TSV or JSON file", name.display());
            // Reading it says what a dataset folder must hold.
            return Ok(None);
        }
        let source = Self { name: source, columns: columns.clone() };
        Ok(Some(Published { source, folder, sizes, splits, hub }))
    }
}

impl Published {
    fn unpack(&self, mut names: Vec<&'static str>) -> Result<PathBuf> {
        let (versions, version) = (self.versions_folder(), self.version());
        let name = self.source.name.to_string_lossy();
        let name = Path::new(
            name.rsplit_once('@').filter(|_| self.hub.is_some()).map_or(&*name, |parts| parts.0),
        );
        let out = versions.join(&version).join(name.file_name().unwrap_or("data".as_ref()));
        if names.iter().all(|name| published::is_unpacked(&out, name)) {
            return Ok(out);
        }
        let lock =
            std::fs::create_dir_all(&versions).and_then(|()| File::create(versions.join(".lock")));
        let lock = lock.with_context(|| {
            format!(
                "cannot write to {}; name another folder in HF_ASSETS_CACHE",
                versions.display()
            )
        })?;
        _ = lock.lock();
        // Another process may have done it meanwhile.
        names.retain(|name| !published::is_unpacked(&out, name));
        for other in versions.read_dir()?.flatten().filter(|other| other.file_name() != *version) {
            _ = std::fs::remove_dir_all(other.path());
        }

        let files = Vec::from_iter(names.iter().flat_map(|name| &self.splits[name]));
        self.state_disk(&files, &out)?;
        if let Some(hub) = &self.hub {
            files.iter().try_for_each(|file| hub.fetch(file))?;
        }
        let source = serde_json::to_vec(&self.source)
            .context("the dataset's path is not UTF-8; rename it")?;
        write_atomically(&out.join(SOURCE_FILE), |file| file.write_all(&source))?;
        for name in names {
            let megabytes = |size: u64| size.div_ceil(MEGABYTE) as usize;
            let total = self.splits[name].iter().map(|file| megabytes(self.sizes[file])).sum();
            let progress = Progress::new(format!("unpacking {name}"), total, "MB");
            let paths = Vec::from_iter(self.splits[name].iter().map(|file| self.folder.join(file)));
            let done = |size| progress.advance(megabytes(size));
            published::unpack(&self.folder, &paths, &self.source.columns, (&out, name), done)?;
        }
        Ok(out)
    }

    /// It holds the unpacked form of this source, and loses it when the files change.
    fn versions_folder(&self) -> PathBuf {
        let mut digest = Fingerprint::default();
        digest.add(self.source.name.as_os_str().as_encoded_bytes());
        for (ours, theirs) in &self.source.columns {
            digest.add(ours).add(theirs);
        }
        assets_folder().join("datasets").join(digest.hex())
    }

    /// A digest of the files' names, sizes and modification times. A commit never changes.
    fn version(&self) -> String {
        let mut digest = Fingerprint::default();
        digest.add_number(FORMAT_VERSION.into());
        for file in self.splits.values().flatten().filter(|_| self.hub.is_none()) {
            let modified = self.folder.join(file).metadata().and_then(|file| file.modified()).ok();
            digest.add(file).add_number(self.sizes[file]).add(format!("{modified:?}"));
        }
        digest.hex()
    }

    /// Says what the `files` will take, and refuses if that is not free.
    fn state_disk(&self, files: &[&String], out: &Path) -> Result<()> {
        let size = |file: &&String| self.sizes[*file];
        let unpacked: u64 = files.iter().map(size).sum();
        let download: u64 =
            files.iter().filter(|file| !self.folder.join(file).exists()).map(size).sum();
        let (name, free) = (self.source.name.display(), free_space(out));
        let mut note = format!("{name} needs ");
        if download > 0 {
            note += &format!("{} of disk for the download, and ", DecimalBytes(download));
        }
        note += &format!(
            "about {} of disk to be unpacked in {}, where {} is free",
            DecimalBytes(unpacked),
            assets_folder().display(),
            DecimalBytes(free)
        );
        let free_for_download = free_space(&self.folder);
        // Two folders with the same free space are on one disk.
        let needed = if free_for_download == free { unpacked + download } else { unpacked };
        ensure!(
            needed <= free && download <= free_for_download,
            "{note}; set HF_HOME to a folder on a larger disk"
        );
        note!("{note}");
        Ok(())
    }
}
