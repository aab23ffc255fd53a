//! Seeded properties of the alignment loss.

use align_losses::{
    AlignmentLoss, AlignmentLossConfig, Candidates, Cosine, Dot, NegativeKl, NegativeMse,
    RankConfig, Similarity, composed,
};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use rand::RngExt;
use rand::seq::SliceRandom;

use crate::support::{Cpu, Lists, Outcome, assert_is_derivative, rearrange, rng, tensor};

const BATCH: usize = 4;
/// The first task has three of these choices, and the second the other two.
const CHOICES: usize = 5;
/// Two layers of two heads.
const MAPS: usize = 4;
const LABELS: [[i32; BATCH]; 2] = [[2, 0, 1, 0], [0, 1, 1, 0]];
const LOSSES: usize = 12;

fn loss<B: Backend>(index: usize) -> AlignmentLoss<Box<dyn Similarity<B>>> {
    let similarity: Box<dyn Similarity<B>> = match index / 2 {
        0 => Box::new(Dot),
        1 => Box::new(Cosine),
        2 => Box::new(NegativeKl),
        3 => Box::new(NegativeMse),
        4 => Box::new(RankConfig::new().init()),
        _ => Box::new(RankConfig::new().with_scale_alpha(true).init()),
    };
    AlignmentLossConfig::new().with_margin((index % 2 == 1).then_some(0.3)).init(similarity)
}

struct Maps {
    objects: usize,
    /// `[BATCH, CHOICES, 2, 2, objects]`
    weights: Vec<f32>,
    mask: Vec<bool>,
}

impl Maps {
    fn random(seed: u64, objects: usize) -> Self {
        let (rng, count) = (&mut rng(seed), BATCH * CHOICES * MAPS * objects);
        let weights = (0..count).map(|_| rng.random_range(0.05..2.0) / objects as f32).collect();
        Self { objects, weights, mask: Lists::random(seed, objects, 1.0).mask }
    }

    fn tensor<B: Backend>(&self) -> Tensor<B, 5> {
        tensor(&self.weights, [BATCH, CHOICES, 2, 2, self.objects])
    }

    fn values<B: Backend>(&self, index: usize, maps: Tensor<B, 5>) -> Tensor<B, 1> {
        let device = maps.device();
        let task = |maps, labels| Candidates::new(maps, Tensor::from_ints(labels, &device));
        let mask =
            Tensor::from_data(TensorData::new(self.mask.clone(), [BATCH, self.objects]), &device);
        let (first, second) = (maps.clone().narrow(1, 0, 3), maps.narrow(1, 3, 2));
        loss(index).forward_no_reduction(
            task(first, LABELS[0]),
            task(second, LABELS[1]),
            Some(mask),
        )
    }

    fn outcome<B: AutodiffBackend>(&self, index: usize) -> Outcome {
        let maps = self.tensor::<B>().require_grad();
        Outcome::of(self.values(index, maps.clone()), &[maps])
    }
}

pub fn fused_equals_composed_with_extra_axes<B: AutodiffBackend>() {
    for (seed, objects) in (0..).zip([3, 16, 37]) {
        let maps = Maps::random(seed, objects);
        for index in 0..LOSSES {
            let reference = composed(|| maps.outcome::<Cpu>(index));
            maps.outcome::<B>(index).assert_equals(&reference, (index, objects));
        }
    }
}

pub fn both_gradients_equal_finite_differences<B: AutodiffBackend>() {
    let (maps, rng) = (Maps::random(0, 9), &mut rng(1));
    for index in 0..LOSSES {
        let direction = (0..maps.weights.len()).map(|at| {
            let choice = at / (MAPS * maps.objects);
            let (question, choice) = (choice / CHOICES, (choice % CHOICES) as i32);
            let is_target = choice == LABELS[0][question] || choice == 3 + LABELS[1][question];
            // Align-Rank gives its targets no gradient, so those must stay where they are.
            if is_target && index >= 8 { 0.0 } else { rng.random_range(-1.0..1.0) }
        });
        let direction: Vec<_> = direction.collect();
        let gradient = maps.outcome::<B>(index).gradient;
        assert_is_derivative(
            &gradient,
            (maps.tensor(), &direction),
            |moved| maps.values(index, moved),
            index,
        );
    }
}

pub fn order_and_padding_of_objects_change_nothing<B: AutodiffBackend>() {
    let maps = Maps::random(0, 9);
    let mut places: Vec<_> = (0..20).map(|at| (at < 9).then_some(at)).collect();
    places.shuffle(&mut rng(0));
    let moved = Maps {
        objects: places.len(),
        weights: rearrange(&maps.weights, 9, &places, f32::NAN),
        mask: rearrange(&maps.mask, 9, &places, false),
    };
    for index in 0..LOSSES {
        let mut expected = maps.outcome::<B>(index);
        expected.gradient = rearrange(&expected.gradient, 9, &places, 0.0);
        moved.outcome::<B>(index).assert_equals(&expected, index);
        composed(|| moved.outcome::<Cpu>(index)).assert_equals(&expected, index);
    }
}

/// Enough questions for several threads, and more choices than share one pass.
#[test]
fn many_questions_equal_the_composed_loss_and_a_nan_spoils_only_its_own() {
    const QUESTIONS: usize = 133;
    let (rng, objects, device) = (&mut rng(0), 19, Default::default());
    let mut weights: Vec<f32> =
        (0..QUESTIONS * 10 * objects).map(|_| rng.random_range(0.0..0.1)).collect();
    // Every seventh question has no object.
    let mask = (0..QUESTIONS * objects).map(|at| at / objects % 7 != 3 && (at + 1) % 5 != 0);
    let mask = TensorData::new(mask.collect(), [QUESTIONS, objects]);
    let outcome = |weights: &[f32], index| {
        let maps = tensor::<Cpu, 3>(weights, [QUESTIONS, 10, objects]).require_grad();
        let [first, second] = [(0, 6), (6, 4)].map(|(start, choices)| {
            let labels = Tensor::arange(0..QUESTIONS as i64, &device) % choices as i32;
            Candidates::new(maps.clone().narrow(1, start, choices), labels)
        });
        let mask = Tensor::from_data(mask.clone(), &device);
        Outcome::of(loss(index).forward_no_reduction(first, second, Some(mask)), &[maps])
    };
    for index in 0..LOSSES {
        outcome(&weights, index).assert_equals(&composed(|| outcome(&weights, index)), index);
    }
    weights[0] = f32::NAN;
    for index in 0..LOSSES {
        let Outcome { values, gradient } = outcome(&weights, index);
        assert!(values[0].is_nan() && gradient[0].is_nan(), "{index}");
        assert!(values[1..].iter().chain(&gradient[10 * objects..]).all(|x| x.is_finite()));
    }
}
