//! The tensors in what `torch.save` wrote: a zip file or, before PyTorch 1.6, five pickles and
//! then each storage.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::ops::Range;

use half::{bf16, f16};
use zip::ZipArchive;

use super::pickle::{Fault, Id, Object, Pickle, little_endian};

/// The keys under which training scripts keep the weights, beside an optimiser's state.
const WRAPPERS: [&str; 6] =
    ["state_dict", "model_state_dict", "model_state", "model", "module", "net"];

const MAGIC_BYTES: usize = 32;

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
    pub fn parse(bytes: T) -> Result<Self, Fault> {
        let all = bytes.as_ref();
        let (pickle, storages) = if all.starts_with(b"PK") { unzip(all) } else { split(all) }?;
        let tensors_of = |dict| {
            let entries = pickle.entries(dict);
            Vec::from_iter(
                entries.filter_map(|(name, id)| Some((name.into(), View::at(&pickle, id)?))),
            )
        };
        let wrapped = |wrapper| pickle.entries(pickle.root).find(|(key, _)| *key == wrapper);
        let dicts =
            WRAPPERS.into_iter().filter_map(wrapped).map(|(_, dict)| dict).chain([pickle.root]);
        let tensors =
            dicts.map(tensors_of).find(|tensors| !tensors.is_empty()).ok_or_else(|| {
                Fault::Unsupported("something other than a dictionary of tensors".into())
            })?;
        Ok(Self { tensors, bytes, storages })
    }

    /// The row-major values.
    pub fn values(&self, view: &View) -> Result<Vec<f32>, Fault> {
        let number: fn(&[u8]) -> f32 = match view.storage.kind.as_str() {
            "DoubleStorage" => |bytes| f64::from_bits(little_endian(bytes) as u64) as f32,
            "FloatStorage" => |bytes| f32::from_bits(little_endian(bytes) as u32),
            "HalfStorage" => |bytes| f16::from_bits(little_endian(bytes) as u16).into(),
            "BFloat16Storage" => |bytes| bf16::from_bits(little_endian(bytes) as u16).into(),
            kind => return Err(Fault::Unsupported(format!("a {kind:?}"))),
        };
        self.gather(view, number).ok_or(Fault::Damaged)
    }

    /// `None` if the values are not all there.
    fn gather(&self, view: &View, number: fn(&[u8]) -> f32) -> Option<Vec<f32>> {
        let View { storage, offset, shape, strides } = view;
        let bytes: Cow<[u8]> = match &self.storages {
            Storages::Appended(places) => {
                self.bytes.as_ref()[places.get(&storage.key)?.clone()].into()
            }
            Storages::Zipped(folder) => {
                unzipped(self.bytes.as_ref(), &format!("{folder}data/{}", storage.key))?.into()
            }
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
        let &[storage, offset, shape, strides, ..] =
            arguments(id, "_rebuild_tensor_v2").or(arguments(id, "_rebuild_tensor"))?
        else {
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

fn unzip(bytes: &[u8]) -> Result<(Pickle, Storages), Fault> {
    let archive = ZipArchive::new(Cursor::new(bytes)).or(Err(Fault::Damaged))?;
    let folder = archive.file_names().find_map(|name| name.strip_suffix("data.pkl"));
    let folder = folder.ok_or(Fault::Unsupported("an archive of other files".into()))?;
    let pickle = unzipped(bytes, &format!("{folder}data.pkl")).ok_or(Fault::Damaged)?;
    Ok((Pickle::read(&mut &pickle[..])?, Storages::Zipped(folder.into())))
}

/// Reading to the end checks the file's CRC. PyTorch never compresses, so none outgrows its archive.
fn unzipped(bytes: &[u8], name: &str) -> Option<Vec<u8>> {
    let (mut archive, mut content) = (ZipArchive::new(Cursor::new(bytes)).ok()?, Vec::new());
    archive.by_name(name).ok()?.take(bytes.len() as u64).read_to_end(&mut content).ok()?;
    Some(content)
}

fn split(bytes: &[u8]) -> Result<(Pickle, Storages), Fault> {
    let mut rest = bytes;
    let first = Pickle::read(&mut rest);
    // PyTorch begins with a magic number, in a pickle of its own.
    let has_magic = first.is_ok() && bytes.len() - rest.len() <= MAGIC_BYTES;
    if !has_magic && bytes.len() > MAGIC_BYTES {
        return Err(Fault::Unsupported("another format than PyTorch's".into()));
    }
    let mut next = || Pickle::read(&mut rest);
    let [_version, _system, pickle, keys] = [next()?, next()?, next()?, next()?];
    let places = locate(&pickle, &keys, bytes, rest).ok_or(Fault::Damaged)?;
    Ok((pickle, Storages::Appended(places)))
}

/// Where in `bytes` each storage is. They make up its end, `rest`, in the order of `keys`.
fn locate(
    pickle: &Pickle,
    keys: &Pickle,
    bytes: &[u8],
    mut rest: &[u8],
) -> Option<HashMap<String, Range<usize>>> {
    let mut places = HashMap::new();
    let storages = pickle.objects.iter().filter_map(|object| Storage::of(pickle, object));
    let sizes: HashMap<_, _> =
        storages.map(|storage| (storage.key.clone(), storage.element_size())).collect();
    for &key in keys.items(keys.root)? {
        let key = keys.text(key)?;
        let length = little_endian(rest.split_off(..8)?).checked_mul((*sizes.get(key)?)?)?;
        let start = bytes.len() - rest.len();
        places.insert(key.into(), start..start + rest.split_off(..length)?.len());
    }
    Some(places)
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
        assert_eq!(file.values(&View { offset: 2, ..transposed }), Err(Fault::Damaged));
    }
}
