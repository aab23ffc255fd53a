//! Numbered boxes on a picture, so that a text can name an object (arXiv 2310.11441).

use ab_glyph::{Font, FontRef, ScaleFont, point};
use image::{Pixel, Rgb, RgbImage};
use vcr_data::AnnotatedImage;

/// Dark enough for white digits.
const COLOURS: [[u8; 3]; 6] =
    [[220, 0, 0], [0, 70, 230], [0, 140, 0], [170, 0, 190], [210, 100, 0], [0, 130, 140]];
/// The picture's longer side over a label's height: a patch and a half, if it is seen at 512 pixels.
const LABELS_PER_SIDE: u32 = 21;

/// The picture with the box of every object, and its number in the box's upper left corner. All
/// objects are drawn, so the picture says nothing of any question or choice.
pub fn with_marks(image: &AnnotatedImage) -> RgbImage {
    let font = FontRef::try_from_slice(dejavu::sans::regular()).expect("the font is built in");
    let mut picture = image.pixels.clone();
    let height = (picture.width().max(picture.height()) / LABELS_PER_SIDE).max(8);
    let line = height.div_ceil(12);
    let boxes = image.regions[1..].iter().map(|corners| corners.map(|at| at.round() as u32));
    let marks = boxes.zip(COLOURS.into_iter().cycle().map(Rgb));
    for ([x1, y1, x2, y2], colour) in marks.clone() {
        let [right, bottom] = [x2, y2].map(|end| end.saturating_sub(line));
        let edges = [
            [x1, y1, x2, y1 + line],
            [x1, bottom, x2, y2],
            [x1, y1, x1 + line, y2],
            [right, y1, x2, y2],
        ];
        edges.into_iter().for_each(|edge| fill(&mut picture, edge, colour));
    }
    // Labels come last, so that no line crosses one.
    let mut labels: Vec<[u32; 4]> = Vec::new();
    for (number, ([x, y, ..], colour)) in marks.enumerate() {
        let (digits, font) = (number.to_string(), font.as_scaled(height as f32));
        let step = font.h_advance(font.glyph_id('0'));
        let width = (step * digits.len() as f32).ceil() as u32 + 2 * line;
        let label @ [left, top, ..] = place([x, y], [width, height], &picture, &labels);
        fill(&mut picture, label, colour);
        for (index, digit) in digits.chars().enumerate() {
            let mut glyph = font.scaled_glyph(digit);
            glyph.position =
                point((left + line) as f32 + index as f32 * step, top as f32 + font.ascent());
            let Some(outline) = font.outline_glyph(glyph) else { continue };
            let corner = outline.px_bounds().min;
            outline.draw(|x, y, ink| {
                if let Some(pixel) =
                    picture.get_pixel_mut_checked(corner.x as u32 + x, corner.y as u32 + y)
                {
                    pixel.apply(|value| value + (f32::from(255 - value) * ink.min(1.0)) as u8);
                }
            });
        }
        labels.push(label);
    }
    picture
}

/// Where a label of this size goes: at `[x, y]` or, if another is there, further down its box's edge.
fn place(
    [x, y]: [u32; 2],
    [width, height]: [u32; 2],
    picture: &RgbImage,
    taken: &[[u32; 4]],
) -> [u32; 4] {
    let (left, lowest) =
        (x.min(picture.width().saturating_sub(width)), picture.height().saturating_sub(height));
    let at = |top: u32| [left, top, left + width, top + height];
    let is_free = |[x1, y1, x2, y2]: &[u32; 4]| {
        taken
            .iter()
            .all(|other| *x2 <= other[0] || other[2] <= *x1 || *y2 <= other[1] || other[3] <= *y1)
    };
    (y..=lowest).map(at).find(is_free).unwrap_or(at(y.min(lowest)))
}

fn fill(picture: &mut RgbImage, [x1, y1, x2, y2]: [u32; 4], colour: Rgb<u8>) {
    for y in y1..y2.min(picture.height()) {
        for x in x1..x2.min(picture.width()) {
            picture.put_pixel(x, y, colour);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(size: [u32; 2], boxes: &[[f32; 4]]) -> RgbImage {
        with_marks(&AnnotatedImage::new(RgbImage::new(size[0], size[1]), boxes))
    }

    #[test]
    fn boxes_that_share_a_corner_both_show_their_numbers() {
        let picture = marked([420, 300], &[[20.0, 20.0, 200.0, 200.0], [20.0, 20.0, 100.0, 280.0]]);
        let label = |top| image::imageops::crop_imm(&picture, 22, top, 12, 20).to_image();
        let ink =
            |top| Vec::from_iter(label(top).pixels().map(|pixel| pixel.0.iter().all(|&c| c > 180)));
        assert_eq!([20, 40].map(|top| label(top)[(0, 0)].0), COLOURS[..2]);
        assert!(ink(20).contains(&true) && ink(40).contains(&true) && ink(20) != ink(40));
        assert_eq!([picture[(199, 150)].0, picture[(150, 150)].0], [COLOURS[0], [0; 3]]);
    }

    #[test]
    fn a_picture_smaller_than_a_label_is_no_fault() {
        assert_eq!(marked([1, 1], &[[1.0; 4], [0.0; 4]]).dimensions(), (1, 1));
    }
}
