//! Hopper's bulk copies (TMA) of a tile of a tensor to shared memory. A copy lands at once, and the
//! check for races sees a thread that reads it without waiting.

use std::slice::from_raw_parts;

use super::access::touch;
use super::barriers::emu_barrier_arrive;
use super::numbers::emu_round_to_tf32;
use super::{arena, fault};
use crate::card::CARD;
use crate::memory::room_at;
use crate::{INVALID_VALUE, answer};

const MOST_AXES: usize = 5;
/// By the numbers of `CUtensorMapDataType`.
const VALUE_BYTES: [u8; 12] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4];
const TFLOAT32: u32 = 11;

/// Lies in a `CUtensorMap`. The innermost axis comes first. A kernel reads the first two fields.
#[repr(C)]
struct TensorMap {
    start: usize,
    /// Up to the end of the last value.
    bytes: usize,
    strides: [usize; MOST_AXES],
    sizes: [u32; MOST_AXES],
    tile: [u32; MOST_AXES],
    rank: u8,
    value_bytes: u8,
    swizzle_bytes: u8,
    is_tf32: bool,
}
const _: () = assert!(size_of::<TensorMap>() <= 128);

// It refuses what the driver's reference says that it refuses.
export! {
    cuTensorMapEncodeTiled: (
        to: *mut TensorMap, kind: u32, rank: u32, start: usize, sizes: *const u64,
        strides: *const u64, tile: *const u32, steps: *const u32, interleave: u32, swizzle: u32,
        _promotion: u32, fills_with_nan: u32
    ) {
        let rank = rank as usize;
        let is_aligned = (to as usize).is_multiple_of(64) && start.is_multiple_of(16);
        if CARD.capability < 90 || !is_aligned || !(1..=MOST_AXES).contains(&rank) {
            return INVALID_VALUE;
        }
        let skips = from_raw_parts(steps, rank).iter().any(|&step| step != 1);
        if kind > TFLOAT32 || interleave != 0 || swizzle > 3 || fills_with_nan != 0 || skips {
            fault(0, "not emulated: this kind of tensor map");
        }
        let (sizes, tile) = (from_raw_parts(sizes, rank), from_raw_parts(tile, rank));
        match TensorMap::new(kind, start, sizes, from_raw_parts(strides, rank - 1), tile, swizzle) {
            Some(map) => answer(to, map),
            None => INVALID_VALUE,
        }
    }
}

impl TensorMap {
    fn new(
        kind: u32,
        start: usize,
        sizes: &[u64],
        outer_strides: &[u64],
        tile: &[u32],
        swizzle: u32,
    ) -> Option<Self> {
        let value_bytes = VALUE_BYTES[kind as usize];
        let swizzle_bytes = if swizzle == 0 { 0 } else { 16 << swizzle };
        let row_bytes = tile[0] * u32::from(value_bytes);
        let is_valid = sizes.iter().all(|size| (1..1 << 32).contains(size))
            && tile.iter().all(|size| (1..=256).contains(size))
            && outer_strides.iter().all(|&stride| stride % 16 == 0 && stride < 1 << 40)
            && row_bytes.is_multiple_of(16)
            && (swizzle == 0 || row_bytes <= u32::from(swizzle_bytes));
        if !is_valid {
            return None;
        }
        if row_bytes < u32::from(swizzle_bytes) {
            fault(0, "not emulated: rows that are shorter than their swizzle");
        }
        let mut map = Self {
            start,
            bytes: value_bytes.into(),
            strides: [value_bytes.into(); MOST_AXES],
            sizes: [1; MOST_AXES],
            tile: [1; MOST_AXES],
            rank: sizes.len() as u8,
            value_bytes,
            swizzle_bytes,
            is_tf32: kind == TFLOAT32,
        };
        for axis in 0..sizes.len() {
            if axis > 0 {
                map.strides[axis] = outer_strides[axis - 1] as usize;
            }
            (map.sizes[axis], map.tile[axis]) = (sizes[axis] as u32, tile[axis]);
            map.bytes += (sizes[axis] as usize - 1) * map.strides[axis];
        }
        Some(map)
    }

    /// The address of the tile's `index`-th value, unless that lies outside the tensor.
    fn source(&self, corner: &[i32], index: usize) -> Option<usize> {
        let (mut address, mut rest) = (self.start, index as u32);
        for (axis, first) in corner.iter().enumerate() {
            let place = first + (rest % self.tile[axis]) as i32;
            let place = u32::try_from(place).ok().filter(|&place| place < self.sizes[axis])?;
            address += place as usize * self.strides[axis];
            rest /= self.tile[axis];
        }
        Some(address)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emu_bulk_load(
    to: usize,
    map: &TensorMap,
    corner: *const i32,
    rank: usize,
    barrier: usize,
    line: i32,
) {
    let corner = unsafe { from_raw_parts(corner, rank) };
    let (bytes, count) = (usize::from(map.value_bytes), map.tile.iter().product::<u32>() as usize);
    if rank != usize::from(map.rank) {
        fault(line, "a bulk copy's rank is not its tensor map's");
    }
    if !to.is_multiple_of(128) || corner[0] * bytes as i32 % 16 != 0 {
        fault(line, "misaligned bulk copy");
    }
    touch(to, count * bytes, true, line);
    let end = map.start + room_at(map.start);
    for index in 0..count {
        // A swizzle permutes the pieces of 16 bytes by which row of 128 they are in.
        let mut offset = to - *arena::START + index * bytes;
        if map.swizzle_bytes > 0 {
            offset ^= offset / 128 % usize::from(map.swizzle_bytes / 16) * 16;
        }
        let value = (*arena::START + offset) as *mut u8;
        match map.source(corner, index) {
            Some(from) if from >= end => fault(line, "illegal address in a bulk copy"),
            Some(from) => unsafe { value.copy_from_nonoverlapping(from as *const u8, bytes) },
            None => unsafe { value.write_bytes(0, bytes) },
        }
        if map.is_tf32 {
            unsafe { *value.cast() = emu_round_to_tf32(*value.cast()) };
        }
    }
    emu_barrier_arrive(barrier, 0, -((count * bytes) as i64), line);
}
