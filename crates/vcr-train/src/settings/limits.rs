//! The range of each setting, and the settings that contradict each other.

use anyhow::{Result, ensure};
use vcr_data::batch::TextEncoding;
use vcr_models::ModelConfig;
use vcr_models::uniter::MAX_POSITIONS;

use super::{Align, ScheduleKind, Settings, TextInput};

/// Far beyond any run, and far from any overflow.
const MAX_COUNT: usize = 1_000_000_000;

impl Settings {
    /// Names the first setting that is out of range or contradicts another.
    pub fn validate(&self) -> Result<()> {
        self.model.validate()?;
        self.check_ranges().and_then(|()| self.check_combinations())
    }

    fn check_ranges(&self) -> Result<()> {
        let Self { objects, text, align, train, adversarial, optimizer, schedule, .. } = self;
        let from_zero = |value: f64| (value.is_finite() && value >= 0.0, "must be 0 or more");
        let positive = |value: f64| (value.is_finite() && value > 0.0, "must be above 0");
        let count =
            |value: usize| ((1..=MAX_COUNT).contains(&value), "must be from 1 to 1000000000");
        let fraction = |value: f64| ((0.0..1.0).contains(&value), "must be at least 0 and below 1");
        // VL-BERT's boxes and its end take a position each.
        let most = MAX_POSITIONS - usize::from(matches!(self.model, ModelConfig::VlBert(_)));
        let pieces = format!("must be from {} to {most}", TextEncoding::MIN_PIECES);

        for (key, (holds, rule)) in [
            (
                "objects.encoder",
                (!objects.encoder.is_empty(), "must be \"pixels\", or name a ResNet"),
            ),
            ("objects.max_objects", count(objects.max_objects)),
            (
                "text.max_pieces",
                ((TextEncoding::MIN_PIECES..=most).contains(&text.max_pieces), &pieces),
            ),
            ("align.lambda", from_zero(align.lambda)),
            ("align.warmup_epochs", from_zero(align.warmup_epochs)),
            ("align.temperature", positive(align.temperature)),
            ("align.margin", from_zero(align.margin)),
            ("align.alpha", positive(align.alpha)),
            ("train.batch", count(train.batch)),
            ("train.checkpoint_minutes", from_zero(train.checkpoint_minutes)),
            ("adversarial.steps", (adversarial.steps <= 100, "must be from 0 to 100")),
            ("adversarial.step_size", from_zero(adversarial.step_size)),
            ("adversarial.kl_weight", from_zero(adversarial.kl_weight)),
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

    fn check_combinations(&self) -> Result<()> {
        let Self { objects, text, model, align, train, adversarial, schedule, .. } = self;
        let reads_pieces = model.is_transformer() && text.input == TextInput::Pieces;
        for (key, holds, rule) in [
            (
                "objects.detections",
                objects.detections == 0 || objects.imported().is_some(),
                "must be 0 unless `objects.encoder` names imported features",
            ),
            (
                "objects.new_tags",
                !objects.new_tags || objects.detections > 0,
                "must be false unless `objects.detections` is above 0",
            ),
            (
                "text.input",
                !model.is_transformer() || text.input != TextInput::Features,
                "must be \"pieces\" or \"learnt\" for a transformer",
            ),
            (
                "text.model",
                text.input == TextInput::Learnt || !text.model.is_empty(),
                "must name a BERT unless `text.input` is \"learnt\"",
            ),
            (
                "text.imported",
                text.imported.is_empty() || text.input == TextInput::Features,
                "must be empty unless `text.input` is \"features\"",
            ),
            (
                "text.pretrained_weights",
                !text.pretrained_weights || reads_pieces,
                "must be false unless a transformer reads \"pieces\"",
            ),
            (
                "align.similarity",
                align.similarity == Align::None || !matches!(model, ModelConfig::TabVcr(_)),
                "must be \"none\" for TAB-VCR, which has no attention; the vanilla model adds it",
            ),
            (
                "train.init",
                train.init.is_empty() || reads_pieces,
                "needs a transformer that reads \"pieces\", such as the preset `paper-uniter` or `paper-vl-bert`",
            ),
            (
                "train.epochs",
                train.epochs > 0 || !train.init.is_empty(),
                "must be above 0 unless `train.init` names a checkpoint to score",
            ),
            (
                "adversarial.steps",
                adversarial.steps == 0 || matches!(model, ModelConfig::Uniter(_)),
                "must be 0 unless the model is UNITER",
            ),
            (
                "schedule.milestones",
                schedule.kind != ScheduleKind::Milestones || !schedule.milestones.is_empty(),
                "must list epochs, such as [14, 18]",
            ),
        ] {
            ensure!(holds, "setting `{key}` {rule}");
        }
        Ok(())
    }
}
