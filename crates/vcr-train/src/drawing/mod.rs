//! Labelled boxes on a photograph.

mod font;

use std::io::Cursor;
use std::path::Path;

use anyhow::Result;
use image::{ImageFormat, RgbImage};
use plotters::coord::Shift;
use plotters::prelude::*;
use vcr_data::files::{printable, write_atomically};

pub use font::font;

pub const HEAT: RGBColor = RGBColor(255, 176, 0);

pub type Area<'a> = DrawingArea<BitMapBackend<'a>, Shift>;

pub fn draw_box(
    area: &Area,
    [x1, y1, x2, y2]: [i32; 4],
    label: &str,
    colour: RGBColor,
    thickness: u32,
) -> Result<()> {
    area.draw(&Rectangle::new([(x1, y1), (x2, y2)], colour.stroke_width(thickness)))?;
    let label = printable(label);
    let width = font(16).box_size(&label)?.0 as i32 + 6;
    let x = x1.min(area.dim_in_pixel().0 as i32 - width);
    area.draw(&Rectangle::new([(x, y1), (x + width, y1 + 18)], colour.filled()))?;
    Ok(area.draw_text(&label, &font(16).into(), (x + 3, y1 + 3))?)
}

/// As a JPEG or a WebP if `path` says so, and otherwise as a PNG.
pub fn save(picture: &RgbImage, path: &Path) -> Result<()> {
    let mut bytes = Cursor::new(Vec::new());
    picture.write_to(&mut bytes, ImageFormat::from_path(path).unwrap_or(ImageFormat::Png))?;
    Ok(write_atomically(path, |file| file.write_all(bytes.get_ref()))?)
}
