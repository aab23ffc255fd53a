//! The budget of launches.

use std::path::Path;
use std::process::Command;

use crate::{Machine, TRAIN};

#[test]
fn stand_in_counts_keep_to_their_budgets() {
    let budgets = [
        ("vanilla", 1200),
        ("uniter", 1200),
        ("tab-vcr", 1000),
        ("r2c", 2400),
        ("vl-bert", 1400),
        ("villa", 3000),
    ];
    let halves = [(budgets[0], "bf16"), (budgets[1], "bf16"), (budgets[1], "f16")];
    for ((backbone, launches), precision) in
        budgets.map(|budget| (budget, "f32")).into_iter().chain(halves)
    {
        let line = format!("gpu-trace scenes-{backbone} --json --set train.precision={precision}");
        let output =
            Command::new(env!("CARGO_BIN_EXE_xtask")).args(line.split(' ')).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let row = &serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["rows"][0];
        let count = |key: &str| row[key].as_u64().unwrap();
        assert!((launches / 2..=launches).contains(&count("launches")), "{precision} {row}");
        assert!((1..=300).contains(&count("compiled_first")), "{precision} {row}");
        assert_eq!(
            [count("serial_launches"), count("compiled_again")],
            [0, 0],
            "{precision} {row}"
        );
    }
}

#[test]
fn stand_in_gets_no_serial_launch_from_the_pretrained_models() {
    let machine = Machine::new();
    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/vcr-models/tests/encoders");
    std::os::unix::fs::symlink(models, machine.path("models")).unwrap();
    for command in [
        &format!(
            "{TRAIN} --preset siglip --set objects.encoder=models/siglip --set text.model=models/siglip"
        ),
        "train --data data --out chat --epochs 1 --preset smolvlm --set text.model=models/smolvlm --set model.maps=[]",
        "train --data data --out qwen --epochs 1 --preset qwen3-vl-2b --model models/qwen --set model.max_pixels=8192 --set model.tower_rank=2 --precision f16",
        "prepare --data data --set objects.encoder=models/vit",
        "prepare --data data --set objects.encoder=models/dinov2",
        "detect --image models/picture.png --detector models/detr",
    ] {
        machine.ends_with(0, command);
        assert!(machine.count("launch") > 50 && machine.count("serial") == 0, "{command}");
    }
}
