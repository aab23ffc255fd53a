//! The tensors in what `torch.save` wrote: a zip file or, before PyTorch 1.6, five pickles and
//! then each storage.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::ops::Range;

use half::{bf16, f16};
use zip::ZipArchive;

use super::pickle::{Id, Object, Pickle, little_endian};

/// The keys under which training scripts keep the weights, beside an optimiser's state.
const WRAPPERS: [&str; 2] = ["state_dict", "model_state"];

pub struct TorchFile<T> {
    bytes: T,
    storages: Storages,
    pub tensors: Vec<(String, View)>,
}

enum Storages {
    /// Each is the file of its name under this folder.
    Zipped(String),
    Appended(HashMap<String, Range<usize>>),
}

#[derive(Clone)]
struct Storage {
    key: String,
    kind: String,
    length: usize,
}

/// Which numbers of a storage a tensor holds.
#[derive(Clone)]
pub struct View {
    storage: Storage,
    offset: usize,
    pub shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<T: AsRef<[u8]>> TorchFile<T> {
    /// `None` for a file that is cut off, damaged or something else.
    pub fn parse(bytes: T) -> Option<Self> {
        let all = bytes.as_ref();
        let (pickle, storages) = if all.starts_with(b"PK") { unzip(all) } else { split(all) }?;
        let wrapped = pickle.entries(pickle.root).find(|(key, _)| WRAPPERS.contains(key));
        let entries = pickle.entries(wrapped.map_or(pickle.root, |(_, weights)| weights));
        let tensors = entries.filter_map(|(name, id)| Some((name.into(), View::at(&pickle, id)?)));
        Some(Self { tensors: tensors.collect(), bytes, storages })
    }

    /// The row-major values; `None` if they are not all there, or are no floats.
    pub fn values(&self, View { storage, offset, shape, strides }: &View) -> Option<Vec<f32>> {
        let bytes: Cow<[u8]> = match &self.storages {
            Storages::Appended(places) => {
                self.bytes.as_ref()[places.get(&storage.key)?.clone()].into()
            }
            Storages::Zipped(folder) => {
                unzipped(self.bytes.as_ref(), &format!("{folder}data/{}", storage.key))?.into()
            }
        };
        let number: fn(&[u8]) -> f32 = match storage.kind.as_str() {
            "FloatStorage" => |bytes| f32::from_bits(little_endian(bytes) as u32),
            "HalfStorage" => |bytes| f16::from_bits(little_endian(bytes) as u16).into(),
            "BFloat16Storage" => |bytes| bf16::from_bits(little_endian(bytes) as u16).into(),
            _ => return None,
        };
        let size = storage.element_size()?;
        let count = shape.iter().try_fold(1_usize, |count, &side| count.checked_mul(side))?;
        if count > storage.length || bytes.len() != storage.length.checked_mul(size)? {
            return None;
        }
        let mut places = vec![*offset];
        for (&side, &stride) in shape.iter().zip(strides).filter(|_| count > 0) {
            let along = |first: usize| {
                (0..side).map(move |step| first.saturating_add(step.saturating_mul(stride)))
            };
            places = places.into_iter().flat_map(along).collect();
        }
        let value =
            |place: usize| (place < storage.length).then(|| number(&bytes[place * size..][..size]));
        places.into_iter().take(count).map(value).collect()
    }
}

impl View {
    fn at(pickle: &Pickle, id: Id) -> Option<Self> {
        let arguments = |id: Id, function: &str| match pickle.objects[id] {
            Object::Call { callee, arguments } if pickle.text(callee)? == function => {
                pickle.items(arguments)
            }
            _ => None,
        };
        let id =
            arguments(id, "_rebuild_parameter").and_then(<[_]>::first).map_or(id, |&data| data);
        let &[storage, offset, shape, strides, ..] = arguments(id, "_rebuild_tensor_v2")? else {
            return None;
        };
        let sizes = |id| {
            pickle.items(id)?.iter().map(|&side| pickle.size(side)).collect::<Option<Vec<_>>>()
        };
        let (storage, offset) =
            (Storage::of(pickle, &pickle.objects[storage])?, pickle.size(offset)?);
        let (shape, strides) = (sizes(shape)?, sizes(strides)?);
        (shape.len() == strides.len()).then_some(Self { storage, offset, shape, strides })
    }
}

impl Storage {
    fn of(pickle: &Pickle, object: &Object) -> Option<Self> {
        let &Object::Outside(reference) = object else { return None };
        let &[_, kind, key, _device, length, ..] = pickle.items(reference)? else { return None };
        let (key, kind) = (pickle.text(key)?.into(), pickle.text(kind)?.into());
        Some(Self { key, kind, length: pickle.size(length)? })
    }

    fn element_size(&self) -> Option<usize> {
        match self.kind.strip_suffix("Storage")? {
            "Double" | "Long" => Some(8),
            "Float" | "Int" => Some(4),
            "Half" | "BFloat16" | "Short" => Some(2),
            "Byte" | "Char" | "Bool" => Some(1),
            _ => None,
        }
    }
}

fn unzip(bytes: &[u8]) -> Option<(Pickle, Storages)> {
    let archive = ZipArchive::new(Cursor::new(bytes)).ok()?;
    let folder = archive.file_names().find_map(|name| name.strip_suffix("data.pkl"))?;
    let pickle = Pickle::read(&mut &unzipped(bytes, &format!("{folder}data.pkl"))?[..])?;
    Some((pickle, Storages::Zipped(folder.into())))
}

/// Reading to the end checks the file's CRC. PyTorch never compresses, so none outgrows its archive.
fn unzipped(bytes: &[u8], name: &str) -> Option<Vec<u8>> {
    let (mut archive, mut content) = (ZipArchive::new(Cursor::new(bytes)).ok()?, Vec::new());
    archive.by_name(name).ok()?.take(bytes.len() as u64).read_to_end(&mut content).ok()?;
    Some(content)
}

fn split(bytes: &[u8]) -> Option<(Pickle, Storages)> {
    let mut rest = bytes;
    let [_magic, _version, _system, pickle, keys] = [(); 5].map(|()| Pickle::read(&mut rest));
    let (pickle, keys, mut places) = (pickle?, keys?, HashMap::new());
    let storages = pickle.objects.iter().filter_map(|object| Storage::of(&pickle, object));
    let sizes: HashMap<_, _> =
        storages.map(|storage| (storage.key.clone(), storage.element_size())).collect();
    for &key in keys.items(keys.root)? {
        let key = keys.text(key)?;
        let length = little_endian(rest.split_off(..8)?).checked_mul((*sizes.get(key)?)?)?;
        let start = bytes.len() - rest.len();
        places.insert(key.into(), start..start + rest.split_off(..length)?.len());
    }
    Some((pickle, Storages::Appended(places)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_follows_its_offset_and_strides_and_stays_in_its_storage() {
        let bytes: Vec<_> = (0..7).flat_map(|value| (value as f32).to_le_bytes()).collect();
        let storages = Storages::Appended([("0".into(), 0..bytes.len())].into());
        let file = TorchFile { bytes, storages, tensors: Vec::new() };
        let storage = Storage { key: "0".into(), kind: "FloatStorage".into(), length: 7 };
        let transposed = View { storage, offset: 1, shape: vec![3, 2], strides: vec![1, 3] };
        assert_eq!(file.values(&transposed).unwrap(), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
        assert_eq!(file.values(&View { offset: 2, ..transposed }), None);
    }
}
