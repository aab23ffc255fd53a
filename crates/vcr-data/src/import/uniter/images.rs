//! An `img_db`: a folder with an LMDB whose name tells how its boxes were chosen.

use std::collections::HashMap;
use std::path::Path;

use crate::dataset::record::parse_json;
use crate::files::Fingerprint;
use crate::import::formats::{Arrays, Fault, Lmdb, Place, add_ends};
use crate::import::regions::Regions;
use crate::{Error, Result};

/// UNITER takes an image's first n detections, where n is the number above this confidence…
const CONFIDENT: f32 = 0.2;
/// …kept within these bounds.
const DETECTIONS: (usize, usize) = (10, 100);
const COUNTS_FILE: &str = "nbb_th0.2_max100_min10.json";

pub(super) struct ImageDb {
    database: Lmdb,
    kept: Kept,
}

/// Which of an image's stored boxes are used.
enum Kept {
    All,
    Listed(HashMap<String, usize>),
    Confident,
}

impl ImageDb {
    pub fn annotated(folder: &Path) -> Result<Self> {
        Ok(Self {
            database: open_first(folder, "feat_numbb100", "annotated objects")?,
            kept: Kept::All,
        })
    }

    pub fn detections(folder: &Path) -> Result<Self> {
        let database = open_first(folder, "feat_th0.2_max100_min10", "detections")?;
        let counts = folder.join(COUNTS_FILE);
        if !counts.exists() {
            return Ok(Self { database, kept: Kept::Confident });
        }
        let json = std::fs::read(&counts).map_err(Error::io(&counts))?;
        Ok(Self { database, kept: Kept::Listed(parse_json(&json, &counts)?) })
    }

    /// Refuses a database that is cut off, and adds all that decides its features to `digest`.
    pub fn check_and_add<'a>(
        &self,
        keys: impl Iterator<Item = &'a str> + Clone,
        digest: &mut Fingerprint,
    ) -> Result<()> {
        self.database.check_is_whole(keys.clone())?;
        for key in keys {
            digest.add(key);
            if let Kept::Listed(counts) = &self.kept {
                digest.add_number(counts.get(key).map_or(u64::MAX, |&count| count as u64));
            }
        }
        add_ends(digest, self.database.path())
    }

    pub fn read(&self, key: &str) -> Result<Regions> {
        let (value, place) = (self.database.get(key)?, Place::new(self.database.path(), key));
        let decode = || -> Result<_, Fault> {
            let mut arrays = Arrays::open(&value)?;
            let count = match &self.kept {
                Kept::All => usize::MAX,
                Kept::Listed(counts) if counts.contains_key(key) => counts[key],
                Kept::Listed(_) | Kept::Confident => confident(arrays.require(&["conf"])?.values()),
            };
            Ok((arrays.require(&["norm_bb"])?.corners()?, arrays.require(&["features"])?, count))
        };
        let (boxes, features, count) = decode().map_err(|fault| place.damaged(fault))?;
        Ok(Regions::new(place, boxes, features)?.truncated(count))
    }
}

fn confident(confidences: &[f32]) -> usize {
    let count = confidences.iter().filter(|&&confidence| confidence > CONFIDENT).count();
    count.clamp(DETECTIONS.0, DETECTIONS.1)
}

fn open_first(folder: &Path, usual: &str, role: &str) -> Result<Lmdb> {
    let names = [usual, &format!("{usual}_compressed"), "all", "all_compressed"];
    match names.iter().map(|name| folder.join(name)).find(|database| database.is_dir()) {
        Some(database) => Lmdb::open(&database),
        None => Err(Place::whole(folder).refuse(format!(
            "holds none of the folders {}; name the img_db of the {role}",
            names.join(", ")
        ))),
    }
}
