//! What makes training faster or larger, and must leave its result alone.

use std::sync::atomic::{AtomicUsize, Ordering};

use align_losses::{Dot, Similarity};
use burn::prelude::*;
use burn_flex::Flex;
use vcr_data::batch::{Examples, Padding};
use vcr_models::Backbone;
use vcr_train::backend::Cpu;
use vcr_train::{Settings, Training};

use crate::pretrained::{TINY_VANILLA, with_tiny_encoders};
use crate::support::{ALIGNED, PLAIN_STEPS, PRESETS, Sandbox, assert_close, seeded};

#[test]
fn a_staged_batch_is_half_as_large_and_arrives_the_same() {
    let (examples, device) = (Sandbox::new().examples(), Default::default());
    let expected = examples.batch::<Flex>(&[0, 5], &device).unwrap().answers.objects.features;
    let staged = examples.staged(true).batch::<Flex>(&[0, 5], &device).unwrap();
    let sent = staged.answers.objects.features.to_data();
    assert_eq!(2 * sent.bytes.len(), expected.to_data().bytes.len());
    let arrived = staged.into_backend::<Flex>(&device).rationales.objects.features;
    assert_eq!(arrived.into_data(), expected.into_data());
}

#[test]
fn two_replicas_make_the_update_of_one() {
    for preset in ALIGNED {
        let sandbox = Sandbox::new();
        // 24 questions in sevens: the replicas' shares differ.
        let options = format!("--preset {preset} {PLAIN_STEPS} --set train.batch=7");
        sandbox.train("one", &options);
        sandbox.train("two", &format!("{options} --devices 0,1"));
        assert!(sandbox.weight_gap("one", "two") < 1e-5, "{preset}");
    }
}

/// Batch norm sees one micro-batch at a time, so the replicas get the ones that one device has.
#[test]
fn two_replicas_make_tab_vcrs_update_from_the_same_micro_batches() {
    let sandbox = Sandbox::new();
    let options = format!("--preset scenes-tab-vcr {PLAIN_STEPS} --set train.micro_batch=4");
    sandbox.train("one", &options);
    sandbox.train("two", &format!("{options} --devices 0,1"));
    let gap = distance(&sandbox, "one", "two");
    assert!(gap < 1e-4, "{gap}");
}

/// The distance between two runs' weights, apart from any running statistics.
pub fn distance(sandbox: &Sandbox, run: &str, other: &str) -> f32 {
    let [ours, theirs] =
        [run, other].map(|run| sandbox.weights(&format!("{run}/best.safetensors")));
    let learnt = ours.iter().filter(|(name, _)| !name.contains("running"));
    let pairs = learnt.flat_map(|(name, tensor)| tensor.1.iter().zip(&theirs[name].1));
    pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

/// Align-Dot, until one call crashes.
struct Crashing(AtomicUsize);

impl<B: Backend> Similarity<B> for Crashing {
    fn similarity(&self, p: Tensor<B, 2>, t: Tensor<B, 2>, m: Tensor<B, 2, Bool>) -> Tensor<B, 1> {
        assert_ne!(self.0.fetch_add(1, Ordering::Relaxed), 4, "this replica's device is lost");
        Dot.similarity(p, t, m)
    }
}

#[test]
fn a_failed_replica_ends_the_run() {
    let (sandbox, device) = (Sandbox::new(), Default::default());
    let _turn = seeded::<Cpu>(&device);
    let settings = Settings::preset(PRESETS[0]).unwrap().with("train.batch", "8").unwrap();
    let outcome =
        Training::<Cpu>::new(sandbox.path("data"), sandbox.path("run"), settings, &device)
            .with_features(sandbox.path("features"))
            .with_replicas(&[device])
            .with_similarity(Crashing(AtomicUsize::new(0)))
            .run();
    let message = outcome.err().unwrap().to_string();
    assert!(message.starts_with("replica") && message.contains("failed"), "{message}");
}

#[test]
fn shapes_rounded_for_a_gpu_give_the_same_prediction() {
    let (sandbox, device) = (Sandbox::new(), Default::default());
    let (exact, rounded) = (sandbox.examples(), sandbox.examples().with_padding(Padding::Buckets));
    for preset in PRESETS {
        let _turn = seeded::<Flex>(&device);
        let model = Settings::preset(preset).unwrap().model.init::<Flex>(
            "".as_ref(),
            &exact.shape(),
            &device,
        );
        let predict = |examples: &Examples, questions: &[usize]| {
            let input = examples.batch::<Flex>(questions, &device).unwrap().rationales;
            let prediction = model.as_ref().unwrap().forward(&input);
            let real = *input.objects.counts.iter().max().unwrap();
            let maps = prediction.maps.map(|maps| maps.narrow(3, 0, real).flatten(0, 3));
            let values = maps.into_iter().chain([prediction.scores.flatten(0, 1)]);
            let values = Tensor::<Flex, 1>::cat(values.collect(), 0);
            values.into_data().iter().collect::<Vec<f64>>()
        };
        for questions in Vec::from_iter(0..24).chunks(5) {
            assert_close(&predict(&rounded, questions), &predict(&exact, questions), 1e-4);
        }
    }
}

#[test]
fn word_features_computed_per_batch_train_the_same_model() {
    let sandbox = with_tiny_encoders();
    let options = format!("{TINY_VANILLA} {PLAIN_STEPS}");
    let has_words = || {
        let mut stores = sandbox.path("features").read_dir().unwrap().map(Result::unwrap);
        stores.any(|store| store.file_name().to_string_lossy().starts_with("words"))
    };
    sandbox.train("computed", &format!("{options} --set text.store_features=false"));
    assert!(!has_words());
    sandbox.train("stored", &options);
    assert!(has_words() && sandbox.weight_gap("computed", "stored") < 1e-5);
}

#[test]
fn shards_of_prepare_add_up_to_the_whole() {
    let sandbox = Sandbox::empty();
    sandbox.json("scenes --out data --train 900 --val 3 --test 3");
    let store = sandbox.json("prepare --data data")["stores"][0].as_str().unwrap().to_owned();
    let shards = |store: String| {
        let path = |number| sandbox.path(&format!("{store}/shard-{number:05}.safetensors"));
        [0, 1, 2].map(|number| std::fs::read(path(number)).ok())
    };
    let part = |part: &str| {
        let log = sandbox.log(&format!("prepare --data data --features parts --shard {part}"));
        assert!(log.contains("of disk"), "{log}");
        shards(store.replace("features", "parts"))
    };
    assert_eq!(part("1/2").map(|shard| shard.is_some()), [false, true, false]);
    assert!(part("0/2") == shards(store.clone()));
}
