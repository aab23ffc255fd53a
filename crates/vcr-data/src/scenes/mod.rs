//! Generated scenes in VCR's format, for runs without the dataset.
//!
//! A scene has five to twelve objects, each with a shape, a colour and a texture. A question picks
//! one *evidence* object. Its answer states a second attribute of that object and its rationale
//! the third, while the wrong choices state other objects' attributes.

mod drawing;
mod level;
mod questions;
mod scene;

use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rayon::prelude::*;
use serde_json::json;

use crate::files::{Fingerprint, write_atomically};
use crate::{AnnotatedImage, Error, Problem, Record, Result, SPLITS};
pub use level::Level;
use scene::{CLASS_NAME, HEIGHT, Scene, WIDTH};

const QUESTIONS_PER_SCENE: usize = 3;

/// The size and seed of a generated dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scenes {
    /// Questions in the training split.
    pub train: usize,
    /// Questions in the validation split.
    pub val: usize,
    /// Questions in the test split, which keeps its labels.
    pub test: usize,
    /// The same seed gives the same files.
    pub seed: u64,
    /// How hard they are.
    pub level: Level,
}

impl Default for Scenes {
    fn default() -> Self {
        Self::new(6000, 600, 1200, 0)
    }
}

impl Scenes {
    /// Questions per split, and the seed.
    pub fn new(train: usize, val: usize, test: usize, seed: u64) -> Self {
        Self { train, val, test, seed, level: Level::Easy }
    }

    /// The same at another level than the easy one.
    pub fn with_level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// Whether a record is one that [`write`](Self::write) makes. Real data may name its evidence too.
    pub fn has_made(record: &Record) -> bool {
        !record.evidence.is_empty() && record.objects.iter().all(|name| name == CLASS_NAME)
    }

    /// Whether an image has the size of a scene, and only its kind of object.
    pub fn could_have_drawn(image: &AnnotatedImage, names: &[String]) -> bool {
        image.pixels.dimensions() == (WIDTH, HEIGHT) && names.iter().all(|name| name == CLASS_NAME)
    }

