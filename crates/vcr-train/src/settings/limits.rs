//! The range of each setting, and the settings that contradict each other.

use anyhow::{Result, ensure};
use vcr_data::batch::{TextEncoding, Units};
use vcr_models::Needs;

use super::{Align, ObjectSettings, ScheduleKind, Settings, TextInput};

/// Far beyond any run, and far from any overflow.
const MAX_COUNT: usize = 1_000_000_000;

impl Settings {
    /// Names the first setting that is out of range or contradicts another.
    pub fn validate(&self) -> Result<()> {
        self.validate_for(&self.model.needs())
    }

    /// The same for a backbone with these needs, in place of `[model]`.
    pub(crate) fn validate_for(&self, needs: &Needs) -> Result<()> {
        self.model.validate()?;
        self.check_ranges(needs.max_pieces)?;
        self.check_combinations(needs)
    }

    /// What a backbone of the user's own needs if it has not said: the preset's inputs.
    pub(crate) fn undeclared_needs(&self) -> Needs {
        let (mut needs, open) = (self.model.needs(), Needs::default());
        (needs.reads_word_features, needs.has_maps, needs.has_shifts) = (true, true, true);
        (needs.is_zero_shot, needs.max_pieces) = (false, open.max_pieces);
        needs.has_batch_norm = false;
        needs
    }

    pub(crate) fn check_ranges(&self, max_pieces: usize) -> Result<()> {
        let Self { objects, text, align, train, adversarial, optimizer, schedule, .. } = self;
        let from_zero = |value: f64| (value.is_finite() && value >= 0.0, "must be 0 or more");
        let positive = |value: f64| (value.is_finite() && value > 0.0, "must be above 0");
        let count =
            |value: usize| ((1..=MAX_COUNT).contains(&value), "must be from 1 to 1000000000");
        let fraction = |value: f64| ((0.0..1.0).contains(&value), "must be at least 0 and below 1");
        let pieces = format!("must be from {} to {max_pieces}", TextEncoding::MIN_PIECES);

        for (key, (holds, rule)) in [
            (
                "objects.encoder",
                (
                    !objects.encoder.is_empty(),
                    "must be \"pixels\" or \"none\", or name a pretrained model",
                ),
            ),
            ("objects.max_objects", count(objects.max_objects)),
            (
                "text.max_pieces",
                ((TextEncoding::MIN_PIECES..=max_pieces).contains(&text.max_pieces), &pieces),
            ),
            ("align.lambda", from_zero(align.lambda)),
            ("align.delay_epochs", from_zero(align.delay_epochs)),
            ("align.warmup_epochs", from_zero(align.warmup_epochs)),
            ("align.temperature", positive(align.temperature)),
            ("align.margin", from_zero(align.margin)),
            ("align.alpha", positive(align.alpha)),
            ("train.batch", count(train.batch)),
            ("train.holdout", fraction(train.holdout)),
            ("train.writing_weight", from_zero(train.writing_weight)),
            ("train.loss_scale", positive(train.loss_scale)),
            ("train.checkpoint_minutes", from_zero(train.checkpoint_minutes)),
            ("adversarial.steps", (adversarial.steps <= 100, "must be from 0 to 100")),
            ("adversarial.step_size", from_zero(adversarial.step_size)),
            ("adversarial.kl_weight", from_zero(adversarial.kl_weight)),
            ("optimizer.learning_rate", positive(optimizer.learning_rate)),
            ("optimizer.tower_learning_rate", positive(optimizer.tower_learning_rate)),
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

    /// The split that is trained on, and the one that chooses the checkpoint. Weights that are only
    /// scored need no training split.
    pub(crate) fn splits(&self) -> [&'static str; 2] {
        match (self.train.holdout > 0.0, self.train.epochs) {
            (true, _) => ["train"; 2],
            (false, 0) => ["val"; 2],
            (false, _) => ["train", "val"],
        }
    }

    /// Whether the weights can come from a BERT, or from an original implementation's checkpoint.
    pub(crate) fn can_start_published(&self, needs: &Needs) -> bool {
        needs.published.is_some() && self.text.input == TextInput::Pieces
    }

    fn check_combinations(&self, needs: &Needs) -> Result<()> {
        let Self { objects, text, align, train, adversarial, schedule, .. } = self;
        for (key, holds, rule) in [
            (
                "objects.encoder",
                needs.region_encoder.is_none() || objects.imported().is_none(),
                "must not name imported features, since the backbone has an encoder of its own",
            ),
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
                !needs.reads_sentences || text.input == TextInput::Sentences,
                "must be \"sentences\" for this backbone",
            ),
            (
                "text.input",
                needs.reads_sentences || text.input != TextInput::Sentences,
                "must not be \"sentences\" for this backbone, which reads words",
            ),
            (
                "text.input",
                (needs.units == Units::Spans) == (text.input == TextInput::Chat),
                "must be \"chat\" for a language model such as `smolvlm`, and for no other backbone",
            ),
            (
                "objects.encoder",
                text.input != TextInput::Chat
                    || [ObjectSettings::BOXES, ObjectSettings::NONE].contains(&&*objects.encoder),
                "must be \"boxes\", or \"none\" to show no image; name the language model in `text.model`",
            ),
            (
                "text.input",
                needs.reads_word_features || text.input != TextInput::Features,
                "must be \"pieces\" or \"learnt\" for this backbone, which reads no word features",
            ),
            (
                "text.model",
                text.input == TextInput::Learnt || !text.model.is_empty(),
                "must name a pretrained model unless `text.input` is \"learnt\"",
            ),
            (
                "text.imported",
                text.imported.is_empty() || text.input == TextInput::Features,
                "must be empty unless `text.input` is \"features\"",
            ),
            (
                "text.pretrained_weights",
                !text.pretrained_weights || self.can_start_published(needs),
                "must be false unless a transformer reads \"pieces\"",
            ),
            (
                "align.similarity",
                align.similarity == Align::None || needs.has_maps,
                "must be \"none\" for this backbone, which has no attention",
            ),
            (
                "align.shuffle_partner",
                !align.shuffle_partner || (train.batch > 1 && train.micro_batch != 1),
                "needs two questions or more in a pass; raise `train.batch` or `train.micro_batch`",
            ),
            (
                "train.epochs",
                train.epochs > 0 || !train.init.is_empty() || needs.is_zero_shot,
                "must be above 0 unless `train.init` names weights to score, or the backbone is zero-shot, as `siglip` and `smolvlm` are",
            ),
            (
                "train.writing_weight",
                train.writing_weight == 0.0 || self.model.needs().can_write,
                "must be 0 for this backbone; only a language model such as `smolvlm` writes text",
            ),
            (
                "adversarial.steps",
                adversarial.steps == 0 || needs.has_shifts,
                "must be 0 for this backbone; of the built-in ones, only UNITER can be trained adversarially",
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
