//! Turning an image file into pixels, within limits.

use std::io::Cursor;
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};

use crate::files::{self, Fingerprint};
use crate::{Error, Problem, Result};

/// The largest file. Real stills take about 1 MB at most.
pub const MAX_FILE_MIB: u64 = 64;
/// The most pixels. Real stills have 2 million.
const MAX_PIXELS: u64 = 8192 * 8192;
/// What a decoder may spend beside the pixels, such as on a compressed colour profile.
const MAX_WORKING_BYTES: u64 = 64 << 20;

/// Decodes a JPEG, PNG or WebP file, whatever its name, and adds its bytes to `digest`. The pixels
/// are as they are stored, and the orientation is what turns them upright.
pub(super) fn decode(path: &Path, digest: &mut Fingerprint) -> Result<(RgbImage, Orientation)> {
    let bytes = files::read_at_most(path, MAX_FILE_MIB)?;
    if bytes.get(4..8) == Some(b"ftyp") {
        let message = "is HEIC or AVIF, which cannot be read; export it as a JPEG, or convert it with ImageMagick: `magick photo.heic photo.jpg`";
        return Err(Problem::new(path, message).into());
    }
    let unreadable = |error: ImageError| {
        let cause = error.to_string();
        Problem::new(path, format!("not a readable JPEG, PNG or WebP image ({})", cause.trim_end()))
    };
    let mut reader =
        ImageReader::new(Cursor::new(&bytes[..])).with_guessed_format().map_err(Error::io(path))?;
    if reader.format() == Some(ImageFormat::Jpeg) && !reaches_end_marker(&bytes) {
        return Err(Problem::new(path, "the image is cut off").into());
    }
    if reader.format() == Some(ImageFormat::Png) && has_damaged_chunk(&bytes) {
        return Err(Problem::new(path, "the image is damaged; a checksum does not match").into());
    }
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_WORKING_BYTES);
    reader.limits(limits);

    let mut decoder = reader.into_decoder().map_err(unreadable)?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MAX_PIXELS {
        let message = format!("has {width} × {height} pixels; the limit is {MAX_PIXELS} in all");
        return Err(Problem::new(path, message).into());
    }
    digest.add(&bytes[..]);
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    if !image.color().has_alpha() {
        return Ok((image.into_rgb8(), orientation));
    }
    let mut pixels = image.into_rgba8();
    if pixels.pixels().any(|pixel| pixel[3] < u8::MAX) {
        // Features that were stored without this step must not be found.
        digest.add("on white");
        pixels.pixels_mut().for_each(|pixel| pixel.0 = on_white(pixel.0));
    }
    Ok((DynamicImage::from(pixels).into_rgb8(), orientation))
}

/// The PNG decoder passes over an optional chunk with a wrong checksum, though one says what is transparent.
fn has_damaged_chunk(png: &[u8]) -> bool {
    let mut rest = &png[8..];
    while let Some((length, after)) = rest.split_first_chunk()
        && let Some((chunk, after)) =
            after.split_at_checked(4 + u32::from_be_bytes(*length) as usize)
        && let Some((checksum, after)) = after.split_first_chunk()
        && !chunk.starts_with(b"IDAT")
    {
        if crc32fast::hash(chunk).to_be_bytes() != *checksum {
            return true;
        }
        rest = after;
    }
    false
}

fn on_white(pixel @ [.., alpha]: [u8; 4]) -> [u8; 4] {
    pixel.map(|value| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8)
}

/// The JPEG decoder paints a missing tail grey. Following the segments steps over a thumbnail's
/// end marker, and never looks at what cameras append to the image.
fn reaches_end_marker(jpeg: &[u8]) -> bool {
    const END_OF_IMAGE: u8 = 0xd9;
    let mut rest = jpeg;
    while let Some(start) = rest.iter().position(|&byte| byte == 0xff) {
        rest = &rest[start + 1..];
        match *rest {
            [END_OF_IMAGE, ..] => return true,
            // An escaped data byte, padding, or a marker that has no length.
            [0x00 | 0x01 | 0xd0..=0xd8 | 0xff, ..] => {}
            [_, high, low, ..] => {
                let length = usize::from(u16::from_be_bytes([high, low]));
                rest = rest.get(1 + length..).unwrap_or_default();
            }
            _ => break,
        }
    }
    false
}
