//! Intervals and tests, all at 95 %. Questions about one image are not independent, so images
//! are what is counted and resampled.

mod difference;
mod share;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::hash::Hash;

pub use difference::{Basis, Difference, Outcomes};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;
use serde::Serialize;
pub use share::share_interval;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;
use vcr_data::Split;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    pub mean: f64,
    /// The sample standard deviation; absent for one seed.
    pub sd: Option<f64>,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let values: Vec<_> = values.into_iter().collect();
        let sd = (values.len() > 1).then(|| values.iter().std_dev());
        (!values.is_empty()).then(|| Self { mean: values.mean(), sd })
    }
}

/// Which questions belong together.
#[derive(Clone, Debug)]
pub struct Clusters {
    /// Each question's cluster, counted from 0.
    of_questions: Vec<usize>,
    sizes: Vec<f64>,
}

impl Clusters {
    /// One key for each question.
    pub fn new<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> Self {
        let (mut known, mut clusters) =
            (HashMap::new(), Self { of_questions: Vec::new(), sizes: Vec::new() });
        for key in keys {
            let cluster = *known.entry(key).or_insert(clusters.sizes.len());
            clusters.sizes.resize(known.len(), 0.0);
            clusters.sizes[cluster] += 1.0;
            clusters.of_questions.push(cluster);
        }
        clusters
    }

    pub fn by_image(split: &Split) -> Self {
        Self::new(split.records().iter().map(|record| &record.img_fn))
    }

    /// The same for some of the questions.
    pub fn only(&self, is_kept: impl Fn(usize) -> bool) -> Self {
        Self::new((0..self.of_questions.len()).filter(|&at| is_kept(at)).map(|at| self.of(at)))
    }

    /// The percentile bootstrap of each of some statistics, which get the questions of the clusters
    /// that were drawn. A single cluster gives none.
    pub fn bootstrap<const N: usize>(
        &self,
        statistics: impl Fn(&[usize]) -> [f64; N] + Sync,
    ) -> Option<[[f64; 2]; N]> {
        const RESAMPLES: usize = 1999;
        let mut members = vec![Vec::new(); self.count()];
        self.of_questions.iter().enumerate().for_each(|(at, &cluster)| members[cluster].push(at));
        let draw = |index: usize| {
            let mut rng = ChaCha8Rng::seed_from_u64(index as u64);
            let drawn = members.iter().flat_map(|_| &members[rng.random_range(0..members.len())]);
            statistics(&Vec::from_iter(drawn.copied()))
        };
        let found: Vec<_> =
            (self.count() > 1).then(|| (0..RESAMPLES).into_par_iter().map(draw).collect())?;
        Some(std::array::from_fn(|statistic| {
            let mut values = Vec::from_iter(found.iter().map(|all| all[statistic]));
            values.sort_by(f64::total_cmp);
            let tail = (RESAMPLES + 1) / 40;
            [values[tail - 1], values[RESAMPLES - tail]]
        }))
    }

    pub fn of(&self, question: usize) -> usize {
        self.of_questions[question]
    }

    pub fn count(&self) -> usize {
        self.sizes.len()
    }

    /// Each cluster's sum of a value per question.
    fn sums(&self, values: &[f64]) -> Vec<f64> {
        let mut sums = vec![0.0; self.count()];
        for (&cluster, value) in self.of_questions.iter().zip(values) {
            sums[cluster] += value;
        }
        sums
    }

    /// One value per cluster, whose mean is that of the questions, and whose ordinary standard
    /// error is that mean's cluster-robust one.
    fn linearized(&self, values: &[f64]) -> Vec<f64> {
        let (mean, scale) = (values.mean(), self.count() as f64 / values.len() as f64);
        let sums = self.sums(values).into_iter().zip(&self.sizes);
        sums.map(|(sum, size)| mean + (sum - size * mean) * scale).collect()
    }

    /// The t interval of the mean of a value per question; none for a single cluster.
    pub fn mean_interval(&self, values: &[f64]) -> Option<[f64; 2]> {
        let (mean, count) = (values.mean(), self.count() as f64);
        let error = (self.linearized(values).variance() / count).sqrt();
        Some(around(mean, student(count - 1.0)?.inverse_cdf(0.975) * error))
    }
}

fn student(freedom: f64) -> Option<StudentsT> {
    StudentsT::new(0.0, 1.0, freedom).ok()
}

/// A difference of shares lies between −1 and 1.
fn around(mean: f64, reach: f64) -> [f64; 2] {
    [(mean - reach).max(-1.0), (mean + reach).min(1.0)]
}
