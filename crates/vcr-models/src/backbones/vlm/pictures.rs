//! What a model gets of each picture: its patches or, from a frozen tower, its tokens.

use burn::prelude::*;
use rayon::prelude::*;
use vcr_data::AnnotatedImage;
use vcr_data::batch::{Padding, TaskInput};

use super::family::{Family, Grid};
use super::image::grids_of;
use super::{PIXELS, Vlm};
use crate::encoders::{ImageEncoder, Tiling, tokens_per_pass, with_marks};
use crate::layers::{select_rows, sum_rows, to_host};
use crate::tower::Tower;

/// Gives a row of bytes for each patch, which f16 holds exactly.
pub struct Patches {
    pub family: Family,
    pub has_marks: bool,
}

impl Tiling for Patches {
    fn grid(&self, image: &AnnotatedImage) -> Grid {
        self.family.layout.grid(&image.pixels)
    }
}

impl ImageEncoder for Patches {
    fn dims(&self) -> [usize; 2] {
        let Family { layout, tower, .. } = &self.family;
        [layout.most_tokens() * tower.merged.pow(2), tower.patch_width()]
    }

    fn tiling(&self) -> Option<&dyn Tiling> {
        let layout = &self.family.layout;
        (layout.most_tokens() > layout.tokens([1, 1])).then_some(self)
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let Family { layout, tower, .. } = &self.family;
        let cut = |image: &AnnotatedImage| {
            let views = if self.has_marks {
                layout.cut(&with_marks(image))
            } else {
                layout.cut(&image.pixels)
            };
            Vec::from_iter(views.iter().map(|view| tower.patches(view))).concat()
        };
        images.par_iter().map(cut).collect()
    }
}

/// Gives a row for each token.
pub struct Tokens<B: Backend> {
    pub patches: Patches,
    pub tower: Tower<B>,
    pub device: B::Device,
}

impl<B: Backend> ImageEncoder for Tokens<B> {
    fn dims(&self) -> [usize; 2] {
        let Family { layout, tower, .. } = &self.patches.family;
        [layout.most_tokens(), tower.output_width()]
    }

    fn tiling(&self) -> Option<&dyn Tiling> {
        self.patches.tiling()
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let Family { layout, tower, .. } = &self.patches.family;
        let (per_token, width) = (tower.merged.pow(2), tower.patch_width());
        let is_gpu = fused_ops::target::<B>() == Some(fused_ops::Target::Gpu);
        let padding = if is_gpu { Padding::Buckets } else { Padding::Exact };
        let grids = Vec::from_iter(images.iter().map(|image| self.patches.grid(image)));
        let views = Vec::from_iter(grids.iter().flat_map(|&grid| layout.views(grid)));
        let largest = views.iter().map(|[rows, columns]| rows * columns).fold(1, usize::max);

        let (patches, mut values) = (self.patches.encode(images).concat(), Vec::new());
        let mut rest = &patches[..];
        for views in views.chunks((tokens_per_pass::<B>() / (largest * per_token)).max(1)) {
            let tokens: usize = views.iter().map(|[rows, columns]| rows * columns).sum();
            let own =
                rest.split_off(..tokens * per_token * width).expect("each view has its patches");
            let own = Tensor::from_data(
                TensorData::new(own.into(), [tokens * per_token, width]),
                &self.device,
            );
            values.extend(
                &to_host(self.tower.forward(own, views, padding))[..tokens * tower.output_width()],
            );
        }
        let mut values = values.into_iter();
        grids
            .iter()
            .map(|&grid| values.by_ref().take(layout.tokens(grid) * tower.output_width()).collect())
            .collect()
    }
}

impl<B: Backend> Vlm<B> {
    /// `[batch, tokens, width]` from its own tower, if it trains one and `input` has the patches.
    pub(super) fn tokens_from_pixels(&self, input: &TaskInput<B>) -> Option<Tensor<B, 3>> {
        let (tower, patches) = (self.tower.as_ref()?, input.image_inputs.get(PIXELS)?);
        let (Family { layout, tower: config, .. }, grids) = (&self.frozen.family, grids_of(input));
        let (per_token, [batch, longest, _]) = (config.merged.pow(2), patches.dims());
        // Rows of the padded batch that are real, where a token has so many.
        let real = |each: usize| {
            let rows = move |(question, &grid): (usize, &Grid)| {
                (question * longest / per_token * each..).take(layout.tokens(grid) * each)
            };
            grids.iter().enumerate().flat_map(rows)
        };
        let views = Vec::from_iter(grids.iter().flat_map(|&grid| layout.views(grid)));
        let patches = select_rows(patches.clone().flatten(0, 1), real(per_token));
        let tokens = tower.forward(patches, &views, input.padding);
        let padded = sum_rows(tokens, batch * longest / per_token, real(1).zip(0..));
        Some(padded.reshape([batch, longest / per_token, config.output_width()]))
    }
}
