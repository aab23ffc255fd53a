//! Trains a backbone and a similarity that are defined here, outside the toolkit's crates. The
//! run gets the same features, checkpoints and scores as any other.
//!
//! ```sh
//! cargo run --release -p examples --example own_backbone
//! ```

use align_losses::Similarity;
use anyhow::Result;
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_flex::Flex;
use vcr_data::batch::{InputShape, TaskInput};
use vcr_data::scenes::Scenes;
use vcr_models::{Backbone, Prediction, masked_softmax};
use vcr_train::backend::Cpu;
use vcr_train::{Scores, Settings, Training};

const WIDTH: usize = 48;

/// Looks for the object that a candidate's words and tags describe, and scores how well all of its
/// words fit that object.
#[derive(Module, Debug)]
struct BagOfWords<B: Backend> {
    words: Embedding<B>,
    objects: Linear<B>,
    norm: LayerNorm<B>,
}

impl<B: Backend> BagOfWords<B> {
    fn new(shape: &InputShape, device: &B::Device) -> Self {
        let small = burn::nn::Initializer::Normal { mean: 0.0, std: 0.1 };
        Self {
            words: EmbeddingConfig::new(shape.token_ids, WIDTH)
                .with_initializer(small)
                .init(device),
            objects: LinearConfig::new(shape.object_width, WIDTH).init(device),
            norm: LayerNormConfig::new(WIDTH).init(device),
        }
    }
}

impl<B: Backend> Backbone<B> for BagOfWords<B> {
    fn forward(&self, input: &TaskInput<B>) -> Prediction<B> {
        let text = input.padded();
        let ([batch, choices, tokens], count) = (text.ids.dims(), input.objects.mask.dims()[1]);
        let objects = self.objects.forward(input.objects.features.clone().flatten::<2>(0, 1));
        let objects = self.norm.forward(objects).reshape([batch, count, WIDTH]);

        let words = self.words.forward(text.ids.flatten(1, 2));
        let fits = words.matmul(objects.transpose()).reshape([batch, choices, tokens, count]);
        let fit = (fits * text.mask.float().unsqueeze_dim(3)).sum_dim(2) / (WIDTH as f64).sqrt();
        // An ordinary word is tied to object 0, the whole image, and a tag to its own object.
        let is_tag = text.regions.clone().greater_elem(0).float().unsqueeze_dim(3);
        let tags = (text.regions.one_hot::<4>(count).float() * is_tag).sum_dim(2);

        let real = input.objects.mask.clone().reshape([batch, 1, 1, count]);
        let maps = masked_softmax(fit.clone() + tags * 8.0, real);
        let scores = (maps.clone() * fit).sum_dim(3).reshape([batch, choices]);
        Prediction::new(scores).with_maps(maps)
    }
}

/// The share of attention that two maps have in common.
struct Overlap;

impl<B: Backend> Similarity<B> for Overlap {
    fn similarity(&self, p: Tensor<B, 2>, t: Tensor<B, 2>, _: Tensor<B, 2, Bool>) -> Tensor<B, 1> {
        p.min_pair(t).sum_dim(1).squeeze_dim(1)
    }
}

fn train_and_test() -> Result<Scores> {
    let (folder, device) = (tempfile::tempdir()?, Default::default());
    let data = folder.path().join("scenes");
    Scenes::new(1200, 150, 300, 0).write(&data, |_| ())?;

    let settings = Settings::preset("scenes-vanilla")?.with("optimizer.learning_rate", "0.02")?;
    let run = Training::<Cpu>::new(data, folder.path().join("run"), settings, &device)
        .with_features(folder.path().join("features"))
        .with_similarity(Overlap)
        .run_with(|shape| Ok(BagOfWords::<Cpu>::new(shape, &device)))?;
    let trained = run.load_with(&device, |shape| Ok(BagOfWords::<Flex>::new(shape, &device)))?;
    trained.evaluate(&run.source("test"))
}

fn main() -> Result<()> {
    let Scores { q_a, qa_r, q_ar, .. } = train_and_test()?;
    println!("generated scenes, test split: Q→A {q_a:.3}, QA→R {qa_r:.3}, Q→AR {q_ar:.3}");
    Ok(())
}

#[test]
fn the_backbone_learns() {
    let scores = train_and_test().unwrap();
    assert!(scores.q_ar > 0.5, "{scores:?}");
}
