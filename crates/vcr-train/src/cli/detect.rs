//! The command `detect`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use burn::prelude::Backend;
use burn::tensor::backend::AutodiffBackend;
use image::imageops::FilterType;
use image::{DynamicImage, RgbImage};
use plotters::prelude::{BitMapBackend, IntoDrawingArea};
use serde_json::json;
use vcr_data::files::write_atomically;
use vcr_data::{AnnotatedImage, Detections, DetectorSettings, Split};
use vcr_models::encoders::Detection;

use super::output::{Output, check_free, check_name, unused_path};
use crate::ObjectDetector;
use crate::backend::Job;
use crate::drawing::{HEAT, draw_box, save};
use crate::inputs::Dataset;
use crate::inputs::detection::{MODEL, THRESHOLD, detector_settings};
use crate::settings::arguments::Columns;

const PICTURE_SIDE: u32 = 1080;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Detect {
    /// A JPEG, PNG or WebP
    #[arg(long, value_name = "FILE", group = "input")]
    image: Option<PathBuf>,
    /// A plain or published dataset, whose folder gets the file objects.jsonl; can be interrupted and repeated
    #[arg(long, value_name = "DATA", group = "input")]
    data: Option<PathBuf>,
    #[command(flatten)]
    columns: Columns,
    /// The image's metadata file, for `ask --boxes` [default: boxes.json, numbered if that is taken]
    #[arg(long, value_name = "FILE.json", conflicts_with = "data")]
    out: Option<PathBuf>,
    /// The image with its numbered boxes [default: boxes.png, numbered if that is taken]
    #[arg(long, value_name = "FILE.png", conflicts_with = "data")]
    picture: Option<PathBuf>,
    /// Replace those files if they exist
    #[arg(long, conflicts_with = "data")]
    overwrite: bool,
    #[command(flatten)]
    detector: DetectorChoice,
}

#[derive(clap::Args)]
pub struct DetectorChoice {
    /// A DETR's Hugging Face name or folder [default: the run's, else facebook/detr-resnet-50]
    #[arg(long, value_name = "NAME")]
    detector: Option<String>,
    /// Keep the objects whose score is above this [default: the run's, else 0.7]
    #[arg(long, value_name = "SCORE")]
    threshold: Option<f32>,
}

impl DetectorChoice {
    pub fn is_given(&self) -> bool {
        self.detector.is_some() || self.threshold.is_some()
    }

    pub fn load<B: Backend>(
        &self,
        of_run: Option<&DetectorSettings>,
        device: &B::Device,
    ) -> Result<ObjectDetector<B>> {
        let name = self.detector.as_deref().or(of_run.map(|own| &*own.model)).unwrap_or(MODEL);
        let threshold = self.threshold.or(of_run.map(|own| own.threshold)).unwrap_or(THRESHOLD);
        ObjectDetector::new(Some(&detector_settings(name, threshold)?), device)
    }
}

impl Job for Detect {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let load = || self.detector.load::<B::InnerBackend>(None, device);
        let Some(image) = &self.image else {
            let name = self.data.clone().expect("the grammar asks for one of the two");
            let data = &Dataset { name, columns: self.columns.pairs.clone() }.folder()?;
            Split::names_in(data)?;
            let (images, out) =
                (load()?.detect_dataset(data)?, Detections::file(data).display().to_string());
            return Ok(Output::new(
                format!("detected the objects of {images} images; they are in {out}"),
                json!({"out": out, "images": images}),
            ));
        };
        let out = self.out.clone().unwrap_or_else(|| unused_path("boxes", ".json"));
        let picture = self.picture.clone().unwrap_or_else(|| unused_path("boxes", ".png"));
        check_name(&out, &["json"]).and(check_free(&out, self.overwrite))?;
        check_name(&picture, &["png", "jpg", "jpeg", "webp"])
            .and(check_free(&picture, self.overwrite))?;
        let pixels = AnnotatedImage::read(image, None)?.0.pixels;
        let found = load()?.detect(std::slice::from_ref(&pixels))?.remove(0);

        let mut metadata = json!({
            "width": pixels.width(),
            "height": pixels.height(),
            "names": Vec::from_iter(found.iter().map(|object| &object.name)),
            "boxes": Vec::from_iter(found.iter().map(|object| [&object.corners[..], &[object.score]].concat())),
        });
        write_atomically(&out, |file| writeln!(file, "{metadata}"))?;
        draw(pixels, &found, &picture)?;
        let line = |(index, object): (usize, &Detection)| {
            format!("[{index}] {}, {:.0} %\n", object.name, 100.0 * object.score)
        };
        let listing: String = found.iter().enumerate().map(line).collect();
        let [out, picture] = [out, picture].map(|path| path.display().to_string());
        let text = format!("{listing}{} objects: {out}, {picture}", found.len());
        (metadata["out"], metadata["picture"]) = (out.into(), picture.into());
        Ok(Output::new(text, metadata))
    }
}

fn draw(pixels: RgbImage, found: &[Detection], path: &Path) -> Result<()> {
    let width = pixels.width() as f32;
    let mut photo = DynamicImage::from(pixels)
        .resize(PICTURE_SIDE, PICTURE_SIDE, FilterType::Triangle)
        .into_rgb8();
    let size = photo.dimensions();
    let area = BitMapBackend::with_buffer(&mut photo, size).into_drawing_area();
    // The surest are drawn last, and so on top.
    for (index, object) in found.iter().enumerate().rev() {
        let corners = object.corners.map(|at| (at * size.0 as f32 / width) as i32);
        draw_box(&area, corners, &format!("[{index}] {}", object.name), HEAT, 2)?;
    }
    area.present()?;
    drop(area);
    save(&photo, path)
}
