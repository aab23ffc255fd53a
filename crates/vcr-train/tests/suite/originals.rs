//! Checkpoints that the original UNITER, VILLA and VL-BERT saved, and what they computed with
//! them. `tests/originals/README.md` says how.

use std::path::Path;
use std::sync::Arc;

use burn::prelude::*;
use burn_flex::Flex;
use burn_store::ModuleSnapshot;
use serde_json::Value;
use vcr_data::batch::{Examples, Objects, TextEncoding, Units};
use vcr_data::store::{FeatureStore, Manifest};
use vcr_data::{Split, Vocabulary};
use vcr_models::encoders::{MaskedEncoder, RegionEncoder};
use vcr_models::{Backbone, Loaded, Model};
use vcr_train::Settings;

use crate::mutations::mutants;
use crate::support::{Sandbox, Weights, assert_close, numbers, seeded};

const UNITER: &str = r#"preset = "paper-uniter"
text.model = "bert"
model = { width = 16, layers = 2, heads = 2, inner_width = 24, dropout = 0, maps = "all" }
"#;
const VL_BERT: &str = r#"preset = "paper-vl-bert"
text.model = "bert"
train.share_networks = true
model = { width = 8, layers = 2, heads = 2, inner_width = 12, dropout = 0 }
"#;
/// One update that subtracts the gradient itself.
const ONE_STEP: &str = "--epochs 1 --align none --set optimizer.kind=sgd --set optimizer.learning_rate=1 \
    --set optimizer.weight_decay=0 --set optimizer.clip_norm=0 --set schedule.warmup_steps=0";

struct Original {
    sandbox: Sandbox,
    settings: Settings,
    examples: Examples,
}

impl Original {
    /// `store` is a command that makes the val split's region store.
    fn new(config: &str, units: Units, store: &str) -> Self {
        let sandbox = Sandbox::empty();
        sandbox.copy_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/originals"), ".");
        sandbox.write("tiny.toml", config);
        // The same questions and images, so the store serves both splits.
        sandbox.write("data/train.jsonl", sandbox.read("data/val.jsonl"));
        let store = sandbox.path(sandbox.json(store)["stores"][0].as_str().unwrap());
        let regions = FeatureStore::open(&store, &Manifest::read(&store).unwrap()).unwrap();
        let vocabulary = Vocabulary::read(&sandbox.path("bert/tokenizer.json")).unwrap();
        let text = Arc::new(TextEncoding::new(vocabulary, units, 64));
        let examples =
            Examples::new(Split::read(&sandbox.path("data"), "val").unwrap(), text, regions);
        let settings = Settings::read(&sandbox.path("tiny.toml")).unwrap();
        Self { sandbox, settings, examples: examples.with_detections(100) }
    }

    fn uniter() -> Self {
        let import = "import uniter --data data --split val --annotated gt --detections detections \
                      --text text --tokenizer bert";
        Self::new(UNITER, Units::Pieces, import)
    }

    fn vl_bert() -> Self {
        let prepare =
            "prepare --data data --config tiny.toml --set objects.encoder=vl-bert-fine-tuned.model";
        Self::new(VL_BERT, Units::NamedPieces, prepare)
    }

    /// For training, which refuses a val split that repeats its questions.
    fn with_other_val(self) -> Self {
        self.sandbox.edit_split("val", |records| {
            records.iter_mut().for_each(|record| record["answer_choices"][0] = ["no"].into())
        });
        self
    }

    fn load(&self, file: &str) -> (Model<Flex>, Loaded) {
        let (file, device) = (self.sandbox.path(file), Default::default());
        let _turn = seeded::<Flex>(&device);
        self.settings
            .model
            .init_from_checkpoint(&file, || Ok(None), &self.examples.shape(), &device)
            .unwrap()
    }

    fn expected(&self, file: &str) -> Value {
        serde_json::from_str(&self.sandbox.read(file)).unwrap()
    }

    fn tensors(&self, file: &str) -> Weights {
        let tensors = self.load(file).0.collect(None, None, true).into_iter();
        tensors
            .map(|t| {
                (
                    format!("shared.{}", t.full_path()),
                    (t.shape.to_vec(), t.to_data().unwrap().iter().collect()),
                )
            })
            .collect()
    }

