//! What is measured, and its seeded inputs.

use align_losses::Path;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::case::{Case, Matrix, Options};

const CHOICES: usize = 4;

#[derive(Clone, Copy)]
pub struct Workload {
    pub loss: &'static str,
    /// For alignment, the maps of one task: four per question.
    pub lists: usize,
    pub items: usize,
    pub function: &'static str,
    pub options: Options,
}

pub fn all(path: Path) -> Vec<Workload> {
    let smoothed = Options { alpha: Some(10.0), temperature: Some(0.1), ..Default::default() };
    let plain = |loss| Workload { loss, lists: 768, items: 64, function: loss, options: smoothed };
    let variant = |loss, function, options| Workload { function, options, ..plain(loss) };
    let largest = if path == Path::FusedCpu { (1, 50_000) } else { (64, 1024) };
    let sizes = [(768, 16), (768, 64), (64, 256), (16, 1024), largest];
    (sizes.into_iter().map(|(lists, items)| Workload { lists, items, ..plain("approx_ndcg") }))
        .chain([
            variant("approx_ndcg@10", "approx_ndcg", Options { top: Some(10), ..smoothed }),
            variant(
                "lambda_rank",
                "pairwise_logistic",
                Options { lambda_rank: Some(true), ..smoothed },
            ),
        ])
        .chain(
            ["approx_mrr", "list_mle", "softmax", "pairwise_logistic", "pairwise_hinge"].map(plain),
        )
        .chain(["align_dot", "align_rank", "align_cosine", "align_kl", "align_mse"].map(plain))
        .collect()
}

impl Workload {
    /// Standard normal scores with labels from 0 to 4, or maps that are a softmax of such scores.
    /// Every list is full, since only the fused kernels would gain from padding.
    pub fn case(&self) -> Case {
        let (rng, &Self { lists, items, .. }) = (&mut ChaCha8Rng::seed_from_u64(0), self);
        let case =
            Case { function: self.function.into(), options: self.options, ..Default::default() };
        if !self.function.starts_with("align_") {
            return Case {
                mask: vec![vec![true; items]; lists],
                scores: Some(matrix(lists, items, || normal(rng))),
                labels: Some(matrix(lists, items, || rng.random_range(0..5) as f32)),
                ..case
            };
        }
        let batch = lists / CHOICES;
        let mut task = || {
            let mut maps = matrix(lists, items, || normal(rng).exp());
            for map in &mut maps {
                let total: f32 = map.iter().sum();
                map.iter_mut().for_each(|weight| *weight /= total);
            }
            let labels = (0..batch).map(|_| rng.random_range(0..CHOICES)).collect();
            (Some(maps.chunks(CHOICES).map(<[_]>::to_vec).collect()), Some(labels))
        };
        let ((answer_maps, answer_labels), (rationale_maps, rationale_labels)) = (task(), task());
        let mask = vec![vec![true; items]; batch];
        Case { mask, answer_maps, answer_labels, rationale_maps, rationale_labels, ..case }
    }
}

fn matrix(rows: usize, columns: usize, mut draw: impl FnMut() -> f32) -> Matrix {
    (0..rows).map(|_| (0..columns).map(|_| draw()).collect()).collect()
}

fn normal(rng: &mut ChaCha8Rng) -> f32 {
    burn::tensor::Distribution::Normal(0.0, 1.0).sampler(rng).sample()
}
