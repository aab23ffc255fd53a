//! Explanations in free text: choosing among them, writing them, and scoring what was written.

use std::collections::HashMap;

use serde_json::{Value, json};
use vcr_data::Split;

use crate::colours::SMOLVLM;
use crate::real_data::real;
use crate::support::{ALIGNED, Sandbox, assert_close, json_of};

const SIGLIP: &str = "--preset siglip --model models/siglip";

/// Every question has two objects, and all but each fifth an explanation that tags one.
fn explained() -> Sandbox {
    let sandbox = Sandbox::colours([20, 10, 10]);
    for split in ["train", "val", "test"] {
        sandbox.edit_split(split, |records| {
            for (place, record) in records.iter_mut().enumerate() {
                let colour = record["answers"][record["answer"].as_u64().unwrap() as usize].clone();
                record["objects"] = json!([{"name": "cup", "box": [0, 0, 20, 20]}, {"name": "dog", "box": [20, 20, 48, 48]}]);
                record["evidence_objects"] = json!([1, 0]);
                if place % 5 < 4 {
                    record["explanations"] = json!([format!("[1] is {} {place}", colour.as_str().unwrap())]);
                }
            }
        });
    }
    sandbox
}

#[test]
fn wrong_rationales_are_other_images_explanations_whatever_the_order() {
    let sandbox = explained();
    let made = || {
        let split = Split::read(&sandbox.path("data"), "train").unwrap().with_made_rationales();
        let texts = |record: &vcr_data::Record| {
            Vec::from_iter(record.rationale_choices.iter().map(ToString::to_string))
        };
        for record in split.records().iter().filter(|record| !record.explanations.is_empty()) {
            let mut all = texts(record);
            assert_eq!(all[record.labels.unwrap().rationale], record.explanations[0].to_string());
            all.sort();
            all.dedup();
            assert_eq!(all.len(), 4);
            for text in all {
                assert!(
                    split
                        .records()
                        .iter()
                        .flat_map(|own| &own.explanations)
                        .any(|own| own.to_string() == text)
                );
            }
        }
        HashMap::<_, _>::from_iter(
            split.records().iter().map(|record| (record.annot_id.clone(), texts(record))),
        )
    };
    let first = made();
    assert!(first["train4"].is_empty());
    sandbox.edit_split("train", |records| records.reverse());
    assert_eq!(made(), first);
    assert_eq!(
        sandbox.json("check --data data")["splits"]["train"]["made_rationales"]["questions"],
        16
    );

    // The questions of one image lend each other nothing.
    sandbox.edit_split("train", |records| {
        records.iter_mut().for_each(|record| record["image"] = json!("images/train0.png"))
    });
    assert!(
        !Split::read(&sandbox.path("data"), "train")
            .unwrap()
            .with_made_rationales()
            .has_rationales()
    );
}

#[test]
fn word_overlap_does_not_give_away_the_right_rationale_of_e_snli_ve() {
    let Some(data) =
        real("e-snli-ve", "word_overlap_does_not_give_away_the_right_rationale_of_e_snli_ve")
    else {
        return;
    };
    let report =
        json_of(Sandbox::empty().command("check --json --records-only").arg("--data").arg(data));
    for split in ["train", "test"] {
        let (all, made) =
            (&report["splits"][split]["questions"], &report["splits"][split]["made_rationales"]);
        assert!(
            made["questions"] == *all && made["word_overlap"].as_f64().unwrap() < 0.45,
            "{made}"
        );
    }
}

#[test]
fn every_backbone_trains_on_them_and_a_question_without_any_counts_only_for_its_answer() {
    let sandbox = explained();
    let presets = ALIGNED.map(|preset| format!("--preset {preset}"));
    for (run, options) in presets.iter().map(String::as_str).chain([SIGLIP, SMOLVLM]).enumerate() {
        let scores = sandbox.train(&run.to_string(), &format!("{options} --epochs 1"));
        let epoch = &sandbox.lines(&format!("{run}/metrics.jsonl"))[0]["train"];
        assert!(
            epoch["rationale_loss"].as_f64().unwrap() > 0.5 && epoch["align_loss"] != 0.0,
            "{epoch}"
        );
        assert!(scores["questions"] == 10 && scores["evidence"].is_f64(), "{scores}");
    }
    let lines = sandbox.dump("0");
    let is_right = |line: &&Value| {
        line["rationale"]
            == line["rationales"]["choices"][line["rationale_label"].as_u64().unwrap() as usize]
    };
    let asked = Vec::from_iter(lines.iter().filter(|line| line.get("rationales").is_some()));
    assert_eq!(asked.len(), 8);
    let scores = sandbox.json("eval 0 --images blank --faithfulness --by id");
    assert_eq!(scores["qa_r"], asked.into_iter().filter(is_right).count() as f64 / 8.0);
    assert!(scores["images"]["qa_r"]["drop"].is_f64());
    assert_eq!(sandbox.json("compare 0 1")["qa_r"]["a"], scores["qa_r"]);
    sandbox.json("predict 0 --split val --out own.csv");
    assert_eq!(sandbox.json("score own.csv --data data")["qa_r"], scores["qa_r"]);
    sandbox.train("taught", "--preset scenes-vanilla --epochs 1 --align evidence");
}

