//! Finding each image's file or row, however the extractor named it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::tsv::{self, Row};
use crate::files::Fingerprint;
use crate::import::Progress;
use crate::import::formats::{Place, add_ends, add_ends_of_length};
use crate::import::regions::image_stem;
use crate::{Error, Record, Result, Split};

/// An archive ends with its members' checksums, so this much tells two apart.
const ARCHIVE_END_BYTES: u64 = 1024;
/// How many ways of naming an image [`names_of`] knows.
const NAMINGS: usize = 5;

pub(super) enum Location {
    File(PathBuf),
    Row(Row),
}

impl Location {
    fn place(&self) -> Place {
        match self {
            Self::File(path) => Place::whole(path),
            Self::Row(row) => row.place(),
        }
    }
}

/// Where each of the split's images is; nowhere if there are no `paths`. `prefix` begins the
/// names that UNITER's extractor gives.
pub(super) fn locate(
    paths: &[PathBuf],
    prefix: &str,
    split: &Split,
    digest: &mut Fingerprint,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<Location>> {
    let Some(first_path) = paths.first() else { return Ok(Vec::new()) };
    let mut found = list(paths, digest, progress)?;
    let names: Vec<_> = (0..split.image_count())
        .map(|image| names_of(split.first_record_of(image), split.name(), prefix))
        .collect();
    // One naming serves all images: otherwise image number 7 could be taken for `7.jpg`.
    let hits =
        |naming: &usize| names.iter().filter(|all| found.contains_key(&all[*naming])).count();
    let naming = (0..NAMINGS).rev().max_by_key(hits).unwrap_or_default();

    let take = |all: &[String; NAMINGS]| {
        let (name, place) = (&all[naming], Place::new(first_path, &all[naming]));
        let Some(locations) = found.get_mut(name) else {
            return Err(place.of_other_data("has no .npz file or TSV row"));
        };
        match (locations.pop(), locations.is_empty()) {
            (None, _) => {
                Err(place.refuse("fits two images; name the features by the images' paths"))
            }
            (Some(last), false) => {
                Err(last.place().refuse(format!("is the second entry for {name}; give only one")))
            }
            (Some(location), true) => {
                if let Location::File(path) = &location {
                    add_ends_of_length(digest, path, ARCHIVE_END_BYTES)?;
                }
                Ok(location)
            }
        }
    };
    names.iter().map(take).collect()
}

/// Every file and row, under its plain name.
fn list(
    paths: &[PathBuf],
    digest: &mut Fingerprint,
    progress: &mut dyn FnMut(Progress),
) -> Result<HashMap<String, Vec<Location>>> {
    let mut found = HashMap::<_, Vec<_>>::new();
    let mut add =
        |name: &str, location| found.entry(plain(name).into()).or_default().push(location);
    let mut tables = Vec::new();
    for (done, path) in paths.iter().enumerate() {
        progress(Progress { stage: "files", done, total: paths.len() });
        if path.is_dir() {
            for file in archives_in(path, true)? {
                let name = file.strip_prefix(path).unwrap_or(&file).to_string_lossy();
                add(&name.replace('\\', "/"), Location::File(file.clone()));
            }
        } else if is_archive(path) {
            add(
                &path.file_name().unwrap_or_default().to_string_lossy(),
                Location::File(path.clone()),
            );
        } else {
            for row in tsv::rows(path)? {
                add(&row.id.clone(), Location::Row(row));
            }
            let mut table = Fingerprint::default();
            add_ends(&mut table, path)?;
            tables.push(table.number());
        }
    }
    // The order of the tables changes nothing in the store.
    tables.sort_unstable();
    tables.into_iter().for_each(|table| _ = digest.add_number(table));
    Ok(found)
}

/// Looks one folder down too, since VCR keeps each film's images in one.
fn archives_in(folder: &Path, descends: bool) -> Result<Vec<PathBuf>> {
    let mut archives = Vec::new();
    for entry in folder.read_dir().map_err(Error::io(folder))? {
        let path = entry.map_err(Error::io(folder))?.path();
        if is_archive(&path) {
            archives.push(path);
        } else if descends && path.is_dir() {
            archives.extend(archives_in(&path, false)?);
        }
    }
    Ok(archives)
}

fn is_archive(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "npz")
}

/// The most telling name first.
fn names_of(record: &Record, split: &str, prefix: &str) -> [String; NAMINGS] {
    let (path, stem) = (plain(&record.img_fn), image_stem(record));
    let (id, number) = match record.image_number {
        Some(number) => (format!("{split}-{number}"), number.to_string()),
        None => (path.into(), path.into()),
    };
    [path.into(), format!("{prefix}_{split}_{stem}"), id, stem.into(), number]
}

/// A name without the way to the images' folder, and without extensions.
fn plain(name: &str) -> &str {
    let name = name.rsplit_once("vcr1images/").map_or(name, |(_, inside)| inside);
    [".npz", ".jpg", ".jpeg", ".png"]
        .into_iter()
        .fold(name, |name, extension| name.strip_suffix(extension).unwrap_or(name))
}
