//! Dynamic loss scaling (Micikevicius et al., arXiv 1710.03740), which keeps f16 gradients from
//! vanishing. The scale is halved when a gradient overflows, and doubled after a long time without.

use serde::{Deserialize, Serialize};

/// As in PyTorch.
const GROWTH_INTERVAL: usize = 2000;
/// A gradient that is not finite even at this scale has another cause.
const LOWEST: f64 = 1.0 / 1024.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    pub scale: f64,
    /// Since the scale last changed.
    good_steps: usize,
}

impl LossScale {
    pub fn new(scale: f64) -> Self {
        Self { scale, good_steps: 0 }
    }

    /// `None` if a lower scale cannot help.
    pub fn after_overflow(self) -> Option<Self> {
        (self.scale > LOWEST).then(|| Self::new(self.scale / 2.0))
    }

    pub fn after_good_step(self) -> Self {
        match self.good_steps + 1 {
            GROWTH_INTERVAL.. => Self::new(self.scale * 2.0),
            good_steps => Self { good_steps, ..self },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_doubles_only_after_a_whole_interval_without_an_overflow() {
        let after =
            |steps, start| (0..steps).fold(start, |own: LossScale, _| own.after_good_step());
        let nearly = after(1999, LossScale::new(8.0));
        assert_eq!(
            [nearly.scale, after(1, nearly).scale, after(2000, nearly).scale],
            [8.0, 16.0, 16.0]
        );
        assert_eq!(after(1999, nearly.after_overflow().unwrap()).scale, 4.0);
        assert_eq!(LossScale::new(LOWEST).after_overflow(), None);
    }
}
