//! Which files of a published dataset hold which split.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Map, Value};

use super::rows::Format;
use crate::dataset::record::parse_line;
use crate::dataset::split::lines::Lines;
use crate::files::table::Table;
use crate::{Error, Result, SPLITS};

/// The words that the hub takes for each of [`SPLITS`], in the name of a file or a folder.
const SPLIT_WORDS: [&[&str]; 3] = [
    &["train", "training"],
    &["validation", "valid", "dev", "val"],
    &["test", "testing", "eval", "evaluation"],
];
/// Of these, the first that a dataset has holds its questions. The others are copies or notes.
const ENDINGS: [&str; 5] = ["parquet", "tsv", "jsonl", "csv", "json"];
/// Files that `datasets`, or we, keep beside the questions.
const OTHER_FILES: [&str; 5] =
    ["objects.jsonl", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"];
/// The folder of `Rowan/vcr` that has the images. Another repeats its questions without them.
const VCR_FOLDER: &str = "image_examples/";
const MAX_DEPTH: usize = 3;

/// Whether `folder` has splits in our own formats, which need no unpacking. A file that cannot be read
/// counts as such, and reading it then says why.
pub fn is_dataset_folder(folder: &Path) -> bool {
    let files =
        ["jsonl", "csv"].map(|ending| SPLITS.map(|split| folder.join(format!("{split}.{ending}"))));
    let first = files.as_flattened().iter().find(|path| path.exists());
    first.is_some_and(|path| has_our_keys(path).unwrap_or(true))
}

fn has_our_keys(path: &Path) -> Option<bool> {
    if Format::of(path) == Some(Format::Table) {
        crate::files::open(path).ok()?;
        let header = Table::open(path, ["question", "image"]).ok()?.header(&["question"]).ok()?;
        return Some(["answers", "answer_0", "answer_1"].iter().any(|name| header.has(name)));
    }
    let line = Lines::open(path).ok()?.next()?.ok()?;
    let keys: Map<String, Value> = parse_line(line.json(path).ok()?, path, 0).ok()?;
    let label = keys.get("answer").and_then(Value::as_str);
    let has_text_as_label = label.is_some_and(|label| label.parse::<f64>().is_err());
    let ours = ["answers", "annot_id", "answer_choices", "img_fn"];
    Some(ours.iter().any(|&key| keys.contains_key(key)) && !has_text_as_label)
}

/// The files under `folder` that could hold questions, with `/` between folders.
pub fn list_files(folder: &Path) -> Result<Vec<String>> {
    let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(inner) = folders.pop() {
        let path = folder.join(&inner);
        for entry in path.read_dir().map_err(Error::io(&path))?.flatten() {
            let Some(name) =
                entry.file_name().into_string().ok().filter(|name| !name.starts_with('.'))
            else {
                continue;
            };
            if Format::of(name.as_ref()).is_some() {
                files.push(format!("{inner}{name}"));
            } else if inner.matches('/').count() < MAX_DEPTH
                && name != "vcr1images"
                && entry.path().is_dir()
            {
                folders.push(format!("{inner}{name}/"));
            }
        }
    }
    Ok(files)
}

/// The files of each split, in order. If no name tells a split, all are val.
pub fn splits_of(files: &[String]) -> Result<BTreeMap<&'static str, Vec<String>>, String> {
    let mut files = Vec::from_iter(files.iter().map(String::as_str));
    files.retain(|file| !OTHER_FILES.contains(&file.rsplit('/').next().unwrap_or(file)));
    if files.iter().any(|file| file.starts_with(VCR_FOLDER)) {
        files.retain(|file| file.starts_with(VCR_FOLDER));
    }
    let has_ending =
        |file: &str, ending: &str| file.to_lowercase().ends_with(&format!(".{ending}"));
    let ending =
        ENDINGS.into_iter().find(|ending| files.iter().any(|file| has_ending(file, ending)));
    files.retain(|file| ending.is_some_and(|ending| has_ending(file, ending)));
    // Shards may be numbered without leading zeros.
    files.sort_by_key(|file| (file.len(), *file));

    let names_splits = files.len() > 1 && files.iter().any(|file| split_of(file).is_some());
    let mut splits = BTreeMap::<_, Vec<String>>::new();
    for &file in &files {
        if let Some(split) = split_of(file).or((!names_splits).then_some("val")) {
            splits.entry(split).or_default().push(file.into());
        }
    }
    for (split, files) in &splits {
        let series = BTreeSet::from_iter(files.iter().map(|file| series_of(file)));
        if series.len() > 1 {
            let examples =
                series.iter().filter_map(|own| files.iter().find(|file| series_of(file) == *own));
            return Err(format!(
                "has several sets of files that could be its {split} split, such as {}; name one file, or one folder",
                Vec::from_iter(examples.take(5).map(String::as_str)).join(" and ")
            ));
        }
        if let Some(count) = shard_count(&files[0]).filter(|&count| count != files.len()) {
            return Err(format!(
                "has {} of the {count} shards that {} speaks of; copy or download them all",
                files.len(),
                files[0]
            ));
        }
    }
    Ok(splits)
}

