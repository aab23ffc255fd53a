//! SmolVLM against `transformers` and PEFT, whose results `xtask/peers/smolvlm_reference.py` wrote.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::backend::Autodiff;
use burn::module::{ModuleVisitor, Param, ParamId};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use burn_flex::Flex;
use burn_store::{ModuleSnapshot, SafetensorsStore};
use vcr_data::batch::{Objects, Padding, TaskInput, TextEncoding, Units, region_entry};
use vcr_data::store::f16;
use vcr_data::{AnnotatedImage, Record, Task, Vocabulary};
use vcr_models::Backbone;
use vcr_models::encoders::{ImageEncoder, ImageTokenizer, with_marks};
use vcr_models::smolvlm::{IMAGE_TOKENS, Scoring, Smolvlm, SmolvlmConfig, Tags};

#[derive(serde::Deserialize)]
struct Expected {
    objects: Vec<String>,
    boxes: Vec<[f32; 4]>,
    question: String,
    choices: [Vec<String>; 2],
    model: SmolvlmConfig,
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
        let expected = std::fs::read(folder.join("smolvlm-reference/expected.json")).unwrap();
        let expected: Expected = serde_json::from_slice(&expected).unwrap();
        let pixels = image::open(folder.join("picture.png")).unwrap().into_rgb8();
        Self { picture: AnnotatedImage::new(pixels, &expected.boxes), folder, expected }
    }

    fn tiny() -> Self {
        Self::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/encoders"))
    }

    fn model<B: Backend>(&self, tags: Tags) -> Smolvlm<B> {
        self.load(SmolvlmConfig { tags, ..self.expected.model.clone() })
    }

    fn load<B: Backend>(&self, config: SmolvlmConfig) -> Smolvlm<B> {
        config.load(&self.folder.join("smolvlm"), &Default::default()).unwrap()
    }

    fn tensors(&self, name: &str) -> BTreeMap<String, Vec<f32>> {
        let bytes = std::fs::read(self.folder.join("smolvlm-reference").join(name)).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        let values =
            |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect();
        tensors.into_iter().map(|(name, view)| (name, values(view.data()))).collect()
    }

    /// Both tasks. Their sizes are rounded, so that there is filler.
    fn inputs<B: Backend>(&self, question: &str, tokens: &[f32], rows: usize) -> [TaskInput<B>; 2] {
        let (Expected { objects, choices, .. }, device) = (&self.expected, Default::default());
        let record =
            Record::from_text(objects.clone(), question, &choices[0], &choices[1]).unwrap();
        let text = TextEncoding::new(Vocabulary::default(), Units::Spans, 512).with_text(true);
        let regions = self.picture.regions.len();
        let entry = region_entry(&self.picture, &vec![0.0; regions]);
        [Task::Answer, Task::Rationale(0)].map(|task| {
            let candidates =
                record.phrasings(task).iter().map(|own| text.encode(own, regions)).collect();
            let objects =
                Objects::new(&[&entry], 1, Padding::Buckets, burn::tensor::DType::F32, &device);
            let mut input = TaskInput::new(objects, candidates, Padding::Buckets);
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
        let tower =
            ImageTokenizer::<B>::load(&self.folder.join("smolvlm"), &Default::default()).unwrap();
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
            let model =
                self.load::<B>(SmolvlmConfig { tags: Tags::Names, beams, ..config.clone() });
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
        let model = self.load::<B>(SmolvlmConfig { tags, scoring, ..config.clone() });
        for (input, [scores, maps]) in self.inputs(question, &tokens, rows).iter().zip(letters) {
            let found = model.forward(input);
            assert_within("letters' scores", gap(&values(found.scores), scores), 1e-4);
            assert_within("letters' maps", gap(&values(found.maps.unwrap()), maps), 1e-3);
        }
        rows
    }

    /// Two pictures with different numbers of tiles share a batch.
    fn check_tiles<B: Backend>(&self) {
        let file = std::fs::read(self.folder.join("smolvlm-reference/tiles.json")).unwrap();
        let (tiles, expected): (usize, [Tiled; 2]) = serde_json::from_slice(&file).unwrap();
        let (whole, device) = (&self.picture.pixels, Default::default());
        let strip = image::imageops::crop_imm(whole, 0, 0, whole.height() / 3, whole.height());
        let pictures = [whole.clone(), strip.to_image()].map(|own| AnnotatedImage::new(own, &[]));
        let tower = ImageTokenizer::<B>::load(&self.folder.join("smolvlm"), &device).unwrap();
        let tower = tower.with_tiles(tiles);
        let grids = pictures.each_ref().map(|own| tower.tiling().unwrap().grid(own));
        assert_eq!(grids, expected.each_ref().map(|own| own.grid));

        let (mut tokens, [rows, width]) = (tower.encode(&pictures), tower.dims());
        assert!(tokens[0].len() > tokens[1].len());
        tokens.iter_mut().for_each(|own| own.resize(rows * width, 0.0));
        let [one, _] = self.inputs::<B>(&self.expected.question, &tokens[0], rows);
        let candidates = [&one.candidates[..], &one.candidates].concat();
        let mut input = TaskInput::new(one.objects.repeated(2), candidates, one.padding);
        let tokens = Tensor::from_data(TensorData::new(tokens.concat(), [2, rows, width]), &device);
        input.image_inputs.insert(IMAGE_TOKENS.into(), tokens);
        input.image_grids.insert(IMAGE_TOKENS.into(), grids.into());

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
        let mut model = self.model::<B>(Tags::Positions);
        let adapters = self.folder.join("smolvlm-reference/adapters.safetensors");
        model.load_from(&mut SafetensorsStore::from_file(adapters)).unwrap();
        let exported =
            model.to_peft().1.into_iter().map(|(name, data)| (name, data.into_vec().unwrap()));
        assert!(BTreeMap::from_iter(exported) == self.tensors("peft/adapter_model.safetensors"));

        let inputs = self.inputs::<B>(&self.expected.question, &self.expected.image, rows);
        let predictions = inputs.each_ref().map(|input| model.forward(input));
        let scores = Tensor::cat(predictions.iter().map(|own| own.scores.clone()).collect(), 0);
        let maps = Tensor::cat(predictions.map(|own| own.maps.unwrap()).into(), 0);
        assert_within("scores", gap(&values(scores.clone()), &self.expected.scores), tolerance);
        assert_within("maps", gap(&values(maps.clone()), &self.expected.maps), tolerance);

        let gradients = (scores.sin().sum() + maps.square().sum()).backward();
        let mut found = Gradients::<B>(gradients, BTreeMap::new());
        model.visit(&mut found);
        let (expected, names) =
            (self.tensors("gradients.safetensors"), model.collect(None, None, true));
        assert_eq!(names.len(), expected.len());
        let gaps = names.iter().map(|tensor| {
            let expected = &expected[&tensor.full_path()];
            gap(&found.1[&tensor.tensor_id.unwrap()], expected) / largest(expected)
        });
        assert_within(
            "gradients, of each tensor's largest",
            gaps.max_by(f32::total_cmp).unwrap(),
            tolerance,
        );
    }
}

struct Gradients<B: AutodiffBackend>(B::Gradients, BTreeMap<ParamId, Vec<f32>>);

impl<B: AutodiffBackend> ModuleVisitor<B> for Gradients<B> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        self.1.insert(param.id, values(param.grad(&self.0).unwrap()));
    }
}

