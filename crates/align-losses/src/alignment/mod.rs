//! The loss that makes two multiple-choice tasks attend to the same objects.

mod similarity;

use burn::nn::loss::Reduction;
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn::tensor::activation::{log_softmax, relu};

use crate::fused::{self, Op};
use crate::lists::{PerList, clean, indicator, mask_or_all, widen};
pub(crate) use similarity::BuiltIn;
pub use similarity::{Cosine, Dot, NegativeKl, NegativeMse, Rank, RankConfig, Similarity};

/// One task's attention maps, with the index of each question's correct choice.
#[derive(Clone, Debug)]
pub struct Candidates<B: Backend> {
    /// A row for each question, as the kernel takes them.
    maps: Tensor<B, 2>,
    /// `[batch, choices, maps, objects]`
    dims: [usize; 4],
    labels: Tensor<B, 1, Int>,
}

impl<B: Backend> Candidates<B> {
    /// Axes between the choices and the objects, such as layers and heads, each hold a map that
    /// is compared with its counterpart in the other task.
    ///
    /// # Shapes
    ///
    /// - maps: `[batch, choices, objects]` or `[batch, choices, ..., objects]`
    /// - labels: `[batch]`, each below `choices`
    ///
    /// # Panics
    ///
    /// If the shapes differ from these, or there are fewer than two choices.
    pub fn new<const D: usize>(maps: Tensor<B, D>, labels: Tensor<B, 1, Int>) -> Self {
        let dims = maps.dims();
        assert!(
            D >= 3 && dims[1] >= 2 && labels.dims() == [dims[0]],
            "expected maps [batch, 2 or more choices, ..., objects] and labels [batch], got {dims:?} and {:?}",
            labels.dims()
        );
        let per_choice: usize = dims[2..D - 1].iter().product();
        Self {
            maps: maps.flatten(1, D - 1),
            dims: [dims[0], dims[1], per_choice, dims[D - 1]],
            labels,
        }
    }

    /// The maps of the correct choices, `[batch, 1, maps, objects]`.
    fn correct(&self) -> Tensor<B, 4> {
        // The gradient of `select` would be a serial kernel on a GPU.
        let is_wrong = self.is_correct().bool_not().unsqueeze_dim::<4>(3).expand(self.dims);
        widen(self.maps.clone().reshape(self.dims)).mask_fill(is_wrong, 0.0).sum_dim(1)
    }

    /// True at the correct choices, `[batch, choices, 1]`.
    fn is_correct(&self) -> Tensor<B, 3, Bool> {
        let [batch, choices, ..] = self.dims;
        Tensor::arange(0..choices as i64, &self.labels.device())
            .reshape([1, choices, 1])
            .expand([batch, choices, 1])
            .equal(self.labels.clone().reshape([batch, 1, 1]).expand([batch, choices, 1]))
    }
}

/// Configuration of an [`AlignmentLoss`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct AlignmentLossConfig {
    /// The temperature τ that divides every similarity.
    #[config(default = 0.1)]
    pub temperature: f64,
    /// With a margin, a hinge takes the place of the cross-entropy.
    pub margin: Option<f64>,
}

impl AlignmentLossConfig {
    /// Builds the loss on a [`Similarity`], ours or your own.
    ///
    /// # Panics
    ///
    /// If the temperature is not positive.
    pub fn init<S>(&self, similarity: S) -> AlignmentLoss<S> {
        assert!(self.temperature > 0.0, "the temperature must be positive");
        AlignmentLoss { similarity, temperature: self.temperature, margin: self.margin }
    }
}

/// The two-way alignment loss of GIST (Li et al., 2023, arXiv 2302.02117).
///
/// Among one task's choices, the correct one should have the map most like that of the other
/// task's correct choice. With maps `a` and `r`, correct choices `+` and a similarity `s`:
///
/// ```text
/// u_k = s(a_k, r_+) / τ        v_k = s(r_k, a_+) / τ        L = ½ [C(u) + C(v)]
/// ```
///
/// `C(u)` is the cross-entropy `−ln softmax(u)_+` or, with a margin `m`, the mean over the wrong
/// choices of `max(0, m − u_+ + u_k)`. With several maps per choice, `L` is their mean.
///
/// ```
/// use align_losses::{AlignmentLossConfig, Candidates, Dot};
/// use burn::{nn::loss::Reduction, prelude::*};
///
/// let device = Default::default();
/// let maps = Tensor::<burn_flex::Flex, 3>::from_floats([[[0.9, 0.1], [0.1, 0.9]]], &device);
/// let task = |label| Candidates::new(maps.clone(), Tensor::from_ints([label], &device));
///
/// let loss = AlignmentLossConfig::new().init(Dot);
/// let agreeing = loss.forward(task(0), task(0), None, Reduction::Mean).into_scalar();
/// let differing = loss.forward(task(0), task(1), None, Reduction::Mean).into_scalar();
/// assert!(agreeing < 0.01 && differing > 6.0);
/// ```
#[derive(Clone, Debug)]
pub struct AlignmentLoss<S> {
    similarity: S,
    temperature: f64,
    margin: Option<f64>,
}

