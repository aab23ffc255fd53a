//! One image's `.npz` file.

use std::fs::File;
use std::path::Path;

use super::check_size;
use crate::import::formats::{Arrays, Fault, Place, read_value};
use crate::import::regions::{Annotation, Regions};
use crate::{Error, Result};

pub(super) fn read(path: &Path, image: &Annotation) -> Result<Regions> {
    let (file, place) = (File::open(path).map_err(Error::io(path))?, Place::whole(path));
    let decode = || -> Result<_, Fault> {
        let bytes = read_value(file)?;
        let mut arrays = Arrays::open(&bytes)?;
        let boxes = match arrays.find(&["norm_bb"])? {
            Some(shares) => shares.corners()?,
            None => {
                let pixels = arrays.require(&["norm_bb", "bbox", "boxes"])?.corners()?;
                pixels.into_iter().map(|corners| image.shares(corners)).collect()
            }
        };
        let mut side = |name| -> Result<_, Fault> {
            Ok(arrays.find(&[name])?.and_then(|side| side.values().first().copied()))
        };
        let size = side("image_w")?.zip(side("image_h")?);
        Ok((size, boxes, arrays.require(&["features", "x"])?))
    };
    let (size, boxes, features) = decode().map_err(|fault| place.damaged(fault))?;
    size.map(|size| check_size(size.into(), image, &place)).transpose()?;
    Regions::new(place, boxes, features)
}
