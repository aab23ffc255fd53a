//! The interval of one accuracy.

use statrs::distribution::ContinuousCDF;
use statrs::statistics::Statistics;

use super::{Clusters, student};

/// Wilson's interval, for as many independent questions as would give the same variance. Unlike
/// the t interval, it holds near 0 and 1. `hits` are from 0 to 1, and a single cluster gives none.
pub fn share_interval(hits: &[f64], clusters: &Clusters) -> Option<[f64; 2]> {
    let (share, count) = (hits.mean(), clusters.count() as f64);
    let quantile = student(count - 1.0)?.inverse_cdf(0.975);
    let variance = clusters.linearized(hits).variance() / count;
    // Equal outcomes say nothing of how much an image's questions have in common.
    let size = if share == 0.0 || share == 1.0 {
        count
    } else {
        (share * (1.0 - share) / variance).min(hits.len() as f64)
    };
    let weight = quantile.powi(2) / size;
    let reach = (weight * share * (1.0 - share) + weight.powi(2) / 4.0).sqrt();
    Some(
        [-reach, reach]
            .map(|reach| ((share + weight / 2.0 + reach) / (1.0 + weight)).clamp(0.0, 1.0)),
    )
}
