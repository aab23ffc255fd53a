//! The tensor cores: `nvcuda::wmma`, `mma.sync`, `ldmatrix` and `stmatrix`. The layouts are those
//! of the PTX manual's "Warp Level Matrix Multiply-Accumulate Instructions".

use super::access::{mapped_from, touch};
use super::clocks::CLOCKS;
use super::numbers::Type;
use super::threads::{Lanes, WarpOperation};
use super::warp::with_warp;
use super::{arena, fault, undefined};
use crate::card::{CARD, WARP};

/// Room for the largest of `wmma`'s matrices, by row.
type Matrix = [f32; 32 * 16];

/// A lane's part of a `wmma` matrix. Its layout is unspecified, and here a lane has one 32nd in a
/// run, as on no card. `kernel.h` has the same fields.
#[derive(Clone, Copy)]
#[repr(C)]
struct Fragment {
    values: *mut u8,
    kind: Type,
    rows: usize,
    columns: usize,
}

impl Fragment {
    /// The lane's part of `matrix`, with its length in bytes.
    fn part(&self, matrix: &mut Matrix, lane: usize) -> (*mut u8, usize) {
        let bytes = self.rows * self.columns * self.kind.bytes() / WARP;
        (matrix.as_mut_ptr().cast::<u8>().wrapping_add(lane * bytes), bytes)
    }
}

unsafe fn gather(fragments: impl Iterator<Item = Fragment>, matrix: &mut Matrix) {
    for (lane, fragment) in fragments.enumerate() {
        let (part, bytes) = fragment.part(matrix, lane);
        unsafe { part.copy_from_nonoverlapping(fragment.values, bytes) };
    }
}

unsafe fn scatter(matrix: &mut Matrix, fragments: impl Iterator<Item = Fragment>) {
    for (lane, fragment) in fragments.enumerate() {
        let (part, bytes) = fragment.part(matrix, lane);
        unsafe { part.copy_to_nonoverlapping(fragment.values, bytes) };
    }
}

/// The arguments of an operation that has all 32 lanes.
unsafe fn arguments<T>(lanes: &Lanes) -> [&T; WARP] {
    lanes.map(|lane| unsafe { &*lane.cast() })
}

/// `sums += left · right`, all by row. Every shape has a multiple of 8 columns.
fn multiply_add(sums: &mut [f32], left: &[f32], right: &[f32], [m, n, k]: [usize; 3]) {
    for (sums, left) in sums.chunks_exact_mut(n).zip(left.chunks_exact(k)).take(m) {
        for (eight, sums) in sums.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let mut added = [0.0; 8];
            for (factor, right) in left.iter().zip(right.chunks_exact(n)) {
                let right = &right.as_chunks::<8>().0[eight];
                (0..8).for_each(|column| added[column] += factor * right[column]);
            }
            (0..8).for_each(|column| sums[column] += added[column]);
        }
    }
}

struct Move {
    fragment: Fragment,
    memory: usize,
    stride: usize,
    by_column: bool,
    stores: bool,
}