    /// How far one step from `start` is from `scale` times the gradient in `gradient`, as a share
    /// of that gradient's largest entry.
    fn gradient_gap(
        &self,
        run: &str,
        [start, gradient]: [&str; 2],
        scale: f32,
        options: &str,
    ) -> f32 {
        self.sandbox.train(run, &format!("--config tiny.toml --init {start} {ONE_STEP} {options}"));
        let end = self.sandbox.weights(&format!("{run}/best.safetensors"));
        let (start, gradient) = (self.tensors(start), self.tensors(gradient));
        let (mut gap, mut largest) = (0.0_f32, 0.0_f32);
        for (name, (_, expected)) in gradient {
            for ((before, after), expected) in
                start[&name].1.iter().zip(&end[&name].1).zip(expected)
            {
                gap = gap.max((before - after - scale * expected).abs());
                largest = largest.max((scale * expected).abs());
            }
        }
        println!("{run}: the gradient is off by {gap:.1e}, and its largest entry is {largest:.1e}");
        gap / largest
    }
}

fn host<const D: usize>(tensor: Tensor<Flex, D>) -> Vec<f64> {
    tensor.into_data().iter().collect()
}

#[test]
fn uniter_gives_its_logits_and_attention() {
    let original = Original::uniter();
    let (model, loaded) = original.load("uniter-fine-tuned.pt");
    assert!(loaded.missing.is_empty() && loaded.notes.is_empty());
    assert_eq!(loaded.unused, ["uniter.img_embeddings.mask_embedding.weight"]);

    let expected = original.expected("uniter.json");
    let batch = original.examples.batch::<Flex>(&[0, 1, 2], &Default::default()).unwrap();
    for (task, input) in [batch.answers, batch.rationales].into_iter().enumerate() {
        let prediction = model.forward(&input);
        for (question, &count) in input.objects.counts.iter().enumerate() {
            let logits = host(prediction.scores.clone().narrow(0, question, 1));
            assert_close(&logits, &numbers(&expected["logits"][question][task]), 1e-4);
            // Its database has no whole image, so the first place stays empty.
            let maps =
                prediction.maps.clone().unwrap().narrow(0, question, 1).narrow(3, 1, count - 1);
            assert_close(&host(maps), &numbers(&expected["maps"][question][task]), 1e-4);
        }
    }
}

#[test]
fn a_fine_tuned_checkpoint_is_scored_without_training() {
    let original = Original::uniter();
    let sandbox = &original.sandbox;
    std::fs::remove_file(sandbox.path("data/train.jsonl")).unwrap();
    let scores = sandbox.train("run", "--config tiny.toml --init uniter-fine-tuned.pt --epochs 0");
    std::fs::remove_file(sandbox.path("uniter-fine-tuned.pt")).unwrap();
    assert_eq!(sandbox.json("eval run"), scores);
    for (row, logits) in sandbox
        .predict()
        .values()
        .zip(original.expected("uniter.json")["logits"].as_array().unwrap())
    {
        let logits = numbers(&logits[0]);
        let from_first =
            |values: &[f64]| values.iter().map(|value| value - values[0]).collect::<Vec<_>>();
        let logs: Vec<_> = row[..4].iter().map(|probability| probability.ln()).collect();
        assert_close(&from_first(&logs), &from_first(&logits), 1e-4);
    }
}

#[test]
fn a_pre_trained_uniter_grows_its_tables_and_lists_what_it_lacks() {
    let original = Original::uniter().with_other_val();
    let tensors = original.tensors("uniter-pre-trained.pt");
    let types: Vec<_> =
        tensors["shared.embeddings.token_type_embeddings.weight"].1.chunks(16).collect();
    assert!(types[0] != types[1] && types[2..] == [types[0]; 2]);
    let (shape, words) = &tensors["shared.embeddings.word_embeddings.weight"];
    let (known, added) = words.split_at((shape[0] - 81) * 16);
    let spread =
        |values: &[f32]| (values.iter().map(|v| v * v).sum::<f32>() / values.len() as f32).sqrt();
    assert!(spread(known) > 0.2 && (spread(added) - 0.02).abs() < 0.003);

    let train = "train --data data --out run --config tiny.toml --init uniter-pre-trained.pt";
    original.sandbox.refuses(&format!("{train} --epochs 0"), &["missing", "vcr_output.3.weight"]);
    let log = original.sandbox.log(&format!("{train} --epochs 1"));
    for line in ["6 tensors missing", "random: vcr_output.2.bias", "unused: itm_output.weight"] {
        assert!(log.contains(line), "{line} is not in {log}");
    }
    std::fs::remove_file(original.sandbox.path("uniter-pre-trained.pt")).unwrap();
    original.sandbox.json("train --data data --out run --resume --epochs 2");
}