/// The file's own name counts before those of its folders.
fn split_of(file: &str) -> Option<&'static str> {
    let name = file.to_lowercase();
    name.rsplit(|c: char| !c.is_alphabetic()).find_map(|word| {
        SPLITS.into_iter().zip(SPLIT_WORDS).find(|own| own.1.contains(&word)).map(|own| own.0)
    })
}

/// What the shards of one table have in common: all before the number that follows a separator.
fn series_of(file: &str) -> &str {
    let start = file.rfind('/').map_or(0, |slash| slash + 1);
    let is_number = |&at: &usize| {
        file.as_bytes()[at].is_ascii_digit()
            && (at == start || b"-_.".contains(&file.as_bytes()[at - 1]))
    };
    &file[..(start..file.len()).find(is_number).unwrap_or(file.len())]
}

/// From a name such as `train-00000-of-00004.parquet`.
fn shard_count(file: &str) -> Option<usize> {
    file.rsplit_once("-of-")?.1.split(['-', '.']).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(names: &str) -> Result<String, String> {
        let splits = splits_of(&Vec::from_iter(names.split(' ').map(String::from)))?;
        Ok(Vec::from_iter(
            splits.iter().map(|(split, files)| format!("{split}: {}", files.join(" "))),
        )
        .join("; "))
    }

    #[test]
    fn the_hubs_names_tell_the_splits() {
        for (names, expected) in [
            ("MMStar.tsv mmstar.parquet", "val: mmstar.parquet"),
            (
                "a/dev/10.parquet a/dev/9.parquet a/testmini/0.parquet",
                "val: a/dev/9.parquet a/dev/10.parquet",
            ),
            (
                "aokvqa_v1p0_val.json aokvqa_v1p0_train.json",
                "train: aokvqa_v1p0_train.json; val: aokvqa_v1p0_val.json",
            ),
            (
                "questions/test-0.parquet image_examples/test-0.parquet",
                "test: image_examples/test-0.parquet",
            ),
            (
                "data/validation-00000-of-00001-6c73.parquet dataset_infos.json",
                "val: data/validation-00000-of-00001-6c73.parquet",
            ),
        ] {
            assert_eq!(found(names).unwrap(), expected);
        }
    }

    #[test]
    fn what_is_ambiguous_or_incomplete_is_refused() {
        for (names, cause) in [
            ("en/test-0.parquet cn/test-0.parquet", "cn/test-0.parquet and en/test-0.parquet"),
            ("dev-0.parquet validation-0.parquet", "several sets"),
            ("MME.tsv AI2D.tsv", "several sets"),
            ("train-00000-of-00003.parquet train-00002-of-00003.parquet", "2 of the 3 shards"),
        ] {
            assert!(found(names).unwrap_err().contains(cause), "{names}");
        }
    }
}