    /// Writes a dataset into a new or empty folder, telling `done` of each few questions.
    pub fn write(&self, folder: &Path, done: impl Fn(usize) + Sync) -> Result<()> {
        if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(Problem::new(folder, "is not empty; name a new folder").into());
        }
        for (split, questions) in SPLITS.into_iter().zip([self.train, self.val, self.test]) {
            let images = folder.join("vcr1images").join(split);
            std::fs::create_dir_all(&images).map_err(Error::io(&images))?;
            let lines = (0..questions.div_ceil(QUESTIONS_PER_SCENE))
                .into_par_iter()
                .map(|scene| {
                    let count = QUESTIONS_PER_SCENE.min(questions - scene * QUESTIONS_PER_SCENE);
                    self.write_scene(&images, split, scene, count).inspect(|_| done(count))
                })
                .collect::<Result<Vec<_>>>()?;
            write_atomically(&folder.join(format!("{split}.jsonl")), |file| {
                lines.iter().try_for_each(|lines| file.write_all(lines.as_bytes()))
            })?;
        }
        Ok(())
    }

    /// Writes one image and its metadata, and returns its records' lines.
    fn write_scene(
        &self,
        images: &Path,
        split: &str,
        number: usize,
        questions: usize,
    ) -> Result<String> {
        let seed = Fingerprint::default()
            .add_number(self.seed)
            .add(split)
            .add_number(number as u64)
            .number();
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let difficulty = self.level.difficulty();
        let scene = Scene::random(&difficulty, &mut rng);
        let names = vec![CLASS_NAME; scene.objects.len()];

        let (image_name, metadata_name) = (format!("{number:06}.jpg"), format!("{number:06}.json"));
        let save = |name: &str, bytes: &[u8]| {
            let path = images.join(name);
            std::fs::write(&path, bytes).map_err(Error::io(&path))
        };
        let mut jpeg = Vec::new();
        (drawing::draw(&scene).write_with_encoder(JpegEncoder::new_with_quality(&mut jpeg, 90)))
            .expect("a small RGB image can be encoded in memory");
        save(&image_name, &jpeg)?;
        let boxes = scene.objects.iter().map(|object| [&object.corners()[..], &[1.0]].concat());
        let outlines = scene.objects.iter().map(|object| {
            [object.outline().iter().map(|p| p.map(|v| v.round() as u32)).collect::<Vec<_>>()]
        });
        let metadata = json!({
            "width": WIDTH,
            "height": HEIGHT,
            "names": names,
            "boxes": boxes.collect::<Vec<_>>(),
            "segms": outlines.collect::<Vec<_>>(),
            "attributes": scene.objects.iter().map(|object| object.attribute_names()).collect::<Vec<_>>(),
        });
        save(&metadata_name, metadata.to_string().as_bytes())?;

        let lines = (0..questions).map(|index| {
            let asked = questions::ask(&scene, &difficulty, split == "train", &mut rng);
            let mut record = json!({
                "annot_id": format!("{split}-{}", number * QUESTIONS_PER_SCENE + index),
                "img_id": format!("{split}-{number}"),
                "img_fn": format!("{split}/{image_name}"),
                "metadata_fn": format!("{split}/{metadata_name}"),
                "objects": names,
                "question": asked.question,
                "answer_choices": asked.answers.sentences,
                "answer_label": asked.answers.label,
                "rationale_choices": asked.rationales.sentences,
                "rationale_label": asked.rationales.label,
                "evidence_object": asked.evidence,
            });
            if self.level != Level::Easy {
                record["reference"] = asked.reference.into();
            }
            format!("{record}\n")
        });
        Ok(lines.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Sentence, Split, Token};

    #[test]
    fn only_the_correct_choices_describe_the_evidence() {
        let folder = tempfile::tempdir().unwrap();
        Scenes::new(300, 1, 1, 0).write(folder.path(), |_| ()).unwrap();
        let split = Split::read(folder.path(), "train").unwrap();
        let mut tagged = 0;
        for record in split.records() {
            let metadata = std::fs::read(split.image_file(&record.metadata_fn)).unwrap();
            let metadata: serde_json::Value = serde_json::from_slice(&metadata).unwrap();
            let objects: Vec<[String; 3]> =
                serde_json::from_value(metadata["attributes"].clone()).unwrap();
            let described = |sentence: &Sentence| -> Vec<usize> {
                let mentions = |value: &String| sentence.tokens().any(|t| t == Token::Word(value));
                (0..objects.len()).filter(|&object| objects[object].iter().any(mentions)).collect()
            };
            let (evidence, labels) = (record.evidence[0], record.labels.unwrap());
            match &Vec::from_iter(record.question.tagged())[..] {
                [] => assert_eq!(described(&record.question), [evidence]),
                tag => tagged += usize::from(tag == [evidence as u32]),
            }
            for (choices, label) in [
                (&record.answer_choices, labels.answer),
                (&record.rationale_choices, labels.rationale),
            ] {
                for (index, objects) in choices.iter().map(described).enumerate() {
                    assert!(!objects.is_empty() && objects.contains(&evidence) == (index == label));
                }
            }
        }
        assert!((150..210).contains(&tagged), "{tagged} of 300 questions are tagged");
    }

    #[test]
    fn the_easy_level_writes_the_released_records() {
        let folder = tempfile::tempdir().unwrap();
        Scenes::new(6, 6, 3, 0).write(folder.path(), |_| ()).unwrap();
        let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../data/scenes-tiny");
        for split in SPLITS {
            let [ours, theirs] =
                [folder.path(), &released].map(|data| Split::read(data, split).unwrap());
            assert_eq!(ours.records(), theirs.records());
        }
    }

    #[test]
    fn a_relation_names_the_evidence_and_no_other_object() {
        let folder = tempfile::tempdir().unwrap();
        Scenes::new(300, 1, 1, 0).with_level(Level::Hard).write(folder.path(), |_| ()).unwrap();
        let split = Split::read(folder.path(), "train").unwrap();
        let mut relations = std::collections::HashSet::new();
        for record in split.records() {
            let (text, evidence) = (record.question.to_string(), record.evidence[0]);
            let Some(anchor) = record.question.tagged().next().filter(|_| text.contains(" one "))
            else {
                continue;
            };
            let metadata = std::fs::read(split.image_file(&record.metadata_fn)).unwrap();
            let metadata: serde_json::Value = serde_json::from_slice(&metadata).unwrap();
            let cell = |object: usize| {
                [0, 1].map(|axis| metadata["boxes"][object][axis].as_f64().unwrap() as i32 / 80)
            };
            let (anchor, relation) = (anchor as usize, text.split(" one ").nth(1).unwrap());
            let relation = relation.split(" [").next().unwrap();
            let ([x, y], looks) = (cell(anchor), &metadata["attributes"]);
            let fits = |&object: &usize| match relation {
                "left of" => cell(object) == [x - 1, y],
                "right of" => cell(object) == [x + 1, y],
                "above" => cell(object) == [x, y - 1],
                "below" => cell(object) == [x, y + 1],
                _ => {
                    let shared = scene::ATTRIBUTES.iter().position(|name| relation.contains(name));
                    object != anchor
                        && looks[object][shared.unwrap()] == looks[anchor][shared.unwrap()]
                }
            };
            assert_eq!(
                Vec::from_iter((0..record.objects.len()).filter(fits)),
                [evidence],
                "{text}"
            );
            relations.insert(relation.to_owned());
        }
        assert_eq!(relations.len(), 7);
    }

    #[test]
    fn the_shortcut_holds_in_training_alone() {
        let folder = tempfile::tempdir().unwrap();
        Scenes::new(300, 900, 900, 0).with_level(Level::Hard).write(folder.path(), |_| ()).unwrap();
        let [train, val, test] = SPLITS.map(|name| {
            let split = Split::read(folder.path(), name).unwrap();
            let marks = split.records().iter().filter_map(|record| {
                let is_marked =
                    |choice: &Sentence| choice.to_string().contains(questions::SHORTCUT);
                Some(record.answer_choices.iter().position(is_marked)? == record.labels?.answer)
            });
            let marks: Vec<_> = marks.collect();
            marks.iter().filter(|&&is_right| is_right).count() as f64 / marks.len() as f64
        });
        assert!(
            train == 1.0 && [val, test].iter().all(|share| (0.12..0.38).contains(share)),
            "{val} {test}"
        );
    }
}
