//! DETR's post-norm transformer layers. Positions are added to queries and keys, and never to values.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::{relu, softmax};

use crate::layers::{LayerNorm, exact_product, linear, self_attention};

const EPSILON: f64 = 1e-5;

/// Tokens, and their positions.
pub type Sequence<B> = [Tensor<B, 2>; 2];

#[derive(Module, Debug)]
struct Attention<B: Backend> {
    q_proj: Linear<B>,
    k_proj: Linear<B>,
    v_proj: Linear<B>,
    out_proj: Linear<B>,
    norm: LayerNorm<B>,
    heads: usize,
}

impl<B: Backend> Attention<B> {
    fn new(width: usize, heads: usize, device: &B::Device) -> Self {
        let [q_proj, k_proj, v_proj, out_proj] =
            [(); 4].map(|()| LinearConfig::new(width, width).init(device));
        Self {
            q_proj,
            k_proj,
            v_proj,
            out_proj,
            norm: LayerNorm::new(width, EPSILON, device),
            heads,
        }
    }

    fn forward(
        &self,
        [states, places]: Sequence<B>,
        [others, other_places]: Sequence<B>,
    ) -> Tensor<B, 2> {
        let [rows, width] = states.dims();
        let projected = [
            linear(&self.q_proj, states.clone() + places),
            linear(&self.k_proj, others.clone() + other_places),
            linear(&self.v_proj, others),
        ];
        // The kernel takes as many keys as queries.
        let context = if projected[1].dims()[0] == rows {
            self_attention(Tensor::cat(projected.into(), 1), vec![rows], self.heads)
        } else {
            let size = width / self.heads;
            let [queries, keys, values] =
                projected.map(|x| x.reshape([-1, self.heads as i32, size as i32]).swap_dims(0, 1));
            let weights =
                softmax(exact_product(queries / (size as f64).sqrt(), keys.transpose()), 2);
            exact_product(weights, values).swap_dims(0, 1).reshape([rows, width])
        };
        self.norm.forward(linear(&self.out_proj, context) + states)
    }
}

/// Of the encoder or, with attention to the image, of the decoder.
#[derive(Module, Debug)]
pub struct Layer<B: Backend> {
    self_attn: Attention<B>,
    encoder_attn: Option<Attention<B>>,
    fc1: Linear<B>,
    fc2: Linear<B>,
    norm: LayerNorm<B>,
}

impl<B: Backend> Layer<B> {
    pub fn new([width, inner, heads]: [usize; 3], is_decoder: bool, device: &B::Device) -> Self {
        Self {
            self_attn: Attention::new(width, heads, device),
            encoder_attn: is_decoder.then(|| Attention::new(width, heads, device)),
            fc1: LinearConfig::new(width, inner).init(device),
            fc2: LinearConfig::new(inner, width).init(device),
            norm: LayerNorm::new(width, EPSILON, device),
        }
    }

    pub fn forward(&self, own: Sequence<B>, image: &Sequence<B>) -> Sequence<B> {
        let places = own[1].clone();
        let mut states = self.self_attn.forward(own.clone(), own);
        if let Some(attention) = &self.encoder_attn {
            states = attention.forward([states, places.clone()], image.clone());
        }
        let update = linear(&self.fc2, relu(linear(&self.fc1, states.clone())));
        [self.norm.forward(update + states), places]
    }
}

pub fn final_norm<B: Backend>(width: usize, device: &B::Device) -> LayerNorm<B> {
    LayerNorm::new(width, EPSILON, device)
}

/// `[rows × columns, width]`: sinusoids of each cell's row, and then of its column.
pub fn positions<B: Backend>(
    [rows, columns]: [usize; 2],
    width: usize,
    device: &B::Device,
) -> Tensor<B, 2> {
    let waves = |cell: usize, cells: usize| {
        let angle = (cell + 1) as f32 / cells as f32 * std::f32::consts::TAU;
        (0..width / 4).flat_map(move |pair| {
            let angle = angle / 10_000_f32.powf((4 * pair) as f32 / width as f32);
            [angle.sin(), angle.cos()]
        })
    };
    let values = (0..rows * columns)
        .flat_map(|cell| waves(cell / columns, rows).chain(waves(cell % columns, columns)));
    Tensor::from_data(TensorData::new(values.collect(), [rows * columns, width]), device)
}
