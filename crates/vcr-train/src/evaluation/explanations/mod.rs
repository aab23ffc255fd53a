//! Scoring the explanations that a model writes, as COCO's captions are scored.

mod metrics;
mod tokens;

use vcr_data::{Record, Split};

use crate::statistics::Clusters;
use crate::{ExplanationScores, ScoredQuestion};
use metrics::{Measured, Text, measure, scores};
use tokens::tokens;

/// Of an answer or a reason that a model writes, unless the user says otherwise.
pub const MOST_TOKENS: usize = 64;

/// Over the `questions` of `split` whose answer is right and that have a reference; `None` if there
/// are none. An explanation of a wrong answer has nothing to be compared with.
pub fn score(split: &Split, questions: &[ScoredQuestion]) -> Option<ExplanationScores> {
    let text = |(record, question): (&Record, &ScoredQuestion)| {
        let written = question.explanation.as_ref().filter(|_| question.hits()[0])?;
        let references =
            Vec::from_iter(record.references().iter().map(|own| tokens(&record.in_words(own))));
        let text = Text { written: tokens(&record.text_in_words(written)), references };
        (!text.references.is_empty()).then(|| (text, record.img_fn.clone()))
    };
    let (texts, images): (Vec<_>, Vec<_>) =
        split.records().iter().zip(questions).filter_map(text).unzip();
    if texts.is_empty() {
        return None;
    }
    let measured: Vec<Measured> = measure(&texts);
    let [bleu_4, rouge_l, cider] = scores(measured.iter());
    let intervals =
        Clusters::new(images).bootstrap(|drawn| scores(drawn.iter().map(|&at| &measured[at])));
    let names = ExplanationScores::NAMES.map(|names| names.0.to_string());
    let intervals = names.into_iter().zip(intervals.into_iter().flatten()).collect();
    Some(ExplanationScores { questions: texts.len(), bleu_4, rouge_l, cider, intervals })
}
