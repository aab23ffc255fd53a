//! The questions that the page shows, as the data that its script reads.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use image::DynamicImage;
use image::codecs::jpeg::JpegEncoder;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Value, json};
use vcr_data::{Sentence, Split};

use super::{Comparison, Trials};
use crate::{Judged, Verdict};

/// With the charts and tables, this keeps a page under 20 MB.
pub const BUDGET_BYTES: usize = 14_000_000;
const MOST_PER_FILTER: usize = 60;
const THUMBNAIL_SIDE: u32 = 480;

/// A variant beside its table's baseline, or alone.
#[derive(Serialize)]
struct Pairing<'a> {
    table: &'a str,
    /// Each side's name, and its place among the distinct variants.
    sides: Vec<(&'a str, usize)>,
    filters: Vec<Filter>,
}

#[derive(Serialize)]
struct Filter {
    name: &'static str,
    /// How many questions of the split pass it.
    total: usize,
    questions: Vec<usize>,
}

/// Takes questions from all filters in turn, until their text and pictures fill `budget`.
pub fn data(split: &Split, comparisons: &[Comparison], budget: usize) -> Result<Value> {
    let (variants, mut pairings) = pairings(comparisons);
    let mut seen = HashSet::new();
    let filters = || pairings.iter().flat_map(|pairing| &pairing.filters);
    let in_turn = (0..MOST_PER_FILTER)
        .flat_map(|rank| filters().filter_map(move |filter| filter.questions.get(rank)));
    let wanted: Vec<_> = in_turn.copied().filter(|&question| seen.insert(question)).collect();

    let (mut questions, mut images, mut bytes) = (BTreeMap::new(), BTreeMap::new(), 0);
    'filling: for some in wanted.chunks(32) {
        let pictures = some.par_iter().map(|&question| picture(split, split.image_of(question)));
        for (&question, picture) in some.iter().zip(pictures.collect::<Result<Vec<_>>>()?) {
            let (card, image) = (card(split, question, &variants), split.image_of(question));
            bytes += card.to_string().len()
                + if images.contains_key(&image) { 0 } else { picture.to_string().len() };
            if bytes > budget {
                break 'filling;
            }
            images.insert(image, picture);
            questions.insert(question, card);
        }
    }
    for filter in pairings.iter_mut().flat_map(|pairing| &mut pairing.filters) {
        filter.questions = filter
            .questions
            .iter()
            .copied()
            .take_while(|question| questions.contains_key(question))
            .collect();
    }
    Ok(json!({"pairings": pairings, "questions": questions, "images": images}))
}

fn pairings(comparisons: &[Comparison]) -> (Vec<&Rc<Trials>>, Vec<Pairing<'_>>) {
    let (mut variants, mut pairings) = (Vec::new(), Vec::new());
    for Comparison { title, rows, baselines } in comparisons {
        let mut sides = Vec::new();
        for (name, trials) in rows {
            let known = variants.iter().position(|&other| Rc::ptr_eq(other, trials));
            let has_runs = !trials.shown.is_empty();
            sides.push(has_runs.then(|| (name.as_str(), known.unwrap_or(variants.len()))));
            variants.extend((has_runs && known.is_none()).then_some(trials));
        }
        let compared = baselines.iter().enumerate().filter(|&(row, &baseline)| row != baseline);
        let mut pairs: Vec<_> = compared
            .filter_map(|(row, &baseline)| Some(vec![sides[baseline]?, sides[row]?]))
            .collect();
        if pairs.is_empty() {
            pairs = sides.iter().flatten().map(|&side| vec![side]).collect();
        }
        pairings.extend(pairs.into_iter().map(|sides| {
            let filters =
                filters(&sides.iter().map(|side| &**variants[side.1]).collect::<Vec<_>>());
            Pairing { table: title, sides, filters }
        }));
    }
    (variants, pairings)
}

