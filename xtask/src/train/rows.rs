//! What is measured, and the folder that tells both sides so.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vcr_train::Settings;

use crate::generated::{self, Dataset, Lengths, Stores};

pub const REQUEST: &str = "request.json";
/// A dataset of one question, beside the measured one: preparing it costs what loading costs.
pub const WARM_UP: &str = "warm-up";

/// Of each explanation. Random weights never end one, and real ones have about so many.
pub const WRITTEN_TOKENS: usize = 24;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Work {
    /// Whole steps.
    Train,
    /// Whole steps, with text and objects at the preset's limits.
    Worst,
    /// Two small steps without dropout, from weights that the peer loads.
    Proof,
    Eval,
    /// An explanation for each question.
    Write,
    Words,
    Regions,
    /// Both towers.
    Siglip,
}

pub struct Workload {
    pub name: &'static str,
    pub work: Work,
    preset: &'static str,
    /// Questions that are timed.
    questions: usize,
    /// In place of the preset's, where that would take minutes.
    batch: Option<usize>,
    /// Whether a language model's peer computes a prompt once for all its choices, as we do.
    shares_prefix: bool,
    /// To the preset.
    changes: &'static [&'static str],
    /// A question takes a CPU a minute or so. So there is no warm-up there, and the proof is on a narrow model.
    pub is_heavy: bool,
}

pub fn all(on_gpu: bool) -> Vec<Workload> {
    let row = |name, work, preset, [cpu, gpu]: [usize; 2]| Workload {
        name,
        work,
        preset,
        questions: if on_gpu { gpu } else { cpu },
        batch: None,
        shares_prefix: false,
        changes: &[],
        is_heavy: false,
    };
    let smolvlm = |name, shares_prefix| Workload {
        batch: on_gpu.then_some(32),
        shares_prefix,
        ..row(name, Work::Train, SMOLVLM, [8, 320])
    };
    let tower = |name, shares_prefix| Workload {
        changes: &["model.tower_rank=8", "model.tags=names"],
        questions: if on_gpu { 320 } else { 2 },
        is_heavy: true,
        ..smolvlm(name, shares_prefix)
    };
    let qwen = |name, shares_prefix| Workload {
        changes: &["model.scoring=likelihood", "model.temperature=8"],
        shares_prefix,
        is_heavy: true,
        ..row(name, Work::Train, "qwen3-vl-2b", [1, 96])
    };
    vec![
        row("train-vanilla", Work::Train, "vanilla", [480, 4800]),
        Workload {
            batch: (!on_gpu).then_some(32),
            ..row("train-uniter", Work::Train, "uniter", [32, 1600])
        },
        Workload { batch: Some(2), ..row("worst-uniter", Work::Worst, "uniter", [2, 8]) },
        smolvlm("train-smolvlm", false),
        smolvlm("train-smolvlm-shared", true),
        tower("train-tower", false),
        tower("train-tower-shared", true),
        qwen("train-qwen", false),
        qwen("train-qwen-shared", true),
        row("eval-vanilla", Work::Eval, "vanilla", [768, 7680]),
        row("eval-uniter", Work::Eval, "uniter", [48, 2400]),
        row("write-smolvlm", Work::Write, SMOLVLM, [72, 1152]),
        row("prepare-words", Work::Words, "vanilla", [64, 3200]),
        row("prepare-regions", Work::Regions, "vanilla", [64, 640]),
        row("prepare-siglip", Work::Siglip, "siglip", [24, 1600]),
    ]
}

const SMOLVLM: &str = "smolvlm-256m";
/// What a language model's peer computes: the maps of named heads, and greedy text.
const AS_THE_PEER: [&str; 2] = ["model.maps=[[14,3],[15,7],[16,1],[23,2]]", "model.beams=1"];

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub work: Work,
    pub settings: Settings,
    pub shares_prefix: bool,
    pub is_heavy: bool,
}

impl Workload {
    pub fn is_of_a_language_model(&self) -> bool {
        self.preset == SMOLVLM || self.preset.starts_with("qwen")
    }

    /// The same for a proof, on a narrow model of the same family.
    pub fn lay_out_narrow(&self, folder: &Path, changes: &[String]) -> Result<Request> {
        let model = generated::narrow_like(&Settings::preset(self.preset)?.text.model);
        let narrow = [format!("text.model={model}"), "model.maps=[[0,1],[1,0]]".into()];
        Self { questions: 3, ..*self }.lay_out(folder, &[changes, &narrow].concat())
    }

    /// Writes the dataset, and its features or the encoder, to `folder`.
    pub fn lay_out(&self, folder: &Path, changes: &[String]) -> Result<Request> {
        let mut settings = Settings::preset(self.preset)?;
        settings.train.batch = self.batch.unwrap_or(settings.train.batch);
        if self.is_of_a_language_model() {
            settings = crate::changed(settings, AS_THE_PEER.iter().chain(self.changes))?;
        }
        settings = generated::with_vlm(crate::changed(settings, changes)?, folder)?;

        let (mut dataset, encoder) = (Dataset::of(self.questions), folder.join("encoder"));
        match self.work {
            Work::Worst => dataset.lengths = Lengths::Longest,
            Work::Words => {
                generated::write_bert(&encoder, 768, 12)?;
                settings.text.model = encoder.display().to_string();
                settings.objects.encoder = "pixels".into();
            }
            Work::Regions => {
                generated::write_resnet(&encoder)?;
                settings.objects.encoder = encoder.display().to_string();
                settings.text = Default::default();
                dataset.picture = [1920, 1080];
            }
            Work::Siglip => {
                generated::write_siglip(&encoder, 768, 12)?;
                settings.objects.encoder = encoder.display().to_string();
                settings.text.model = encoder.display().to_string();
                dataset.picture = [1920, 1080];
            }
            Work::Train if self.is_heavy => dataset.picture = [1920, 1080],
            Work::Train | Work::Proof | Work::Eval | Work::Write => {}
        }
        dataset.write(folder, "train")?;
        if matches!(self.work, Work::Words | Work::Regions | Work::Siglip) {
            Dataset { questions: 1, ..dataset }.write(&folder.join(WARM_UP), "train")?;
        } else {
            generated::examples(folder, &settings, Stores::FULL_WIDTH)?;
        }
        Ok(Request {
            work: self.work,
            settings,
            shares_prefix: self.shares_prefix,
            is_heavy: self.is_heavy,
        })
    }
}

impl Request {
    pub fn write(&self, folder: &Path) -> Result<()> {
        Ok(std::fs::write(folder.join(REQUEST), serde_json::to_vec(self)?)?)
    }

    pub fn as_proof(&self) -> Result<Self> {
        let mut settings = self.settings.clone();
        // Not every model has these.
        for key in ["model.dropout", "model.object_dropout"] {
            settings = settings.clone().with(key, "0").unwrap_or(settings);
        }
        Ok(Self { work: Work::Proof, settings, ..*self })
    }
}
