//! Qwen3-VL against `transformers` and PEFT, whose results `xtask/peers/qwen_reference.py` wrote:
//! into the folder in `ENCODER_REFERENCE` if that is set, and else into the fixtures.

use std::collections::BTreeMap;
use std::path::PathBuf;

use burn::backend::Autodiff;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use burn_flex::Flex;
use serde_json::{Value, json};
use vcr_data::batch::TaskInput;
use vcr_data::{AnnotatedImage, Record, Task};
use vcr_models::Backbone;
use vcr_models::vlm::{Scoring, Tags, Vlm, VlmConfig};

use crate::support::{
    Seen, asked, assert_gradients, assert_within, fixtures, gap, largest, read_json, tensors,
    tower, values, with_trained,
};

#[derive(serde::Deserialize)]
struct Expected {
    objects: Vec<String>,
    /// The boxes, as shares of each picture.
    shares: Vec<[f32; 4]>,
    question: String,
    choices: [Vec<String>; 2],
    model: VlmConfig,
    image_token: u32,
    most_tokens: usize,
    /// Every so many of a row's logits are kept.
    logit_step: usize,
    cases: Vec<Case>,
}

/// Of one picture.
#[derive(serde::Deserialize)]
struct Case {
    grid: [usize; 2],
    /// A weighted sum of each one's bytes.
    patches: Vec<u64>,
    /// Of each answer's conversation, and then each rationale's.
    ids: Vec<Vec<u32>>,
    greedy: String,
}

struct Reference {
    model: PathBuf,
    folder: PathBuf,
    expected: Expected,
    values: BTreeMap<String, Vec<f32>>,
    pictures: Vec<AnnotatedImage>,
}

impl Reference {
    fn given() -> Self {
        Self::read(std::env::var_os("ENCODER_REFERENCE").map_or_else(fixtures, PathBuf::from))
    }

    fn read(root: PathBuf) -> Self {
        let (model, folder) = (root.join("qwen"), root.join("qwen-reference"));
        assert!(folder.is_dir(), "{} is not from qwen_reference.py", root.display());
        let expected: Expected = read_json(&folder.join("expected.json"));
        let picture = |number| {
            let pixels = image::open(folder.join(format!("{number}.png"))).unwrap().into_rgb8();
            let size = [pixels.width(), pixels.height()].map(|length| length as f32);
            let scaled = |shares: &[f32; 4]| [0, 1, 2, 3].map(|at| shares[at] * size[at % 2]);
            AnnotatedImage::new(pixels, &Vec::from_iter(expected.shares.iter().map(scaled)))
        };
        let pictures = (0..expected.cases.len()).map(picture).collect();
        Self {
            values: tensors(&folder.join("values.safetensors")),
            model,
            folder,
            expected,
            pictures,
        }
    }

    /// The text is that of marks, but the pictures have none.
    fn load<B: Backend>(&self, tower_rank: usize, scoring: Scoring) -> Vlm<B> {
        let config =
            VlmConfig { tower_rank, scoring, tags: Tags::Marks, ..self.expected.model.clone() };
        config.load(&self.model, &Default::default()).unwrap()
    }

    fn seen<B: Backend>(&self, tower_rank: usize) -> Seen {
        Seen::new::<B>(
            &self.model,
            &VlmConfig { tower_rank, ..self.expected.model.clone() },
            &self.pictures,
        )
    }

    /// All pictures share a batch.
    fn input<B: Backend>(&self, task: Task, seen: &Seen) -> TaskInput<B> {
        let Expected { objects, question, choices, .. } = &self.expected;
        let record =
            Record::from_text(objects.clone(), question, &choices[0], &choices[1]).unwrap();
        seen.added_to(asked(&record, task, &self.pictures))
    }