/// Each filter judges the last side.
fn filters(sides: &[&Trials]) -> Vec<Filter> {
    let (baseline, ours) = (sides[0], sides[sides.len() - 1]);
    let filter = |name, mut questions: Vec<usize>| {
        let total = questions.len();
        questions.truncate(MOST_PER_FILTER);
        Filter { name, total, questions }
    };
    let those = |keep: &dyn Fn(usize) -> bool| {
        (0..ours.shown.len()).filter(|&question| keep(question)).collect()
    };
    let solves = |trials: &Trials, question: usize| trials.shown[question].hits() == [true; 2];

    let mut filters = vec![filter("All", those(&|_| true))];
    if sides.len() > 1 {
        let adds_alignment = baseline.settings.align != ours.settings.align
            && baseline.settings.model == ours.settings.model;
        let fixed = if adds_alignment { "Fixed by alignment" } else { "Fixed by the change" };
        filters.push(filter(fixed, those(&|q| solves(ours, q) && !solves(baseline, q))));
        filters.push(filter("Broken by it", those(&|q| !solves(ours, q) && solves(baseline, q))));
    }
    if !ours.shown[0].has_rationales() {
        filters.push(filter("Wrong answer", those(&|q| !solves(ours, q))));
        return filters;
    }
    filters.push(filter(
        "Right rationale, wrong answer",
        those(&|q| ours.shown[q].hits() == [false, true]),
    ));
    let mut agreements: Vec<_> =
        ours.shown.iter().filter_map(Judged::agreement).enumerate().collect();
    agreements.sort_by(|a, b| a.1.total_cmp(&b.1));
    filters.push(filter("Lowest agreement", agreements.into_iter().map(|pair| pair.0).collect()));
    filters
}

fn card(split: &Split, question: usize, variants: &[&Rc<Trials>]) -> Value {
    let (record, judged) = (&split.records()[question], &variants[0].shown[question]);
    let texts = |choices: &[Sentence]| choices.iter().map(ToString::to_string).collect::<Vec<_>>();
    let verdict = |Verdict { probabilities, maps }: &Verdict| {
        let maps = maps
            .as_ref()
            .map(|maps| maps.iter().map(|map| per_mille(map.iter().copied())).collect::<Vec<_>>());
        json!({"probabilities": per_mille(probabilities.iter().copied()), "maps": maps})
    };
    let views = variants.iter().map(|trials| &trials.shown[question]).map(|judged| {
        json!({
            "tasks": [verdict(&judged.answers), verdict(&judged.rationales)],
            "picks": [judged.answers.pick(), judged.rationales.pick()],
            "agreement": judged.agreement(),
        })
    });
    json!({
        "id": record.annot_id,
        "image": split.image_of(question),
        "objects": record.objects,
        "evidence": record.evidence,
        "question": record.question.to_string(),
        "choices": [texts(&record.answer_choices), texts(&record.rationale_choices)],
        "labels": [judged.answer_label, judged.rationale_label],
        "views": views.collect::<Vec<_>>(),
    })
}

fn picture(split: &Split, image: usize) -> Result<Value> {
    let image = split.load_image(image)?;
    let (width, height) = image.pixels.dimensions();
    let boxes = image.regions[1..].iter().map(|corners| {
        per_mille(
            corners
                .iter()
                .zip([width, height, width, height])
                .map(|(&at, side)| f64::from(at) / f64::from(side)),
        )
    });
    let boxes: Vec<_> = boxes.collect();
    let thumbnail = DynamicImage::from(image.pixels)
        .thumbnail(THUMBNAIL_SIDE.min(width), THUMBNAIL_SIDE.min(height));
    let mut jpeg = Vec::new();
    JpegEncoder::new_with_quality(&mut jpeg, 75).encode_image(&thumbnail)?;
    Ok(
        json!({"jpeg": BASE64_STANDARD.encode(jpeg), "width": width, "height": height, "boxes": boxes}),
    )
}

fn per_mille(shares: impl Iterator<Item = f64>) -> Vec<u16> {
    shares.map(|share| (1000.0 * share).round() as u16).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn the_gallery_keeps_to_its_budget_and_lists_only_what_it_holds() {
        let folder = tempfile::tempdir().unwrap();
        vcr_data::scenes::Scenes::new(1, 30, 1, 0).write(folder.path(), |_| ()).unwrap();
        let split = Split::read(folder.path(), "val").unwrap();
        let verdict = Verdict { probabilities: vec![0.25; 4], maps: None };
        let judged = Judged {
            annot_id: String::new(),
            answer_label: 0,
            rationale_label: 0,
            evidence_object: None,
            answers: verdict.clone(),
            rationales: verdict,
        };
        let settings = Settings::preset("scenes-vanilla").unwrap();
        let trials = Trials { shown: vec![judged; 30], ..Trials::new(&settings) };
        let tables = [Comparison {
            title: "t".into(),
            baselines: vec![0],
            rows: vec![("run".into(), trials.into())],
        }];

        let whole = data(&split, &tables, usize::MAX).unwrap().to_string().len();
        let half = data(&split, &tables, whole / 2).unwrap();
        let held = half["questions"].as_object().unwrap().len();
        assert!((5..20).contains(&held) && half.to_string().len() < whole / 2 + 1000, "{held}");
        let all = &half["pairings"][0]["filters"][0];
        assert_eq!((all["questions"].as_array().unwrap().len(), &all["total"]), (held, &json!(30)));
    }
}
