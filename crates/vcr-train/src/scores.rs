//! The scores that a run records, and that every command reports.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The scores of one split. Shares are fractions.
///
/// `c^{A+}` and `c^{R+}` are the maps of the correct answer and the correct rationale.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scores {
    /// How many questions were scored.
    pub questions: usize,
    /// Q→A: the answer is right.
    pub q_a: f64,
    /// QA→R: the rationale is right, given the correct answer. NaN if there are no rationales.
    #[serde(default = "absent", skip_serializing_if = "is_absent")]
    pub qa_r: f64,
    /// Q→AR: both are right. NaN if there are no rationales.
    #[serde(default = "absent", skip_serializing_if = "is_absent")]
    pub q_ar: f64,
    /// The 95 % interval of each of those accuracies, by its name. It allows for questions that
    /// share an image, and not for the seed. A single image gives none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub intervals: BTreeMap<String, [f64; 2]>,
    /// How many picks were between equal probabilities. Each counts as a guess between those would.
    pub ties: usize,
    /// The mean of `c^{A+}·c^{R+}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement: Option<f64>,
    /// The same between a correct choice and the other task's wrong ones. If it is as high, the
    /// maps agree without depending on the choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement_wrong: Option<f64>,
    /// The same between `c^{A+}` and the `c^{R+}` of another question about the same image. If it
    /// is as high, the maps agree whatever is asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement_other: Option<f64>,
    /// How often one place tops both maps and is not the evidence, where the data names that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wrong_object: Option<f64>,
    /// How often the evidence tops `c^{A+}`, where the data names it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<f64>,
    /// The mean entropy of `c^{A+}` and `c^{R+}`, in nats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entropy: Option<f64>,
    /// Their mean weight on the whole image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole_image: Option<f64>,
    /// `chance` and `majority` on the same questions. A group of questions has none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub baselines: BTreeMap<String, Baseline>,
    /// Of the explanations that the model has written, if it was asked to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub explanations: Option<ExplanationScores>,
}

/// The accuracies of a rule that needs no model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Baseline {
    /// Q→A.
    pub q_a: f64,
    /// QA→R; NaN if there are no rationales.
    #[serde(default = "absent", skip_serializing_if = "is_absent")]
    pub qa_r: f64,
    /// Q→AR; NaN if there are no rationales.
    #[serde(default = "absent", skip_serializing_if = "is_absent")]
    pub q_ar: f64,
}

impl Baseline {
    /// Those of the [`ACCURACIES`] that the data has.
    pub(crate) fn shares(&self) -> impl Iterator<Item = f64> {
        [self.q_a, self.qa_r, self.q_ar].into_iter().filter_map(present)
    }
}

/// How near written explanations come to people's, over the questions whose answer is right.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExplanationScores {
    /// How many were scored.
    pub questions: usize,
    /// BLEU-4 of all of them together, from 0 to 1.
    pub bleu_4: f64,
    /// Their mean ROUGE-L, from 0 to 1.
    pub rouge_l: f64,
    /// Their mean CIDEr-D, from 0 to 10.
    pub cider: f64,
    /// The 95 % interval of each, by its name, from resampling the images. A single image gives none.
    pub intervals: BTreeMap<String, [f64; 2]>,
}

impl ExplanationScores {
    /// The keys and the headings.
    pub(crate) const NAMES: [(&str, &str); 3] =
        [("bleu_4", "BLEU-4"), ("rouge_l", "ROUGE-L"), ("cider", "CIDEr")];

    pub(crate) fn values(&self) -> [f64; 3] {
        [self.bleu_4, self.rouge_l, self.cider]
    }
}

pub(crate) fn absent() -> f64 {
    f64::NAN
}

pub(crate) fn is_absent(share: &f64) -> bool {
    share.is_nan()
}

/// A share, unless the data has no rationales for it.
pub(crate) fn present(share: f64) -> Option<f64> {
    Some(share).filter(|share| !is_absent(share))
}

/// The keys and the headings of the accuracies.
pub(crate) const ACCURACIES: [(&str, &str); 3] =
    [("q_a", "Q→A"), ("qa_r", "QA→R"), ("q_ar", "Q→AR")];

impl Scores {
    /// What checkpoints are chosen by: Q→AR, then Q→A plus QA→R.
    pub(crate) fn selection_metric(&self) -> (f64, f64) {
        (self.headline(), self.q_a + present(self.qa_r).unwrap_or(0.0))
    }

    /// Q→AR or, without rationales, Q→A.
    pub(crate) fn headline(&self) -> f64 {
        present(self.q_ar).unwrap_or(self.q_a)
    }
}

pub(crate) fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then_some(sum / count)
}

/// A sentence on so many ties, with a space before it; nothing if there are none.
pub(crate) fn note_on_ties(count: usize) -> String {
    if count == 0 {
        return String::new();
    }
    format!(" Picks that were ties, each counted as a guess: {count}.")
}
