//! Questions of random words, as long as VCR's.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use image::codecs::jpeg::JpegEncoder;
use image::{Rgb, RgbImage};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::{WORDS, word};

/// The median, the 99th percentile and the most in 800 real questions.
type Spread = [f64; 3];
const OBJECTS: Spread = [6.0, 29.0, 45.0];
const QUESTION: Spread = [7.0, 13.0, 16.0];
const ANSWER: Spread = [8.0, 19.0, 54.0];
const RATIONALE: Spread = [15.0, 45.0, 70.0];
const QUESTIONS_PER_IMAGE: f64 = 212_923.0 / 80_418.0;
const TAG_SHARE: f64 = 0.12;

#[derive(Clone, Copy, PartialEq)]
pub enum Lengths {
    /// Log-normal, through the real median and 99th percentile.
    Real,
    /// Past every limit of the presets, so that they decide.
    Longest,
    /// The real ones, but each choice is one word.
    OneWordChoices,
}

#[derive(Clone, Copy)]
pub struct Dataset {
    pub questions: usize,
    pub lengths: Lengths,
    /// Width and height.
    pub picture: [u32; 2],
}

impl Dataset {
    /// Of real lengths, on pictures that cost nothing.
    pub fn of(questions: usize) -> Self {
        Self { questions, lengths: Lengths::Real, picture: [32, 32] }
    }

    /// A smaller dataset is the start of a larger one.
    pub fn write(self, folder: &Path, split: &str) -> Result<()> {
        let images = folder.join("vcr1images");
        fs::create_dir_all(images.join(split))?;
        let mut lines = BufWriter::new(File::create(folder.join(format!("{split}.jsonl")))?);
        // Training refuses a val split that repeats its questions.
        let seed = u64::from(split != "train");
        let mut draw = Draw { random: ChaCha8Rng::seed_from_u64(seed), lengths: self.lengths };
        let (jpeg, mut objects, mut written) = (self.jpeg()?, 0, 0);
        for question in 0..self.questions {
            let image = (question as f64 / QUESTIONS_PER_IMAGE) as usize;
            let [img_fn, metadata_fn] = ["jpg", "json"].map(|end| format!("{split}/{image}.{end}"));
            if image == written {
                (objects, written) = (draw.length(OBJECTS), written + 1);
                let metadata = draw.metadata(objects, self.picture);
                fs::write(images.join(&img_fn), &jpeg)?;
                fs::write(images.join(&metadata_fn), metadata.to_string())?;
            }
            let record = json!({
                "annot_id": format!("{split}-{question}"),
                "img_fn": img_fn,
                "metadata_fn": metadata_fn,
                "objects": vec!["person"; objects],
                "question": draw.sentence(QUESTION, objects),
                "answer_choices": ([ANSWER; 4].map(|spread| draw.sentence(spread, objects))),
                "rationale_choices": ([RATIONALE; 4].map(|spread| draw.sentence(spread, objects))),
                "answer_label": draw.random.random_range(0..4),
                "rationale_label": draw.random.random_range(0..4),
            });
            writeln!(lines, "{record}")?;
        }
        Ok(lines.flush()?)
    }

    fn jpeg(self) -> Result<Vec<u8>> {
        let wave = |at: u32, period: f32| (127.0 + 120.0 * (at as f32 / period).sin()) as u8;
        let pixels = RgbImage::from_fn(self.picture[0], self.picture[1], |x, y| {
            Rgb([wave(x, 23.0), wave(y, 9.0), wave(x + y, 57.0)])
        });
        let mut jpeg = Vec::new();
        JpegEncoder::new_with_quality(&mut jpeg, 85).encode_image(&pixels)?;
        Ok(jpeg)
    }
}

struct Draw {
    random: ChaCha8Rng,
    lengths: Lengths,
}

impl Draw {
    fn length(&mut self, [median, rare, most]: Spread) -> usize {
        const RARE_DEVIATIONS: f64 = 2.326;
        if self.lengths == Lengths::Longest {
            return 120;
        }
        let normal = (0..12).map(|_| self.random.random::<f64>()).sum::<f64>() - 6.0;
        (median * (rare / median).powf(normal / RARE_DEVIATIONS)).round().clamp(1.0, most) as usize
    }

    fn sentence(&mut self, spread: Spread, objects: usize) -> Vec<Value> {
        let is_one_word = self.lengths == Lengths::OneWordChoices && spread != QUESTION;
        (0..if is_one_word { 1 } else { self.length(spread) })
            .map(|_| match self.random.random_bool(TAG_SHARE) {
                true => json!([self.random.random_range(0..objects)]),
                // Zipf's law.
                false => word((WORDS as f64).powf(self.random.random()) as usize - 1).into(),
            })
            .collect()
    }

    fn metadata(&mut self, objects: usize, [width, height]: [u32; 2]) -> Value {
        let mut span = |side: u32| {
            let start = self.random.random_range(0..side / 2);
            (start, start + self.random.random_range(side / 8..side / 2))
        };
        let boxes: Vec<_> = (0..objects)
            .map(|_| (span(width), span(height)))
            .map(|((x1, x2), (y1, y2))| [x1, y1, x2, y2, 1])
            .collect();
        json!({"width": width, "height": height, "boxes": boxes, "names": vec!["person"; objects]})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_have_the_real_median_and_tail() {
        let mut draw = Draw { random: ChaCha8Rng::seed_from_u64(1), lengths: Lengths::Real };
        for spread @ [median, rare, _] in [OBJECTS, QUESTION, ANSWER, RATIONALE] {
            let mut lengths: Vec<_> = (0..20_000).map(|_| draw.length(spread) as f64).collect();
            lengths.sort_by(f64::total_cmp);
            assert_eq!(lengths[10_000], median);
            assert!((lengths[19_800] / rare - 1.0).abs() < 0.08, "{}", lengths[19_800]);
        }
    }
}
