//! Benchmarks as they are published: parquet files, VLMEvalKit's TSV, a JSON array.
//!
//! They are unpacked once into an ordinary dataset folder, a row at a time. Everything else then
//! reads that folder, and its problems still name the published file, row and column.

mod choices;
mod columns;
mod files;
mod images;
mod labels;
mod origin;
mod questions;
mod rows;
mod vcr;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use columns::Columns;
pub use files::{is_dataset_folder, list_files, splits_of};
pub(crate) use origin::Origin;
use questions::Questions;
use rows::Format;

use crate::files::{link, write_atomically};
use crate::{DefaultBoxes, Detections, Problem, Result, Split};

/// Part of an unpacked folder's name, so that a release which unpacks otherwise makes another.
pub const FORMAT_VERSION: u32 = 1;
/// The rows of a JSON file may each have other keys, so those of so many are judged together.
const ROWS_FOR_KEYS: usize = 1000;

/// What is wrong with a row: the field as a record names it, and the message.
type Fault = (String, String);

/// One question, on its way to a line of the split's file.
struct Line {
    /// The place of its file, and its row or line there.
    source: [usize; 2],
    json: Result<String, Fault>,
}

/// Whether [`unpack`] has finished this split.
pub fn is_unpacked(out: &Path, split: &str) -> bool {
    let path = out.join(format!("{split}.jsonl"));
    path.exists() && Origin::file(&path).exists()
}

/// Writes the questions in `files` as a split of the dataset folder `out`. The paths of images start
/// from `root`. `named` gives our keys other columns, and `done` gets the bytes of each file.
/// Unpack train last, since it is compared with the other splits.
pub fn unpack(
    root: &Path,
    files: &[PathBuf],
    named: &[(String, String)],
    (out, split): (&Path, &str),
    done: impl Fn(u64),
) -> Result<()> {
    std::fs::create_dir_all(out).map_err(crate::Error::io(out))?;
    let (mut questions, mut of_vcr) = (Questions::new(root, out, split), Vec::new());
    let mut columns = Columns::new(named).map_err(|fault| Problem::new(&files[0], fault))?;
    for (place, file) in files.iter().enumerate() {
        let check = |columns: &Columns| columns.check().map_err(|fault| Problem::new(file, fault));
        let has_header = matches!(Format::of(file), Some(Format::Parquet | Format::Table));
        let mut count = 0;
        columns.forget();
        rows::read(file, |row| {
            columns.see(row.fields.keys());
            count += 1;
            if count == if has_header { 1 } else { ROWS_FOR_KEYS } {
                check(&columns)?;
            }
            if columns.is_vcr() {
                of_vcr.extend(vcr::lines(row, place, out)?);
                return Ok(());
            }
            questions.push(row, place, &columns)
        })?;
        if count > 0 {
            check(&columns)?;
        }
        done(file.metadata().map_or(0, |file| file.len()));
    }
    let mut linked = BTreeSet::from_iter(questions.image_folders());
    if !linked.is_empty() {
        linked.insert(Detections::file(Path::new("")));
    }
    linked.iter().try_for_each(|name| link(&root.join(name), &out.join(name)))?;

    let mut lines = questions.finish().map_err(|fault| Problem::new(&files[0], fault))?;
    lines.extend(vcr::in_order(of_vcr));
    if lines.is_empty() {
        return Err(Problem::new(&files[0], "holds no questions").into());
    }
    let path = out.join(format!("{split}.jsonl"));
    // A wrong row leaves a blank line, so that each line is one question of the source.
    write_atomically(&path, |file| {
        lines
            .iter()
            .try_for_each(|line| writeln!(file, "{}", line.json.as_deref().unwrap_or_default()))
    })?;
    let mut origin = Origin::new(files, &columns, lines);
    if split == "train" {
        mark_leaks(out, &mut origin);
    }
    origin.write(&path)
}

/// Nobody can edit a published split, so the training questions that would spoil a score are
/// counted as invalid. Leaving those out keeps val and test whole.
fn mark_leaks(out: &Path, origin: &mut Origin) {
    let read = |name| Some(Split::read_leniently_with(out, name, &DefaultBoxes::Grid).ok()?.0);
    let Some(train) = read("train") else { return };
    for other in ["val", "test"].into_iter().filter_map(read) {
        if other.overlap(&train, true).problem.is_some() {
            let message = format!(
                "is also in {}, whose score would count what was trained on; --skip-invalid leaves such questions out of train",
                other.name()
            );
            for line in train.overlap(&other, true).lines {
                origin.add_fault(line, ("question".into(), message.clone()));
            }
        }
    }
}
