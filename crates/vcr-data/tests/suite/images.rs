//! Images of every common kind, and their metadata.

use serde_json::json;
use vcr_data::{AnnotatedImage, Metadata};

use crate::support::{Dataset, IMAGE, METADATA, assert_refused, fixture, metadata};

pub const JPEGS: [&str; 6] = ["baseline", "progressive", "restarts", "grey", "cmyk", "rotated"];
pub const PNGS: [&str; 5] = ["palette", "alpha", "grey-alpha", "one-bit", "sixteen-bit"];

#[test]
fn every_kind_of_image_decodes_as_in_pillow() {
    let dataset = Dataset::new();
    let split = dataset.read().unwrap();
    // JPEG decoders round and upsample differently.
    for (names, extension, tolerance) in [(&JPEGS[..], "jpg", 4), (&PNGS, "png", 1)] {
        for name in names {
            dataset.write(IMAGE, fixture(&format!("{name}.{extension}")));
            let (ours, pillow) =
                (split.load_image(0).unwrap().pixels, fixture(&format!("{name}.rgb")));
            assert_eq!(ours.dimensions(), (19, 13));
            let gap = ours.iter().zip(pillow).map(|(a, b)| a.abs_diff(b)).max().unwrap();
            assert!(gap <= tolerance, "{name} is off by {gap}");
        }
    }
}

#[test]
fn a_jpeg_cut_anywhere_is_refused() {
    let dataset = Dataset::new();
    let split = dataset.read().unwrap();
    let (baseline, comment) = (fixture("baseline.jpg"), [0xff, 0xfe, 0, 4, 0xff, 0xd9]);
    let with_inner_end_marker = [&baseline[..2], &comment, &baseline[2..]].concat();
    for jpeg in [with_inner_end_marker, fixture("progressive.jpg"), fixture("restarts.jpg")] {
        dataset.write(IMAGE, &jpeg);
        split.load_image(0).unwrap();
        for length in 3..jpeg.len() {
            dataset.write(IMAGE, &jpeg[..length]);
            assert_refused(split.load_image(0), &["0.jpg", "cut off"]);
        }
    }
}

#[test]
fn what_a_camera_appends_to_a_jpeg_is_ignored() {
    let dataset = Dataset::new();
    let pixels = || dataset.read().unwrap().load_image(0).unwrap().pixels;
    let expected = pixels();
    dataset.write(IMAGE, [&fixture("baseline.jpg")[..], b"a video \xff\xda follows"].concat());
    assert_eq!(pixels(), expected);
}

#[test]
fn the_spelling_of_metadata_changes_nothing() {
    let dataset = Dataset::new();
    let (expected, indented) = (dataset.fingerprints(), format!("{:#}", metadata()));
    for respelt in [
        format!("\u{feff}\r\n{}\r\n\r\n", indented.replace('\n', "\r\n")),
        indented.replace("19", "19.0").replace("13", "1.3e1"),
        r#"{"height": 13, "boxes": [[1, 2, 9, 12], [10.5, 0, 19, 6]], "名": 0, "width": 19}"#
            .into(),
    ] {
        dataset.write(METADATA, respelt);
        assert_eq!(dataset.fingerprints(), expected);
    }
}

#[test]
fn an_overhanging_box_is_clipped_and_counted() {
    let dataset = Dataset::new();
    dataset.edit_metadata(|metadata| metadata["boxes"][0] = json!([-3, 2, 25, 13.5, 1]));
    let check = dataset.check();
    assert_eq!((check.clipped_boxes, check.problems), (1, vec![]));
    let regions = dataset.read().unwrap().load_image(0).unwrap().regions;
    assert_eq!(regions[1], [0.0, 2.0, 19.0, 13.0]);
}

#[test]
fn what_is_no_box_is_named() {
    let dataset = Dataset::new();
    for corners in [json!([9, 2, 1, 12]), json!([20, 2, 30, 12]), json!([1]), json!([1, null])] {
        dataset.edit_metadata(|metadata| metadata["boxes"][1] = corners);
        assert_refused(Metadata::read(&dataset.path(METADATA)), &["0.json", "boxes[1]"]);
    }
}

#[test]
fn an_outline_beyond_f32_is_named() {
    let dataset = Dataset::new();
    dataset.edit_metadata(|metadata| metadata["segms"][1] = json!([[[1e39, 0]]]));
    assert_refused(dataset.read().unwrap().load_outlines(0), &["0.json", "segms[1]"]);
}

#[test]
fn a_size_that_differs_from_the_metadata_is_reported() {
    let dataset = Dataset::new();
    dataset.edit_metadata(|metadata| metadata["width"] = 38.into());
    dataset.assert_image_problem(&["line 1", "img_fn", "19 × 13", "38 × 13"]);
}

#[test]
fn boxes_in_shares_or_with_sizes_are_named() {
    let dataset = Dataset::new();
    for (boxes, cause) in [
        (json!([[0.1, 0.2, 0.5, 0.9, 1], [0.5, 0, 1, 0.5, 1]]), "shares of the image"),
        (json!([[1, 2, 8, 10], [10.5, 0, 8.5, 6]]), "x, y, width, height"),
    ] {
        dataset.edit_metadata(|metadata| metadata["boxes"] = boxes);
        dataset.assert_image_problem(&["line 1", "0.json", "boxes", cause]);
    }
}

#[test]
fn a_photo_is_turned_upright_and_a_datasets_image_is_not() {
    use image::imageops::{rotate90, rotate180};
    use image::{ImageEncoder, RgbImage};

    let dataset = Dataset::new();
    let stored = RgbImage::from_fn(19, 13, |x, y| [x as u8, y as u8, 0].into());
    let (image, boxes) = (dataset.path(IMAGE), dataset.path(METADATA));
    for (orientation, upright) in [(3, rotate180(&stored)), (6, rotate90(&stored))] {
        let mut png = Vec::new();
        let mut encoder = image::codecs::png::PngEncoder::new(&mut png);
        let exif =
            [&b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"[..], &[orientation], &[0; 6]];
        encoder.set_exif_metadata(exif.concat()).unwrap();
        stored.write_with_encoder(encoder).unwrap();
        dataset.write(IMAGE, png);
        dataset.edit_metadata(|_| ());
        assert_eq!(dataset.read().unwrap().load_image(0).unwrap().pixels, stored);
        assert_eq!(AnnotatedImage::read(&image, None).unwrap().0.pixels, upright);
        dataset.edit_metadata(|metadata| {
            (metadata["width"], metadata["height"]) =
                (upright.width().into(), upright.height().into());
        });
        assert_eq!(AnnotatedImage::read(&image, Some(&boxes)).unwrap().0.pixels, upright);
    }
}

#[test]
fn heic_is_named_with_how_to_convert_it() {
    let dataset = Dataset::new();
    dataset.write(IMAGE, b"\0\0\0\x18ftypheic\0\0\0\0mif1heic");
    dataset.assert_image_problem(&["HEIC", "magick"]);
}
