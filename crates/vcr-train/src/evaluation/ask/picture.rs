//! What mattered to a reply, drawn on its image.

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
/// A box is marked from this share of the attention, or from this effect.
const LEAST_ATTENTION: f64 = 0.08;
const LEAST_EFFECT: f64 = 0.01;

/// What one panel says about the objects.
struct Shading {
    /// For each, from 0 to 1.
    strengths: Vec<f64>,
    /// For each that stands out.
    labels: Vec<Option<String>>,
    legend: String,
}

impl Shading {
    fn of_attention(verdict: &Verdict, objects: usize) -> Self {
        let map = verdict.picked_map();
        let strengths = map.map_or(vec![0.0; objects], |map| map[1..=objects].to_vec());
        let label =
            |&share: &f64| (share >= LEAST_ATTENTION).then(|| format!("{:.0} %", 100.0 * share));
        let legend = |map: &[f64]| {
            format!("; {:.0} % of its attention is on the whole image", 100.0 * map[0])
        };
        Self {
            labels: strengths.iter().map(label).collect(),
            strengths,
            legend: map.map(legend).unwrap_or_default(),
        }
    }

    fn of_effects(effects: &[f64], is_written: bool) -> Self {
        let largest = effects.iter().copied().fold(LEAST_EFFECT, f64::max);
        let label = |&fall: &f64| (fall >= LEAST_EFFECT).then(|| format!("−{:.0}", 100.0 * fall));
        let labels = Vec::from_iter(effects.iter().map(label));
        let legend = if labels.iter().all(Option::is_none) {
            "; hiding any one object hardly lowers that"
        } else if is_written {
            "; boxes show the % of its odds lost without them"
        } else {
            "; boxes show the points lost without them"
        };
        let strengths = effects.iter().map(|fall| fall.max(0.0) / largest).collect();
        Self { strengths, labels, legend: legend.into() }
    }
}

impl Reply {
    /// Writes a picture for the answer, and beside it one for the rationale. The boxes are shaded by
    /// their [`effects`](Self::effects) if those were measured, and otherwise by attention. It is a
    /// JPEG or a WebP if `path` says so, and otherwise a PNG.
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
                let is_written = verdict.is_of_written_text();
                let effects = self
                    .effects
                    .as_ref()
                    .and_then(|effects| [Some(&effects.answer), effects.rationale.as_ref()][panel]);
                let shading = match effects {
                    Some(effects) => Shading::of_effects(effects, is_written),
                    None => Shading::of_attention(verdict, self.objects.len()),
                };
                self.shade(&page.clone().shrink((left(panel), top), photo.dimensions()), &shading)?;
                let facts = if is_written {
                    format!("{kind}, written by the model{}", shading.legend)
                } else {
                    let share = 100.0 * verdict.probabilities[verdict.pick()];
                    format!("{kind}, {share:.0} % likely{}", shading.legend)
                };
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

    fn shade(&self, area: &Area, shading: &Shading) -> Result<()> {
        let scale = area.dim_in_pixel().0 as f32 / self.image.pixels.width() as f32;
        let weight = |object: usize| shading.strengths[object];
        let mut objects: Vec<_> = (0..self.objects.len()).collect();
        objects.sort_by(|&a, &b| weight(a).total_cmp(&weight(b)));
        for object in objects {
            let [x1, y1, x2, y2] = self.image.regions[1 + object].map(|at| (at * scale) as i32);
            let (colour, thickness, label) = match &shading.labels[object] {
                Some(label) => (HEAT, 3, format!("[{object}] {label}")),
                None => (WHITE, 1, format!("[{object}]")),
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
