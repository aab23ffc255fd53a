//! Ways to say how alike two attention maps are.

use burn::prelude::*;

use crate::lists::indicator;
use crate::ranking::{Formula, Gain, Ndcg, checked_alpha};

/// How alike a map `p` is to a target map `t`; larger is more alike.
///
/// Implement it to give [`AlignmentLoss`](super::AlignmentLoss) a similarity of your own:
///
/// ```
/// use align_losses::{AlignmentLossConfig, Similarity};
/// use burn::prelude::*;
///
/// /// The share of attention that the two maps have in common.
/// struct Overlap;
///
/// impl<B: Backend> Similarity<B> for Overlap {
///     fn similarity(&self, p: Tensor<B, 2>, t: Tensor<B, 2>, _: Tensor<B, 2, Bool>) -> Tensor<B, 1> {
///         p.min_pair(t).sum_dim(1).squeeze_dim(1)
///     }
/// }
/// let loss = AlignmentLossConfig::new().init(Overlap);
/// ```
pub trait Similarity<B: Backend>: Send + Sync {
    /// Compares each row of `maps` with the same row of `targets`. Both must be 0 on padding
    /// and in f32 or wider, as the alignment loss passes them.
    ///
    /// # Shapes
    ///
    /// - maps, targets: `[rows, objects]`
    /// - mask: `[rows, objects]`, true for a real object
    /// - output: `[rows]`
    fn similarity(
        &self,
        maps: Tensor<B, 2>,
        targets: Tensor<B, 2>,
        mask: Tensor<B, 2, Bool>,
    ) -> Tensor<B, 1>;

    #[doc(hidden)]
    fn built_in(&self) -> Option<BuiltIn> {
        None
    }
}

/// The similarities that a kernel knows. Other crates cannot name this type.
#[derive(Clone, Copy, Debug)]
pub enum BuiltIn {
    Dot,
    Cosine,
    Kl,
    Mse,
    Rank(Rank),
}

impl BuiltIn {
    /// The least that the product of the cosine's squared norms counts as.
    pub(crate) const MIN_SQUARED_NORMS: f32 = 1e-16;
    /// Keeps the divergence's logarithms finite.
    pub(crate) const KL_EPSILON: f32 = 1e-9;
}

impl<B: Backend, S: Similarity<B> + ?Sized> Similarity<B> for Box<S> {
    fn similarity(
        &self,
        p: Tensor<B, 2>,
        t: Tensor<B, 2>,
        mask: Tensor<B, 2, Bool>,
    ) -> Tensor<B, 1> {
        (**self).similarity(p, t, mask)
    }

    fn built_in(&self) -> Option<BuiltIn> {
        (**self).built_in()
    }
}

fn row_sums<B: Backend>(values: Tensor<B, 2>) -> Tensor<B, 1> {
    values.sum_dim(1).squeeze_dim(1)
}

/// Align-Dot: `s = Σ_i p_i t_i`. Gradients reach both maps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dot;

impl<B: Backend> Similarity<B> for Dot {
    fn similarity(&self, p: Tensor<B, 2>, t: Tensor<B, 2>, _: Tensor<B, 2, Bool>) -> Tensor<B, 1> {
        row_sums(p * t)
    }

    fn built_in(&self) -> Option<BuiltIn> {
        Some(BuiltIn::Dot)
    }
}

/// The cosine, `s = p·t / (‖p‖ ‖t‖)`. Gradients reach both maps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cosine;

impl<B: Backend> Similarity<B> for Cosine {
    fn similarity(&self, p: Tensor<B, 2>, t: Tensor<B, 2>, _: Tensor<B, 2, Bool>) -> Tensor<B, 1> {
        let squared_norms = row_sums(p.clone().square()) * row_sums(t.clone().square());
        row_sums(p * t) / squared_norms.clamp_min(BuiltIn::MIN_SQUARED_NORMS).sqrt()
    }

    fn built_in(&self) -> Option<BuiltIn> {
        Some(BuiltIn::Cosine)
    }
}

/// Minus the Kullback–Leibler divergence, `s = −Σ_i p_i (ln(p_i + ε) − ln(t_i + ε))` with
/// `ε = 1e-9`. Gradients reach both maps.
#[derive(Clone, Copy, Debug, Default)]
pub struct NegativeKl;

impl<B: Backend> Similarity<B> for NegativeKl {
    fn similarity(&self, p: Tensor<B, 2>, t: Tensor<B, 2>, _: Tensor<B, 2, Bool>) -> Tensor<B, 1> {
        let log = |map: Tensor<B, 2>| (map + BuiltIn::KL_EPSILON).log();
        row_sums(p.clone() * (log(t) - log(p)))
    }

    fn built_in(&self) -> Option<BuiltIn> {
        Some(BuiltIn::Kl)
    }
}

/// Minus the mean squared error over the `N` real objects, `s = −Σ_i (p_i − t_i)² / N`.
/// Gradients reach both maps.
#[derive(Clone, Copy, Debug, Default)]
pub struct NegativeMse;

impl<B: Backend> Similarity<B> for NegativeMse {
    fn similarity(
        &self,
        p: Tensor<B, 2>,
        t: Tensor<B, 2>,
        mask: Tensor<B, 2, Bool>,
    ) -> Tensor<B, 1> {
        let objects = row_sums(indicator(mask, &p)).clamp_min(1.0);
        -row_sums((p - t).square()) / objects
    }

    fn built_in(&self) -> Option<BuiltIn> {
        Some(BuiltIn::Mse)
    }
}

/// Configuration of the [`Rank`] similarity.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct RankConfig {
    /// Steepness α of the smoothed rank. Attention weights differ by far less than 1, so α = 1
    /// barely trains.
    #[config(default = 10.0)]
    pub alpha: f64,
    /// Multiplies α by each row's number of real objects, so that the ranks stay as sharp when
    /// attention is spread over many.
    #[config(default = false)]
    pub scale_alpha: bool,
    /// What an object with target attention `t` is worth.
    #[config(default = "Gain::Pow2")]
    pub gain: Gain,
}

impl RankConfig {
    /// Builds the similarity.
    ///
    /// # Panics
    ///
    /// If `alpha` is not positive.
    pub fn init(&self) -> Rank {
        let ndcg = Ndcg::new(self.gain, None);
        Rank { alpha: checked_alpha(self.alpha), scale_alpha: self.scale_alpha, ndcg }
    }
}

/// Align-Rank: the smoothed NDCG of `p`'s ranking, with `t` as the relevance. `t` gets no
/// gradient.
///
/// ```text
/// r_i = 1 + Σ_{j≠i} σ(α (p_j − p_i))
/// s   = [Σ_i G(t_i) / log2(1 + r_i)] / [Σ_k G(t_(k)) / log2(1 + k)]        t_(k): k-th largest
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Rank {
    pub(crate) alpha: f64,
    pub(crate) scale_alpha: bool,
    pub(crate) ndcg: Ndcg,
}

impl<B: Backend> Similarity<B> for Rank {
    fn similarity(
        &self,
        p: Tensor<B, 2>,
        t: Tensor<B, 2>,
        mask: Tensor<B, 2, Bool>,
    ) -> Tensor<B, 1> {
        let scores =
            if self.scale_alpha { p.clone() * indicator(mask.clone(), &p).sum_dim(1) } else { p };
        let loss = Formula::ApproxNdcg { alpha: self.alpha, ndcg: self.ndcg };
        -loss.per_list(scores, t, mask).values.squeeze_dim(1)
    }

    fn built_in(&self) -> Option<BuiltIn> {
        Some(BuiltIn::Rank(*self))
    }
}
