//! SmolVLM against `transformers` and PEFT, whose results `xtask/peers/smolvlm_reference.py` wrote.

use std::path::PathBuf;

use burn::backend::Autodiff;
use burn::module::AutodiffModule;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use burn_flex::Flex;
use vcr_data::batch::TaskInput;
use vcr_data::store::f16;
use vcr_data::{AnnotatedImage, Record, Task};
use vcr_models::Backbone;
use vcr_models::encoders::with_marks;
use vcr_models::vlm::{IMAGE_TOKENS, Scoring, Tags, Vlm, VlmConfig};

use crate::support::{
    Seen, asked, assert_gradients, assert_within, fixtures, gap, gradients, largest, read_json,
    tower, values, with_trained,
};

#[derive(serde::Deserialize)]
struct Expected {
    objects: Vec<String>,
    boxes: Vec<[f32; 4]>,
    question: String,
    choices: [Vec<String>; 2],
    model: VlmConfig,
    image: Vec<f32>,
    log_likelihoods: Vec<(Tags, Vec<Vec<f32>>)>,
    most_tokens: usize,
    greedy: Vec<[String; 2]>,
    beams: (usize, Vec<[String; 2]>),
    /// Each task's scores and maps, without adapters and with tags as positions.
    letters: [[Vec<f32>; 2]; 2],
    /// With the adapters, and tags as positions.
    scores: Vec<f32>,
    maps: Vec<f32>,
}

/// For one picture in tiles, with tags as numbers.
#[derive(serde::Deserialize)]
struct Tiled {
    grid: [usize; 2],
    log_likelihoods: Vec<f32>,
    maps: Vec<f32>,
}

struct Reference {
    folder: PathBuf,
    expected: Expected,
    picture: AnnotatedImage,
}

impl Reference {
    fn read(folder: PathBuf) -> Self {
        let expected: Expected = read_json(&folder.join("smolvlm-reference/expected.json"));
        let pixels = image::open(folder.join("picture.png")).unwrap().into_rgb8();
        Self { picture: AnnotatedImage::new(pixels, &expected.boxes), folder, expected }
    }

    fn tiny() -> Self {
        Self::read(fixtures())
    }

    fn model<B: Backend>(&self, tags: Tags) -> Vlm<B> {
        self.load(VlmConfig { tags, ..self.expected.model.clone() })
    }

    fn load<B: Backend>(&self, config: VlmConfig) -> Vlm<B> {
        config.load(&self.folder.join("smolvlm"), &Default::default()).unwrap()
    }

    fn record(&self, question: &str) -> Record {
        let Expected { objects, choices, .. } = &self.expected;
        Record::from_text(objects.clone(), question, &choices[0], &choices[1]).unwrap()
    }

    /// Both tasks.
    fn inputs<B: Backend>(&self, question: &str, tokens: &[f32], rows: usize) -> [TaskInput<B>; 2] {
        let (record, device) = (self.record(question), Default::default());
        [Task::Answer, Task::Rationale(0)].map(|task| {
            let mut input = asked(&record, task, std::slice::from_ref(&self.picture));
            let tokens = TensorData::new(tokens.to_vec(), [1, rows, tokens.len() / rows]);
            input.image_inputs.insert(IMAGE_TOKENS.into(), Tensor::from_data(tokens, &device));
            input
        })
    }

