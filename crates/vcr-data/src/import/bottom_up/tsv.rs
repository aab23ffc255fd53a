//! Rows of `image_id, image_w, image_h, num_boxes, boxes, features`, the last two in base64.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::check_size;
use crate::import::formats::{Element, Fault, Matrix, Place, check_value_size, read_at};
use crate::import::regions::{Annotation, Regions};
use crate::{Error, Result};

const MAX_ID_BYTES: u64 = 4096;

/// Where a row is. It is read only when its image has its turn.
pub(super) struct Row {
    pub id: String,
    file: Arc<Path>,
    start: u64,
    length: usize,
}

/// Lists a file's rows, and refuses it if the last is cut off.
pub(super) fn rows(path: &Path) -> Result<Vec<Row>> {
    let file = File::open(path).map_err(Error::io(path))?;
    let mut reader = BufReader::with_capacity(1 << 20, &file);
    let (mut rows, mut start, shared_path) = (Vec::new(), 0, Arc::<Path>::from(path));
    loop {
        let mut id = Vec::new();
        let mut length = (reader.by_ref().take(MAX_ID_BYTES).read_until(b'\t', &mut id))
            .map_err(Error::io(path))?;
        if id.trim_ascii().is_empty() {
            break;
        }
        if id.len() as u64 == MAX_ID_BYTES || id.trim_ascii().iter().any(u8::is_ascii_control) {
            let fault = format!("row {} does not begin with an image_id and a tab", rows.len() + 1);
            return Err(Place::whole(path).refuse(format!("{fault}; give a bottom-up TSV file")));
        }
        length += reader.skip_until(b'\n').map_err(Error::io(path))?;
        let id = String::from_utf8_lossy(id.trim_ascii()).into();
        rows.push(Row { id, file: shared_path.clone(), start, length });
        start += length as u64;
    }
    if let Some(last) = rows.last()
        && read_at(&file, start - 1, 1).map_err(Error::io(path))? != b"\n"
    {
        return Err(last.place().damaged("the row does not end with a line break"));
    }
    Ok(rows)
}

impl Row {
    pub fn place(&self) -> Place {
        Place::new(&self.file, &self.id)
    }

    pub fn read(&self, image: &Annotation) -> Result<Regions> {
        let place = self.place();
        check_value_size(self.length).map_err(|fault| place.damaged(fault))?;
        let line = File::open(&self.file).and_then(|file| read_at(&file, self.start, self.length));
        let line = line.map_err(Error::io(&self.file))?;
        let (size, boxes, features) = decode(&line).map_err(|fault| place.damaged(fault))?;
        check_size(size, image, &place)?;
        let boxes = boxes.corners().map_err(|fault| place.damaged(fault))?;
        Regions::new(
            place,
            boxes.into_iter().map(|pixels| image.shares(pixels)).collect(),
            features,
        )
    }
}

/// The image's size, the boxes and the features.
fn decode(line: &[u8]) -> Result<([f32; 2], Matrix, Matrix), Fault> {
    let cells: Vec<_> = str::from_utf8(line)?.trim_matches(['\r', '\n']).splitn(7, '\t').collect();
    let [_, width, height, count, boxes, features] = cells[..] else {
        return Err("the row does not have six cells".into());
    };
    let (count, boxes, features) = (count.parse::<u32>()?.into(), bytes(boxes)?, bytes(features)?);
    // Under NumPy 2 the original script's division leaves the boxes in double precision.
    let corner = if boxes.len() as u64 == count * 32 { Element::F64 } else { Element::F32 };
    let columns = (features.len() as u64).checked_div(4 * count).unwrap_or(0);
    Ok((
        [width.parse()?, height.parse()?],
        Matrix::decode(&boxes, corner, &[count, 4])?,
        Matrix::decode(&features, Element::F32, &[count, columns])?,
    ))
}

fn bytes(cell: &str) -> Result<Vec<u8>, Fault> {
    // Under Python 3 the original script writes `b'…'`.
    let unquoted = cell.strip_prefix("b'").and_then(|cell| cell.strip_suffix('\''));
    Ok(BASE64_STANDARD.decode(unquoted.unwrap_or(cell))?)
}
