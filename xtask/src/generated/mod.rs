//! Random stand-ins for the dataset, its features and the encoders. They have the real sizes, and
//! so the real cost, but nothing to learn.

mod dataset;
mod encoders;
mod features;
mod vlm;
mod weights;

pub use dataset::{Dataset, Lengths};
pub use encoders::{write_bert, write_resnet, write_siglip};
pub use features::{Stores, examples};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
pub use vlm::{narrow_like, with_vlm};

/// With the special tokens, as many as `bert-base-cased` has.
const WORDS: usize = 28_992;

/// Of the [`noise`].
const PERIOD: usize = 100_003;

fn word(number: usize) -> String {
    format!("w{number}")
}

/// Endless numbers in `[-1, 1]`. They repeat, since drawing gigabytes would take longer than
/// what is measured.
fn noise() -> impl Iterator<Item = f32> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let numbers: Vec<f32> = (0..PERIOD).map(|_| random.random_range(-1.0..1.0)).collect();
    numbers.into_iter().cycle()
}
