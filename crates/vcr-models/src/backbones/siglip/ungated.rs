//! The head of stored runs of format 2, which compares only the response with the picture.
//!
//! ```text
//! c     = softmax_k(50 cos(r, o_k) + u · cues_k + learnt match)
//! score = 50 cos(r, image) + w · cues + MLP([r; r ⊙ query; r ⊙ Σ_k c_k o_k])
//! ```

use burn::prelude::*;
use vcr_data::batch::TaskInput;

use super::cues::{self, TEXT_CUES};
use super::{Embedded, Siglip};
use crate::layers::exact_product;
use crate::masked_softmax;

/// Six cosines, the size of what only the response tags, and those of its text.
pub const CUES: usize = 7 + TEXT_CUES;

impl<B: Backend> Siglip<B> {
    /// The scores, `[candidates, 1]`, and the maps, `[batch, choices, objects]`.
    pub(super) fn score_ungated(
        &self,
        embedded: Embedded<B>,
        input: &TaskInput<B>,
    ) -> (Tensor<B, 2>, Tensor<B, 3>) {
        let Embedded { cosines, anywhere, response, query, keys, tags, .. } = &embedded;
        let mask = input.objects.mask.clone().unsqueeze_dim::<3>(1);
        let maps = masked_softmax(self.fits(&embedded, cosines.clone()), mask.clone());

        let of_response = cosines.clone().narrow(1, 2, 1).reshape(maps.shape());
        let whole = of_response.clone().narrow(2, 0, 1).flatten::<2>(0, 1);
        let attended = (maps.clone() * of_response.clone()).sum_dim(2).flatten(0, 1);
        let real = mask.float();
        let mean = ((of_response * real.clone()).sum_dim(2) / real.sum_dim(2)).flatten(0, 1);
        let of_text = input.candidates.iter().flat_map(cues::of_text).collect();
        let of_text = TensorData::new(of_text, [input.candidates.len(), TEXT_CUES]);
        let cues = vec![
            whole.clone(),
            anywhere.clone().narrow(1, 2, 1).flatten(1, 2),
            attended - whole.clone(),
            mean - whole.clone(),
            embedded.likeness(),
            cues::size_of_new_tags(tags.clone(), input.objects.boxes.clone()),
            Tensor::from_data(of_text, &input.device()),
        ];
        let seen = exact_product(maps.clone(), keys.clone()).flatten(0, 1);
        let vectors =
            vec![response.clone(), response.clone() * query.clone(), response.clone() * seen];
        (whole + self.correction(cues, vectors), maps)
    }
}