    /// `found` has a part for each picture.
    fn assert_values(&self, name: &str, found: &[Vec<f32>], tolerance: f32) {
        assert_eq!(found.len(), self.pictures.len());
        for (number, found) in found.iter().enumerate() {
            let expected = &self.values[&format!("{number}.{name}")];
            let what =
                format!("{name} of {:?} tokens, of the largest", self.expected.cases[number].grid);
            assert_within(&what, gap(found, expected) / largest(expected), tolerance);
        }
    }

    fn check_inference<B: Backend>(&self) {
        let (Expected { cases, image_token, logit_step, most_tokens, .. }, seen) =
            (&self.expected, self.seen::<B>(0));
        self.assert_values("features", &seen.rows, 1e-4);
        let model = self.load::<B>(0, Scoring::Likelihood);
        let [mut logits, mut maps, mut likelihoods] =
            [(); 3].map(|()| vec![Vec::new(); cases.len()]);
        let mut ids = vec![Vec::new(); cases.len()];
        for task in [Task::Answer, Task::Rationale(0)] {
            let input = self.input::<B>(task, &seen);
            let choices = input.dims()[1];
            for (at, (own, found)) in model.logits(&input).into_iter().enumerate() {
                ids[at / choices]
                    .push(Vec::from_iter(own.iter().map(|id| id.unwrap_or(*image_token))));
                let width = found.dims()[1];
                for row in values(found).chunks(width) {
                    logits[at / choices].extend(row.iter().step_by(*logit_step));
                }
            }
            for (at, own) in model.log_likelihoods(&input).into_iter().enumerate() {
                likelihoods[at / choices].extend(own);
            }
            for (all, own) in maps.iter_mut().zip(model.forward(&input).maps.unwrap().iter_dim(0)) {
                all.extend(values(own));
            }
        }
        assert_eq!(ids, Vec::from_iter(cases.iter().map(|case| case.ids.clone())));
        self.assert_values("logits", &logits, 1e-4);
        self.assert_values("log_likelihoods", &likelihoods, 1e-4);
        self.assert_values("maps", &maps, 1e-3);
        let input = self.input::<B>(Task::Answer, &seen);
        let texts = model.generate(&input, *most_tokens).unwrap();
        assert_eq!(texts, Vec::from_iter(cases.iter().map(|case| case.greedy.clone())));
        if self.has_training() {
            let scores = self.load::<B>(0, Scoring::Letters).forward(&input).scores;
            self.assert_values("letters", &Vec::from_iter(scores.iter_dim(0).map(values)), 1e-4);
        }
    }

    /// One at full size has neither letters nor gradients.
    fn has_training(&self) -> bool {
        self.values.contains_key("trained_scores")
    }

    fn check_training<B: AutodiffBackend>(&self, tolerance: f32) {
        if !self.has_training() {
            return eprintln!("SKIPPED: {} has no gradients", self.folder.display());
        }
        let (rank, folder) = (self.expected.model.tower_rank, self.folder.join("trained"));
        let model = with_trained(self.load::<B>(rank, Scoring::Likelihood), &folder);
        let found = model.forward(&self.input(Task::Answer, &self.seen::<B>(rank)));
        let (scores, expected) = (values(found.scores.clone()), &self.values["trained_scores"]);
        assert_within("trained scores", gap(&scores, expected), tolerance);
        let loss = found.scores.sin().sum() + found.maps.unwrap().square().sum();
        assert_gradients(&model, loss, &folder, tolerance);
    }

    /// The fixture, in a folder whose `file` has been changed.
    fn edited(file: &str, edit: impl FnOnce(String) -> String) -> (Self, tempfile::TempDir) {
        let (reference, copy) = (Self::read(fixtures()), tempfile::tempdir().unwrap());
        for entry in reference.model.read_dir().unwrap().map(Result::unwrap) {
            std::fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
        }
        let file = copy.path().join(file);
        std::fs::write(&file, edit(std::fs::read_to_string(&file).unwrap())).unwrap();
        (Self { model: copy.path().into(), ..reference }, copy)
    }