    /// Returns the number of the image's tokens.
    fn check_inference<B: Backend>(&self) -> usize {
        let Expected {
            question,
            image,
            log_likelihoods,
            greedy,
            beams,
            letters,
            most_tokens,
            model: config,
            ..
        } = &self.expected;
        let tower = tower::<B>(&self.folder.join("smolvlm"), config);
        let (tokens, rows) =
            (tower.encode(std::slice::from_ref(&self.picture)).remove(0), tower.dims()[0]);
        assert_within("image tokens, of the largest", gap(&tokens, image) / largest(image), 1e-3);

        let stored = Vec::from_iter(tokens.iter().map(|&value| f16::from_f32(value).to_f32()));

        for (tags, expected) in log_likelihoods {
            let model = self.model::<B>(*tags);
            let found = |tokens| {
                self.inputs(question, tokens, rows)
                    .map(|input| model.log_likelihoods(&input))
                    .concat()
                    .concat()
            };
            let expected = expected.concat();
            assert_within(&format!("{tags:?}"), gap(&found(&tokens), &expected), 1e-3);
            assert_within("  through a store's f16", gap(&found(&stored), &expected), 1e-2);
        }
        for (beams, texts) in [(1, greedy), (beams.0, &beams.1)] {
            let model = self.load::<B>(VlmConfig { tags: Tags::Names, beams, ..config.clone() });
            for [question, text] in texts {
                let [input, _] = self.inputs(question, &tokens, rows);
                assert_eq!(
                    model.generate(&input, *most_tokens).unwrap(),
                    [text.as_str()],
                    "{question}"
                );
            }
            println!("{} texts with {beams} beams are the same", texts.len());
        }
        let (tags, scoring) = (Tags::Positions, Scoring::Letters);
        let model = self.load::<B>(VlmConfig { tags, scoring, ..config.clone() });
        for (input, [scores, maps]) in self.inputs(question, &tokens, rows).iter().zip(letters) {
            let found = model.forward(input);
            assert_within("letters' scores", gap(&values(found.scores), scores), 1e-4);
            assert_within("letters' maps", gap(&values(found.maps.unwrap()), maps), 1e-3);
        }
        rows
    }

    /// Two pictures with different numbers of tiles share a batch.
    fn check_tiles<B: Backend>(&self) {
        let (tiles, expected): (usize, [Tiled; 2]) =
            read_json(&self.folder.join("smolvlm-reference/tiles.json"));
        let whole = &self.picture.pixels;
        let strip = image::imageops::crop_imm(whole, 0, 0, whole.height() / 3, whole.height());
        let pictures = [whole.clone(), strip.to_image()].map(|own| AnnotatedImage::new(own, &[]));
        let seen = Seen::new::<B>(
            &self.folder.join("smolvlm"),
            &VlmConfig { tiles, ..Default::default() },
            &pictures,
        );
        assert_eq!(seen.grids, expected.each_ref().map(|own| own.grid));
        assert!(seen.rows[0].len() > seen.rows[1].len());
        let record = self.record(&self.expected.question);
        let input = seen.added_to(asked::<B>(
            &record,
            Task::Answer,
            &[self.picture.clone(), self.picture.clone()],
        ));

        let model = self.model::<B>(Tags::Marks);
        let both = |part: fn(&Tiled) -> &[f32]| expected.each_ref().map(part).concat();
        let found = model.log_likelihoods(&input).concat();
        assert_within("in tiles", gap(&found, &both(|own| &own.log_likelihoods)), 1e-3);
        let maps = values(model.forward(&input).maps.unwrap());
        assert_within("  their maps", gap(&maps, &both(|own| &own.maps)), 1e-3);
    }

    fn check<B: AutodiffBackend>(&self, tolerance: f32) {
        let rows = self.check_inference::<B::InnerBackend>();
        self.check_tiles::<B::InnerBackend>();
        let folder = self.folder.join("smolvlm-reference");
        let model = with_trained(self.model::<B>(Tags::Positions), &folder);
        let inputs = self.inputs::<B>(&self.expected.question, &self.expected.image, rows);
        let predictions = inputs.each_ref().map(|input| model.forward(input));
        let scores = Tensor::cat(predictions.iter().map(|own| own.scores.clone()).collect(), 0);
        let maps = Tensor::cat(predictions.map(|own| own.maps.unwrap()).into(), 0);
        assert_within("scores", gap(&values(scores.clone()), &self.expected.scores), tolerance);
        assert_within("maps", gap(&values(maps.clone()), &self.expected.maps), tolerance);

        assert_gradients(&model, scores.sin().sum() + maps.square().sum(), &folder, tolerance);
    }

    /// From the pixels of two tiles, with adapters on the tower too. The text is that of marks.
    fn check_tower<B: AutodiffBackend>(&self, tolerance: f32) {
        let folder = self.folder.join("smolvlm-reference/tower");
        let (tower_rank, expected): (usize, Vec<f32>) = read_json(&folder.join("expected.json"));
        let config = VlmConfig { tower_rank, tiles: 2, ..self.expected.model.clone() };
        let (picture, record) =
            (std::slice::from_ref(&self.picture), self.record(&self.expected.question));
        let seen = Seen::new::<B>(&self.folder.join("smolvlm"), &config, picture);
        let model =
            with_trained(self.load::<B>(VlmConfig { tags: Tags::Marks, ..config }), &folder);

        let found =
            model.valid().log_likelihoods(&seen.added_to(asked(&record, Task::Answer, picture)));
        assert_within("with a trained tower", gap(&found.concat(), &expected), 1e-3);
        let scores = model.forward(&seen.added_to(asked(&record, Task::Answer, picture))).scores;
        assert_gradients(&model, scores.sin().sum(), &folder, tolerance);
    }
}

