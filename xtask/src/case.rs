//! One call of a loss, as JSON spells it. The checks read these, and the benchmark's peers too.

use align_losses::{
    AlignmentLossConfig, ApproxMrrLossConfig, ApproxNdcgLossConfig, Candidates, Cosine, Dot, Gain,
    ListMleLossConfig, MrrConfig, NdcgConfig, NegativeKl, NegativeMse, PairwiseHingeLossConfig,
    PairwiseLogisticLossConfig, RankConfig, RankingLoss, RankingMetric, Similarity,
    SoftmaxLossConfig,
};
use anyhow::{Context, Result, bail, ensure};
use burn::nn::loss::Reduction::Mean;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use serde::{Deserialize, Serialize};

pub type Matrix = Vec<Vec<f32>>;

#[derive(Default, Serialize, Deserialize)]
pub struct Case {
    pub function: String,
    #[serde(default)]
    pub options: Options,
    pub mask: Vec<Vec<bool>>,
    pub scores: Option<Matrix>,
    pub labels: Option<Matrix>,
    pub answer_maps: Option<Vec<Matrix>>,
    pub rationale_maps: Option<Vec<Matrix>>,
    pub answer_labels: Option<Vec<usize>>,
    pub rationale_labels: Option<Vec<usize>>,
}

/// What is left out keeps the library's default.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub alpha: Option<f64>,
    pub scale_alpha: Option<bool>,
    pub gain: Option<Gain>,
    pub top: Option<usize>,
    pub lambda_rank: Option<bool>,
    pub temperature: Option<f64>,
    pub margin: Option<f64>,
}

/// A value, and the gradient of each input that has one, under its key in a case file.
pub struct Outcome<B: Backend> {
    pub value: Tensor<B, 1>,
    pub gradients: Vec<(&'static str, Tensor<B, 1>)>,
}

/// Runs forward and backward on inputs that are already on the device.
pub type Call<B> = Box<dyn Fn() -> Outcome<<B as AutodiffBackend>::InnerBackend>>;

impl Case {
    pub fn load<B: AutodiffBackend>(&self, device: &B::Device) -> Result<Call<B>> {
        let Options { alpha, gain, top, temperature, lambda_rank, scale_alpha, .. } = self.options;
        ensure!(
            [alpha, temperature].iter().flatten().all(|&value| value > 0.0) && top != Some(0),
            "`alpha`, `temperature` and `top` must be above 0"
        );
        let alpha = alpha.unwrap_or(ApproxNdcgLossConfig::new().alpha);
        let gain = gain.unwrap_or(Gain::Pow2);
        let ndcg = NdcgConfig::new().with_gain(gain).with_top(top);
        let weights = lambda_rank.unwrap_or(false).then(|| ndcg.clone());
        let ranking = |loss| self.ranking::<B>(loss, device);
        match self.function.as_str() {
            "approx_ndcg" => ranking(
                ApproxNdcgLossConfig::new().with_alpha(alpha).with_gain(gain).with_top(top).init(),
            ),
            "approx_mrr" => ranking(ApproxMrrLossConfig::new().with_alpha(alpha).init()),
            "list_mle" => ranking(ListMleLossConfig::new().init()),
            "softmax" => ranking(SoftmaxLossConfig::new().init()),
            "pairwise_logistic" => {
                ranking(PairwiseLogisticLossConfig::new().with_lambda_rank(weights).init())
            }
            "pairwise_hinge" => {
                ranking(PairwiseHingeLossConfig::new().with_lambda_rank(weights).init())
            }
            "ndcg" => self.metric::<B>(ndcg.init(), device),
            "mrr" => self.metric::<B>(MrrConfig::new().init(), device),
            "align_dot" => self.alignment::<B>(Dot, device),
            "align_cosine" => self.alignment::<B>(Cosine, device),
            "align_kl" => self.alignment::<B>(NegativeKl, device),
            "align_mse" => self.alignment::<B>(NegativeMse, device),
            "align_rank" => {
                let rank = RankConfig::new().with_alpha(alpha).with_gain(gain);
                self.alignment::<B>(
                    rank.with_scale_alpha(scale_alpha.unwrap_or(false)).init(),
                    device,
                )
            }
            other => bail!("unknown function `{other}`; docs/losses.md lists the known ones"),
        }
    }

    /// `[lists, items]`
    pub fn dims(&self) -> [usize; 2] {
        [self.mask.len(), self.mask.first().map_or(0, Vec::len)]
    }