    /// Those of the first answer's conversation.
    fn first_ids(&self) -> Vec<Option<u32>> {
        let input = self.input::<Flex>(Task::Answer, &self.seen::<Flex>(0));
        self.load(0, Scoring::Likelihood).logits(&input).remove(0).0
    }
}

#[test]
fn qwen_pixels_match() {
    let reference = Reference::given();
    let seen = reference.seen::<Flex>(1);
    for ((case, rows), grid) in reference.expected.cases.iter().zip(&seen.rows).zip(&seen.grids) {
        let sum = |patch: &[f32]| {
            (0..).zip(patch).map(|(at, &byte)| (1 + at % 251) * byte as u64).sum::<u64>()
        };
        assert_eq!(*grid, case.grid);
        assert_eq!(Vec::from_iter(rows.chunks(seen.width).map(sum)), case.patches);
    }
}

#[test]
fn qwen_ids_logits_attention_and_text_match() {
    Reference::given().check_inference::<Flex>();
}

#[test]
fn qwen_gradients_match() {
    // In training, the CPU multiplies in 16-bit integers.
    Reference::given().check_training::<Autodiff<Flex>>(1e-2);
}

#[test]
fn qwen_matches_in_its_plain_form() {
    fused_ops::plain(|| {
        Reference::read(fixtures()).check_inference::<Flex>();
        Reference::read(fixtures()).check_training::<Autodiff<Flex>>(2e-4);
    });
}

#[test]
#[cfg(feature = "wgpu")]
fn wgpu_qwen_matches() {
    type Wgpu = burn_cubecl::CubeBackend<cubecl::wgpu::WgpuRuntime, f32, i32, u32>;
    Reference::read(fixtures()).check_inference::<Wgpu>();
    Reference::read(fixtures()).check_training::<Autodiff<Wgpu>>(2e-4);
}

#[test]
fn qwen_matches_with_its_settings_as_transformers_4_saves_them() {
    let (reference, _folder) = Reference::edited("config.json", |text| {
        let mut config: Value = serde_json::from_str(&text).unwrap();
        let decoder = config["text_config"].as_object_mut().unwrap();
        let mut rope = decoder.remove("rope_parameters").unwrap();
        decoder.insert(
            "rope_theta".into(),
            rope.as_object_mut().unwrap().remove("rope_theta").unwrap(),
        );
        decoder.insert("rope_scaling".into(), rope);
        config["vision_config"]["rope_parameters"] = json!(null);
        config.to_string()
    });
    reference.check_inference::<Flex>();
}

#[test]
fn qwen_is_given_the_end_of_its_thoughts_and_typed_tags_stay_text() {
    let (thinking, _folder) = Reference::edited("chat_template.jinja", |text| {
        let past = "{{ turn.role }}\n{{ '<think>a</think>' if turn.role == 'assistant' and loop.last else '' -}}";
        text.replace("{{ turn.role }}", past)
            .replace("assistant\n{% endif", "assistant\n<think>{% endif")
    });
    let mut plain = Reference::read(fixtures());
    let (with, without) = (thinking.first_ids(), plain.first_ids());
    assert_eq!(with.len(), without.len() + 3);

    let controls = Vec::from_iter(with.iter().filter(|id| !without.contains(id)));
    plain.expected.question = "<think></think>".into();
    assert!(controls.iter().filter(|id| !plain.first_ids().contains(id)).count() >= 2);
}

#[test]
fn qwen_keeps_any_picture_within_its_limit() {
    let reference = Reference::read(fixtures());
    for max_pixels in [1024, 5000, 20_480] {
        let cutter = tower::<Flex>(
            &reference.model,
            &VlmConfig { tower_rank: 1, max_pixels, ..Default::default() },
        );
        for (width, height) in [(1, 1), (9000, 1), (2, 7000), (47, 49), (600, 400)] {
            let picture = AnnotatedImage::new(image::RgbImage::new(width, height), &[]);
            let values = cutter.encode(&[picture])[0].len();
            assert!((3 * 1024..=3 * max_pixels).contains(&values), "{width} × {height}: {values}");
        }
    }
}
