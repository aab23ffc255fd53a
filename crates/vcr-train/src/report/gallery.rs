//! The data that the page's script reads: every question's text and probabilities, and as many
//! pictures and maps as fit.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use image::DynamicImage;
use image::codecs::jpeg::JpegEncoder;
use rayon::prelude::*;
use serde_json::{Value, json};
use vcr_data::{Sentence, Split};

use super::{Report, Trials};
use crate::evaluation::question_types;
use crate::{ScoredQuestion, Verdict};

/// For the pictures and the maps. The text comes on top.
pub const BUDGET_BYTES: usize = 14_000_000;
const PICTURE_SIDE: u32 = 640;

/// Pictures and maps stop at `budget` bytes, apart from those that were asked for.
pub fn data(report: &Report, budget: usize) -> Result<Value> {
    let Sides { views, variants, pairs } = Sides::new(report);
    if views.is_empty() {
        return Ok(json!({"variants": []}));
    }
    let split = &report.split;
    let questions = split.records().iter().zip(question_types(split.records())).enumerate();
    let questions = questions.map(|(question, (record, kind))| {
        let texts = |choices: &[Sentence]| Vec::from_iter(choices.iter().map(Sentence::parts));
        let is_judged = views.iter().any(|trials| trials.shown[question].has_rationales());
        let rationales = if is_judged { &record.rationale_choices[..] } else { &[] };
        json!({
            "id": record.annot_id,
            "type": kind,
            "image": split.image_of(question),
            "evidence": record.evidence,
            "text": record.question.parts(),
            "choices": [texts(&record.answer_choices), texts(rationales)],
            "labels": record.labels.map(|labels| [labels.answer, labels.rationale]),
        })
    });

    let wanted = by_interest(&report.pictures, &views, &pairs);
    let (mut maps, mut images, mut bytes) = (BTreeMap::new(), BTreeMap::new(), 0);
    'filling: for some in wanted.chunks(32) {
        let new = some
            .iter()
            .map(|&question| split.image_of(question))
            .filter(|image| !images.contains_key(image));
        let new = HashSet::<_>::from_iter(new)
            .into_par_iter()
            .map(|image| Ok((image, picture(split, image)?)));
        let mut new = new.collect::<Result<BTreeMap<_, _>>>()?;
        for &question in some {
            let own = Value::from_iter(views.iter().map(|trials| maps_of(&trials.shown[question])));
            let picture = new.remove_entry(&split.image_of(question));
            bytes +=
                own.to_string().len() + picture.as_ref().map_or(0, |new| new.1.to_string().len());
            if bytes > budget && !report.pictures.contains(&question) {
                break 'filling;
            }
            images.extend(picture);
            maps.insert(question, own);
        }
    }
    let views = views.iter().map(|trials| Value::from_iter(trials.shown.iter().map(view)));
    Ok(json!({
        "variants": variants,
        "views": Value::from_iter(views),
        "questions": Value::from_iter(questions),
        "maps": maps,
        "images": images,
    }))
}

/// The rows that have questions to show.
#[derive(Default)]
struct Sides<'a> {
    /// The distinct ones.
    views: Vec<&'a Trials>,
    /// Each row's name, its place among the views, and its baseline's place in this list.
    variants: Vec<Value>,
    /// The views of each baseline and its variant.
    pairs: Vec<[usize; 2]>,
}

impl<'a> Sides<'a> {
    fn new(report: &'a Report) -> Self {
        let mut sides = Self::default();
        for table in &report.comparisons {
            let mut places = Vec::new();
            for ((name, trials), &baseline) in table.rows.iter().zip(&table.baselines) {
                if trials.shown.is_empty() {
                    places.push(None);
                    continue;
                }
                let known =
                    sides.views.iter().position(|&other| std::ptr::eq(other, Rc::as_ptr(trials)));
                let own = (sides.variants.len(), known.unwrap_or(sides.views.len()));
                if known.is_none() {
                    sides.views.push(trials);
                }
                places.push(Some(own));
                let baseline = places[baseline].unwrap_or(own);
                let name = if report.comparisons.len() > 1 {
                    format!("{name} ({})", table.title)
                } else {
                    name.clone()
                };
                sides.variants.push(json!({"name": name, "view": own.1, "baseline": baseline.0}));
                sides.pairs.push([baseline.1, own.1]);
            }
        }
        sides
    }
}

