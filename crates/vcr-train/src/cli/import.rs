//! The command `import`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::json;
use vcr_data::Vocabulary;
use vcr_data::import::{BottomUp, Import, R2c, TabVcr, Uniter};
use vcr_data::store::Layout;

use super::output::Output;
use crate::inputs::{Artifacts, CheckedSplit, Skip};
use crate::process::Progress;

#[derive(Subcommand)]
pub enum ImportCommand {
    /// UNITER's and VILLA's LMDB databases
    Uniter {
        #[command(flatten)]
        target: Target,
        /// The image database of the annotated objects, such as img_db/vcr_gt_val
        #[arg(long, value_name = "IMG_DB")]
        annotated: PathBuf,
        /// The image database of the detections, such as img_db/vcr_val
        #[arg(long, value_name = "IMG_DB")]
        detections: Option<PathBuf>,
        /// The text database, whose token ids are compared with ours
        #[arg(long, value_name = "TXT_DB")]
        text: Option<PathBuf>,
        /// The BERT whose tokeniser gives ours: a Hugging Face name or a folder
        #[arg(long, value_name = "NAME", default_value = "google-bert/bert-base-cased")]
        tokenizer: String,
    },
    /// Bottom-up attention's folders of .npz files, or its TSV files
    BottomUp {
        #[command(flatten)]
        target: Target,
        /// Features of the annotated boxes
        #[arg(long, value_name = "PATH", num_args = 1.., required_unless_present = "detections")]
        annotated: Vec<PathBuf>,
        /// Features of the detector's own boxes
        #[arg(long, value_name = "PATH", num_args = 1..)]
        detections: Vec<PathBuf>,
    },
    /// TAB-VCR's attribute features and new tags
    TabVcr {
        #[command(flatten)]
        target: Target,
        /// Such as attribute_features_val.h5
        #[arg(long, value_name = "FILE.h5")]
        attributes: PathBuf,
        /// Such as new_tag_features_val.h5
        #[arg(long, value_name = "FILE.h5", requires = "matches")]
        new_tags: Option<PathBuf>,
        /// Such as val_pickles_first_sense_match
        #[arg(long, value_name = "DIR", requires = "new_tags")]
        matches: Option<PathBuf>,
    },
    /// R2C's BERT features, which TAB-VCR uses too
    R2c {
        #[command(flatten)]
        target: Target,
        /// Such as bert_da_answer_val.h5
        #[arg(long, value_name = "FILE.h5")]
        answers: PathBuf,
        /// Such as bert_da_rationale_val.h5
        #[arg(long, value_name = "FILE.h5")]
        rationales: PathBuf,
    },
}

#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    data: super::arguments::Data,
    /// The split that the files are for
    #[arg(long)]
    split: String,
    /// Where feature stores are kept
    #[arg(long, value_name = "DIR", default_value = "features")]
    features: PathBuf,
    /// What settings will call these features [default: the source's name]
    #[arg(long)]
    name: Option<String>,
}

impl ImportCommand {
    pub fn import(&self) -> Result<Output> {
        let (Self::Uniter { target, .. }
        | Self::BottomUp { target, .. }
        | Self::TabVcr { target, .. }
        | Self::R2c { target, .. }) = self;
        let CheckedSplit { split, images, .. } = CheckedSplit::read(
            &target.data.dataset().folder_with(Some(&target.split))?,
            &target.split,
            &target.features,
            Skip::None,
            &Default::default(),
        )?;
        let mut import = Import::new(&split, &images, &target.features);
        if let Some(name) = &target.name {
            import = import.named(name);
        }
        let progress = progress_by_stage();
        let imported = match self {
            Self::Uniter { annotated, detections, text, tokenizer, .. } => {
                let mut source = Uniter::new(annotated);
                if let Some(detections) = detections {
                    source = source.with_detections(detections);
                }
                if let Some(text) = text {
                    let file =
                        Artifacts::default().find_tokenizer(tokenizer).context("--tokenizer")?.path;
                    source = source.with_text(text, Vocabulary::read(&file)?);
                }
                import.uniter(&source, progress)
            }
            Self::BottomUp { annotated, detections, .. } => {
                let source =
                    BottomUp::default().with_annotated(annotated).with_detections(detections);
                import.bottom_up(&source, progress)
            }
            Self::TabVcr { attributes, new_tags, matches, .. } => {
                let mut source = TabVcr::new(attributes);
                if let (Some(new_tags), Some(matches)) = (new_tags, matches) {
                    source = source.with_new_tags(new_tags, matches);
                }
                import.tab_vcr(&source, progress)
            }
            Self::R2c { answers, rationales, .. } => {
                import.r2c(&R2c::new(answers, rationales), progress)
            }
        }?;

        let name = &imported.name;
        let settings = match imported.layout {
            None => format!("text.imported={name}"),
            Some(Layout { detections: false, .. }) => format!("objects.encoder=imported:{name}"),
            Some(_) => format!("objects.encoder=imported:{name} --set objects.detections=100"),
        };
        let stores = imported.stores.iter().map(|store| format!("wrote {}", store.display()));
        let lines = stores
            .chain(imported.notes.clone())
            .chain([format!("a run reads them with --set {settings}")]);
        Ok(Output::new(lines.collect::<Vec<_>>().join("\n"), json!(imported)))
    }
}

fn progress_by_stage() -> impl FnMut(vcr_data::import::Progress) {
    let mut current: Option<(&str, usize, Progress)> = None;
    move |now| {
        current.take_if(|(stage, done, _)| *stage != now.stage || *done > now.done);
        let (_, done, bar) = current
            .get_or_insert_with(|| (now.stage, 0, Progress::new(now.stage, now.total, "steps")));
        bar.advance(now.done - std::mem::replace(done, now.done));
    }
}
