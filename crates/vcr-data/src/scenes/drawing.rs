//! From a scene to pixels.

use image::{Rgb, RgbImage};
use tiny_skia::{FillRule, Mask, PathBuilder, Transform};

use super::scene::{COLOUR, HEIGHT, Object, Scene, TEXTURE, WIDTH};

/// In the order of the colours' names.
const PAINTS: [[f32; 3]; 6] = [
    [225.0, 45.0, 40.0],
    [45.0, 175.0, 60.0],
    [45.0, 85.0, 230.0],
    [240.0, 205.0, 35.0],
    [165.0, 55.0, 205.0],
    [40.0, 205.0, 215.0],
];
/// The brightness of a texture's marks.
const SHADE: f32 = 0.45;

pub fn draw(scene: &Scene) -> RgbImage {
    let mut image = RgbImage::from_pixel(WIDTH, HEIGHT, Rgb([scene.background; 3]));
    for object in &scene.objects {
        let paint = PAINTS[object.values[COLOUR]];
        for (index, &coverage) in (0..).zip(coverage(object).data()) {
            let (x, y) = (index % object.side, index / object.side);
            let brightness = if is_marked(object, x, y) { SHADE } else { 1.0 };
            let opacity = f32::from(coverage) / 255.0;
            let ground = f32::from(scene.background) * (1.0 - opacity);
            let colour =
                paint.map(|channel| (channel * brightness * opacity + ground).round() as u8);
            image.put_pixel(object.left + x, object.top + y, Rgb(colour));
        }
    }
    image
}

/// How much of each pixel of its box the object covers.
fn coverage(object: &Object) -> Mask {
    let outline = object.outline();
    let mut path = PathBuilder::new();
    path.move_to(outline[0][0], outline[0][1]);
    outline[1..].iter().for_each(|&[x, y]| path.line_to(x, y));
    let path = path.finish().expect("an outline has three points or more");
    let mut mask = Mask::new(object.side, object.side).expect("an object has a size");
    let to_box = Transform::from_translate(-(object.left as f32), -(object.top as f32));
    mask.fill_path(&path, FillRule::Winding, true, to_box);
    mask
}

fn is_marked(object: &Object, x: u32, y: u32) -> bool {
    // A pattern repeats eight times across its object.
    let phase = |offset: u32| offset * 16 / object.side % 2 == 1;
    match object.attribute_names()[TEXTURE] {
        "striped" => phase(x),
        "banded" => phase(y),
        "checked" => phase(x) != phase(y),
        "dotted" => phase(x) && phase(y),
        "hatched" => phase(x + y),
        _ => false,
    }
}
