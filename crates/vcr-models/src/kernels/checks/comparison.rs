//! A named check, and what it finds.

use std::fmt::Debug;

use burn::tensor::TensorData;

pub struct Check {
    pub name: String,
    cases: Box<dyn FnOnce(&mut Comparison)>,
}

impl Check {
    pub fn new(name: String, cases: impl FnOnce(&mut Comparison) + 'static) -> Self {
        Self { name, cases: Box::new(cases) }
    }

    pub fn run(self) -> Comparison {
        let mut comparison = Comparison::default();
        (self.cases)(&mut comparison);
        comparison
    }
}

/// A gap is a share of the largest expected value in its tensor.
#[derive(Default)]
pub struct Comparison {
    pub allowed: f32,
    pub widest_gap: f32,
    /// None if the device cannot run the kernel.
    pub values: usize,
    pub wrong_values: usize,
    pub first_fault: Option<String>,
}

impl Comparison {
    pub fn add(&mut self, found: &[TensorData], expected: &[TensorData], case: impl Debug) {
        assert_eq!(found.len(), expected.len());
        for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
            assert_eq!(found.shape, expected.shape, "tensor {index} of {case:?}");
            let largest = expected.iter::<f32>().fold(0.1, |most, x| x.abs().max(most));
            let pairs = found.iter::<f32>().zip(expected.iter::<f32>());
            for (at, (found, expected)) in pairs.enumerate() {
                let gap = (found - expected).abs() / largest;
                let gap = if gap.is_nan() { f32::INFINITY } else { gap };
                self.widest_gap = self.widest_gap.max(gap);
                self.values += 1;
                if gap > self.allowed {
                    self.wrong_values += 1;
                    self.first_fault.get_or_insert_with(|| {
                        format!("tensor {index} of {case:?} has {found} at {at}, not {expected}")
                    });
                }
            }
        }
    }

    /// For tests.
    pub fn assert_passed(&self, name: &str) {
        assert!(self.values > 0, "{name} has compared nothing");
        assert_eq!(self.first_fault, None, "{name}");
    }
}
