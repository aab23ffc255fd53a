//! Seeded damage to a file's bytes, or to the values in its JSON.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

/// Copies that are each cut, flipped, spliced, zeroed or shuffled in one place.
pub fn damaged_bytes(original: &[u8], count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let damage = move || {
        let mut bytes = original.to_vec();
        let [at, other] = [(); 2].map(|()| rng.random_range(0..bytes.len()));
        let span = at..bytes.len().min(at + rng.random_range(1..24));
        match rng.random_range(0..6) {
            0 => bytes.truncate(at),
            1 => bytes[at] ^= 1 << rng.random_range(0..8),
            2 => drop(bytes.splice(other..other, original[span].to_vec())),
            3 => drop(bytes.drain(span)),
            4 => bytes[span].fill(0),
            _ => bytes.swap(at, other),
        }
        bytes
    };
    std::iter::repeat_with(damage).filter(move |bytes| bytes != original).take(count)
}

/// Copies in which one value is replaced, by an awkward one or by another of the document's.
pub fn swapped_values(original: &Value, count: usize) -> impl Iterator<Item = Value> {
    let pointers = pointers(original);
    let awkward = json!([null, true, -1, 0, 1, 4, 0.5, 1e39, u64::MAX, "", "..", [], [[]], {}]);
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    (0..count).map(move |_| {
        let [to, from] = [(); 2].map(|()| &pointers[rng.random_range(0..pointers.len())]);
        let value = awkward.get(rng.random_range(0..28)).or(original.pointer(from));
        let mut document = original.clone();
        *document.pointer_mut(to).unwrap() = value.unwrap().clone();
        document
    })
}

/// The JSON pointer of every value inside `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(i, v)| (i.to_string(), v)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, v)| (key.clone(), v)).collect(),
        _ => Vec::new(),
    };
    let below = |(key, child)| {
        [String::new()].into_iter().chain(pointers(child)).map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}
