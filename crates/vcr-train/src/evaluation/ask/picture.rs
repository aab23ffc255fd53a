//! A reply's attention, drawn on its image.

use std::path::Path;

use anyhow::Result;
use image::imageops::{self, FilterType};
use image::{DynamicImage, RgbImage};
use plotters::prelude::*;

use super::Reply;
use crate::Verdict;
use crate::drawing::{Area, HEAT, draw_box, font, save};

const PANEL_SIDE: u32 = 720;
const MARGIN: u32 = 12;
const LINE: u32 = 30;
const LABELLED_FROM: f64 = 0.08;

impl Reply {
    /// Writes a picture with the boxes shaded by the attention of the answer, and beside it by that
    /// of the rationale. It is a JPEG or a WebP if `path` says so, and otherwise a PNG.
    pub fn draw(&self, path: &Path) -> Result<()> {
        let rationale = self
            .rationales
            .as_ref()
            .zip(self.rationale())
            .map(|(verdict, text)| ("Rationale", verdict, text));
        let panels: Vec<_> =
            [("Answer", &self.answers, self.answer())].into_iter().chain(rationale).collect();
        let photo = DynamicImage::from(self.image.pixels.clone())
            .resize(PANEL_SIDE, PANEL_SIDE, FilterType::Triangle)
            .into_rgb8();
        let left = |panel: usize| MARGIN + panel as u32 * (PANEL_SIDE + MARGIN);
        let (top, bottom) = (MARGIN + LINE, MARGIN + LINE + photo.height());
        let size = (left(panels.len()), bottom + MARGIN + 2 * LINE);
        let mut sheet = RgbImage::from_pixel(size.0, size.1, [255; 3].into());
        (0..panels.len()).for_each(|panel| {
            imageops::overlay(&mut sheet, &photo, left(panel).into(), top.into())
        });
        {
            let page = BitMapBackend::with_buffer(&mut sheet, size).into_drawing_area();
            write_line(&page, &self.question.text, (MARGIN, MARGIN), size.0 - 2 * MARGIN)?;
            for (panel, (kind, verdict, text)) in panels.into_iter().enumerate() {
                self.shade(&page.clone().shrink((left(panel), top), photo.dimensions()), verdict)?;
                let mut facts = match &verdict.probabilities[..] {
                    [_] => format!("{kind}, written by the model"),
                    shares => format!("{kind}, {:.0} % likely", 100.0 * shares[verdict.pick()]),
                };
                if let Some(map) = verdict.picked_map() {
                    facts += &format!(
                        "; {:.0} % of its attention is on the whole image",
                        100.0 * map[0]
                    );
                }
                write_line(&page, text, (left(panel), bottom + MARGIN), PANEL_SIDE)?;
                page.draw_text(
                    &facts,
                    &font(17).color(&RGBColor(93, 104, 118)),
                    (left(panel) as i32, (bottom + MARGIN + LINE) as i32),
                )?;
            }
            page.present()?;
        }
        save(&sheet, path)
    }

    fn shade(&self, area: &Area, verdict: &Verdict) -> Result<()> {
        let scale = area.dim_in_pixel().0 as f32 / self.image.pixels.width() as f32;
        let weight = |object: usize| verdict.picked_map().map_or(0.0, |map| map[1 + object]);
        let mut objects: Vec<_> = (0..self.image.regions.len() - 1).collect();
        objects.sort_by(|&a, &b| weight(a).total_cmp(&weight(b)));
        for object in objects {
            let [x1, y1, x2, y2] = self.image.regions[1 + object].map(|at| (at * scale) as i32);
            let (colour, thickness, label) = if weight(object) >= LABELLED_FROM {
                (HEAT, 3, format!("[{object}] {:.0} %", 100.0 * weight(object)))
            } else {
                (WHITE, 1, format!("[{object}]"))
            };
            area.draw(&Rectangle::new(
                [(x1, y1), (x2, y2)],
                HEAT.mix(0.25 * weight(object)).filled(),
            ))?;
            draw_box(area, [x1, y1, x2, y2], &label, colour, thickness)?;
        }
        Ok(())
    }
}

/// Text that is too wide ends in an ellipsis.
fn write_line(area: &Area, text: &str, (x, y): (u32, u32), width: u32) -> Result<()> {
    let (font, mut line) = (font(21), String::new());
    for character in text.chars() {
        if font.box_size(&line)?.0 + 40 > width {
            line.push('…');
            break;
        }
        line.push(if character.is_control() { ' ' } else { character });
    }
    Ok(area.draw_text(&line, &font.into(), (x as i32, y as i32))?)
}
