//! Region features that need no weights: classical descriptors of colour, outline and texture.

use image::RgbImage;
use image::imageops::{self, FilterType};
use rayon::prelude::*;
use vcr_data::AnnotatedImage;

use super::RegionEncoder;

/// Each region is first resized to a square of this side.
const SIDE: usize = 32;
const LEVELS_PER_CHANNEL: usize = 4;
const COLOURS: usize = LEVELS_PER_CHANNEL.pow(3);
const THUMBNAIL_SIDE: usize = 8;
/// The steps, right and down, across which brightness is compared.
const OFFSETS: [(isize, usize); 12] = [
    (1, 0),
    (0, 1),
    (1, 1),
    (-1, 1),
    (2, 0),
    (0, 2),
    (2, 2),
    (-2, 2),
    (2, 1),
    (1, 2),
    (-2, 1),
    (-1, 2),
];

/// Describes a region by a colour histogram, a thumbnail of its saturation, and its contrast
/// across small steps, less the mean over its image's regions. It is quick, and enough for
/// generated scenes.
#[derive(Clone, Copy, Debug, Default)]
pub struct PixelEncoder;

impl RegionEncoder for PixelEncoder {
    fn width(&self) -> usize {
        COLOURS + THUMBNAIL_SIDE.pow(2) + OFFSETS.len()
    }

    fn encode(&self, images: &[AnnotatedImage]) -> Vec<Vec<f32>> {
        let encode = |image: &AnnotatedImage| {
            let rows: Vec<_> =
                image.regions.iter().map(|&region| describe(&image.pixels, region)).collect();
            // What all regions share would drown what tells them apart.
            let mean =
                |column: usize| rows.iter().map(|row| row[column]).sum::<f32>() / rows.len() as f32;
            let means: Vec<_> = (0..self.width()).map(mean).collect();
            rows.iter()
                .flat_map(|row| row.iter().zip(&means).map(|(value, mean)| value - mean))
                .collect()
        };
        images.par_iter().map(encode).collect()
    }
}

fn describe(image: &RgbImage, [x1, y1, x2, y2]: [f32; 4]) -> Vec<f32> {
    let (left, top) = ((x1 as u32).min(image.width() - 1), (y1 as u32).min(image.height() - 1));
    let extent = |start: u32, end: f32| (end.ceil() as u32).saturating_sub(start).max(1);
    let crop = imageops::crop_imm(image, left, top, extent(left, x2), extent(top, y2)).to_image();
    let square = imageops::resize(&crop, SIDE as u32, SIDE as u32, FilterType::Triangle);

    let (brightness, saturation): (Vec<_>, Vec<_>) = (square.pixels())
        .map(|pixel| {
            let [r, g, b] = pixel.0.map(|channel| f32::from(channel) + 1.0);
            let (most, least) = (r.max(g).max(b), r.min(g).min(b));
            (most.ln(), 1.0 - least / most)
        })
        .unzip();
    [colours(&square, &saturation), thumbnail(&saturation), contrasts(&brightness, &saturation)]
        .concat()
}

/// The square roots of a histogram in which vivid pixels count most.
fn colours(square: &RgbImage, saturation: &[f32]) -> Vec<f32> {
    let mut histogram = vec![0.0; COLOURS];
    for (pixel, weight) in square.pixels().zip(saturation) {
        let level = |channel: u8| usize::from(channel) * LEVELS_PER_CHANNEL / 256;
        histogram[pixel
            .0
            .into_iter()
            .fold(0, |bin, channel| bin * LEVELS_PER_CHANNEL + level(channel))] += weight;
    }
    let total = saturation.iter().sum::<f32>().max(1.0);
    histogram.into_iter().map(|count: f32| 3.0 * (count / total).sqrt()).collect()
}

fn thumbnail(saturation: &[f32]) -> Vec<f32> {
    const CELL: usize = SIDE / THUMBNAIL_SIDE;
    let mut cells = vec![0.0; THUMBNAIL_SIDE.pow(2)];
    for (index, value) in saturation.iter().enumerate() {
        cells[index / SIDE / CELL * THUMBNAIL_SIDE + index % SIDE / CELL] +=
            value / CELL.pow(2) as f32;
    }
    centred(cells, 1.5)
}

/// The mean change in brightness across each offset, between vivid pixels.
fn contrasts(brightness: &[f32], saturation: &[f32]) -> Vec<f32> {
    let across = |(right, down): (isize, usize)| {
        let (mut change, mut total) = (0.0, 0.0_f32);
        for here in 0..SIDE * (SIDE - down) {
            if (here % SIDE).checked_add_signed(right).is_some_and(|x| x < SIDE) {
                let there = (here + down * SIDE).wrapping_add_signed(right);
                let weight = (saturation[here] * saturation[there]).powi(2);
                change += weight * (brightness[here] - brightness[there]).abs();
                total += weight;
            }
        }
        change / total.max(1.0)
    };
    OFFSETS.map(|offset| 5.0 * across(offset)).to_vec()
}

fn centred(values: Vec<f32>, scale: f32) -> Vec<f32> {
    let mean = values.iter().sum::<f32>() / values.len() as f32;
    values.into_iter().map(|value| scale * (value - mean)).collect()
}