    fn mask<B: Backend>(&self, device: &B::Device) -> Result<Tensor<B, 2, Bool>> {
        let dims @ [_, items] = self.dims();
        ensure!(
            items > 0 && self.mask.iter().all(|row| row.len() == items),
            "`mask` must have rows of one length, and at least one item"
        );
        Ok(Tensor::from_data(TensorData::new(self.mask.concat(), dims), device))
    }

    fn lists<B: Backend>(&self, device: &B::Device) -> Result<[Tensor<B, 2>; 2]> {
        let dims @ [lists, items] = self.dims();
        let tensor = |name: &str, rows: &Option<Matrix>| {
            let rows = rows.as_ref().filter(|rows| has_shape(rows, lists, items));
            let rows = rows.with_context(|| format!("`{name}` must be {dims:?}, as `mask` is"))?;
            anyhow::Ok(Tensor::from_data(TensorData::new(rows.concat(), dims), device))
        };
        Ok([tensor("scores", &self.scores)?, tensor("labels", &self.labels)?])
    }

    fn ranking<B: AutodiffBackend>(
        &self,
        loss: RankingLoss,
        device: &B::Device,
    ) -> Result<Call<B>> {
        let (mask, [scores, labels]) = (self.mask::<B>(device)?, self.lists::<B>(device)?);
        Ok(Box::new(move || {
            let scores = scores.clone().detach().require_grad();
            let value = loss.forward(scores.clone(), labels.clone(), Some(mask.clone()), Mean);
            differentiate(value, [("gradient", scores)])
        }))
    }

    fn metric<B: AutodiffBackend>(
        &self,
        metric: RankingMetric,
        device: &B::Device,
    ) -> Result<Call<B>> {
        let (mask, [scores, labels]) = (self.mask::<B>(device)?, self.lists::<B>(device)?);
        Ok(Box::new(move || {
            let value = metric.forward(scores.clone(), labels.clone(), Some(mask.clone()), Mean);
            Outcome { value: value.inner(), gradients: Vec::new() }
        }))
    }

    fn alignment<B: AutodiffBackend>(
        &self,
        similarity: impl Similarity<B> + 'static,
        device: &B::Device,
    ) -> Result<Call<B>> {
        let (mask, [batch, objects]) = (self.mask::<B>(device)?, self.dims());
        let task = |name: &str, maps: &Option<Vec<Matrix>>, labels: &Option<Vec<usize>>| {
            let (maps, labels) = (maps.as_deref().unwrap_or(&[]), labels.as_deref().unwrap_or(&[]));
            let choices = maps.first().map_or(0, Vec::len);
            ensure!(
                maps.len() == batch
                    && choices >= 2
                    && maps.iter().all(|rows| has_shape(rows, choices, objects)),
                "`{name}_maps` must be [{batch}, 2 or more choices, {objects}]"
            );
            ensure!(
                labels.len() == batch && labels.iter().all(|&label| label < choices),
                "`{name}_labels` must hold {batch} numbers below {choices}"
            );
            let maps = TensorData::new(maps.concat().concat(), [batch, choices, objects]);
            let labels: Vec<_> = labels.iter().map(|&label| label as i32).collect();
            Ok((Tensor::<B, 3>::from_data(maps, device), Tensor::from_ints(&labels[..], device)))
        };
        let answers = task("answer", &self.answer_maps, &self.answer_labels)?;
        let rationales = task("rationale", &self.rationale_maps, &self.rationale_labels)?;
        let mut config = AlignmentLossConfig::new().with_margin(self.options.margin);
        config.temperature = self.options.temperature.unwrap_or(config.temperature);
        let loss = config.init(similarity);
        Ok(Box::new(move || {
            let [a, r] = [&answers, &rationales].map(|task| task.0.clone().detach().require_grad());
            let first = Candidates::new(a.clone(), answers.1.clone());
            let second = Candidates::new(r.clone(), rationales.1.clone());
            let value = loss.forward(first, second, Some(mask.clone()), Mean);
            differentiate(value, [("answer_gradient", a), ("rationale_gradient", r)])
        }))
    }
}

fn has_shape(rows: &Matrix, height: usize, width: usize) -> bool {
    rows.len() == height && rows.iter().all(|row| row.len() == width)
}

fn differentiate<B: AutodiffBackend, const D: usize, const N: usize>(
    value: Tensor<B, 1>,
    inputs: [(&'static str, Tensor<B, D>); N],
) -> Outcome<B::InnerBackend> {
    let gradients = value.backward();
    let gradients = inputs.map(|(key, input)| {
        (key, input.grad(&gradients).expect("every loss depends on this input").flatten(0, D - 1))
    });
    Outcome { value: value.inner(), gradients: gradients.into() }
}
