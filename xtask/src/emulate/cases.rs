//! What is run on the emulated card, and in which numbers.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Mode {
    /// f32 without TF32's rounding: the sharp check of indices and layouts
    Exact,
    /// f32, as a card from Ampere on computes it
    Tf32,
    /// `--precision bf16`
    Bf16,
    /// `--precision f16`
    F16,
}

impl Mode {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn precision(self) -> &'static str {
        match self {
            Self::Exact | Self::Tf32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }

    /// The gap allowed in any figure, and how many times the gap of the CPU's own bf16 beside it.
    pub fn limit(self) -> (f64, f64) {
        match self {
            Self::Exact => (1e-4, 0.0),
            Self::Tf32 | Self::F16 => (3e-3, 1.0),
            Self::Bf16 => (2e-2, 2.0),
        }
    }

    pub fn runs_on(self, capability: u32) -> bool {
        capability >= 80 || matches!(self, Self::Exact | Self::F16)
    }
}

pub struct Case {
    pub name: &'static str,
    pub kind: Kind,
    pub modes: &'static [Mode],
}

pub enum Kind {
    /// `prepare`, `train`, `eval` and `predict`, against the same on the CPU.
    Training(Training),
    /// A command that prints JSON, against the same on the CPU.
    Command(&'static str),
    /// One of our checks, which has its own reference. `PRECISION` stands for the mode's.
    Check(&'static [&'static str]),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Data {
    Scenes,
    /// The same with questions of up to 15 times their length.
    Long,
    /// The same with eight times as many questions to train on.
    Many,
    /// The folder of `--data`. Its features come from the CPU.
    Real,
}

/// What a case is there for, and must be seen to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Values,
    Tuning,
    Overflow,
    /// Also evaluates with objects hidden.
    Faithfulness,
    TwoCards {
        has_nccl: bool,
    },
}

pub struct Training {
    pub preset: &'static str,
    pub changes: String,
    pub data: Data,
    pub purpose: Purpose,
    /// No figure's limit is below this.
    pub least_limit: f64,
}

const EVERY_MODE: &[Mode] = &[Mode::Exact, Mode::Tf32, Mode::Bf16, Mode::F16];
/// Only training has 16 bits.
const IN_F32: &[Mode] = &[Mode::Exact, Mode::Tf32];

/// With heads of 64, as the tensor cores need.
const TRANSFORMER: &str = "model.width=128 model.heads=2 model.inner_width=160 model.init_std=0.08";
const SMOLVLM: &str = "model.maps=[[1,1],[1,2]]";
/// All 8 questions share a pass, so that the feed-forward products are large enough.
const TUNED: &str = "train.batch=8 train.micro_tokens=9999";

