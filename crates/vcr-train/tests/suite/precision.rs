//! Training in 16 bits, which the CPU emulates, and f16's loss scaling.

use serde_json::Value;

use crate::scaling::distance;
use crate::support::{PLAIN_STEPS, PRESETS, Sandbox};

const F16: &str = "--preset scenes-uniter --precision f16 --set train.batch=8";

/// The state in a run's latest checkpoint.
fn saved(sandbox: &Sandbox, run: &str) -> Value {
    let bytes = std::fs::read(sandbox.path(&format!("{run}/latest.safetensors"))).unwrap();
    let (_, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let note = &header.metadata().as_ref().unwrap()["vcr-train"];
    serde_json::from_str::<Value>(note).unwrap()["state"].take()
}

#[test]
fn sixteen_bits_keep_f32_weights_and_follow_f32_closely() {
    for preset in PRESETS {
        let sandbox = Sandbox::new();
        // At random weights, the gradient is a small difference between similar candidates, and
        // mostly shows which ReLUs rounding has flipped. So the step is from trained ones.
        sandbox.train("trained", &format!("--preset {preset} --epochs 12"));
        let options =
            format!("--init trained/latest.safetensors {PLAIN_STEPS} --set train.batch=24");
        sandbox.train("f32", &options);
        sandbox.train("start", &format!("{options} --epochs 0"));
        for (precision, allowed) in [("bf16", 1e-4..0.15), ("f16", 1e-5..0.05)] {
            sandbox.train(precision, &format!("{options} --precision {precision}"));
            let share = distance(&sandbox, "f32", precision) / distance(&sandbox, "f32", "start");
            assert!(
                allowed.contains(&share),
                "{preset} in {precision} is off by {share} of a step"
            );
        }
    }
}

#[test]
fn an_overflow_lowers_the_scale_and_loses_no_step() {
    let sandbox = Sandbox::new();
    let train = |run, scale: f64| {
        sandbox.train(run, &format!("{F16} --epochs 1 --set train.loss_scale={scale:e}"));
        saved(&sandbox, run)["loss_scale"]["scale"].as_f64().unwrap()
    };
    let found = train("forced", 2_f64.powi(40));
    assert!((2_f64.powi(10)..2_f64.powi(24)).contains(&found), "{found}");
    assert!(sandbox.read("forced/metrics.jsonl").contains(r#""skipped_steps":0"#));
    // Whatever the scale has come down from, the same updates follow.
    assert_eq!(train("milder", 2_f64.powi(30)), found);
    assert_eq!(sandbox.weight_gap("forced", "milder"), 0.0);
}

#[test]
fn the_scale_keeps_small_gradients() {
    let sandbox = Sandbox::new();
    // One step from trained weights, as above.
    sandbox.train("trained", "--preset scenes-uniter --epochs 12");
    let options = format!(
        "--init trained/latest.safetensors --precision f16 {PLAIN_STEPS} --set train.batch=24"
    );
    sandbox.train("f32", &options.replace("f16", "f32"));
    sandbox.train("scaled", &options);
    sandbox.train("shrunk", &format!("{options} --set train.loss_scale=1e-6"));
    assert!(10.0 * distance(&sandbox, "f32", "scaled") < distance(&sandbox, "f32", "shrunk"));
}

#[test]
fn the_scale_survives_a_resume() {
    let (sandbox, options) = (Sandbox::new(), format!("{F16} --set schedule.kind=constant"));
    sandbox.train("whole", &format!("{options} --epochs 2 --set train.loss_scale=64"));
    sandbox.train("cut", &format!("{options} --epochs 1 --set train.loss_scale=64"));
    // The setting counts only at the start.
    sandbox.train("cut", &format!("{options} --epochs 2 --resume --set train.loss_scale=8"));
    assert_eq!(
        saved(&sandbox, "cut")["loss_scale"],
        serde_json::json!({"scale": 64.0, "good_steps": 6})
    );
    assert_eq!(sandbox.weight_gap("whole", "cut"), 0.0);

    sandbox.train("cut", &format!("{} --epochs 3 --resume", options.replace("f16", "f32")));
    assert!(saved(&sandbox, "cut").get("loss_scale").is_none());
}

#[test]
fn states_beyond_f16_stop_the_run_with_the_remedy() {
    let sandbox = Sandbox::new();
    sandbox.train("start", "--preset scenes-uniter --epochs 1");
    sandbox.edit_weights("start/best.safetensors", |weights| {
        let large = weights.iter_mut().filter(|(name, _)| name.ends_with("intermediate.weight"));
        large.flat_map(|(_, own)| &mut own.1).for_each(|weight| *weight *= 1e5);
    });
    let train = format!("train --data data --init start --epochs 1 {F16}");
    let log =
        String::from_utf8(sandbox.command(&format!("{train} --out f16")).output().unwrap().stderr)
            .unwrap();
    assert!(
        log.contains("--precision bf16 or f32") && log.contains("training has stopped"),
        "{log}"
    );
    sandbox.log(&format!("{} --out bf16", train.replace("f16", "bf16")));
}
