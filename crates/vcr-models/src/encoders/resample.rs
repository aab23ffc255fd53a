//! Resizing to the same bytes as Pillow before version 13, which pretrained models' published features assume.
//!
//! The `image` crate rounds some pixels the other way, and that alone moves ViT's features
//! by more than 1e-3.

use image::RgbImage;

/// The binary places of a weight.
const PLACES: u32 = 22;

#[derive(Clone, Copy, Debug)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        match self {
            _ if distance >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - distance,
            Self::Bicubic => cubic(distance, -0.5),
            Self::Lanczos => sinc(distance) * sinc(distance / 3.0),
        }
    }

    /// For each of `to` pixels, the first of `from` that it takes from, and the weights from there on.
    fn taps(self, from: usize, to: usize) -> Vec<(usize, Vec<i32>)> {
        let step = from as f64 / to as f64;
        let stretch = step.max(1.0);
        let of_pixel = |pixel: usize| {
            let centre = (pixel as f64 + 0.5) * step;
            let [first, end] = [-1.0, 1.0]
                .map(|side| ((centre + side * self.radius() * stretch).round() as usize).min(from));
            let weights =
                (first..end).map(|source| self.at((source as f64 + 0.5 - centre).abs() / stretch));
            let total: f64 = weights.clone().sum();
            (
                first,
                weights
                    .map(|weight| (weight / total * f64::from(1 << PLACES)).round() as i32)
                    .collect(),
            )
        };
        (0..to).map(of_pixel).collect()
    }
}

fn sinc(x: f64) -> f64 {
    let angle = x * std::f64::consts::PI;
    if x == 0.0 { 1.0 } else { angle.sin() / angle }
}

/// Keys' cubic kernel, for a distance up to 2.
pub fn cubic(t: f64, a: f64) -> f64 {
    if t <= 1.0 {
        ((a + 2.0) * t - a - 3.0) * t * t + 1.0
    } else {
        a * (((t - 5.0) * t + 8.0) * t - 4.0)
    }
}

/// The `[height, width, 3]` bytes of `image` at that size: along the rows first, then the columns.
pub fn resize(image: &RgbImage, [height, width]: [usize; 2], filter: Filter) -> Vec<u8> {
    let byte = |sum: i32| ((sum + (1 << (PLACES - 1))) >> PLACES).clamp(0, 255) as u8;
    let (across, mut narrowed) = (filter.taps(image.width() as usize, width), Vec::new());
    for row in image.as_raw().chunks(3 * image.width() as usize) {
        for (first, weights) in &across {
            let mut sums = [0; 3];
            for (pixel, weight) in row.as_chunks::<3>().0[*first..].iter().zip(weights) {
                sums = [0, 1, 2].map(|colour| sums[colour] + weight * i32::from(pixel[colour]));
            }
            narrowed.extend(sums.map(byte));
        }
    }
    let mut resized = Vec::new();
    for (first, weights) in filter.taps(image.height() as usize, height) {
        let mut sums = vec![0; 3 * width];
        for (row, weight) in narrowed.chunks(3 * width).skip(first).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += weight * i32::from(value));
        }
        resized.extend(sums.into_iter().map(byte));
    }
    resized
}