pub fn all() -> Vec<Case> {
    let train = |preset, changes: &[&str]| Training {
        preset,
        changes: changes.join(" "),
        data: Data::Scenes,
        purpose: Purpose::Values,
        least_limit: 0.0,
    };
    let uniter =
        |purpose, changes: &[&str]| Training { purpose, ..train("scenes-uniter", changes) };
    // The CPU trains it in 16-bit integers.
    let smolvlm = |changes| Training { least_limit: 2e-3, ..train("smolvlm", &[SMOLVLM, changes]) };
    let qwen =
        "text.model=wide/qwen model.tower_rank=2 model.max_pixels=12288 model.scoring=per-token";
    let siglip = "objects.encoder=wide/siglip text.model=wide/siglip model.width=32 model.dropout=0 model.cue_gain=1";
    // With its class loss, VL-BERT has no dropout of Burn's, whose masks differ between backends.
    let dropout = "model.dropout=0.1 model.class_loss=1";
    let encoders = "objects.encoder=tiny/resnet text.input=features text.model=wide/bert";
    // Sequences of several tiles and cubes, with scores so far apart that the running sums are rescaled.
    let long = "model.width=64 model.heads=1 model.inner_width=64 model.init_std=0.25";
    let tuned = "model.width=256 model.heads=4 model.inner_width=4096 model.init_std=0.06";
    // Sums of 48 terms are an odd number of some kernels' stages. Others have 24,576. With smaller
    // weights the candidates are alike to it, and the gradient is only rounding.
    let odd_stages = "model.width=48 model.heads=1 model.inner_width=24576 model.init_std=0.2";
    // Rounding can hand a maximum to another token. Among 8 questions, one such jump is a tenth of the gradient.
    let r2c = Training { data: Data::Many, ..train("scenes-r2c", &["train.batch=32"]) };
    let real_uniter = "text.pretrained_weights=false model.width=64 model.heads=1 model.layers=2 model.inner_width=96 \
        model.init_std=0.08 model.dropout=0 train.batch=32";
    let real = |preset, changes| Training { data: Data::Real, ..train(preset, &[changes]) };
    let trainings = [
        ("uniter", train("scenes-uniter", &[TRANSFORMER])),
        ("vanilla", train("scenes-vanilla", &[])),
        ("smolvlm", smolvlm("text.model=wide/smolvlm train.gradient_checkpointing=always")),
        (
            "tower",
            smolvlm(
                "text.model=wide/smolvlm model.tower_rank=2 model.tiles=2 model.scoring=per-token",
            ),
        ),
        ("qwen", Training { least_limit: 2e-3, ..train("qwen3-vl-2b", &[SMOLVLM, qwen]) }),
        ("siglip", train("siglip", &[siglip])),
        ("vl-bert", train("scenes-vl-bert", &[TRANSFORMER, "model.heads=4"])),
        ("dropout", train("scenes-vl-bert", &[TRANSFORMER, dropout])),
        ("tab-vcr", train("scenes-tab-vcr", &[])),
        ("r2c", r2c),
        ("encoders", train("scenes-vanilla", &[encoders])),
        ("vit", train("scenes-vanilla", &["objects.encoder=tiny/vit"])),
        ("dinov2", train("scenes-vanilla", &["objects.encoder=tiny/dinov2"])),
        ("long", Training { data: Data::Long, ..train("scenes-uniter", &[long]) }),
        ("villa", train("scenes-villa", &[TRANSFORMER])),
        ("narrow-uniter", train("scenes-uniter", &[])),
        ("narrow-smolvlm", smolvlm("text.model=tiny/smolvlm")),
        ("two-cards", uniter(Purpose::TwoCards { has_nccl: true }, &[TRANSFORMER])),
        ("two-cards-host", uniter(Purpose::TwoCards { has_nccl: false }, &[TRANSFORMER])),
        ("tuned", uniter(Purpose::Tuning, &[tuned, TUNED])),
        (
            "odd-stages",
            Training { least_limit: 2e-3, ..uniter(Purpose::Tuning, &[odd_stages, TUNED]) },
        ),
        ("real-siglip", real("siglip", "model.dropout=0 train.batch=32")),
        ("real-uniter", real("uniter", real_uniter)),
    ];
    let training = |(name, own)| Case { name, kind: Kind::Training(own), modes: EVERY_MODE };
    let overflow = uniter(Purpose::Overflow, &[TRANSFORMER, "train.loss_scale=1073741824"]);
    let hiding = Training { purpose: Purpose::Faithfulness, ..train("scenes-vanilla", &[]) };
    let detect = "detect --image tiny/picture.png --detector tiny/detr --threshold 0.01 --out @boxes.json --picture @boxes.png";
    let generate = "ask --image tiny/picture.png --box 2,2,20,20 --model wide/smolvlm --question why --attention --out @attention.png";
    let check = |name, arguments, modes| Case { name, kind: Kind::Check(arguments), modes };
    let others = [
        Case { name: "overflow", kind: Kind::Training(overflow), modes: &[Mode::F16] },
        // Its figures are accuracies, which any rounding can change by a whole question.
        Case { name: "faithfulness", kind: Kind::Training(hiding), modes: &[Mode::Exact] },
        Case { name: "detr", kind: Kind::Command(detect), modes: IN_F32 },
        // With random weights its beams lie so close that TF32 can choose another.
        Case { name: "generation", kind: Kind::Command(generate), modes: &[Mode::Exact] },
        check("losses", &["check-losses"], IN_F32),
        check(
            "attention",
            &["check-kernels", "--only", "attention", "--only", ", PRECISION"],
            EVERY_MODE,
        ),
        check("kernels", &["check-kernels", "--only", ", PRECISION"], EVERY_MODE),
        check("sweep", &["check-kernels", "--sweep", "--only", ", PRECISION"], EVERY_MODE),
        // It goes through every precision itself.
        check("models", &["check-models", "--narrow"], IN_F32),
    ];
    trainings.map(training).into_iter().chain(others).collect()
}