unsafe fn move_fragments(lanes: &Lanes, line: i32) {
    let moves = unsafe { arguments::<Move>(lanes) };
    let &Move { fragment, memory, stride, by_column, stores } = moves[0];
    let (bytes, Fragment { rows, columns, .. }) = (fragment.kind.bytes(), fragment);
    let (runs, length) = if by_column { (columns, rows) } else { (rows, columns) };
    if moves.iter().any(|own| (own.memory, own.stride) != (memory, stride)) {
        fault(line, "wmma: the lanes' pointers or strides differ");
    }
    if memory % 32 != 0 {
        undefined(line, "wmma: the pointer is not a multiple of 32 bytes");
    }
    if stride * bytes % 16 != 0 {
        undefined(line, "wmma: the stride is not a multiple of 16 bytes");
    }
    if stores && stride < length {
        undefined(line, "wmma: the stored rows overlap");
    }

    let (fragments, mut matrix) = (moves.iter().map(|own| own.fragment), [0.0; _]);
    if stores {
        unsafe { gather(fragments.clone(), &mut matrix) };
    }
    CLOCKS.order_warp();
    for run in 0..runs {
        let start = memory + run * stride * bytes;
        touch(start, length * bytes, stores, line);
        for step in 0..length {
            let index = if by_column { step * runs + run } else { run * length + step };
            let (stored, held) =
                (start + step * bytes, matrix.as_mut_ptr() as usize + index * bytes);
            let (from, to) = if stores { (held, stored) } else { (stored, held) };
            match bytes {
                2 => unsafe { *(to as *mut u16) = *(from as *const u16) },
                _ => unsafe { *(to as *mut u32) = *(from as *const u32) },
            }
        }
    }
    CLOCKS.order_warp();
    if !stores {
        unsafe { scatter(&mut matrix, fragments) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn emu_wmma_move(
    fragment: Fragment,
    memory: usize,
    stride: usize,
    by_column: bool,
    stores: bool,
    line: i32,
) {
    static MOVE: WarpOperation = WarpOperation { run: move_fragments, is_aligned: true };
    with_warp(&MOVE, &mut Move { fragment, memory, stride, by_column, stores }, line);
}

/// Each lane gives the fragments a, b, c and d.
unsafe fn multiply_fragments(lanes: &Lanes, line: i32) {
    let fragments = unsafe { arguments::<[Fragment; 4]>(lanes) };
    let [first, _, _, result] = *fragments[0];
    if result.kind != Type::F32 {
        fault(line, "not emulated: sums of 16 bits");
    }
    let (mut stored, mut matrices): (Matrix, [Matrix; 3]) = ([0.0; _], [[0.0; _]; 3]);
    for (which, matrix) in matrices.iter_mut().enumerate() {
        let Fragment { kind, rows, columns, .. } = fragments[0][which];
        unsafe {
            gather(fragments.iter().map(|own| own[which]), &mut stored);
            kind.read_factors(stored.as_ptr().cast(), &mut matrix[..rows * columns], line);
        }
    }
    let [left, right, sums] = &mut matrices;
    multiply_add(sums, left, right, [result.rows, result.columns, first.columns]);
    unsafe { scatter(sums, fragments.iter().map(|own| own[3])) };
}

#[unsafe(no_mangle)]
extern "C" fn emu_wmma_multiply(d: Fragment, a: Fragment, b: Fragment, c: Fragment, line: i32) {
    static MULTIPLY: WarpOperation = WarpOperation { run: multiply_fragments, is_aligned: true };
    with_warp(&MULTIPLY, &mut [a, b, c, d], line);
}

struct Multiply {
    kind: Type,
    k: usize,
    /// The addresses of the lane's registers: 4 of d, then those of a and b, and 4 of c.
    registers: *const *mut u32,
}

/// m16n8k8 in TF32 or f16, or m16n8k16 in 16 bits. A register holds two values of 16 bits.
unsafe fn multiply_registers(lanes: &Lanes, line: i32) {
    let lanes = unsafe { arguments::<Multiply>(lanes) };
    let &Multiply { kind, k, .. } = lanes[0];
    // Both factors lie along k, in rows of 4 or 8 registers.
    let row = k * kind.bytes() / 4;
    let (of_a, of_b) = (row / 2, row / 4);
    let (mut a, mut b, mut sums) = ([0; 16 * 8], [0; 8 * 8], [[0.0; 8]; 16]);
    for (lane, own) in lanes.into_iter().enumerate() {
        let (group, member) = (lane / 4, lane % 4);
        let read = |number| unsafe { **own.registers.add(number) };
        for i in 0..of_a {
            a[(group + i % 2 * 8) * row + member + i / 2 * 4] = read(4 + i);
        }
        for i in 0..of_b {
            b[group * row + member + 4 * i] = read(4 + of_a + i);
        }
        for i in 0..4 {
            sums[group + i / 2 * 8][2 * member + i % 2] = f32::from_bits(read(4 + of_a + of_b + i));
        }
    }
    let (mut left, mut by_column, mut right) = ([0.0; 16 * 16], [0.0; 8 * 16], [[0.0; 8]; 16]);
    unsafe {
        kind.read_factors(a.as_ptr().cast(), &mut left[..16 * k], line);
        kind.read_factors(b.as_ptr().cast(), &mut by_column[..8 * k], line);
    }
    for (term, row) in right[..k].iter_mut().enumerate() {
        *row = std::array::from_fn(|column| by_column[column * k + term]);
    }
    multiply_add(sums.as_flattened_mut(), &left, right.as_flattened(), [16, 8, k]);
    for (lane, own) in lanes.into_iter().enumerate() {
        for i in 0..4 {
            let sum = sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
            unsafe { **own.registers.add(i) = sum.to_bits() };
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn emu_mma(kind: Type, k: usize, registers: *const *mut u32, line: i32) {
    static MULTIPLY: WarpOperation = WarpOperation { run: multiply_registers, is_aligned: true };
    let since = match (kind, k) {
        (Type::F16, 8) => 75,
        (Type::Tf32, 8) | (Type::F16 | Type::Bf16, 16) => 80,
        _ => fault(line, "not emulated: this shape of mma.sync"),
    };
    if CARD.capability < since {
        fault(line, "this card lacks this shape of mma.sync");
    }
    with_warp(&MULTIPLY, &mut Multiply { kind, k, registers }, line);
}

struct Rows {
    stores: bool,
    count: usize,
    transposes: bool,
    /// Of the row that this lane names, in shared memory.
    offset: usize,
    registers: *const *mut u16,
}

/// Lanes 8m to 8m + 7 name the rows of matrix m, which is 8 × 8 values of 16 bits.
unsafe fn move_rows(lanes: &Lanes, line: i32) {
    let lanes = unsafe { arguments::<Rows>(lanes) };
    let &Rows { stores, count, transposes, .. } = lanes[0];
    CLOCKS.order_warp();
    for (number, naming) in lanes[..8 * count].iter().enumerate() {
        let (matrix, row, start) = (number / 8, number % 8, *arena::START + naming.offset);
        if start % 16 != 0 {
            fault(line, "misaligned row in ldmatrix or stmatrix");
        }
        if !arena::is_shared(start) || mapped_from(start) < 16 {
            fault(line, "illegal address in ldmatrix or stmatrix");
        }
        touch(start, 16, stores, line);
        for column in 0..8 {
            let index = if transposes { 8 * column + row } else { 8 * row + column };
            unsafe {
                let held = lanes[index / 2].registers.add(matrix).read().add(index % 2);
                let stored = (start as *mut u16).add(column);
                if stores { *stored = *held } else { *held = *stored }
            }
        }
    }
    CLOCKS.order_warp();
}

#[unsafe(no_mangle)]
extern "C" fn emu_move_matrices(
    stores: bool,
    count: usize,
    transposes: bool,
    offset: u32,
    registers: *const *mut u16,
    line: i32,
) {
    static MOVE: WarpOperation = WarpOperation { run: move_rows, is_aligned: true };
    if CARD.capability < if stores { 90 } else { 75 } {
        fault(line, "this card lacks ldmatrix or stmatrix");
    }
    let offset = offset as usize;
    with_warp(&MOVE, &mut Rows { stores, count, transposes, offset, registers }, line);
}
