//! Which of a decoder's heads look where a choice points?

use anyhow::{Result, bail, ensure};
use burn::prelude::*;
use itertools::Itertools;
use serde::Serialize;
use vcr_data::batch::{Batch, Piece, TaskInput};
use vcr_models::{Backbone, Model, vlm::Vlm};

use super::verdict::top;
use crate::backend::Host;
use crate::scores::mean;
use crate::{PairedDrop, Source, Trained};

/// How often the top box of a map is one that its choice tags. This counts every choice, right or
/// wrong, that tags some of its image's objects but not all. Shares are fractions.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Localisation {
    /// The questions that were asked.
    pub questions: usize,
    /// The accuracy on them, as the mean over the tasks.
    pub accuracy: f64,
    /// The choices that count.
    pub choices: usize,
    /// For the run's own maps.
    pub maps: f64,
    /// For a map that always picks the largest box.
    pub largest_box: f64,
    /// For one that picks at random.
    pub chance: f64,
    /// At 95 %, of `maps` minus `largest_box`, allowing for choices that share an image.
    pub interval: Option<[f64; 2]>,
    /// For every head on its own, the best first.
    pub heads: Vec<HeadScore>,
}

/// One head's part of a [`Localisation`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct HeadScore {
    /// Counted from 0.
    pub layer: usize,
    /// Counted from 0.
    pub head: usize,
    /// How often it finds a tagged object.
    pub share: f64,
}

/// One task of one question.
struct Asked {
    question: usize,
    is_right: bool,
    choices: Vec<Hits>,
}

/// Which ways of picking a box find one that a choice tags.
struct Hits {
    heads: Vec<bool>,
    maps: bool,
    largest_box: bool,
    chance: f64,
}

impl<B: Backend> Trained<B> {
    /// Measures a language model's heads on up to `most` questions, spread evenly over a labelled split.
    pub(crate) fn localise(&self, source: &Source, most: usize) -> Result<Localisation> {
        let Model::Vlm(first) = &self.networks.list[0] else {
            bail!("only a language model such as `smolvlm` has heads to choose from");
        };
        let pairs = first.every_head();
        let loader = self.labelled(source)?;
        let records = loader.examples.split().records();
        let questions = most.clamp(1, records.len());
        let sample = (0..questions).map(|index| index * records.len() / questions).collect();

        let ask = |group: &[usize], batch: Batch<Host>| {
            let mut asked = Vec::from_iter(group.iter().map(|_| Vec::new()));
            for (task, input, labels) in batch.into_backend::<B>(&self.device).tasks() {
                let Model::Vlm(network) = self.networks.for_task(task) else { continue };
                let own = Vec::from_iter(
                    pairs.iter().positions(|pair| network.heads(input).contains(pair)),
                );
                let found = measure(&network.clone().with_every_head(), input, &own);
                let labels = labels.to_data();
                for (index, ((pick, choices), label)) in
                    found.into_iter().zip(labels.iter::<i64>()).enumerate()
                {
                    asked[index].push(Asked {
                        question: group[index],
                        is_right: pick as i64 == label,
                        choices,
                    });
                }
            }
            Ok(asked)
        };
        let (groups, load) = (loader.planner.inference_batches_of(sample), |group: &[usize]| {
            loader.host_batch(group)
        });
        let asked = loader.for_each_batch::<B, _, _>(
            "measuring heads on",
            &groups,
            &self.device,
            load,
            ask,
        )?;

        let asked = || asked.iter().flatten();
        let choices = || asked().flat_map(|asked| &asked.choices);
        ensure!(
            choices().next().is_some(),
            "no choice tags some of its image's objects, so there is nothing to find"
        );
        let share = |hit: &dyn Fn(&Hits) -> f64| mean(choices().map(hit)).unwrap_or_default();
        let mut heads = Vec::from_iter(pairs.iter().enumerate().map(|(at, &[layer, head])| {
            HeadScore { layer, head, share: share(&|hits| hits.heads[at].into()) }
        }));
        heads.sort_by(|a, b| b.share.total_cmp(&a.share));
        let gains = asked().flat_map(|asked| {
            let gain = |hits: &Hits| f64::from(hits.maps) - f64::from(hits.largest_box);
            asked.choices.iter().map(move |hits| (&records[asked.question].img_fn, gain(hits)))
        });
        Ok(Localisation {
            questions,
            accuracy: mean(asked().map(|asked| asked.is_right.into())).unwrap_or_default(),
            choices: choices().count(),
            maps: share(&|hits| hits.maps.into()),
            largest_box: share(&|hits| hits.largest_box.into()),
            chance: share(&|hits| hits.chance),
            interval: PairedDrop::clustered(gains).interval,
            heads,
        })
    }
}

/// Each question's pick, and the hits of those of its choices that count. `own` are the run's maps.
fn measure<B: Backend>(
    network: &Vlm<B>,
    input: &TaskInput<B>,
    own: &[usize],
) -> Vec<(usize, Vec<Hits>)> {
    let (prediction, choices, width) =
        (network.forward(input), input.dims()[1], input.objects.mask.dims()[1]);
    let scores: Vec<f64> = prediction.scores.into_data().iter().collect();
    let maps: Vec<f64> = prediction.maps.expect("it has maps").into_data().iter().collect();
    let mut found = Vec::from_iter(scores.chunks(choices).map(|scores| (top(scores), Vec::new())));
    let per_choice = maps.chunks(network.heads(input).len() * width).zip(&input.candidates);
    for (index, (maps, candidate)) in per_choice.enumerate() {
        // The whole image comes first, and is no box.
        let boxes = &input.objects.corners[index / choices][1..];
        let is_tagged =
            |object| candidate.response.iter().any(|&Piece { region, .. }| region == object + 1);
        let tagged = (0..boxes.len()).filter(|&object| is_tagged(object)).count();
        if tagged == 0 || tagged == boxes.len() {
            continue;
        }
        let maps = Vec::from_iter(maps.chunks(width).map(|map| &map[1..=boxes.len()]));
        let sums = (0..boxes.len()).map(|object| own.iter().map(|&at| maps[at][object]).sum());
        let areas = boxes.iter().map(|[x1, y1, x2, y2]| f64::from((x2 - x1) * (y2 - y1)));
        found[index / choices].1.push(Hits {
            heads: maps.iter().map(|map| is_tagged(top(map))).collect(),
            maps: is_tagged(top(&Vec::from_iter(sums))),
            largest_box: is_tagged(top(&Vec::from_iter(areas))),
            chance: tagged as f64 / boxes.len() as f64,
        });
    }
    found
}
