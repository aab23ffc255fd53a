//! The exact metrics against their definitions, by trying every order.

use align_losses::{MrrConfig, NdcgConfig};
use burn::prelude::*;
use rand::RngExt;

use crate::support::{Cpu, Lists, assert_close, host, rng};

/// The labels in each order that the scores allow.
fn orders(items: &[(f32, f32)]) -> Vec<Vec<f32>> {
    let Some(best) = items.iter().map(|item| item.0).reduce(f32::max) else { return vec![vec![]] };
    let starting_with = |first: usize| {
        let rest = orders(&[&items[..first], &items[first + 1..]].concat());
        rest.into_iter().map(move |rest| [vec![items[first].1], rest].concat())
    };
    (0..items.len()).filter(|&first| items[first].0 == best).flat_map(starting_with).collect()
}

fn ndcg_at_3(labels: &[f32]) -> f32 {
    let dcg = |labels: &[f32]| -> f32 {
        (labels.iter().zip([2f32, 3.0, 4.0]))
            .map(|(label, at)| (label.exp2() - 1.0) / at.log2())
            .sum()
    };
    let mut ideal = labels.to_vec();
    ideal.sort_by(|a, b| b.total_cmp(a));
    dcg(labels) / dcg(&ideal).max(1e-9)
}

fn reciprocal_rank(labels: &[f32]) -> f32 {
    labels.iter().position(|&label| label >= 1.0).map_or(0.0, |at| 1.0 / (at + 1) as f32)
}

pub fn ties_get_the_mean_over_their_orders<B: Backend>() {
    let (rng, all) = (&mut rng(0), 0..60 * 6);
    let lists = Lists {
        items: 6,
        scores: all.clone().map(|_| rng.random_range(-1..2) as f32).collect(),
        labels: all.clone().map(|_| rng.random_range(-2..3).max(0) as f32).collect(),
        mask: all.map(|_| rng.random_bool(0.8)).collect(),
    };
    for (metric, definition) in [
        (NdcgConfig::new().with_top(Some(3)).init(), ndcg_at_3 as fn(&[f32]) -> f32),
        (MrrConfig::new().init(), reciprocal_rank),
    ] {
        let mean = |list: usize| {
            let real = (6 * list..6 * list + 6).filter(|&at| lists.mask[at]);
            let orders =
                orders(&real.map(|at| (lists.scores[at], lists.labels[at])).collect::<Vec<_>>());
            orders.iter().map(|labels| definition(labels)).sum::<f32>() / orders.len() as f32
        };
        let (scores, labels, mask) = lists.tensors::<B>();
        let found = host(metric.forward_no_reduction(scores, labels, mask));
        assert_close(&found, &(0..60).map(mean).collect::<Vec<_>>(), 1e-5, &metric);
    }
}

#[test]
fn an_infinite_score_has_a_rank_and_nan_has_none() {
    for metric in [NdcgConfig::new().init(), MrrConfig::new().init()] {
        let value = |scores: [f32; 2]| {
            let lists = Lists::one(&scores, &[1.0, 0.0]).rearranged(&[None, Some(0), Some(1)], 0.0);
            let (scores, labels, mask) = lists.tensors::<Cpu>();
            host(metric.forward_no_reduction(scores, labels, mask))[0]
        };
        assert_eq!(value([f32::NEG_INFINITY, 0.0]), value([-1.0, 0.0]));
        assert_eq!(value([f32::INFINITY, 0.0]), value([1.0, 0.0]));
        assert!(value([1.0, f32::NAN]).is_nan());
    }
}
