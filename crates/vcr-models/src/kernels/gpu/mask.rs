//! [`Mask`] on a GPU. It drops the same values as on the CPU.

use cubecl::prelude::*;

use crate::kernels::Mask;

#[derive(CubeLaunch, CubeType, Clone, Copy)]
pub struct Keys {
    first: u32,
    second: u32,
    threshold: u32,
    scale: f32,
}

/// A kernel that is told that there is no mask never reads these.
pub fn keys<R: Runtime>(mask: Option<Mask>) -> KeysLaunch<R> {
    let Mask { keys: [first, second], threshold, scale, .. } =
        mask.unwrap_or(Mask::new([0; 2], 0.0));
    KeysLaunch::new(first, second, threshold, scale)
}

#[cube]
fn hash(keys: &Keys, position: u32) -> u32 {
    let a = position ^ keys.first;
    let b = (a ^ (a >> 16)) * 0x85eb_ca6bu32 + keys.second;
    let c = (b ^ (b >> 13)) * 0xc2b2_ae35u32;
    c ^ (c >> 16)
}

#[cube]
pub fn part(keys: &Keys, part: usize) -> Keys {
    let position = 2 * part as u32;
    Keys {
        first: hash(keys, position),
        second: hash(keys, position + 1),
        threshold: keys.threshold,
        scale: keys.scale,
    }
}

/// What the value at `position` is multiplied by.
#[cube]
pub fn factor(keys: &Keys, position: usize) -> f32 {
    select(hash(keys, position as u32) >= keys.threshold, keys.scale, 0.0f32)
}

/// The same for the vector at `index`.
#[cube]
pub fn factors<N: Size>(keys: &Keys, index: usize) -> Vector<f32, N> {
    let mut factors = Vector::<f32, N>::new(0.0f32);
    #[unroll]
    for lane in 0..N::value() {
        factors[lane] = factor(keys, index * N::value() + lane);
    }
    factors
}