#[test]
fn a_villa_step_gives_its_gradient() {
    let original = Original::uniter().with_other_val();
    let files = ["uniter-fine-tuned.pt", "villa-gradient.pt"];
    let gap = |run: &str, options: &str| {
        // It takes one mean over both tasks, where we add their means.
        original.gradient_gap(run, files, 2.0, &format!("--set adversarial.steps=3 {options}"))
    };
    assert!(gap("same", "--set adversarial.step_size=0.3") < 1e-4);
    assert!(gap("in-parts", "--set adversarial.step_size=0.3 --set train.micro_batch=2") < 1e-4);
    assert!(
        gap("no-divergence", "--set adversarial.step_size=0.3 --set adversarial.kl_weight=0")
            > 1e-2
    );
    assert!(gap("no-shift", "--set adversarial.step_size=0") > 1e-2);
}

#[test]
fn vl_bert_gives_its_features_and_logits() {
    let (original, device) = (Original::vl_bert(), Default::default());
    let (expected, split) = (original.expected("vl-bert.json"), original.examples.split());
    let file = original.sandbox.path("vl-bert-fine-tuned.model");
    let encoder = MaskedEncoder::<Flex>::load_checkpoint(&file, &device).unwrap();
    for index in 0..2 {
        let mut image = split.load_image(index).unwrap();
        image.outlines = split.load_outlines(index).unwrap();
        let features: Vec<_> = encoder.encode(&[image])[0].iter().copied().map(f64::from).collect();
        // They reach 14, and a few pixels round the other way when the image is resized.
        assert_close(&features, &numbers(&expected["features"][index]), 1e-3);
    }

    for (file, key) in [
        ("vl-bert-fine-tuned.model", "logits"),
        ("vl-bert-pre-trained.model", "pre_trained_logits"),
    ] {
        let (model, loaded) = original.load(file);
        assert_eq!(
            loaded.missing.is_empty() && loaded.unused.is_empty(),
            key == "logits",
            "{loaded:?}"
        );
        for question in 0..3 {
            let batch = original.examples.batch::<Flex>(&[question], &device).unwrap();
            for (task, mut input) in [batch.answers, batch.rationales].into_iter().enumerate() {
                let (image, logits) =
                    (split.image_of(question), numbers(&expected[key][question][task]));
                assert_close(&host(model.forward(&input).scores), &logits, 2e-3);
                // The network alone, without the resizing's rounding and the store's.
                let Objects { features, boxes, .. } = &mut input.objects;
                for (ours, key) in [(features, "features"), (boxes, "boxes")] {
                    let theirs = Tensor::<Flex, 1>::from_floats(
                        &numbers(&expected[key][image])[..],
                        &device,
                    );
                    *ours = theirs.reshape(ours.shape());
                }
                assert_close(&host(model.forward(&input).scores), &logits, 1e-4);
            }
        }
    }
}

#[test]
fn vl_berts_losses_give_its_gradient() {
    let (original, files) = (
        Original::vl_bert().with_other_val(),
        ["vl-bert-fine-tuned.model", "vl-bert-gradient.model"],
    );
    // That gradient and our features are stored in f16.
    assert!(original.gradient_gap("same", files, 1.0, "") < 3e-3);
    assert!(original.gradient_gap("other", files, 1.0, "--set model.class_loss=0.5") > 3e-2);
}