fn values<B: Backend, const D: usize>(tensor: Tensor<B, D>) -> Vec<f32> {
    tensor.into_data().into_vec().unwrap()
}

fn largest(values: &[f32]) -> f32 {
    values.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap()
}

fn gap(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    largest(&Vec::from_iter(found.iter().zip(expected).map(|(found, expected)| found - expected)))
}

fn assert_within(what: &str, gap: f32, tolerance: f32) {
    println!("{what}: off by {gap:.1e}");
    assert!(gap < tolerance, "{what}");
}

#[test]
fn a_tiny_random_smolvlm_matches() {
    // In training, the CPU multiplies in 16-bit integers.
    Reference::tiny().check::<Autodiff<Flex>>(2e-3);
}

#[test]
fn its_plain_form_matches() {
    fused_ops::plain(|| Reference::tiny().check::<Autodiff<Flex>>(1e-4));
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
    // That rounding adds up over 30 layers.
    Reference::read(std::env::var_os("ENCODER_REFERENCE").unwrap().into())
        .check::<Autodiff<Flex>>(2e-2);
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
    let model = |scoring| reference.load(SmolvlmConfig { scoring, ..Default::default() });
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
        let model = reference.load(SmolvlmConfig { scoring, ..Default::default() });
        values(model.forward(&input).writing_losses.unwrap())
    });
    assert_within("losses", gap(&letters, &likelihood), 1e-3);
}

#[test]
fn the_measured_head_is_the_one_that_is_most_on_the_tagged_boxes() {
    let mut reference = Reference::tiny();
    reference.expected.choices[0] = ["[0] is", "a [1]", "it is [2]"].map(String::from).into();
    let [input, other] = reference.inputs::<Flex>("Why?", &reference.expected.image, 9);
    let model = reference.load::<Flex>(SmolvlmConfig { heads: 1, ..Default::default() });
    let maps = model.clone().with_every_head().forward(&input).maps.unwrap();
    let shares = (0..3).map(|choice| {
        let boxes = maps.clone().narrow(1, choice, 1).narrow(3, 1, 3);
        boxes.clone().narrow(3, choice, 1) / boxes.sum_dim(3)
    });
    let best: i64 = shares.reduce(Tensor::add).unwrap().argmax(2).into_scalar().elem();
    let expected = [model.every_head()[best as usize]];

    // They travel with the weights, whatever the first input after that.
    let record = model.calibrate(&mut std::iter::once(input)).into_record();
    let loaded = reference
        .load::<Flex>(SmolvlmConfig { heads: 1, ..Default::default() })
        .load_record(record);
    assert_eq!(loaded.heads(&other), expected);
}

#[test]
fn the_tower_sees_the_marks_only_if_it_is_asked_to() {
    let Reference { folder, picture, .. } = Reference::tiny();
    let tokens = |has_marks, picture: &AnnotatedImage| {
        let tower = ImageTokenizer::<Flex>::load(&folder.join("smolvlm"), &Default::default());
        tower.unwrap().with_tiles(2).with_marks(has_marks).encode(std::slice::from_ref(picture))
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
        let model = reference.load(SmolvlmConfig { maps: vec![[layer, 0]], ..Default::default() });
        values(model.forward(&input).scores)
    });
    assert_within("scores", gap(&first, &last), 1e-6);
}