#[test]
fn a_study_cross_validates_them_with_stored_sentences() {
    let sandbox = explained();
    sandbox.write(
        "one.toml",
        "[[variants]]\nname = 'a'\n[[variants]]\nname = 'b'\nset.align.similarity = 'none'\n",
    );
    let models = "--set text.model=models/siglip --set objects.encoder=models/siglip";
    let study = format!(
        "study one.toml --data data --out study --seeds 1 --folds 3 {models} --set train.epochs=1"
    );
    let rows = &sandbox.json(&study)["rows"];
    assert!(rows[1]["differences"]["qa_r"]["mean"].is_f64(), "{rows}");
    assert_eq!(sandbox.json(&study)["trained"], 0);
}

#[test]
fn a_run_that_ignored_them_goes_on_so_and_a_changed_one_is_noticed() {
    let sandbox = explained();
    sandbox.train("old", "--preset scenes-vanilla --epochs 1 --set train.use_explanations=false");
    sandbox.write(
        "old/config.toml",
        sandbox.read("old/config.toml").replace("use_explanations = false\n", ""),
    );
    for options in ["--epochs 2", "--epochs 3 --preset scenes-vanilla"] {
        assert!(sandbox.train("old", &format!("--resume {options}")).get("qa_r").is_none());
    }
    assert!(sandbox.json("eval old").get("qa_r").is_none());

    sandbox.train("new", "--preset scenes-vanilla --epochs 1");
    assert_eq!(sandbox.json("report old new --out page.html")["rows"].as_array().unwrap().len(), 2);
    sandbox.edit_split("train", |records| records[0]["explanations"] = json!("Other words."));
    sandbox.refuses("train --data data --out new --resume --epochs 2", &["train split"]);
}

#[test]
fn a_language_model_learns_to_write_and_a_batch_writes_what_each_question_would_alone() {
    let sandbox = explained();
    for split in ["train", "val"] {
        sandbox.edit_split(split, |records| {
            for (place, record) in records.iter_mut().enumerate() {
                record["question"] = json!(format!("What is it{}?", " now".repeat(place % 4)));
            }
        });
    }
    // Without alignment, it is all that the loss has beside the two tasks'.
    let writing_losses = |run: &str, options: &str| {
        sandbox.train(
            run,
            &format!(
                "{SMOLVLM} --epochs 8 --align none --set optimizer.learning_rate=0.02 {options}"
            ),
        );
        let rest = |line: &Value| {
            let [all, answers, rationales] = ["loss", "answer_loss", "rationale_loss"]
                .map(|key| line["train"][key].as_f64().unwrap());
            all - answers - 0.8 * rationales
        };
        Vec::from_iter(sandbox.lines(&format!("{run}/metrics.jsonl")).iter().map(rest))
    };
    let [with, without] = [("writer", ""), ("chooser", "--set train.writing_weight=0")]
        .map(|(run, options)| writing_losses(run, options));
    assert!(
        with[7] < 0.8 * with[0] && with[0] > 2.0 && without[0].abs() < 0.1,
        "{with:?} {without:?}"
    );

    let written = || {
        Vec::from_iter(
            sandbox.dump("writer --explain").iter().map(|line| line["explanation"].clone()),
        )
    };
    let together = written();
    sandbox.write(
        "writer/config.toml",
        sandbox.read("writer/config.toml").replace("micro_batch = 0", "micro_batch = 1"),
    );
    assert_eq!(written(), together);
    let scores = sandbox.json("eval writer --explain --images swapped");
    assert_eq!(
        sandbox.json("score dump.jsonl --data data")["explanations"],
        scores["explanations"]
    );
    assert!(scores["images"]["scores"]["explanations"]["cider"].is_f64());

    sandbox.refuses(
        "train --data data --out other --preset scenes-vanilla --set train.writing_weight=1",
        &["language model"],
    );
    sandbox.refuses("eval siglip --data data --explain", &["language model"]);
}

#[test]
fn the_metrics_are_those_of_pycocoevalcap_on_its_tokens_and_on_the_texts() {
    let sandbox = Sandbox::published();
    let reference: Value = serde_json::from_str(&sandbox.read("captions.json")).unwrap();
    for form in ["tokens", "texts"] {
        let all = || {
            reference[form]
                .as_array()
                .unwrap()
                .iter()
                .map(|own| own.as_array().unwrap())
                .enumerate()
        };
        let record = |(id, texts): (usize, &Vec<Value>)| json!({"id": id, "image": format!("{}.png", id / 2), "question": "?", "answers": ["a", "b"], "answer": 0, "explanations": texts[1..]});
        let wrong = record((99, &vec![json!("the dog"); 2]));
        sandbox.write_lines("plain/val.jsonl", all().map(record).chain([wrong]));
        let line = |(id, texts): (usize, &Vec<Value>)| json!({"id": id, "answer": "a", "explanation": texts[0]});
        sandbox.write_lines(
            "written.jsonl",
            all().map(line).chain([json!({"id": 99, "answer": "b", "explanation": "the dog"})]),
        );

        let found = &sandbox.json("score written.jsonl --data plain")["explanations"];
        assert_eq!(found["questions"], 30);
        for key in ["bleu_4", "rouge_l", "cider"] {
            let [own, low, high] =
                [&found[key], &found["intervals"][key][0], &found["intervals"][key][1]]
                    .map(|own| own.as_f64().unwrap());
            assert_close(&[own], &[reference["scores"][key].as_f64().unwrap()], 1e-6);
            assert!(low < own && own < high);
        }
    }
}
