//! From a dataset to scores and a leaderboard file.

use crate::support::{ALIGNED, PLAIN_STEPS, PRESETS, Sandbox, VLMS, ended_with};

#[test]
fn train_eval_predict_and_score_agree() {
    for preset in PRESETS.into_iter().chain(VLMS) {
        let sandbox = Sandbox::with_model(preset);
        let trained = sandbox.train("run", &format!("--preset {preset} --epochs 2"));
        assert_eq!(sandbox.json("eval run"), trained);
        assert_eq!(trained["questions"], 12);
        assert_eq!(
            trained["agreement"].is_f64() && trained["evidence"].is_f64(),
            preset != "scenes-tab-vcr"
        );

        for row in sandbox.predict().values() {
            assert_eq!(row.len(), 20);
            assert!(row.chunks(4).all(|group| (group.iter().sum::<f64>() - 1.0).abs() < 1e-9));
        }
        let scored = sandbox.json("score val.csv --data data");
        for key in ["questions", "q_a", "qa_r", "q_ar"] {
            assert_eq!(scored[key], trained[key], "{preset}: {key}");
        }
    }
}

#[test]
fn a_config_repeats_its_run_and_another_seed_does_not() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    sandbox.json("train --data data --out again --config run/config.toml");
    sandbox.json("train --data data --out other --config run/config.toml --seed 1");
    let weights = |run: &str| sandbox.weights(&format!("{run}/latest.safetensors"));
    assert!(weights("run") == weights("again") && weights("run") != weights("other"));
}

#[test]
fn a_resumed_run_ends_as_an_uninterrupted_one() {
    for preset in PRESETS {
        let sandbox = Sandbox::new();
        let options = format!(
            "--preset {preset} --set model.dropout=0.2 --set schedule.kind=plateau \
             --set train.share_networks=false"
        );
        sandbox.train("whole", &format!("{options} --epochs 3"));
        sandbox.train("parts", &format!("{options} --epochs 1 --resume"));
        sandbox.train("parts", "--epochs 3 --resume");
        for file in ["latest", "best"] {
            let weights = |run: &str| sandbox.weights(&format!("{run}/{file}.safetensors"));
            assert!(weights("whole") == weights("parts"), "{preset}: {file}");
        }
        assert_eq!(sandbox.read("parts/metrics.jsonl").lines().count(), 3);
    }
}

#[test]
fn accumulation_gives_the_same_update() {
    for preset in ALIGNED {
        let sandbox = Sandbox::new();
        // With seed 0, one of VILLA's ReLUs is so near its kink that rounding flips it.
        let options = format!("--preset {preset} {PLAIN_STEPS} --seed 1");
        sandbox.train("whole", &options);
        for micro_batch in [2, 3] {
            let run = format!("by-{micro_batch}");
            sandbox.train(&run, &format!("{options} --set train.micro_batch={micro_batch}"));
            assert!(sandbox.weight_gap("whole", &run) < 1e-5, "{preset}");
        }
    }
}

#[test]
fn a_run_and_its_data_can_be_moved() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    let before = sandbox.json("eval run");
    for (from, to) in [("run", "moved"), ("data", "elsewhere"), ("features", "gone")] {
        std::fs::rename(sandbox.path(from), sandbox.path(to)).unwrap();
    }
    sandbox.refuses("eval moved", &["no dataset", "--data"]);
    assert_eq!(sandbox.json("eval moved --data elsewhere"), before);
}

#[test]
fn prepare_rewrites_only_what_is_missing() {
    let sandbox = Sandbox::new();
    let stores = sandbox.json("prepare --data data")["stores"].clone();
    let shard = |store: usize| {
        sandbox.path(&format!("{}/shard-00000.safetensors", stores[store].as_str().unwrap()))
    };
    let modified = || shard(1).metadata().unwrap().modified().unwrap();
    let (bytes, time) = (std::fs::read(shard(0)).unwrap(), modified());
    std::fs::remove_file(shard(0)).unwrap();
    sandbox.json("prepare --data data");
    assert!(std::fs::read(shard(0)).unwrap() == bytes && modified() == time);
}

#[test]
fn a_stalled_run_stops_early() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--epochs 9 --set train.patience=2 --set optimizer.learning_rate=1e-20");
    assert_eq!(sandbox.read("run/metrics.jsonl").lines().count(), 3);
}

#[test]
fn a_wrong_call_exits_with_2() {
    ended_with(2, &mut Sandbox::empty().command("train --data data"));
}

#[test]
#[cfg(not(feature = "cuda"))]
fn an_absent_backend_gives_a_one_line_reason() {
    let log = Sandbox::empty().refuses("demo --backend cuda", &["cuda", "--features cuda"]);
    assert_eq!(log.lines().count(), 1);
}