#[test]
fn a_tiny_random_smolvlm_matches() {
    // In training, the CPU multiplies in 16-bit integers.
    Reference::tiny().check::<Autodiff<Flex>>(2e-3);
    Reference::tiny().check_tower::<Autodiff<Flex>>(2e-3);
}

#[test]
fn its_plain_form_matches() {
    fused_ops::plain(|| Reference::tiny().check::<Autodiff<Flex>>(1e-4));
    fused_ops::plain(|| Reference::tiny().check_tower::<Autodiff<Flex>>(1e-4));
}

#[test]
#[cfg(feature = "wgpu")]
fn wgpu_tiny_random_smolvlm_matches() {
    type Wgpu = burn_cubecl::CubeBackend<cubecl::wgpu::WgpuRuntime, f32, i32, u32>;
    Reference::tiny().check::<Autodiff<Wgpu>>(1e-4);
}

#[test]
fn typed_special_tokens_are_text() {
    let (mut reference, mut lengths) = (Reference::tiny(), Vec::new());
    let model = reference.model::<Flex>(Tags::Names);
    for typed in ["<image>", "<imago>", "\u{e000}", "\u{e002}"] {
        reference.expected.choices[0][0] = format!("a{typed}");
        let [input, _] = reference.inputs(typed, &reference.expected.image, 9);
        lengths.push(model.log_likelihoods(&input)[0].len());
    }
    assert!(lengths[0] > 5 && lengths[0] == lengths[1] && lengths[2] == lengths[3], "{lengths:?}");
}

#[test]
#[ignore = "needs ENCODER_REFERENCE, a folder from `smolvlm_reference.py --pretrained`"]
fn pretrained_smolvlm_matches() {
    Reference::read(std::env::var_os("ENCODER_REFERENCE").unwrap().into())
        .check::<Autodiff<Flex>>(1e-2);
}

#[test]
#[ignore = "needs ENCODER_REFERENCE, a folder from `smolvlm_reference.py --pretrained`"]
fn pretrained_tower_matches() {
    Reference::read(std::env::var_os("ENCODER_REFERENCE").unwrap().into())
        .check_tower::<Autodiff<Flex>>(1e-2);
}

/// Only real weights have the few tokens with huge states, on which rounding does harm.
#[test]
#[ignore = "needs ENCODER_REFERENCE, a folder from `smolvlm_reference.py --pretrained`"]
fn pretrained_gradients_in_tiles_survive_rounding() {
    let reference = Reference::read(std::env::var_os("ENCODER_REFERENCE").unwrap().into());
    let Reference { folder, expected, picture } = &reference;
    let config = VlmConfig { tiles: 2, tags: Tags::Marks, ..expected.model.clone() };
    let (picture, record) = (std::slice::from_ref(picture), reference.record(&expected.question));
    let seen = Seen::new::<Flex>(&folder.join("smolvlm"), &config, picture);
    let model = reference.load::<Autodiff<Flex>>(config);
    let model = with_trained(model, &folder.join("smolvlm-reference"));
    let found = || {
        let scores = model.forward(&seen.added_to(asked(&record, Task::Answer, picture))).scores;
        gradients(&model, scores.sin().sum())
    };
    let (rounded, exact) = (found(), fused_ops::plain(found));
    let gaps = exact.iter().map(|(id, exact)| gap(&rounded[id], exact) / largest(exact));
    assert_within("gradients in tiles", gaps.max_by(f32::total_cmp).unwrap(), 1e-2);
}

#[test]
fn a_hidden_object_is_covered_in_the_image() {
    let reference = Reference::tiny();
    let model = reference.model::<Flex>(Tags::Names);
    let [input, _] = reference.inputs::<Flex>("Why?", &reference.expected.image, 9);
    let mut hidden = input.without_objects(&[Some(2)]);
    let scores = |input: &TaskInput<Flex>| values(model.forward(input).scores);
    assert!(gap(&scores(&hidden), &scores(&input)) > 1e-3);
    hidden.objects.hidden = vec![None];
    assert!(gap(&scores(&hidden), &scores(&input)) < 1e-6);
}

