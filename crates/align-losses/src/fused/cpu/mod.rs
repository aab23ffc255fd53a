//! The kernels of the CPU backend. Lists are shared among threads and never split, so results do
//! not depend on the number of threads.

mod alignment;
mod comparison;
mod list;
mod pairs;
mod pointwise;
mod ranking;
mod ranks;
mod rows;
mod short;
mod softmax;

use std::sync::Mutex;

use fused_ops::Matrix;
use pulp::{Arch, Simd, WithSimd};

use super::Op;
use crate::alignment::{Alignment, BuiltIn};
use crate::ranking::Formula;
use alignment::Task;
use list::{Column, List};
use ranking::Ranking;
use ranks::Ranks;
use short::ShortLists;

/// Less work than this, in pairs of items, takes no longer than waking a thread.
const PAIRS_PER_TASK: usize = 70_000;
/// An item's own work costs about as much as this many pairs.
const PAIRS_PER_ITEM: usize = 8;

pub fn run(op: Op, inputs: Vec<Matrix>) -> Vec<Matrix> {
    run_on(Arch::new(), op, inputs)
}

pub fn scale_rows(mut rows: Matrix, factors: Matrix) -> Matrix {
    let width = rows.columns();
    let scaled = rows.values_mut().chunks_exact_mut(width).zip(factors.values());
    Arch::new().dispatch(
        #[inline(always)]
        || {
            for (row, factor) in scaled {
                row.iter_mut().for_each(|value| *value *= factor);
            }
        },
    );
    rows
}

fn run_on(arch: Arch, op: Op, inputs: Vec<Matrix>) -> Vec<Matrix> {
    let lists = inputs[0].rows();
    let widths: Vec<_> = inputs.iter().map(Matrix::columns).collect();
    let output_widths = op.output_widths(&widths);
    let mut outputs: Vec<_> = output_widths.iter().map(|width| vec![0.0; lists * width]).collect();

    let worthwhile = (lists * pairs_per_list(op, &widths) / PAIRS_PER_TASK).max(1);
    let per_task = lists.div_ceil(worthwhile.min(4 * rayon::current_num_threads()));
    let mut tasks: Vec<_> = (0..lists.div_ceil(per_task))
        .map(|_| Rows { op, widths: &widths, inputs: Vec::new(), outputs: Vec::new() })
        .collect();
    for (input, width) in inputs.iter().zip(&widths) {
        let parts = input.values().chunks(per_task * width);
        tasks.iter_mut().zip(parts).for_each(|(task, part)| task.inputs.push(part));
    }
    for (output, width) in outputs.iter_mut().zip(&output_widths) {
        let parts = output.chunks_mut(per_task * width);
        tasks.iter_mut().zip(parts).for_each(|(task, part)| task.outputs.push(part));
    }
    share(tasks, |task| arch.dispatch(task));

    outputs
        .into_iter()
        .zip(output_widths)
        .map(|(values, width)| Matrix::new(values, width))
        .collect()
}

/// This thread starts at once, and others join as they wake. A parallel iterator would put it to
/// sleep, which can take as long as the work.
fn share<T: Send>(tasks: Vec<T>, work: impl Fn(T) + Sync) {
    let helpers = tasks.len().min(rayon::current_num_threads()) - 1;
    let tasks = Mutex::new(tasks.into_iter());
    let drain = || std::iter::from_fn(|| tasks.lock().ok()?.next()).for_each(&work);
    rayon::in_place_scope(|scope| {
        (0..helpers).for_each(|_| scope.spawn(|_| drain()));
        drain();
    });
}

fn pairs_per_list(op: Op, widths: &[usize]) -> usize {
    let items = widths[widths.len() - 1];
    match op {
        Op::Ranking(Formula::Softmax | Formula::ApproxMrr { .. }) => items * PAIRS_PER_ITEM,
        Op::Alignment(Alignment { similarity, .. }) => {
            let partners = if matches!(similarity, BuiltIn::Rank(_)) { items } else { 0 };
            (widths[0] + widths[1]) * (partners + PAIRS_PER_ITEM)
        }
        _ => items * (items + PAIRS_PER_ITEM),
    }
}

/// Some consecutive rows of an [`Op`]'s inputs, and of its outputs, which start as zeros.
struct Rows<'a> {
    op: Op,
    widths: &'a [usize],
    inputs: Vec<&'a [f32]>,
    outputs: Vec<&'a mut [f32]>,
}

impl WithSimd for Rows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // As in `sum_pairs`, `vectorize` keeps the large frames apart.
        match self.op {
            Op::Ranking(formula) => simd.vectorize(
                #[inline(always)]
                || self.ranking(simd, formula),
            ),
            Op::Alignment(settings) => simd.vectorize(
                #[inline(always)]
                || self.alignment(simd, settings),
            ),
            Op::Ranks { alpha } | Op::RanksBackward { alpha } => self.ranks(simd, alpha as f32),
        }
    }
}