/// An [`AlignmentLoss`] as a kernel needs to know it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Alignment {
    pub similarity: BuiltIn,
    pub temperature: f64,
    pub margin: Option<f64>,
    /// Maps per choice.
    pub maps: usize,
}

impl<S> AlignmentLoss<S> {
    /// The loss of the batch. A mean counts the questions that have a real object.
    ///
    /// # Shapes
    ///
    /// - first, second: see [`Candidates::new`]; only their numbers of choices may differ
    /// - mask: `[batch, objects]`, true for a real object
    /// - output: `[1]`
    pub fn forward<B: Backend>(
        &self,
        first: Candidates<B>,
        second: Candidates<B>,
        mask: Option<Tensor<B, 2, Bool>>,
        reduction: Reduction,
    ) -> Tensor<B, 1>
    where
        S: Similarity<B>,
    {
        self.per_question(&first, &second, mask).reduce(Some(reduction), first.maps.dtype())
    }

    /// The loss of each question; 0 for one without a real object.
    ///
    /// # Shapes
    ///
    /// - inputs: as for [`forward`](Self::forward)
    /// - output: `[batch]`
    pub fn forward_no_reduction<B: Backend>(
        &self,
        first: Candidates<B>,
        second: Candidates<B>,
        mask: Option<Tensor<B, 2, Bool>>,
    ) -> Tensor<B, 1>
    where
        S: Similarity<B>,
    {
        self.per_question(&first, &second, mask).reduce(None, first.maps.dtype())
    }

    fn per_question<B: Backend>(
        &self,
        first: &Candidates<B>,
        second: &Candidates<B>,
        mask: Option<Tensor<B, 2, Bool>>,
    ) -> PerList<B>
    where
        S: Similarity<B>,
    {
        let (dims, other) = (first.dims, second.dims);
        assert!(
            dims[0] == other[0] && dims[2..] == other[2..],
            "the two tasks must share questions, maps and objects, got {dims:?} and {other:?}"
        );
        let mask = mask_or_all(mask, [dims[0], dims[3]], &first.maps.device());
        let kernel = self.similarity.built_in().and_then(|similarity| {
            let &Self { temperature, margin, .. } = self;
            let alignment = Alignment { similarity, temperature, margin, maps: dims[2] };
            fused::kernel::<B>(Op::Alignment(alignment), first.maps.dtype())
        });
        if let Some(kernel) = kernel {
            let [a, b] = [first, second].map(|task| task.maps.clone());
            let [i, j] = [first, second]
                .map(|task| task.labels.clone().unsqueeze_dim(1).cast(FloatDType::F32));
            return kernel.per_list([a, b, i, j], mask);
        }
        let losses = self.one_way(first, second, &mask) + self.one_way(second, first, &mask);
        let counts = indicator(mask, &losses).sum_dim(1).clamp_max(1.0);
        PerList { values: losses * counts.clone() / 2.0, counts }
    }

    fn one_way<B: Backend>(
        &self,
        task: &Candidates<B>,
        other: &Candidates<B>,
        mask: &Tensor<B, 2, Bool>,
    ) -> Tensor<B, 2>
    where
        S: Similarity<B>,
    {
        let dims @ [batch, choices, maps, objects] = task.dims;
        let rows = [batch * choices * maps, objects];
        let mask = mask.clone().reshape([batch, 1, 1, objects]).expand(dims).reshape(rows);
        let candidates = clean(task.maps.clone().reshape(rows), &mask);
        let targets = clean(other.correct().expand(dims).reshape(rows), &mask);
        let logits = self.similarity.similarity(candidates, targets, mask) / self.temperature;
        let logits = logits.reshape([batch, choices, maps]);

        let correct = indicator(task.is_correct(), &logits);
        let losses = match self.margin {
            None => -(log_softmax(logits, 1) * correct),
            Some(margin) => {
                let right = (logits.clone() * correct.clone()).sum_dim(1);
                relu(logits - right + margin) * (1.0 - correct) / (choices - 1) as f64
            }
        };
        losses.sum_dim(1).mean_dim(2).reshape([batch, 1])
    }
}