#[test]
fn per_token_scores_are_the_likelihoods_over_the_choices_mean_length() {
    let reference = Reference::tiny();
    let [input, _] = reference.inputs::<Flex>("Why?", &reference.expected.image, 9);
    let model = |scoring| reference.load(VlmConfig { scoring, ..Default::default() });
    let [sums, per_token] =
        [Scoring::Likelihood, Scoring::PerToken].map(|own| model(own).forward(&input).scores);
    let replies = model(Scoring::Likelihood).log_likelihoods(&input);
    let length =
        replies.iter().map(|reply| reply.len() - 1).sum::<usize>() as f32 / replies.len() as f32;
    assert_within("scores", gap(&values(per_token), &values(sums / length)), 1e-6);
}

#[test]
fn letters_teach_the_same_writing_as_likelihoods() {
    let reference = Reference::tiny();
    let [_, input] = reference.inputs::<Autodiff<Flex>>("Why?", &reference.expected.image, 9);
    let [likelihood, letters] = [Scoring::Likelihood, Scoring::Letters].map(|scoring| {
        let model = reference.load(VlmConfig { scoring, ..Default::default() });
        values(model.forward(&input).writing_losses.unwrap())
    });
    assert_within("losses", gap(&letters, &likelihood), 1e-3);
}

#[test]
fn the_measured_head_is_the_one_that_is_most_on_the_tagged_boxes() {
    let mut reference = Reference::tiny();
    reference.expected.choices[0] = ["[0] is", "a [1]", "it is [2]"].map(String::from).into();
    let [input, other] = reference.inputs::<Flex>("Why?", &reference.expected.image, 9);
    let model = reference.load::<Flex>(VlmConfig { heads: 1, ..Default::default() });
    let maps = model.clone().with_every_head().forward(&input).maps.unwrap();
    let shares = (0..3).map(|choice| {
        let boxes = maps.clone().narrow(1, choice, 1).narrow(3, 1, 3);
        boxes.clone().narrow(3, choice, 1) / boxes.sum_dim(3)
    });
    let best: i64 = shares.reduce(Tensor::add).unwrap().argmax(2).into_scalar().elem();
    let expected = [model.every_head()[best as usize]];

    // They travel with the weights, whatever the first input after that.
    let record = model.calibrate(&mut std::iter::once(input)).into_record();
    let loaded =
        reference.load::<Flex>(VlmConfig { heads: 1, ..Default::default() }).load_record(record);
    assert_eq!(loaded.heads(&other), expected);
}

#[test]
fn the_tower_sees_the_marks_only_if_it_is_asked_to() {
    let Reference { folder, picture, .. } = Reference::tiny();
    let tokens = |has_marks, picture: &AnnotatedImage| {
        let config = VlmConfig {
            tiles: 2,
            tags: if has_marks { Tags::Marks } else { Tags::Names },
            ..Default::default()
        };
        tower::<Flex>(&folder.join("smolvlm"), &config).encode(std::slice::from_ref(picture))
    };
    let drawn = AnnotatedImage::new(with_marks(&picture), &[]);
    assert!(tokens(true, &picture) == tokens(false, &drawn));
    assert!(tokens(true, &picture) != tokens(false, &picture));
}

#[test]
fn a_tag_keeps_its_number_when_another_object_is_hidden() {
    let reference = Reference::tiny();
    let model = reference.model::<Flex>(Tags::Marks);
    let found = |question| {
        let [input, _] = reference.inputs::<Flex>(question, &reference.expected.image, 9);
        model.log_likelihoods(&input.without_objects(&[Some(1)]))
    };
    assert_eq!(found("Is [2] near [0]?"), found("Is person 2 near person 0?"));
}

/// A layer that gives no map runs as one operation, and any other step by step.
#[test]
fn no_score_depends_on_which_layers_give_the_maps() {
    let reference = Reference::tiny();
    let [input, _] = reference.inputs::<Flex>("Why?", &reference.expected.image, 9);
    let [first, last] = [0, 1].map(|layer| {
        let model = reference.load(VlmConfig { maps: vec![[layer, 0]], ..Default::default() });
        values(model.forward(&input).scores)
    });
    assert_within("scores", gap(&first, &last), 1e-6);
}