impl Rows<'_> {
    #[inline(always)]
    fn ranking<S: Simd>(mut self, simd: S, formula: Formula) {
        let (&[scores, labels, mask], [values, counts, gradient]) =
            (&self.inputs[..], &mut self.outputs[..])
        else {
            unreachable!("a ranking loss has three inputs and three outputs")
        };
        if matches!(formula, Formula::Softmax) {
            return softmax::softmax(simd, [scores, labels, mask], [values, counts, gradient]);
        }
        let items = self.widths[0];
        let (mut list, mut ranking) = (List::new(simd), Ranking::new(simd, items));
        let mut short = match formula {
            Formula::ApproxNdcg { alpha, ndcg } => ShortLists::new(simd, items, alpha as f32, ndcg),
            _ => None,
        };
        for row in 0..values.len() {
            if let Some(short) = &mut short {
                let (start, lane) = (row * items, row % S::F32_LANES);
                if lane == 0 {
                    short.compute(&scores[start..], &labels[start..], &mask[start..]);
                }
                if let Some(value) = short.result(lane, &mut gradient[start..][..items]) {
                    (values[row], counts[row]) = (value, 1.0);
                    continue;
                }
            }
            list.select(&mask[row * items..][..items]);
            if list.len > 0 {
                let faults = list.load(&scores[row * items..], &mut ranking.scores)
                    + list.load(&labels[row * items..], &mut ranking.labels);
                let ((value, count), fault) = (ranking.compute(&list, formula), faults.sum());
                (values[row], counts[row]) = (value + fault, count);
                list.add_to(&mut gradient[row * items..], &ranking.gradient, 1.0 + fault);
            }
        }
    }

    #[inline(always)]
    fn alignment<S: Simd>(mut self, simd: S, settings: Alignment) {
        let [values, counts, first_gradient, second_gradient] = &mut self.outputs[..] else {
            unreachable!("the alignment loss has four outputs")
        };
        let (inputs, widths) = (&self.inputs, self.widths);
        let tasks = [(0, first_gradient), (1, second_gradient)].map(|(task, gradient)| Task {
            maps: inputs[task],
            labels: inputs[2 + task],
            gradient,
            choices: widths[task] / (settings.maps * widths[4]),
        });
        alignment::align(simd, settings, tasks, inputs[4], [values, counts]);
    }

    #[inline(always)]
    fn ranks<S: Simd>(mut self, simd: S, alpha: f32) {
        let (items, mask) = (self.widths[0], self.inputs[self.inputs.len() - 1]);
        let (mut list, mut ranks) = (List::new(simd), Ranks::new(simd, items));
        let (mut loaded, mut gradient) = (Column::new(simd, items), Column::new(simd, items));
        for (row, (mask, output)) in
            mask.chunks(items).zip(self.outputs[0].chunks_mut(items)).enumerate()
        {
            let is_forward = matches!(self.op, Op::Ranks { .. });
            if is_forward {
                output.iter_mut().zip(mask).for_each(|(rank, real)| *rank = 1.0 - real);
            }
            list.select(mask);
            if list.len > 0 {
                let fault = list.load(&self.inputs[0][row * items..], &mut loaded).sum();
                ranks.prepare(&list, &loaded, alpha);
                if is_forward {
                    ranks.forward(&list);
                } else {
                    list.load(&self.inputs[1][row * items..], &mut loaded);
                    ranks.backward(&list, &loaded, &mut gradient);
                }
                list.add_to(
                    output,
                    if is_forward { &ranks.values } else { &gradient },
                    1.0 + fault,
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::ranking::{Gain, Ndcg, Penalty};

    /// The other tests meet only the widest instructions of the machine that runs them.
    #[test]
    fn every_instruction_set_gives_the_same_results() {
        [10, 150].into_iter().for_each(compare_instruction_sets);
    }

    fn compare_instruction_sets(items: usize) {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let mut random = |draw: fn(&mut ChaCha8Rng) -> f32| {
            let values: Vec<_> = (0..3 * 150).map(|_| draw(&mut rng)).collect();
            Matrix::new(values, items)
        };
        let inputs = vec![
            random(|rng| rng.random_range(-3.0..3.0)),
            random(|rng| rng.random_range(0..4) as f32),
            random(|rng| f32::from(rng.random_bool(0.9))),
        ];
        let narrower = [
            Some(Arch::Scalar),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Arch::V3),
        ];
        let ndcg = Ndcg::new(Gain::Pow2, Some(20));
        for formula in [
            Formula::ApproxNdcg { alpha: 2.0, ndcg },
            Formula::ApproxNdcg { alpha: 20.0, ndcg },
            Formula::ApproxMrr { alpha: 2.0 },
            Formula::ListMle,
            Formula::Softmax,
            Formula::Pairwise { penalty: Penalty::Logistic, weights: Some(ndcg) },
            Formula::Pairwise { penalty: Penalty::Hinge, weights: None },
        ] {
            let run = |arch| run_on(arch, Op::Ranking(formula), inputs.clone());
            for arch in narrower.into_iter().flatten() {
                for (found, widest) in run(arch).iter().zip(run(Arch::new())) {
                    let (found, widest) = (found.values(), widest.values());
                    let tolerance = 1e-3 * widest.iter().fold(0.0, |most, x| x.abs().max(most));
                    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance;
                    assert!(found.iter().zip(widest).all(is_close), "{formula:?} on {arch:?}");
                }
            }
        }
    }
}
