//! Does the model use the picture? If so, it does worse with another one.

use std::hash::Hash;

use serde::Serialize;
use statrs::statistics::Statistics;
use vcr_data::Split;

use crate::statistics::Clusters;
use crate::{Evaluation, Images, Scores};

/// The scores on other pictures, and what that costs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Reliance {
    /// What the model was shown.
    pub images: Images,
    /// Its scores on those.
    pub scores: Scores,
    /// Of Q→A.
    pub q_a: PairedDrop,
    /// Of QA→R, if there are rationales.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub qa_r: Option<PairedDrop>,
    /// Of Q→AR, if there are rationales.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub q_ar: Option<PairedDrop>,
}

/// Accuracy on the true pictures minus accuracy on the others, as a fraction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct PairedDrop {
    /// Over the questions.
    pub drop: f64,
    /// At 95 %, paired by question, and allowing for questions that share an image. A single image
    /// gives none.
    pub interval: Option<[f64; 2]>,
}

impl Reliance {
    pub(crate) fn new(split: &Split, images: Images, own: &Evaluation, other: Evaluation) -> Self {
        let loss = |task: usize| {
            let pairs = own.questions.iter().zip(&other.questions);
            let drops = pairs.map(|(own, other)| own.outcomes()[task] - other.outcomes()[task]);
            let images = split.records().iter().map(|record| record.img_fn.as_str());
            PairedDrop::clustered(images.zip(drops).filter(|(_, drop)| !drop.is_nan()))
        };
        Self {
            images,
            q_a: loss(0),
            qa_r: own.has_rationales().then(|| loss(1)),
            q_ar: own.has_rationales().then(|| loss(2)),
            scores: other.scores,
        }
    }
}

impl PairedDrop {
    /// The mean of the values, with a cluster-robust t interval.
    pub(super) fn clustered<K: Hash + Eq>(values: impl Iterator<Item = (K, f64)>) -> Self {
        let (clusters, values): (Vec<K>, Vec<f64>) = values.unzip();
        Self { interval: Clusters::new(clusters).mean_interval(&values), drop: values.mean() }
    }
}
