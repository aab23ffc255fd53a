//! A view's patches: their pixels, and where they lie. They come token by token, so that merging
//! them moves nothing.

use burn::prelude::*;
use image::RgbImage;
use itertools::iproduct;

use super::{TowerConfig, View};
use crate::kernels::{Constant, Rotary};
use crate::layers::select_rows;

/// A patch's row and column, and those that its view has.
#[derive(Clone, Copy)]
pub struct Place {
    at: [usize; 2],
    of: [usize; 2],
}

impl Place {
    pub const FILLER: Self = Self { at: [0; 2], of: [1; 2] };
}

impl TowerConfig {
    pub(super) fn places(&self, [rows, columns]: View) -> impl Iterator<Item = Place> + use<> {
        let merged = self.merged;
        iproduct!(0..rows, 0..columns, 0..merged, 0..merged).map(move |(row, column, y, x)| Place {
            at: [row * merged + y, column * merged + x],
            of: [rows * merged, columns * merged],
        })
    }

    /// The bytes of each patch, colour by colour. Any strip that is narrower than a token is left out.
    pub fn patches(&self, view: &RgbImage) -> Vec<f32> {
        let (side, stride) = (self.patch, 3 * view.width() as usize);
        let size = [view.height(), view.width()].map(|length| length as usize / side / self.merged);
        let mut values = Vec::with_capacity(view.len());
        for Place { at: [row, column], .. } in self.places(size) {
            for (colour, y) in iproduct!(0..3, 0..side) {
                let line =
                    &view.as_raw()[(row * side + y) * stride + 3 * column * side..][..3 * side];
                values.extend(line[colour..].iter().step_by(3).copied().map(f32::from));
            }
        }
        values
    }

    /// From rows of [`patches`](Self::patches) to what the tower was trained on.
    pub fn normalised<B: Backend>(&self, patches: Tensor<B, 2>) -> Tensor<B, 2> {
        let (scale, mean, std) = self.preprocessor.statistics();
        let [mean, std] = [mean, std].map(|colours| {
            let row = colours.map(|value| vec![value; self.patch.pow(2)]).concat();
            Tensor::from_data(TensorData::new(row, [1, self.patch_width()]), &patches.device())
        });
        (patches * scale - mean) / std
    }

    /// Each place's learnt position, bilinear between its four nearest in `table`.
    pub(super) fn learnt_positions<B: Backend>(
        &self,
        table: Tensor<B, 2>,
        places: &[Place],
    ) -> Tensor<B, 2> {
        let (side, device) = (self.positions, table.device());
        let tap = |place: &Place, steps: [usize; 2]| {
            let [(row, down), (column, across)] = [0, 1].map(|axis| {
                let exact =
                    (place.at[axis] * (side - 1)) as f64 / (place.of[axis] - 1).max(1) as f64;
                let share = if steps[axis] == 0 { 1.0 - exact.fract() } else { exact.fract() };
                ((exact as usize + steps[axis]).min(side - 1), share)
            });
            (row * side + column, (down * across) as f32)
        };
        let terms = [[0, 0], [0, 1], [1, 0], [1, 1]].into_iter().filter_map(|steps| {
            let (rows, shares): (Vec<_>, Vec<_>) = places.iter().map(|own| tap(own, steps)).unzip();
            shares.iter().any(|&share| share > 0.0).then(|| {
                let shares = Tensor::from_data(TensorData::new(shares, [rows.len(), 1]), &device);
                select_rows(table.clone(), rows) * shares
            })
        });
        terms.reduce(Tensor::add).expect("the first tap has a share")
    }

    /// Half of a head's pairs turn with a place's row, and half with its column.
    pub(super) fn rotary(&self, places: &[Place]) -> Option<Rotary> {
        let (theta, width) = (self.rope_theta?, self.width / self.heads);
        let rates = Vec::from_iter(
            (0..width / 4).map(|pair| theta.powf(4.0 * pair as f32 / width as f32).recip()),
        );
        let last = places.iter().flat_map(|place| place.at).fold(0, usize::max);
        let tables = [f32::cos, f32::sin].map(|function| {
            Vec::from_iter(iproduct!(0..=last, &rates).map(|(at, rate)| function(at as f32 * rate)))
        });
        let mut angles = Vec::with_capacity(places.len() * width);
        for (place, table, axis) in iproduct!(places, &tables, 0..2) {
            angles.extend_from_slice(&table[place.at[axis] * rates.len()..][..rates.len()]);
        }
        let angles = Constant::new(TensorData::new(angles, [places.len(), width]));
        Some(Rotary { angles, heads: self.heads, group: 1 })
    }
}
