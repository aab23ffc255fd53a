//! Means over seeds, and differences that allow for both seeds and questions.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    pub mean: f64,
    /// The sample standard deviation; absent for one seed.
    pub sd: Option<f64>,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let values: Vec<_> = values.into_iter().collect();
        let sd = (values.len() > 1).then(|| values.iter().std_dev());
        (!values.is_empty()).then(|| Self { mean: values.mean(), sd })
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Difference {
    pub mean: f64,
    /// At 95 %. One seed says nothing of the seeds' variance, and gives none.
    pub interval: Option<[f64; 2]>,
}

impl Difference {
    /// `gains[seed][question]` is a variant's hit minus the baseline's.
    ///
    /// Seeds and questions are crossed random effects. The mean's variance is that of the seeds'
    /// means, plus the part of the questions' that all seeds share. The degrees of freedom are
    /// Satterthwaite's.
    pub fn paired(gains: &[Vec<f64>]) -> Option<Self> {
        let (seeds, questions) = (gains.len() as f64, gains.first()?.len() as f64);
        let by_seed: Vec<_> = gains.iter().map(|gains| gains.mean()).collect();
        let by_question: Vec<_> =
            (0..gains[0].len()).map(|q| gains.iter().map(|gains| gains[q]).mean()).collect();
        let mean = by_seed.iter().mean();
        if seeds < 2.0 || questions < 2.0 {
            return Some(Self { mean, interval: None });
        }
        let residuals = gains.iter().zip(&by_seed).flat_map(|(gains, seed)| {
            gains
                .iter()
                .zip(&by_question)
                .map(move |(gain, question)| gain - seed - question + mean)
        });
        let noise = residuals.map(|residual| residual * residual).sum::<f64>()
            / ((seeds - 1.0) * (questions - 1.0));
        let of_seeds = by_seed.variance() / seeds;
        let of_questions = (by_question.variance() - noise / seeds).max(0.0) / questions;
        let variance = of_seeds + of_questions;
        let freedom = variance.powi(2)
            / (of_seeds.powi(2) / (seeds - 1.0) + of_questions.powi(2) / (questions - 1.0));
        // Identical runs have no variance, and so no degrees of freedom.
        let reach = StudentsT::new(0.0, 1.0, freedom)
            .map_or(0.0, |t| t.inverse_cdf(0.975) * variance.sqrt());
        Some(Self { mean, interval: Some([(mean - reach).max(-1.0), (mean + reach).min(1.0)]) })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn where_only_seeds_differ_it_is_the_paired_t_interval() {
        let gains = [0.1, 0.2, 0.3].map(|gain| vec![gain; 50]);
        let [low, high] = Difference::paired(&gains).unwrap().interval.unwrap();
        let reach = 4.302_653 * 0.1 / 3.0_f64.sqrt();
        assert!((low - (0.2 - reach)).abs() < 1e-4 && (high - (0.2 + reach)).abs() < 1e-4);
        assert!(Difference::paired(&gains[..1]).unwrap().interval.is_none());
        assert_eq!(
            Difference::paired(&[vec![0.0; 9], vec![0.0; 9]]).unwrap().interval,
            Some([0.0; 2])
        );
    }

    #[test]
    fn the_interval_holds_the_truth_about_19_times_in_20() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut draw = |reach: f64| reach * random.random_range(-1.0..1.0);
        for (of_seeds, of_questions) in [(0.2, 0.0), (0.0, 0.5), (0.1, 0.3)] {
            let holds = (0..1000).filter(|_| {
                let questions: Vec<_> = (0..60).map(|_| draw(of_questions)).collect();
                let gains = [(); 5].map(|()| {
                    let seed = draw(of_seeds);
                    questions.iter().map(|question| seed + question + draw(0.3)).collect()
                });
                let [low, high] = Difference::paired(&gains).unwrap().interval.unwrap();
                (low..high).contains(&0.0)
            });
            let count = holds.count();
            assert!((915..=975).contains(&count), "{count} of 1000 at {of_seeds}, {of_questions}");
        }
    }
}
