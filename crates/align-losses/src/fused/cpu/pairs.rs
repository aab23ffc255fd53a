//! The loop over all pairs of a list's items, where nearly all the time goes.

use pulp::Simd;

use super::list::{Column, List};
use fused_ops::lanes::Lanes;

/// How many items meet each loaded block. Four keep the divider busy, and their sums fit in
/// registers.
const ITEMS_PER_SWEEP: usize = 4;

/// A function of two items, each with `IN` numbers, that adds to `OUT` sums of either.
pub trait Pair<S: Simd, const IN: usize, const OUT: usize>: Copy {
    fn add(
        self,
        i: [Lanes<S>; IN],
        j: [Lanes<S>; IN],
        sums_i: &mut [Lanes<S>; OUT],
        sums_j: &mut [Lanes<S>; OUT],
    );
}

/// Sets each item's sums over all its partners, itself included. A pair from two blocks is
/// computed once, for both of its items.
#[inline(always)]
pub fn sum_pairs<S: Simd, const IN: usize, const OUT: usize>(
    list: &List<S>,
    pair: impl Pair<S, IN, OUT>,
    inputs: [&Column<S>; IN],
    sums: [&mut Column<S>; OUT],
) {
    // This gives it a frame of its own. Unoptimised and in one frame, its uses overflow a stack.
    list.simd.vectorize(
        #[inline(always)]
        || sum_blocks(list, pair, inputs, sums),
    );
}

#[inline(always)]
fn sum_blocks<S: Simd, const IN: usize, const OUT: usize>(
    list: &List<S>,
    pair: impl Pair<S, IN, OUT>,
    inputs: [&Column<S>; IN],
    mut sums: [&mut Column<S>; OUT],
) {
    for block in list.blocks() {
        let (start, zero) = (block * S::F32_LANES, list.splat(0.0));
        let end = list.len.min(start + S::F32_LANES);

        let (mut own, mut within) = ([zero; IN], [zero; OUT]);
        for input in 0..IN {
            own[input] = inputs[input].at(block);
        }
        for item in start..end {
            pair.add(own, broadcast(list, inputs, item), &mut within, &mut [zero; OUT]);
        }
        for output in 0..OUT {
            sums[output].set(block, within[output]);
        }

        // Earlier blocks are full, so a spare lane is never anyone's partner.
        let mut item = if block == 0 { end } else { start };
        while item + ITEMS_PER_SWEEP <= end {
            sweep::<S, IN, OUT, ITEMS_PER_SWEEP>(list, pair, inputs, &mut sums, item, block);
            item += ITEMS_PER_SWEEP;
        }
        for item in item..end {
            sweep::<S, IN, OUT, 1>(list, pair, inputs, &mut sums, item, block);
        }
    }
}

/// Pairs `N` items, from `first` on, with all items of the first `blocks` blocks.
#[inline(always)]
fn sweep<S: Simd, const IN: usize, const OUT: usize, const N: usize>(
    list: &List<S>,
    pair: impl Pair<S, IN, OUT>,
    inputs: [&Column<S>; IN],
    sums: &mut [&mut Column<S>; OUT],
    first: usize,
    blocks: usize,
) {
    let (simd, zero) = (list.simd, list.splat(0.0));
    let (mut items, mut item_sums) = ([[zero; IN]; N], [[zero; OUT]; N]);
    for (offset, item) in items.iter_mut().enumerate() {
        *item = broadcast(list, inputs, first + offset);
    }
    // Cut to one length, the slices need no bounds checks in the loop.
    let inputs = inputs.map(|column| &column.blocks()[..blocks]);
    let earlier = sums.each_mut().map(|column| &mut column.blocks_mut()[..blocks]);
    for block in 0..blocks {
        let (mut own, mut own_sums) = ([zero; IN], [zero; OUT]);
        for input in 0..IN {
            own[input] = Lanes(simd, inputs[input][block]);
        }
        for output in 0..OUT {
            own_sums[output] = Lanes(simd, earlier[output][block]);
        }
        for offset in 0..N {
            pair.add(own, items[offset], &mut own_sums, &mut item_sums[offset]);
        }
        for output in 0..OUT {
            earlier[output][block] = own_sums[output].1;
        }
    }
    for (output, column) in sums.iter_mut().enumerate() {
        for (sum, lanes) in column.items_mut()[first..first + N].iter_mut().zip(&item_sums) {
            *sum += lanes[output].sum();
        }
    }
}

#[inline(always)]
fn broadcast<S: Simd, const IN: usize>(
    list: &List<S>,
    inputs: [&Column<S>; IN],
    item: usize,
) -> [Lanes<S>; IN] {
    let mut lanes = [list.splat(0.0); IN];
    for input in 0..IN {
        lanes[input] = list.splat(inputs[input].items()[item]);
    }
    lanes
}
