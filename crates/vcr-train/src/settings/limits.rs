//! The range of each setting.

use anyhow::{Result, ensure};
use vcr_data::batch::TextEncoding;
use vcr_models::ModelConfig;
use vcr_models::uniter::MAX_POSITIONS;

use super::{Settings, TextInput};

impl Settings {
    /// Names the first setting that is out of range or contradicts another.
    pub fn validate(&self) -> Result<()> {
        self.model.validate()?;
        let Self { objects, text, align, train, optimizer, schedule, .. } = self;
        let from_zero = |value: f64| (value.is_finite() && value >= 0.0, "must be 0 or more");
        let positive = |value: f64| (value.is_finite() && value > 0.0, "must be above 0");
        let fraction = |value: f64| ((0.0..1.0).contains(&value), "must be at least 0 and below 1");
        let is_transformer = matches!(self.model, ModelConfig::Uniter(_));
        let pieces = format!("must be from {} to {MAX_POSITIONS}", TextEncoding::MIN_PIECES);

        for (key, (holds, rule)) in [
            (
                "objects.encoder",
                (!objects.encoder.is_empty(), "must be \"pixels\", or name a ResNet"),
            ),
            ("objects.max_objects", positive(objects.max_objects as f64)),
            (
                "text.input",
                (
                    !is_transformer || text.input != TextInput::Features,
                    "must be \"pieces\" or \"learnt\" for a transformer",
                ),
            ),
            (
                "text.model",
                (
                    text.input == TextInput::Learnt || !text.model.is_empty(),
                    "must name a BERT unless `text.input` is \"learnt\"",
                ),
            ),
            (
                "text.pretrained_weights",
                (
                    !text.pretrained_weights || (is_transformer && text.input == TextInput::Pieces),
                    "must be false unless a transformer reads \"pieces\"",
                ),
            ),
            (
                "text.max_pieces",
                ((TextEncoding::MIN_PIECES..=MAX_POSITIONS).contains(&text.max_pieces), &pieces),
            ),
            ("align.lambda", from_zero(align.lambda)),
            ("align.warmup_epochs", from_zero(align.warmup_epochs)),
            ("align.temperature", positive(align.temperature)),
            ("align.margin", from_zero(align.margin)),
            ("align.alpha", positive(align.alpha)),
            ("train.epochs", positive(train.epochs as f64)),
            ("train.batch", positive(train.batch as f64)),
            ("optimizer.learning_rate", positive(optimizer.learning_rate)),
            ("optimizer.beta1", fraction(optimizer.beta1)),
            ("optimizer.beta2", fraction(optimizer.beta2)),
            ("optimizer.epsilon", positive(optimizer.epsilon)),
            ("optimizer.weight_decay", from_zero(optimizer.weight_decay)),
            ("optimizer.clip_norm", from_zero(optimizer.clip_norm)),
            ("schedule.warmup_epochs", from_zero(schedule.warmup_epochs)),
            ("schedule.factor", fraction(schedule.factor)),
        ] {
            ensure!(holds, "setting `{key}` {rule}");
        }
        Ok(())
    }
}
