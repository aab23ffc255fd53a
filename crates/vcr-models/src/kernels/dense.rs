//! Operations that treat each row alone.

use burn::prelude::*;
use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, TensorPrimitive};
use fused_ops::{Layout, Operation};

use super::product::plain_product;
use super::{Constant, Layer, Mask, Prepared, unpack};

/// A linear layer, and what follows it. The inputs are the rows, `parts` weights that lie side by
/// side, any biases as one row each, and those of the tail. The output has the type of the rows.
pub struct Dense {
    pub parts: usize,
    pub has_bias: bool,
    pub tail: Tail,
    /// The type of the product's factors.
    pub factors: DType,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    pub prepared: Prepared,
}

#[derive(Clone, Copy)]
pub enum Tail {
    None,
    /// `x Φ(x)`
    Gelu,
    /// Dropout, the sum with a residual, and layer norm. Its inputs are the residual, the gain and
    /// the shift.
    Norm {
        mask: Option<Mask>,
        epsilon: f64,
    },
}

/// A [`Dense`]'s inputs, or their gradients.
pub struct DenseInputs<T> {
    pub rows: T,
    pub weights: Vec<T>,
    pub biases: Vec<T>,
    pub tail: Vec<T>,
}

impl Dense {
    pub(super) fn split<T>(&self, mut inputs: Vec<T>) -> DenseInputs<T> {
        let mut biases = inputs.split_off(1 + self.parts);
        let tail = biases.split_off(if self.has_bias { self.parts } else { 0 });
        let weights = inputs.split_off(1);
        DenseInputs { rows: inputs.remove(0), weights, biases, tail }
    }
}

impl Layer<2> for Dense {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let DenseInputs { rows, weights, biases, tail } = self.split(inputs);
        let weight = Tensor::cat(weights, 1);
        // Burn's `Fusion` has a kernel for one column that computes only the first row.
        let mut output = if weight.dims()[1] == 1 {
            (rows * weight.transpose()).sum_dim(1)
        } else {
            plain_product(rows, weight, self.factors)
        };
        if self.has_bias {
            output = output + Tensor::cat(biases, 1);
        }
        match self.tail {
            Tail::None => output,
            Tail::Gelu => Gelu::Exact.plain(vec![output]),
            Tail::Norm { mask, epsilon } => {
                let [residual, gain, shift] = unpack(tail);
                if let Some(mask) = mask {
                    output = Dropout(mask).plain(vec![output]);
                }
                LayerNorm { epsilon }.plain(vec![output + residual, gain, shift])
            }
        }
    }
}

impl Operation for Dense {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        vec![([inputs[0].0[0], self.parts * inputs[1].0[1]].into(), inputs[0].1)]
    }

    kernels!(dense::dense);
}

/// The inputs are the rows, and the gain and the shift as one row each.
pub struct LayerNorm {
    pub epsilon: f64,
}

impl Layer<2> for LayerNorm {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [rows, gain, shift] = unpack(inputs);
        let [gain, shift] =
            [gain, shift].map(|row| row.squeeze_dim::<1>(0).into_primitive().tensor());
        let output = B::layer_norm(rows.into_primitive().tensor(), gain, Some(shift), self.epsilon);
        Tensor::from_primitive(TensorPrimitive::Float(output))
    }
}

impl Operation for LayerNorm {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        inputs[..1].to_vec()
    }

    kernels!(norm::layer_norm);
}

/// The same with a gain and a shift that never change. Its only input is the rows.
#[derive(Clone)]
pub struct FrozenNorm {
    pub gain: Constant,
    pub shift: Constant,
    pub epsilon: f64,
}

impl Layer<2> for FrozenNorm {
    fn plain<B: Backend>(self, mut inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let device = inputs[0].device();
        inputs.extend([self.gain, self.shift].map(|row| row.tensor(&device)));
        LayerNorm { epsilon: self.epsilon }.plain(inputs)
    }
}

impl Operation for FrozenNorm {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        inputs.to_vec()
    }

    kernels!(norm::frozen_norm);
}

/// It is read by the names that `transformers` has for it.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
pub enum Gelu {
    /// `x Φ(x)`
    #[serde(rename = "gelu")]
    Exact,
    /// The tanh approximation, `x σ(x (a + b x²))`.
    #[serde(rename = "gelu_pytorch_tanh", alias = "gelu_new")]
    Tanh,
}

impl Gelu {
    pub(super) const LINEAR: f32 = 1.595_769_2;
    pub(super) const CUBIC: f32 = 0.044_715 * Self::LINEAR;

    /// What takes the place of `Φ(x)`, and its slope.
    #[inline(always)]
    pub fn by_tanh(x: f32) -> (f32, f32) {
        let share = fused_ops::math::sigmoid(x * (Self::LINEAR + Self::CUBIC * x * x));
        (share, share * (1.0 - share) * (Self::LINEAR + 3.0 * Self::CUBIC * x * x))
    }
}

impl Layer<2> for Gelu {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [x] = unpack(inputs);
        match self {
            // On a GPU, Burn's GELU takes its gradient from the tanh approximation, which is off by 1e-3.
            Self::Exact => ((x.clone() * std::f64::consts::FRAC_1_SQRT_2).erf() * 0.5 + 0.5) * x,
            Self::Tanh => {
                sigmoid((x.clone().square() * Self::CUBIC + Self::LINEAR) * x.clone()) * x
            }
        }
    }
}

impl Operation for Gelu {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        inputs.to_vec()
    }

    kernels!(dense::gelu);
}

/// All three forms drop the same values.
pub struct Dropout(pub Mask);

impl Layer<2> for Dropout {
    fn plain<B: Backend>(self, inputs: Vec<Tensor<B, 2>>) -> Tensor<B, 2> {
        let [values] = unpack(inputs);
        let factors =
            TensorData::new(self.0.factors(values.shape().num_elements()), values.shape());
        Tensor::from_data(factors, (&values.device(), values.dtype())) * values
    }
}

impl Operation for Dropout {
    fn outputs(&self, inputs: &[Layout]) -> Vec<Layout> {
        inputs.to_vec()
    }

    kernels!(dense::dropout);
}
