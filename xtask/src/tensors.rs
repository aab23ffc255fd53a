//! Named tensors on the host: their files, and how far two sets of them are apart.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use vcr_data::store::f16;

pub type Values = BTreeMap<String, Vec<f32>>;
/// Each has its shape too.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// The f32 and f16 tensors of a safetensors file.
pub fn read(path: &Path) -> Result<Tensors> {
    let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
    let mut tensors = Tensors::new();
    for (name, view) in SafeTensors::deserialize(&bytes)?.tensors() {
        let values = match view.dtype() {
            Dtype::F32 => {
                view.data().as_chunks().0.iter().map(|&own| f32::from_le_bytes(own)).collect()
            }
            Dtype::F16 => view
                .data()
                .as_chunks()
                .0
                .iter()
                .map(|&own| f16::from_le_bytes(own).into())
                .collect(),
            _ => continue,
        };
        tensors.insert(name, (view.shape().into(), values));
    }
    Ok(tensors)
}

pub fn write(path: &Path, tensors: &Tensors) -> Result<()> {
    let mut views = Vec::new();
    for (name, (shape, values)) in tensors {
        views.push((
            name,
            TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?,
        ));
    }
    Ok(safetensors::serialize_to_file(views, None, path)?)
}

/// Moves the input of each ReLU in a checkpoint far from 0, to one side or the other. In a small
/// model, one ReLU that rounding flips changes every gradient by half.
pub fn avoid_relu_kinks(path: &Path) -> Result<()> {
    const BEFORE_RELU: [&str; 3] = ["hidden.bias", "object_projection.bias", "obj_downsample.bias"];
    let mut tensors = read(path)?;
    for (name, (_, values)) in &mut tensors {
        if BEFORE_RELU.iter().any(|end| name.ends_with(end)) {
            for (index, value) in values.iter_mut().enumerate() {
                *value += if index % 4 == 0 { -4.0 } else { 4.0 };
            }
        }
    }
    write(path, &tensors)
}

/// NaN counts as infinity.
pub fn largest(gaps: impl IntoIterator<Item = f64>) -> f64 {
    gaps.into_iter().fold(0.0, |most, gap| if gap.is_nan() { f64::INFINITY } else { gap.max(most) })
}

fn norm(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// Infinite if `found` lacks the tensor.
fn distance(expected: &[f32], found: Option<&Vec<f32>>) -> f64 {
    let found = found.filter(|found| found.len() == expected.len());
    found.map_or(f64::INFINITY, |found| norm(expected.iter().zip(found).map(|(a, b)| a - b)))
}

/// The distance of all tensors together, as a share of their norm.
pub fn whole_gap(expected: &Values, found: &Values) -> f64 {
    let squares = expected.iter().map(|(name, values)| distance(values, found.get(name)).powi(2));
    largest([squares.sum::<f64>().sqrt() / norm(expected.values().flatten().copied())])
}

/// The same for the worst tensor, with its name. One that is nearly 0 counts as 1 % of the largest.
pub fn worst_gap(expected: &Values, found: &Values) -> (f64, String) {
    let size = |values: &Vec<f32>| norm(values.iter().copied());
    let floor = (largest(expected.values().map(size)) / 100.0).max(f64::MIN_POSITIVE);
    let gaps = expected.iter().map(|(name, values)| {
        (largest([distance(values, found.get(name)) / size(values).max(floor)]), name.clone())
    });
    gaps.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gradient_of_the_right_norm_can_be_wrong() {
        let named =
            |a: [f32; 2], b: f32| Values::from([("a".into(), a.into()), ("b".into(), vec![b])]);
        let expected = named([30.0, 40.0], 1.0);
        assert_eq!(whole_gap(&expected, &expected), 0.0);
        assert!(whole_gap(&expected, &named([40.0, 30.0], 1.0)) > 0.28);
        assert_eq!(worst_gap(&expected, &named([30.0, 40.0], -1.0)), (2.0, "b".into()));
        assert_eq!(whole_gap(&expected, &named([30.0, f32::NAN], 1.0)), f64::INFINITY);
        assert_eq!(worst_gap(&expected, &Values::new()).0, f64::INFINITY);
    }
}
