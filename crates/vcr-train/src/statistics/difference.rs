//! How much better one set of runs is than another.

use std::collections::BTreeMap;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;
use serde::Serialize;
use statrs::distribution::ContinuousCDF;
use statrs::statistics::Statistics;

use super::{Clusters, around, student};

const RESAMPLES: usize = 9999;

/// For each seed, a value per question.
pub type Outcomes = BTreeMap<u64, Vec<f64>>;

/// One mean minus another, as a fraction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Difference {
    /// Always the difference of the two sides' means.
    pub mean: f64,
    /// At 95 %. A single image gives none.
    pub interval: Option<[f64; 2]>,
    /// The two-sided p-value of there being no difference.
    pub p: Option<f64>,
    /// What those allow for.
    pub basis: Basis,
}

/// The sources of chance that an interval allows for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    /// The choice of images. A side has one seed, so the seeds' spread is left out.
    Images,
    /// The choice of images, and that of seeds, which both sides share.
    PairedSeeds,
    /// The same for sides with different seeds.
    UnpairedSeeds,
}

impl Difference {
    /// `ours` minus `theirs`. Without `clusters`, each seed has questions of its own. A question whose
    /// value is NaN lacks the task, and is left out.
    pub(crate) fn between(
        ours: &Outcomes,
        theirs: &Outcomes,
        clusters: Option<&Clusters>,
    ) -> Option<Self> {
        if ours.is_empty() || theirs.is_empty() {
            return None;
        }
        let seeds = || ours.values().chain(theirs.values());
        let has_task = |question: usize| {
            seeds().all(|seed| seed.get(question).is_none_or(|own| !own.is_nan()))
        };
        let kept = |seed: &Vec<f64>| {
            Vec::from_iter((0..seed.len()).filter(|&at| has_task(at)).map(|at| seed[at]))
        };
        let sides = [ours, theirs].map(|side| Vec::from_iter(side.values().map(kept)));
        if sides.iter().flatten().any(Vec::is_empty) {
            return None;
        }
        let clusters = clusters.map(|clusters| clusters.only(has_task));
        let clusters = clusters.as_ref();
        let [our_mean, their_mean] =
            sides.each_ref().map(|side| side.iter().map(|seed| seed.mean()).mean());
        let mean = our_mean - their_mean;
        let basis = if ours.len() == 1 || theirs.len() == 1 {
            Basis::Images
        } else if ours.keys().eq(theirs.keys()) {
            Basis::PairedSeeds
        } else {
            Basis::UnpairedSeeds
        };
        let found = match basis {
            Basis::Images => clusters.and_then(|clusters| {
                resample(&minus(&column_means(&sides[0]), &column_means(&sides[1])), clusters)
            }),
            Basis::PairedSeeds => {
                let gains =
                    sides[0].iter().zip(&sides[1]).map(|(ours, theirs)| minus(ours, theirs));
                Some(t_test(mean, &variances(&[gains.collect()], clusters)))
            }
            Basis::UnpairedSeeds => Some(t_test(mean, &variances(&sides, clusters))),
        };
        Some(Self {
            mean,
            interval: found.map(|found| found.0),
            p: found.map(|found| found.1),
            basis,
        })
    }

    /// Whether the interval excludes 0.
    pub fn is_clear(&self) -> bool {
        self.interval.is_some_and(|[low, high]| low > 0.0 || high < 0.0)
    }
}

/// The percentile bootstrap of the mean gain, and the test that flips the sign of whole clusters.
fn resample(gains: &[f64], clusters: &Clusters) -> Option<([f64; 2], f64)> {
    let (sums, count) = (clusters.sums(gains), clusters.count());
    if count < 2 {
        return None;
    }
    let draw = |index: usize| {
        let mut rng = ChaCha8Rng::seed_from_u64(index as u64);
        let (mut total, mut questions, mut flipped) = (0.0, 0.0, 0.0);
        for sum in &sums {
            let drawn = rng.random_range(0..2 * count);
            total += sums[drawn / 2];
            questions += clusters.sizes[drawn / 2];
            flipped += sum * [1.0, -1.0][drawn % 2];
        }
        (total / questions, flipped)
    };
    let (mut means, flipped): (Vec<f64>, Vec<f64>) =
        (0..RESAMPLES).into_par_iter().map(draw).unzip();
    means.sort_by(f64::total_cmp);
    let tail = (RESAMPLES + 1) / 40;
    let observed = sums.iter().sum::<f64>().abs() - 1e-9;
    let as_large = flipped.iter().filter(|sum| sum.abs() >= observed).count();
    Some((
        [means[tail - 1], means[RESAMPLES - tail]],
        (as_large + 1) as f64 / (RESAMPLES + 1) as f64,
    ))
}

/// The parts of the variance of the first side's mean, less any second's, each with its degrees
/// of freedom. Seeds and clusters are crossed random effects: each side has the variance of its
/// seeds' means, and the clusters add what all seeds share.
fn variances(sides: &[Vec<Vec<f64>>], clusters: Option<&Clusters>) -> Vec<(f64, f64)> {
    let of_seeds = |side: &Vec<Vec<f64>>| {
        let seeds = side.len() as f64;
        (side.iter().map(|seed| seed.mean()).variance() / seeds, seeds - 1.0)
    };
    let mut parts: Vec<_> = sides.iter().map(of_seeds).collect();
    let Some(clusters) = clusters.filter(|clusters| clusters.count() > 1) else { return parts };

    let count = clusters.count() as f64;
    let (mut gains, mut noise) = (vec![0.0; clusters.count()], 0.0);
    for side in sides.iter().rev() {
        let rows: Vec<_> = side.iter().map(|seed| clusters.linearized(seed)).collect();
        let (by_cluster, seeds) = (column_means(&rows), rows.len() as f64);
        let residuals: f64 = rows.iter().map(|row| minus(row, &by_cluster).variance()).sum();
        noise += residuals / (seeds - 1.0) / seeds;
        gains = minus(&by_cluster, &gains);
    }
    parts.push(((gains.variance() - noise).max(0.0) / count, count - 1.0));
    parts
}

/// With Satterthwaite's degrees of freedom.
fn t_test(mean: f64, parts: &[(f64, f64)]) -> ([f64; 2], f64) {
    let variance: f64 = parts.iter().map(|part| part.0).sum();
    let freedom =
        variance.powi(2) / parts.iter().map(|(part, freedom)| part.powi(2) / freedom).sum::<f64>();
    // Identical runs have no variance, and so no degrees of freedom.
    let Some(t) = student(freedom) else { return ([mean; 2], f64::from(mean == 0.0)) };
    (around(mean, t.inverse_cdf(0.975) * variance.sqrt()), 2.0 * t.sf(mean.abs() / variance.sqrt()))
}

fn minus(left: &[f64], right: &[f64]) -> Vec<f64> {
    left.iter().zip(right).map(|(left, right)| left - right).collect()
}

fn column_means(rows: &[Vec<f64>]) -> Vec<f64> {
    (0..rows[0].len())
        .map(|column| rows.iter().map(|row| row[column]).sum::<f64>() / rows.len() as f64)
        .collect()
}
