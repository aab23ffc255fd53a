//! `compare`, ensembles, and scores by group.

use serde_json::json;
use vcr_data::scenes::Scenes;
use vcr_data::{Split, leaderboard};

use crate::support::{Sandbox, assert_close, numbers};

/// A leaderboard file for val whose rationales are all right, and whose answers are where `hit` says.
fn write_file(sandbox: &Sandbox, name: &str, hit: impl Fn(usize) -> bool) {
    let split = Split::read(&sandbox.path("data"), "val").unwrap();
    let picking = |pick: usize| [0, 1, 2, 3].map(|choice| f64::from(choice == pick % 4));
    let rows = split.records().iter().enumerate().map(|(question, record)| {
        let labels = record.labels.unwrap();
        let mut groups = [picking(labels.rationale); 5];
        groups[0] = picking(labels.answer + usize::from(!hit(question)));
        leaderboard::Probabilities::new(&record.annot_id, groups.map(Vec::from).into())
    });
    leaderboard::write(&sandbox.path(name), &split, &Vec::from_iter(rows)).unwrap();
}

/// From SciPy 1.17 on each image's sum of gains: `bootstrap(method="percentile")` with 200,000
/// resamples, and `permutation_test(permutation_type="samples")` with 400,000.
#[test]
fn two_files_compare_as_in_scipy() {
    let sandbox = Sandbox::empty();
    Scenes::new(1, 240, 1, 0).write(&sandbox.path("data"), |_| ()).unwrap();
    let a = |q: usize| (7 * q * q + 3 * q) % 11 < 5;
    write_file(&sandbox, "a.csv", a);
    write_file(&sandbox, "b.csv", |q| (5 * q * q + q) % 13 < 5 || (a(q) && q % 3 > 0));

    let found = sandbox.json("compare a.csv b.csv --data data");
    assert_eq!([&found["images"], &found["basis"]], [&json!(80), &json!("images")]);
    let q_a = &found["q_a"];
    assert_close(&numbers(&json!([q_a["a"], q_a["difference"]])), &[152.0 / 240.0, 0.05], 1e-9);
    // The ends move in steps of one question, and the p-value has a Monte Carlo error of 0.003.
    assert_close(&numbers(&q_a["interval"]), &[-0.008_333, 0.108_333], 0.0042);
    assert_close(&numbers(&q_a["p"]), &[0.1256], 0.01);
    assert_eq!(
        [&found["qa_r"]["interval"], &found["qa_r"]["p"]],
        [&json!([0.0, 0.0]), &json!(1.0)]
    );

    let text = sandbox.command("compare a.csv b.csv --data data").output().unwrap().stdout;
    let text = String::from_utf8(text).unwrap();
    assert!(text.contains("Neither is clearly better") && text.contains("leaves out the spread"));
    sandbox.refuses("compare a.csv b.csv", &["--data"]);
    sandbox.refuses("compare a.csv c.csv --data data", &["c.csv", "does not exist"]);
}

#[test]
fn runs_seeds_and_files_can_be_compared_and_the_difference_is_that_of_the_means() {
    let sandbox = Sandbox::new();
    for (side, seed) in [("a", 0), ("a", 1), ("b", 0), ("b", 1), ("b", 2)] {
        let align = if side == "a" { "none" } else { "dot" };
        sandbox.train(
            &format!("{side}/seed-{seed}"),
            &format!("--epochs 1 --align {align} --seed {seed}"),
        );
    }
    sandbox.json("predict a/seed-0 --split val --out a.csv");
    assert_eq!(sandbox.json("compare a.csv b/seed-1"), sandbox.json("compare a/seed-0 b/seed-1"));

    let found = sandbox.json("compare a b");
    assert_eq!([&found["seeds"], &found["basis"]], [&json!([2, 3]), &json!("unpaired-seeds")]);
    let rows = sandbox.json("report a/seed-0 a/seed-1 b/seed-0 b/seed-1 b/seed-2 --out page.html")
        ["rows"]
        .take();
    let [a, b] = [0, 1].map(|row| rows[row]["scores"]["q_a"]["mean"].as_f64().unwrap());
    let differences = json!([found["q_a"]["difference"], rows[1]["differences"]["q_a"]["mean"]]);
    assert_close(&numbers(&differences), &[b - a; 2], 1e-9);

    sandbox.train("a/other", "--epochs 1 --seed 5");
    sandbox.refuses("compare a b", &["other", "nothing else"]);
}

#[test]
fn an_ensemble_has_the_mean_probabilities_in_eval_and_in_predict() {
    let sandbox = Sandbox::new();
    sandbox.train("a", "--epochs 1");
    sandbox.train("b", "--epochs 1 --preset scenes-tab-vcr");
    let [a, b, both] = ["a", "b", "a b"].map(|runs| {
        sandbox.json(&format!("predict {runs} --split val --out val.csv --overwrite"));
        let text = sandbox.read("val.csv");
        let cells = text.lines().skip(1).flat_map(|line| line.split(',').skip(1));
        Vec::from_iter(cells.map(|cell| cell.parse::<f64>().unwrap()))
    });
    assert_close(&both, &Vec::from_iter(a.iter().zip(b).map(|(a, b)| (a + b) / 2.0)), 1e-12);
    assert_eq!(sandbox.json("eval a b"), sandbox.json("score val.csv --data data"));
    assert_eq!(sandbox.json("eval a a"), sandbox.json("eval a"));
    sandbox.refuses("eval a b --faithfulness", &["one run"]);
}

#[test]
fn scores_by_a_field_add_up_and_have_intervals() {
    let sandbox = Sandbox::new();
    sandbox.edit_split("val", |records| {
        records[..5].iter_mut().for_each(|record| record["movie"] = "a\u{1b}".into());
        records[5..8].iter_mut().for_each(|record| record["movie"] = 7.into());
        records[5]["movie"] = 7.0.into();
    });
    write_file(&sandbox, "val.csv", |question| question < 5);
    let found = sandbox.json("score val.csv --data data --by movie");
    for (group, questions, q_a) in [(r"a\u{1b}", 5.0, 1.0), ("7", 3.0, 0.0), ("(none)", 4.0, 0.0)] {
        let scores = &found["by"][group];
        assert_eq!(numbers(&json!([scores["questions"], scores["q_a"]])), [questions, q_a]);
    }
    let interval = numbers(&found["intervals"]["q_a"]);
    assert!(0.0 < interval[0] && interval[0] < 5.0 / 12.0 && 5.0 / 12.0 < interval[1]);

    sandbox.train("run", "--epochs 1");
    let types = sandbox.json("eval run --by type")["by"].take();
    assert_eq!(
        Vec::from_iter(types.as_object().unwrap().keys()),
        ["what colour", "what shape", "what texture"]
    );
    sandbox.refuses("eval run --by film", &["`film`", "movie"]);
}
