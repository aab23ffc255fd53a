//! Each reply's attention on the image. The attention kernels keep no weights, so this computes
//! those of a few heads again.

use burn::prelude::*;
use burn::tensor::activation::softmax;

use super::chat::Token;
use super::sequences::{Sequence, Sequences};
use crate::decoder::Attend;
use crate::kernels::{Attention, Layer};
use crate::layers::{MASKED, exact_product, select_rows, widen};

/// A head that ignores the image still gets a map.
const FLOOR: f32 = 1e-12;

/// Attention that also reads some of its heads out.
pub struct Watched<'a, B: Backend> {
    pub attention: Attention,
    pub readout: Readout<B>,
    /// As `[layer, head]`, in order.
    pub heads: &'a [[usize; 2]],
    /// Of a head.
    pub width: usize,
    /// What each layer with such heads has given.
    pub on_image: Vec<Tensor<B, 4>>,
}

impl<B: Backend> Attend<B> for Watched<'_, B> {
    fn attend(&mut self, layer: usize, rotated: Tensor<B, 2>) -> Tensor<B, 2> {
        let heads = self.heads.iter().filter(|pair| pair[0] == layer).map(|pair| pair[1]);
        let heads = Vec::from_iter(heads);
        self.on_image.push(self.readout.attention(rotated.clone(), &heads, self.width));
        self.attention.clone().apply(vec![rotated])
    }

    fn as_operation(&self, layer: usize) -> Option<Attention> {
        self.heads.iter().all(|pair| pair[0] != layer).then(|| self.attention.clone())
    }
}

/// Each reply's tokens as queries, and its prompt's and its own as keys, padded to the longest.
pub struct Readout<B: Backend> {
    /// For each question, the rows of one reply after another.
    queries: Vec<Vec<usize>>,
    keys: Vec<Vec<usize>>,
    /// `[batch, 1, choices × queries, keys]`
    bias: Tensor<B, 4>,
    /// `[batch, 1, choices, queries]`: 0 for padding.
    is_real: Tensor<B, 4>,
    /// So many keys come first, for the image's tokens.
    image: usize,
}

impl<B: Backend> Readout<B> {
    /// `asked` are the sequences that have an image, of up to so many tokens; one for each question.
    pub fn new(
        all: &Sequences,
        asked: &[Sequence],
        image: usize,
        round: impl Fn(usize) -> usize,
        device: &B::Device,
    ) -> Self {
        let is_image = |row: &usize| matches!(all.tokens[*row].1, Token::Image(_));
        let prompts: Vec<(Vec<_>, Vec<_>)> =
            asked.iter().map(|own| own.prompt.clone().partition(is_image)).collect();
        let sizes = asked.iter().zip(&prompts).flat_map(|(own, (_, text))| {
            own.replies.iter().map(|reply| (image + text.len(), reply.len()))
        });
        let height = round(sizes.clone().map(|(_, reply)| reply).fold(1, usize::max));
        let width = round(sizes.map(|(prompt, reply)| prompt + reply).fold(1, usize::max));
        let (mut queries, mut keys) =
            (vec![Vec::new(); asked.len()], vec![Vec::new(); asked.len()]);
        let (mut bias, mut is_real) = (Vec::new(), Vec::new());
        for (question, (Sequence { prompt, replies }, (seen, text))) in
            asked.iter().zip(&prompts).enumerate()
        {
            let padding = std::iter::repeat(prompt.start);
            let first =
                seen.iter().copied().chain(padding.clone()).take(image).chain(text.iter().copied());
            for reply in replies {
                queries[question].extend(reply.clone().chain(padding.clone()).take(height));
                keys[question]
                    .extend(first.clone().chain(reply.clone()).chain(padding.clone()).take(width));
                for query in 0..height {
                    is_real.push(f32::from(query < reply.len()));
                    let is_seen = |key| {
                        key < seen.len() || (image..=image + text.len() + query).contains(&key)
                    };
                    bias.extend((0..width).map(|key| if is_seen(key) { 0.0 } else { MASKED }));
                }
            }
        }
        let (batch, choices) = (asked.len(), asked[0].replies.len());
        Self {
            queries,
            keys,
            bias: Tensor::from_data(
                TensorData::new(bias, [batch, 1, choices * height, width]),
                device,
            ),
            is_real: Tensor::from_data(
                TensorData::new(is_real, [batch, 1, choices, height]),
                device,
            ),
            image,
        }
    }

    /// `[batch, heads, choices, image tokens]`, summed over each reply's tokens. `rotated` holds a
    /// layer's queries, keys and values, with heads of `width`.
    fn attention(&self, rotated: Tensor<B, 2>, heads: &[usize], width: usize) -> Tensor<B, 4> {
        let ([tokens, columns], [batch, _, choices, height]) =
            (rotated.dims(), self.is_real.dims());
        let (stride, products) = (columns / width, batch * heads.len() * choices);
        let rotated = rotated.reshape([tokens * stride, width]);
        let [queries, keys] =
            [(&self.queries, 0), (&self.keys, stride / 3)].map(|(rows, first)| {
                let chosen = rows.iter().flat_map(|rows| {
                    heads.iter().flat_map(move |head| {
                        rows.iter().map(move |row| row * stride + first + head)
                    })
                });
                widen(select_rows(rotated.clone(), chosen)).reshape([
                    products,
                    rows[0].len() / choices,
                    width,
                ])
            });
        let scores = exact_product(queries, keys.transpose()) / (width as f64).sqrt();
        let by_head = [batch, heads.len(), choices * height, self.bias.dims()[3]];
        let weights = softmax(scores.reshape(by_head) + self.bias.clone(), 3);
        let on_image = weights.narrow(3, 0, self.image).reshape([products, height, self.image]);
        let is_real = self.is_real.clone().expand([batch, heads.len(), choices, height]);
        exact_product(is_real.reshape([products, 1, height]), on_image).reshape([
            batch,
            heads.len(),
            choices,
            self.image,
        ]) + FLOOR
    }
}
