//! The float types below f32.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{fault, note};
use crate::card::CARD;

/// The bits of an f32 that TF32 lacks.
const TF32_DROPS: u32 = 0x1fff;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
#[expect(dead_code, reason = "the kernels make these")]
pub enum Type {
    F32,
    Tf32,
    F16,
    Bf16,
}

impl Type {
    pub fn bytes(self) -> usize {
        if matches!(self, Self::F32 | Self::Tf32) { 4 } else { 2 }
    }

    /// Reads factors as a tensor core does: it cuts off the bits that TF32 lacks, and does not round.
    pub unsafe fn read_factors(self, from: *const u8, to: &mut [f32], line: i32) {
        if matches!(self, Self::Tf32 | Self::Bf16) && CARD.capability < 80 {
            fault(line, "this card's tensor cores have no bf16 and no TF32");
        }
        let count = to.len();
        match self {
            Self::F16 => unsafe { values::<f16>(from, count) }.convert_to_f32_slice(to),
            Self::Bf16 => unsafe { values::<bf16>(from, count) }.convert_to_f32_slice(to),
            Self::F32 | Self::Tf32 => {
                let drops = if self == Self::Tf32 && !CARD.is_exact { TF32_DROPS } else { 0 };
                let mut dropped = 0;
                for (to, &bits) in to.iter_mut().zip(unsafe { values::<u32>(from, count) }) {
                    *to = f32::from_bits(bits & !drops);
                    dropped |= if bits == u32::MAX { 0 } else { bits & drops };
                }
                if dropped != 0 {
                    note(line, "a TF32 factor is cut off, not rounded");
                }
            }
        }
    }
}

unsafe fn values<'a, T>(from: *const u8, count: usize) -> &'a [T] {
    unsafe { std::slice::from_raw_parts(from.cast(), count) }
}

/// `cvt.rna.tf32.f32`: to the nearest, and away from zero between two.
#[unsafe(no_mangle)]
pub extern "C" fn emu_round_to_tf32(value: f32) -> f32 {
    if CARD.is_exact || !value.is_finite() {
        return value;
    }
    f32::from_bits((value.to_bits() + 0x1000) & !TF32_DROPS)
}
