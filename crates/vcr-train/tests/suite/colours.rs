//! A plain dataset without objects or rationales, whose pictures have one colour each.

use image::{Rgb, RgbImage};
use serde_json::{Value, json};

use crate::photographs::with_models;
use crate::support::{Sandbox, numbers};

pub const SMOLVLM: &str = "--preset smolvlm --model models/smolvlm";
pub const DETR: &str = "--detector models/detr --threshold 0.1";
const COLOURS: [(&str, [u8; 3]); 4] = [
    ("red", [200, 0, 0]),
    ("green", [0, 200, 0]),
    ("blue", [0, 0, 200]),
    ("yellow", [200, 200, 0]),
];

impl Sandbox {
    /// Holds the tiny networks in `models`, and so many train, val and test questions in `data`.
    pub fn colours(sizes: [usize; 3]) -> Self {
        let (sandbox, mut drawn) = (with_models(Self::empty()), 0..);
        std::fs::create_dir_all(sandbox.path("data/images")).unwrap();
        for (split, size) in ["train", "val", "test"].into_iter().zip(sizes) {
            let line = |(place, number): (usize, usize)| {
                let image = format!("images/{split}{place}.png");
                let mut pixels = RgbImage::from_pixel(48, 48, Rgb(COLOURS[number % 4].1));
                pixels.put_pixel(number as u32 % 48, number as u32 / 48, Rgb([255; 3]));
                pixels.save(sandbox.path("data").join(&image)).unwrap();
                let record = json!({
                    "id": format!("{split}{place}"), "image": image, "question": "What is it?",
                    "answers": COLOURS.map(|colour| colour.0), "answer": number % 4,
                });
                format!("{record}\n")
            };
            if size > 0 {
                let lines = (0..size).zip(&mut drawn).map(line);
                sandbox.write(&format!("data/{split}.jsonl"), lines.collect::<String>());
            }
        }
        sandbox
    }

    /// The JSON values of a file's lines.
    pub fn lines(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The probabilities that `ask` gives these answers. They may have spaces, unlike `options`.
    pub fn ask(&self, options: &str, answers: &[&str]) -> Vec<f64> {
        let mut command = self.command(&format!("ask {options} --json"));
        if !options.contains("--image") {
            command.args(["--image", "models/picture.png"]);
        }
        command.args(["--question", "What is it?", "--box", "cup:0,0,9,9"]);
        command.args(answers.iter().map(|answer| format!("--answer={answer}")));
        numbers(&crate::support::json_of(&mut command)["answers"]["probabilities"])
    }

    /// Copies one of the tiny networks to `name`, with other values for some keys of one file.
    pub fn edited_model(&self, model: &str, name: &str, file: &str, keys: Value) {
        self.copy_in(&self.path(&format!("models/{model}")), name);
        let file = format!("{name}/{file}");
        if !self.path(&file).exists() {
            self.write(&file, "{}");
        }
        self.edit_json(&file, |all| {
            all.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone())
        });
    }
}