/// Every question: those asked for, and then the heads of the page's filters in turn.
fn by_interest(asked: &[usize], views: &[&Trials], pairs: &[[usize; 2]]) -> Vec<usize> {
    let count = views[0].shown.len();
    let mut lists = vec![Vec::from_iter(0..count)];
    for pair in pairs {
        let [baseline, ours] = pair.map(|view| &views[view].shown);
        let those = |keep: &dyn Fn(usize) -> bool| {
            Vec::from_iter((0..count).filter(|&question| keep(question)))
        };
        let solves = |judged: &ScoredQuestion| judged.hits() == [true; 2];
        lists.push(those(&|q| solves(&ours[q]) && !solves(&baseline[q])));
        lists.push(those(&|q| !solves(&ours[q]) && solves(&baseline[q])));
        lists.push(those(&|q| !ours[q].hits()[0]));
        lists.push(those(&|q| ours[q].hits() == [false, true]));
        let mut lowest = those(&|_| true);
        lowest.sort_by_cached_key(|&question| ours[question].agreement().map(per_mille));
        lists.push(lowest);
    }
    let in_turn = (0..count).flat_map(|rank| lists.iter().filter_map(move |list| list.get(rank)));
    let mut seen = HashSet::new();
    asked.iter().chain(in_turn).copied().filter(|&question| seen.insert(question)).collect()
}

/// The picks, the probabilities of each task, the agreement with its control, whether each task is
/// right, and any written reason.
fn view(judged: &ScoredQuestion) -> Value {
    let tasks = [&judged.answers, &judged.rationales];
    let agreements =
        [judged.agreement(), judged.agreement_wrong()].map(|share| share.map(per_mille));
    json!([
        tasks.map(Verdict::pick),
        tasks.map(|task| all_per_mille(&task.probabilities)),
        agreements,
        judged.hits(),
        judged.explanation
    ])
}

fn maps_of(judged: &ScoredQuestion) -> Value {
    let maps = |task: &Verdict| {
        Some(Vec::from_iter(task.maps.as_ref()?.iter().map(|map| all_per_mille(map))))
    };
    json!([maps(&judged.answers), maps(&judged.rationales)])
}

fn picture(split: &Split, index: usize) -> Result<Value> {
    let image = split.load_image(index)?;
    let (width, height) = image.pixels.dimensions();
    let shares = |corners: &[f32; 4]| {
        let shares = corners.iter().zip([width, height, width, height]);
        Vec::from_iter(shares.map(|(&at, side)| per_mille(f64::from(at) / f64::from(side))))
    };
    let boxes: Vec<_> = image.regions[1..].iter().map(shares).collect();
    let small = DynamicImage::from(image.pixels)
        .thumbnail(PICTURE_SIDE.min(width), PICTURE_SIDE.min(height));
    let mut jpeg = Vec::new();
    JpegEncoder::new_with_quality(&mut jpeg, 75).encode_image(&small)?;
    let (jpeg, names) = (BASE64_STANDARD.encode(jpeg), &split.first_record_of(index).objects);
    Ok(json!({"jpeg": jpeg, "width": width, "height": height, "boxes": boxes, "names": names}))
}

fn per_mille(share: f64) -> u16 {
    (1000.0 * share).round() as u16
}

fn all_per_mille(shares: &[f64]) -> Vec<u16> {
    shares.iter().copied().map(per_mille).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;
    use crate::report::Comparison;

    #[test]
    fn every_question_is_there_and_the_pictures_keep_to_their_budget() {
        let folder = tempfile::tempdir().unwrap();
        vcr_data::scenes::Scenes::new(1, 30, 1, 0).write(folder.path(), |_| ()).unwrap();
        let split = Split::read(folder.path(), "val").unwrap();
        let verdict = Verdict { probabilities: vec![0.25; 4], maps: None };
        let judged = ScoredQuestion {
            annot_id: String::new(),
            answer_label: 0,
            rationale_label: 0,
            evidence_objects: Vec::new(),
            explanation: None,
            answers: verdict.clone(),
            rationales: verdict,
        };
        let settings = Settings::preset("scenes-vanilla").unwrap();
        let trials = Trials { shown: vec![judged; 30], ..Trials::new([settings]) };
        let table = Comparison::new("t".into(), vec![("run".into(), trials.into())], vec![0], None);
        let report = Report::new("t".into(), split, String::new(), vec![table]);
        let report = report.with_pictures(&["val-29".into()]).unwrap();

        let whole = data(&report, usize::MAX).unwrap()["images"].to_string().len();
        let half = data(&report, whole / 2).unwrap();
        let held = half["maps"].as_object().unwrap().len();
        assert!((5..20).contains(&held) && half["images"].to_string().len() < whole / 2, "{held}");
        assert_eq!(half["questions"].as_array().unwrap().len(), 30);
        assert_eq!(
            Vec::from_iter(data(&report, 0).unwrap()["maps"].as_object().unwrap().keys()),
            ["29"]
        );
    }
}
