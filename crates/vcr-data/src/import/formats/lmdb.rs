//! Looking keys up in an LMDB file that a 64-bit little-endian machine wrote.
//!
//! The LMDB libraries map the file and trust its offsets, so damage ends the process. A look-up
//! is only a walk down a B-tree, which is done here with plain reads and no lock file.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Fault, Place, check_value_size, read_at};
use crate::{Error, Result};

const MAGIC: u64 = 0xBEEF_C0DE;
const VERSION: u64 = 1;
const PAGE_HEADER: usize = 16;
const NODE_HEADER: usize = 8;
const META_BYTES: usize = 152;
const BRANCH_PAGE: u64 = 1;
const LEAF_PAGE: u64 = 2;
/// A node flag: the value has pages of its own.
const OVERFLOWS: u64 = 1;
const NO_PAGE: u64 = u64::MAX;
/// LMDB's own limit, which here ends a walk through pages that point at each other.
const MAX_DEPTH: usize = 32;

pub struct Lmdb {
    path: PathBuf,
    file: File,
    size: u64,
    meta: Meta,
}

/// One of the two pages that open the file. The later transaction's is in force.
struct Meta {
    page_bytes: u64,
    root: u64,
    last_page: u64,
    transaction: u64,
}

impl Lmdb {
    /// Opens the database in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("data.mdb");
        let file = File::open(&path).map_err(Error::io(&path))?;
        let size = file.metadata().map_err(Error::io(&path))?.len();
        let latest = Meta::read(&file, 0).and_then(|first| {
            let second = Meta::read(&file, first.page_bytes)?;
            Ok(std::cmp::max_by_key(second, first, |meta| meta.transaction))
        });
        let meta = latest.map_err(|fault| Place::whole(&path).damaged(fault))?;
        Ok(Self { path, file, size, meta })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Refuses a file that is cut off, naming the first of `keys` that is lost.
    pub fn check_is_whole(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        if self.meta.last_page < self.size / self.meta.page_bytes {
            return Ok(());
        }
        keys.into_iter().try_for_each(|key| self.get(key.as_ref()).map(drop))?;
        Err(Place::whole(&self.path).damaged("its last page is missing"))
    }

    pub fn get(&self, key: &str) -> Result<Vec<u8>> {
        let place = Place::new(&self.path, key);
        self.find(key.as_bytes())
            .map_err(|fault| place.damaged(fault))?
            .ok_or_else(|| place.missing())
    }

    fn find(&self, key: &[u8]) -> Result<Option<Vec<u8>>, Fault> {
        let mut next = self.meta.root;
        if next == NO_PAGE {
            return Ok(None);
        }
        for _ in 0..MAX_DEPTH {
            let page = self.read(next, 0, self.meta.page_bytes as usize)?;
            let nodes = Node::all_in(&page)?;
            match number(&page, 10, 2)? {
                LEAF_PAGE => {
                    let found = nodes.iter().find(|node| node.key == key);
                    return found.map(|node| self.value(node)).transpose();
                }
                // A branch's first key is empty, and so comes before every other.
                BRANCH_PAGE => {
                    let child = nodes.iter().rfind(|node| node.key <= key).or(nodes.first());
                    next = number(child.ok_or("a branch is empty")?.header, 0, 6)?;
                }
                _ => return Err(format!("page {next} is not part of the tree").into()),
            }
        }
        Err("its pages form a loop".into())
    }

    fn value(&self, leaf: &Node) -> Result<Vec<u8>, Fault> {
        let length = number(leaf.header, 0, 4)? as usize;
        check_value_size(length)?;
        match number(leaf.header, 4, 2)? {
            0 => Ok(slice(leaf.rest, 0, length)?.to_vec()),
            OVERFLOWS => self.read(number(leaf.rest, 0, 8)?, PAGE_HEADER, length),
            _ => Err("the key has several values".into()),
        }
    }

    fn read(&self, page: u64, skip: usize, length: usize) -> Result<Vec<u8>, Fault> {
        let start = page.saturating_mul(self.meta.page_bytes).saturating_add(skip as u64);
        if start.saturating_add(length as u64) > self.size {
            return Err(
                format!("the file ends at byte {}, before page {page} does", self.size).into()
            );
        }
        Ok(read_at(&self.file, start, length)?)
    }
}

impl Meta {
    fn read(file: &File, start: u64) -> Result<Self, Fault> {
        let page = read_at(file, start, META_BYTES).map_err(|_| "it ends within its header")?;
        let page_bytes = number(&page, 40, 4)?;
        let is_known = (number(&page, 16, 4)?, number(&page, 20, 4)?) == (MAGIC, VERSION);
        if !is_known || !(512..=1 << 16).contains(&page_bytes) {
            return Err("it is not a 64-bit database of LMDB 0.9".into());
        }
        let word = |at| number(&page, at, 8);
        Ok(Self { page_bytes, root: word(128)?, last_page: word(136)?, transaction: word(144)? })
    }
}

struct Node<'a> {
    header: &'a [u8],
    key: &'a [u8],
    /// The page from the end of the key on.
    rest: &'a [u8],
}

impl<'a> Node<'a> {
    /// A page lists its nodes' offsets after its header, in the order of their keys.
    fn all_in(page: &'a [u8]) -> Result<Vec<Self>, Fault> {
        let offsets = (PAGE_HEADER..number(page, 12, 2)? as usize).step_by(2);
        let node = |at| {
            let start = number(page, at, 2)? as usize;
            let header = slice(page, start, NODE_HEADER)?;
            let key = slice(page, start + NODE_HEADER, number(header, 6, 2)? as usize)?;
            Ok(Self { header, key, rest: &page[start + NODE_HEADER + key.len()..] })
        };
        offsets.map(node).collect()
    }
}

fn slice(bytes: &[u8], start: usize, length: usize) -> Result<&[u8], Fault> {
    bytes.get(start..start + length).ok_or_else(|| "a page points beyond itself".into())
}

fn number(bytes: &[u8], start: usize, length: usize) -> Result<u64, Fault> {
    Ok(slice(bytes, start, length)?.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)))
}
