//! A box's centre and size as sinusoids.

use burn::prelude::*;

/// Numbers per box and frequency: a sine and a cosine of four values.
pub const PER_FREQUENCY: usize = 8;

/// From `[boxes, 4]` corners, as shares of the image, to `[boxes, 8 × frequencies]`.
pub fn sinusoids<B: Backend>(corners: Tensor<B, 2>, frequencies: usize) -> Tensor<B, 2> {
    let [low, high] = [0, 2].map(|start| corners.clone().narrow(1, start, 2));
    let values = Tensor::cat(vec![(low.clone() + high.clone()) / 2.0, high - low], 1);
    let rate = |k: usize| (100.0 / 1000_f64.powf(k as f64 / frequencies as f64)) as f32;
    let rates: Vec<_> = (0..frequencies).map(rate).collect();
    let rates = Tensor::<B, 1>::from_floats(&rates[..], &corners.device());
    let angles = values.unsqueeze_dim::<3>(2) * rates.unsqueeze();
    Tensor::cat(vec![angles.clone().sin(), angles.cos()], 2).flatten(1, 2)
}
