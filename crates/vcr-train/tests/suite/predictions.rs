//! Predictions as text, for splits without labels, and from presets that need no run.

use serde_json::{Value, json};

use crate::chromium::Chromium;
use crate::colours::SMOLVLM;
use crate::support::{Sandbox, assert_close, numbers};

fn without_labels(sandbox: &Sandbox) {
    sandbox.edit_split("test", |records| {
        for record in records {
            record
                .as_object_mut()
                .unwrap()
                .retain(|key, _| !key.ends_with("_label") && key != "answer");
        }
    });
}

#[test]
fn a_line_has_the_picks_as_text_and_the_leaderboards_probabilities() {
    let sandbox = Sandbox::trained("scenes-vanilla");
    sandbox.train("other", "--epochs 1 --seed 1");
    without_labels(&sandbox);
    for runs in ["run", "run other"] {
        for file in ["out.jsonl", "out.csv"] {
            sandbox.json(&format!("predict {runs} --out {file} --overwrite"));
        }
        for (line, row) in
            sandbox.lines("out.jsonl").iter().zip(sandbox.read("out.csv").lines().skip(1))
        {
            let (id, cells) = row.split_once(',').unwrap();
            let cells = Vec::from_iter(cells.split(',').map(|cell| cell.parse::<f64>().unwrap()));
            let top =
                |shares: &[f64]| (0..4).max_by(|&a, &b| shares[a].total_cmp(&shares[b])).unwrap();
            assert_eq!(line["id"], id);
            for (task, shares) in
                [("answer", &cells[..4]), ("rationale", &cells[4 + 4 * top(&cells)..][..4])]
            {
                let own = &line[format!("{task}s")];
                assert_close(&numbers(&own["probabilities"]), shares, 1e-6);
                assert_eq!(line[task], own["choices"][top(shares)]);
            }
        }
    }

    let (line, record) = (&sandbox.lines("out.jsonl")[0], &sandbox.lines("data/test.jsonl")[0]);
    let metadata =
        sandbox.read(&format!("data/vcr1images/{}", record["metadata_fn"].as_str().unwrap()));
    let metadata: Value = serde_json::from_str(&metadata).unwrap();
    let attention = line["answers"]["attention"].as_array().unwrap();
    assert!(line["question"].as_str().unwrap().ends_with('?'));
    assert_eq!((&attention[0]["name"], &attention[2]["tag"]), (&json!("whole image"), &json!(1)));
    assert_eq!(attention[2]["name"], record["objects"][1]);
    assert_close(&numbers(&attention[2]["box"]), &numbers(&metadata["boxes"][1])[..4], 0.01);
    assert_close(
        &[attention.iter().map(|own| own["weight"].as_f64().unwrap()).sum()],
        &[1.0],
        1e-5,
    );

    let dumped = &sandbox.dump("run")[0];
    assert!(
        dumped["answer"].is_string()
            && dumped["answers"]["maps"].is_array()
            && dumped["evidence_object"].is_u64()
    );
}

#[test]
fn a_zero_shot_preset_takes_the_place_of_a_run() {
    let sandbox = Sandbox::colours([4, 8, 4]);
    let (cache, commit) = ("cache/models--google--siglip-base-patch16-224", "a".repeat(40));
    sandbox.copy_in(&sandbox.path("models/siglip"), &format!("{cache}/snapshots/{commit}"));
    std::fs::create_dir(sandbox.path(&format!("{cache}/refs"))).unwrap();
    sandbox.write(&format!("{cache}/refs/main"), commit);

    let scores = sandbox.json("train --data data --out run --epochs 0");
    assert_eq!(sandbox.json("eval siglip --data data"), scores);
    assert_eq!(sandbox.json("compare siglip run")["q_a"]["difference"], 0.0);
    for model in ["siglip", "run"] {
        sandbox.json(&format!("predict {model} --data data --out {model}.jsonl"));
    }
    assert_eq!(sandbox.lines("siglip.jsonl"), sandbox.lines("run.jsonl"));
    sandbox.refuses("eval siglip", &["--data"]);
    sandbox.refuses("eval vanilla --data data", &["only guesses"]);
}

#[test]
fn the_report_shows_written_text_and_needs_no_labels() {
    let sandbox = Sandbox::colours([8, 4, 4]);
    without_labels(&sandbox);
    sandbox.json(&format!("train --data data --out run --epochs 0 {SMOLVLM}"));
    sandbox.json("predict run --explain --out out.jsonl");
    sandbox.refuses("predict run --explain --out out.csv", &[".jsonl"]);
    sandbox.json("report run --split test --explain --out page.html");

    let Some(browser) = Chromium::start() else { return };
    browser.open(&sandbox.path("page.html"), 1200);
    let line = &sandbox.lines("out.jsonl")[0];
    let written =
        browser.evaluate("document.querySelector('.card .written').lastChild.textContent");
    assert!(written == line["explanation"] && written != "", "{written}");
    assert!(browser.text("#verdict").contains("no labels"));
    let picked =
        browser.evaluate("document.querySelector('.picked').closest('tr').cells[1].textContent");
    assert_eq!(picked, line["answer"]);
    assert_eq!(browser.evaluate("document.querySelector('.right, .wrong, #table-0')"), Value::Null);
    assert!(browser.console().is_empty());
}
