//! Launching the CubeCL kernels, for WGPU and CUDA alike.

mod kernels;

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use fused_ops::gpu::{array, empty, grid};

use super::Op;
use crate::ranking::{Formula, Gain, Ndcg, Penalty};

pub fn run<R: CubeRuntime>(op: Op, inputs: Vec<CubeTensor<R>>) -> Vec<CubeTensor<R>> {
    let lists = Lists { scores: &inputs[0], mask: &inputs[inputs.len() - 1] };
    match op {
        Op::Ranks { alpha } => vec![lists.ranks(alpha)],
        Op::RanksBackward { alpha } => vec![lists.ranks_backward(&inputs[1], alpha)],
        Op::Ranking(Formula::ApproxNdcg { alpha, ndcg }) => {
            lists.approx_ndcg(&inputs[1], alpha, ndcg)
        }
        Op::Ranking(Formula::ListMle) => lists.list_mle(&inputs[1]),
        Op::Ranking(Formula::Pairwise { penalty, weights }) => {
            lists.pairwise(&inputs[1], penalty, weights)
        }
        Op::Ranking(Formula::Softmax | Formula::ApproxMrr { .. }) | Op::Alignment(_) => {
            unreachable!("`runs_on` leaves {op:?} to Burn's operations")
        }
    }
}

/// Launches one unit per item, with the mask, these tensors, the list length and these values.
macro_rules! launch {
    ($lists:expr, $kernel:ident, [$($tensor:expr),*] $(, $value:expr)*) => {{
        let (count, cube) = grid($lists.mask, $lists.mask.meta.num_elements());
        kernels::$kernel::launch::<R>(
            &$lists.mask.client,
            count,
            cube,
            array($lists.mask),
            $(array(&$tensor),)*
            $lists.items(),
            $($value,)*
        )
    }};
}

struct Lists<'a, R: CubeRuntime> {
    scores: &'a CubeTensor<R>,
    mask: &'a CubeTensor<R>,
}

impl<R: CubeRuntime> Lists<'_, R> {
    fn items(&self) -> usize {
        self.mask.meta.shape()[1]
    }

    fn empty<const N: usize>(&self, width: usize) -> [CubeTensor<R>; N] {
        std::array::from_fn(|_| empty(self.mask, [self.mask.meta.shape()[0], width], DType::F32))
    }

    fn ranks(&self, alpha: f64) -> CubeTensor<R> {
        let [ranks] = self.empty(self.items());
        launch!(self, ranks, [self.scores, ranks], alpha as f32);
        ranks
    }

    fn ranks_backward(&self, upstream: &CubeTensor<R>, alpha: f64) -> CubeTensor<R> {
        let [gradient] = self.empty(self.items());
        launch!(self, ranks_backward, [self.scores, upstream, gradient], alpha as f32);
        gradient
    }

    /// Each item's gain, and its term of the ideal DCG.
    fn gains(&self, labels: &CubeTensor<R>, Ndcg { gain, top }: Ndcg) -> [CubeTensor<R>; 2] {
        let [gains, ideal] = self.empty(self.items());
        launch!(self, gains, [labels, gains, ideal], top as f32, gain == Gain::Pow2);
        [gains, ideal]
    }

    fn places(&self) -> CubeTensor<R> {
        let [places] = self.empty(self.items());
        launch!(self, places, [self.scores, places]);
        places
    }

    fn approx_ndcg(&self, labels: &CubeTensor<R>, alpha: f64, ndcg: Ndcg) -> Vec<CubeTensor<R>> {
        let (ranks, [gains, ideal]) = (self.ranks(alpha), self.gains(labels, ndcg));
        let has_edge = ndcg.top < self.items();
        // Without an edge the places are not read.
        let places = if has_edge { self.places() } else { ranks.clone() };
        let [terms, upstream] = self.empty(self.items());
        launch!(
            self,
            ndcg_terms,
            [ranks, places, gains, ideal, terms, upstream],
            alpha as f32,
            ndcg.top as f32,
            has_edge
        );
        self.totals(&terms, None, self.ranks_backward(&upstream, alpha))
    }

    fn list_mle(&self, labels: &CubeTensor<R>) -> Vec<CubeTensor<R>> {
        let [terms, gradient] = self.empty(self.items());
        launch!(self, list_mle_terms, [self.scores, labels, terms]);
        launch!(self, list_mle_gradient, [self.scores, labels, terms, gradient]);
        self.totals(&terms, None, gradient)
    }

    fn pairwise(
        &self,
        labels: &CubeTensor<R>,
        penalty: Penalty,
        weights: Option<Ndcg>,
    ) -> Vec<CubeTensor<R>> {
        let [terms, pairs, gradient] = self.empty(self.items());
        let (shares, discounts) = match weights {
            Some(ndcg) => {
                let ([gains, ideal], [shares, discounts]) =
                    (self.gains(labels, ndcg), self.empty(self.items()));
                launch!(
                    self,
                    swap_effects,
                    [self.scores, gains, ideal, shares, discounts],
                    ndcg.top as f32
                );
                (shares, discounts)
            }
            // Not read.
            None => (labels.clone(), labels.clone()),
        };
        let (is_hinge, is_weighted) = (penalty == Penalty::Hinge, weights.is_some());
        launch!(
            self,
            pairwise,
            [self.scores, labels, shares, discounts, terms, pairs, gradient],
            is_hinge,
            is_weighted
        );
        self.totals(&terms, Some(&pairs), gradient)
    }

    /// A loss's outputs. A list counts by its `pairs` or, without them, once if it has an item.
    fn totals(
        &self,
        terms: &CubeTensor<R>,
        pairs: Option<&CubeTensor<R>>,
        gradient: CubeTensor<R>,
    ) -> Vec<CubeTensor<R>> {
        let [values, counts] = self.empty(1);
        let most = if pairs.is_some() { f32::MAX } else { 1.0 };
        launch!(self, totals, [terms, pairs.unwrap_or(self.mask), values, counts], most);
        vec![values, counts, gradient]
    }
}
