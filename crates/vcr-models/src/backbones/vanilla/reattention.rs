//! Re-attention: each token attends to the objects, and the tokens that matter have more say.
//!
//! ```text
//! a_ti = softmax_i((W_q h_t)·(W_k o_i) / √d)
//! b_t  = softmax_t((W_s [q̄; r̄])·(W_t h_t) / √d)
//! c_i  = Σ_t b_t a_ti
//! ```

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;

use super::VanillaConfig;
use crate::layers::{ObjectRows, Text, exact_product, identity, linear, product};
use crate::masked_softmax;

/// Which steps of re-attention are learnt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attention {
    /// Both the object-wise and the token-wise step.
    Full,
    /// Every token has the same say.
    NoTokenWise,
    /// Every object gets the same attention, too.
    AllMeans,
}

#[derive(Module, Debug)]
pub struct ReAttention<B: Backend> {
    object_wise: Option<Affinity<B>>,
    token_wise: Option<Affinity<B>>,
}

/// The scaled product of projected token states with projected other vectors.
#[derive(Module, Debug)]
struct Affinity<B: Backend> {
    tokens: Linear<B>,
    others: Linear<B>,
}

impl<B: Backend> Affinity<B> {
    fn new(width: usize, other_width: usize, device: &B::Device) -> Self {
        let projection = |input| LinearConfig::new(input, width).with_bias(false).init(device);
        Self { tokens: projection(width), others: projection(other_width) }
    }

    /// Starts as a dot product. Random projections would first have to learn that a vector
    /// resembles itself, and alignment locks the maps onto one object before they do.
    fn dot_product(width: usize, device: &B::Device) -> Self {
        /// A normalised vector's affinity with itself: decisive, but short of saturation.
        const OWN_AFFINITY: f64 = 7.0;
        let scale = (OWN_AFFINITY / (width as f64).sqrt()).sqrt();
        Self { tokens: identity(width, scale, device), others: identity(width, scale, device) }
    }

    /// Returns vectors whose products with the token states are the affinities: there are far
    /// fewer of them than tokens, so both projections are applied on this side.
    fn probes(&self, others: Tensor<B, 2>) -> Tensor<B, 2> {
        let weight = self.tokens.weight.val().transpose().unsqueeze();
        let probes = product(linear(&self.others, others).unsqueeze(), weight).squeeze_dim::<2>(0);
        let width = probes.dims()[1];
        probes / (width as f64).sqrt()
    }
}

impl<B: Backend> ReAttention<B> {
    pub fn new(config: &VanillaConfig, device: &B::Device) -> Self {
        let &VanillaConfig { attention, width, tag_grounding, .. } = config;
        Self {
            object_wise: (attention != Attention::AllMeans).then(|| {
                if tag_grounding {
                    Affinity::dot_product(width, device)
                } else {
                    Affinity::new(width, width, device)
                }
            }),
            token_wise: (attention == Attention::Full)
                .then(|| Affinity::new(width, 2 * width, device)),
        }
    }

    /// # Shapes
    ///
    /// - summary: `[batch, choices, 2 × width]`
    /// - output: `[batch, choices, objects]`
    pub fn forward(
        &self,
        text: &Text<B>,
        summary: Tensor<B, 3>,
        objects: &ObjectRows<B>,
    ) -> Tensor<B, 3> {
        let members = text.members();
        let ([batch, choices, tokens], width) = (members.dims(), text.states.dims()[2]);
        let count = objects.mask.dims()[1];
        let probes = [
            self.object_wise
                .as_ref()
                .map(|affinity| objects.pad(affinity.probes(objects.vectors.clone()))),
            (self.token_wise.as_ref()).map(|affinity| {
                affinity.probes(summary.flatten(0, 1)).reshape([batch, choices, width])
            }),
        ];
        // One product for both steps, since each pass over the states is costly.
        let scores = match probes.into_iter().flatten().collect::<Vec<_>>() {
            probes if probes.is_empty() => Tensor::zeros([batch, tokens, count], &members.device()),
            probes => exact_product(text.states.clone(), Tensor::cat(probes, 1).transpose()),
        };
        let token_scores = match self.token_wise {
            Some(_) => scores.clone().narrow(2, count, choices).transpose(),
            None => members.zeros_like(),
        };
        exact_product(
            masked_softmax(token_scores, members.greater_elem(0.0)),
            masked_softmax(scores.narrow(2, 0, count), objects.mask.clone().unsqueeze_dim(1)),
        )
    }
}
