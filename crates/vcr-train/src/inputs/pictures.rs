//! The pictures that a model is shown: a split's own, or others in their place.

use anyhow::{Result, ensure};
use image::imageops::{FilterType, resize};
use serde::Serialize;
use vcr_data::files::Fingerprint;
use vcr_data::{AnnotatedImage, Record, Split};

use super::CheckedSplit;

/// What a model is shown in place of each image. The boxes and the text stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Images {
    /// The picture of another question, from the other half of the split
    Swapped,
    /// Plain grey
    Blank,
}

#[derive(Clone, Debug)]
pub enum Pictures {
    Own,
    Replaced(Images),
    /// Of a question that is in no dataset.
    Given(AnnotatedImage),
}

impl CheckedSplit {
    /// One question, with its image and any outlines.
    pub fn of_question(record: Record, image: AnnotatedImage) -> Self {
        Self {
            split: Split::of_question(record),
            images: String::new(),
            pictures: Pictures::Given(image),
        }
    }

    /// The same questions about other pictures, whose features get stores of their own.
    pub fn with_images(self, images: Images) -> Result<Self> {
        let mut files = self.split.records().iter().map(|record| &record.img_fn);
        ensure!(
            images == Images::Blank || files.any(|file| *file != self.split.records()[0].img_fn),
            "{} has one image, and none to swap it with; use --images blank",
            self.split.path().display()
        );
        let digest = Fingerprint::default().add(&self.images).add(format!("{images:?}")).hex();
        Ok(Self { images: digest, pictures: Pictures::Replaced(images), ..self })
    }

    pub fn load_image(&self, index: usize, with_outlines: bool) -> Result<AnnotatedImage> {
        Ok(self.pictures.load(&self.split, index, with_outlines)?)
    }
}

impl Pictures {
    pub fn load(
        &self,
        split: &Split,
        index: usize,
        with_outlines: bool,
    ) -> vcr_data::Result<AnnotatedImage> {
        if let Self::Given(image) = self {
            return Ok(image.clone());
        }
        let (mut image, count) = (split.load_image(index)?, split.image_count());
        let (width, height) = image.pixels.dimensions();
        if with_outlines {
            image.outlines = split.load_outlines(index)?;
        }
        match self {
            Self::Own | Self::Given(_) => {}
            Self::Replaced(Images::Blank) => image.pixels.fill(128),
            Self::Replaced(Images::Swapped) => {
                let file = |index| &split.first_record_of(index).img_fn;
                let mut others = (0..count).map(|step| (index + count / 2 + step) % count);
                let other =
                    others.find(|&other| file(other) != file(index)).expect("there are two images");
                image.pixels =
                    resize(&split.load_image(other)?.pixels, width, height, FilterType::Triangle);
            }
        }
        Ok(image)
    }
}