#[test]
fn a_checkpoint_that_does_not_fit_is_refused_and_never_run() {
    let sandbox = Original::uniter().with_other_val().sandbox;
    let train =
        |file: &str| format!("train --data data --out run --config tiny.toml --init {file}");
    sandbox.refuses(&train("uniter-fine-tuned.pt --set model.layers=3"), &["model.layers=2"]);
    sandbox.refuses(&train("vl-bert-fine-tuned.model"), &["no checkpoint of UNITER"]);
    sandbox.refuses(&train("absent.pt"), &["absent.pt"]);
    sandbox
        .refuses("train --data data --out run --preset vanilla --init any.pt", &["paper-uniter"]);
    for file in ["uniter-fine-tuned.pt", "uniter-pre-trained.pt"] {
        let bytes = std::fs::read(sandbox.path(file)).unwrap();
        for kept in [0, 100, bytes.len() / 2, bytes.len() - 3000] {
            sandbox.write("cut.pt", &bytes[..kept]);
            sandbox.refuses(&train("cut.pt"), &["cut.pt"]);
        }
    }
    // Python's `pickle.load` would call `os.mkdir("ran")`.
    sandbox.write("code.pt", b"\x80\x02cos\nmkdir\nX\x03\x00\x00\x00ran\x85R.");
    sandbox.refuses(&train("code.pt"), &["code.pt"]);
    assert!(!sandbox.path("ran").exists() && !sandbox.path("run").exists());
}

/// PyTorch's older format has no checksum, so there only a panic can be ruled out.
#[test]
fn a_damaged_pytorch_file_never_panics() {
    let device = Default::default();
    for (original, file) in [
        (Original::vl_bert(), "vl-bert-fine-tuned.model"),
        (Original::uniter(), "uniter-pre-trained.pt"),
    ] {
        let (Original { sandbox, settings, examples }, _turn) = (original, seeded::<Flex>(&device));
        let is_refused = |name: &str| {
            let path = sandbox.path(name);
            let has_cnn = MaskedEncoder::<Flex>::load_checkpoint(&path, &device).is_ok();
            let model = settings.model.init_from_checkpoint::<Flex>(
                &path,
                || Ok(None),
                &examples.shape(),
                &device,
            );
            model.is_err() || (file.ends_with(".model") && !has_cnn)
        };
        assert!(!is_refused(file));
        let whole = std::fs::read(sandbox.path(file)).unwrap();
        let refused = mutants(&whole, 150).filter(|mutant| {
            sandbox.write("damaged", mutant);
            is_refused("damaged")
        });
        assert!(refused.count() > 50);
    }
}

/// A file in PyTorch's older format, with the keys that begin with `from` beginning with `to`.
fn renamed(mut bytes: Vec<u8>, from: &str, to: &str) -> Vec<u8> {
    let starts =
        |bytes: &[u8], at: usize| bytes[at - 5] == b'X' && bytes[at..].starts_with(from.as_bytes());
    for at in (5..bytes.len()).rev() {
        if starts(&bytes, at) {
            // A string follows its length, and these are short.
            bytes[at - 4] = (usize::from(bytes[at - 4]) + to.len() - from.len()) as u8;
            bytes.splice(at..at + from.len(), to.bytes());
        }
    }
    bytes
}

#[test]
fn villas_names_load_as_uniters() {
    let (original, file) = (Original::uniter(), "uniter-fine-tuned.pt");
    let whole = std::fs::read(original.sandbox.path(file)).unwrap();
    let villa = renamed(whole.clone(), "uniter.", "bert.");
    assert!(villa.len() < whole.len());
    original.sandbox.write("villa.pt", villa);
    assert_eq!(original.load("villa.pt").1, original.load(file).1);
}

#[test]
fn a_vl_bert_without_a_pooler_takes_berts() {
    let Original { sandbox, .. } = Original::vl_bert().with_other_val();
    let whole = std::fs::read(sandbox.path("vl-bert-pre-trained.model")).unwrap();
    sandbox.write("bare.model", renamed(whole, "module.vlbert.pooler.", "module.vlbert.unused."));
    let train = "train --data data --config tiny.toml --init bare.model --epochs 1 \
        --set objects.encoder=vl-bert-fine-tuned.model --set optimizer.learning_rate=1e-30";
    sandbox.refuses(&format!("{train} --out random"), &["has no weights", "text.model"]);

    sandbox.write("bert/config.json", "{}");
    sandbox.write("bert/model.safetensors", b"\x02\0\0\0\0\0\0\0{}");
    sandbox.edit_weights("bert/model.safetensors", |weights| {
        let pooler = [("weight", vec![8, 8]), ("bias", vec![8])].map(|(part, shape)| {
            let values = vec![0.25; shape.iter().product()];
            (format!("bert.pooler.dense.{part}"), (shape, values))
        });
        *weights = pooler.into();
    });
    sandbox.json(&format!("{train} --out run"));
    assert_eq!(sandbox.weights("run/best.safetensors")["shared.pooler.weight"].1, [0.25; 64]);
}
