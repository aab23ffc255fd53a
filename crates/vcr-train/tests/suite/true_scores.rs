//! A score counts the right labels, of questions that the model has not seen, and no luck as skill.

use serde_json::{Value, json};

use crate::photographs::SIGLIP;
use crate::support::Sandbox;

const QUICK: &str = "--preset scenes-vanilla --epochs 1";

/// What `check` prints for data that has a problem.
fn problems(sandbox: &Sandbox) -> String {
    let output = crate::support::ended_with(1, &mut sandbox.command("check --data data"));
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn a_file_is_scored_against_the_split_that_it_answers() {
    let sandbox = Sandbox::colours([8, 4, 4]);
    sandbox.train("run", QUICK);
    sandbox.json("predict run --out test.csv");
    let expected = sandbox.json("score test.csv --data data --split test");
    assert_eq!(sandbox.json("score test.csv --data data"), expected);

    sandbox.edit_split("val", |records| {
        records.iter_mut().zip(0..).for_each(|(record, n)| record["id"] = json!(format!("test{n}")))
    });
    sandbox.refuses("score test.csv --data data", &["val", "test", "--split"]);
}

#[test]
fn questions_of_train_are_refused_in_val_and_shared_images_are_counted() {
    let sandbox = Sandbox::colours([8, 4, 0]);
    sandbox.edit_split("val", |records| {
        (records[2]["image"], records[2]["question"]) = (json!("images/train0.png"), json!("Why?"))
    });
    assert_eq!(sandbox.json("check --data data")["splits"]["val"]["images_in_train"], 1);
    sandbox.edit_split("val", |records| records[2]["question"] = json!("What is it?"));
    assert!(problems(&sandbox).contains("also in"));
    sandbox.refuses(
        &format!("train --data data --out run {QUICK}"),
        &["val.jsonl", "line 3", "also in"],
    );
}

#[test]
fn no_run_is_compared_on_what_it_was_trained_on() {
    let sandbox = Sandbox::colours([8, 8, 0]);
    sandbox.train("first", QUICK);
    sandbox.copy_in(&sandbox.path("data"), "turned");
    for (from, to) in [("train", "val"), ("val", "train")] {
        sandbox.write(&format!("turned/{to}.jsonl"), sandbox.read(&format!("data/{from}.jsonl")));
    }
    sandbox.json(&format!("train --data turned --out second {QUICK}"));
    for command in ["compare", "eval", "report --out page.html"] {
        sandbox.refuses(&format!("{command} first second"), &["second", "trained on"]);
    }
}

#[test]
fn ties_count_as_guesses_wherever_a_score_is_shown() {
    let sandbox = Sandbox::colours([0, 20, 0]);
    // The tiny tokeniser knows neither word.
    sandbox.edit_split("val", |records| {
        for record in records {
            (record["answers"], record["answer"]) = (json!(["cat", "dog"]), json!(0));
        }
    });
    let scores = sandbox.train("run", &format!("{SIGLIP} --epochs 0"));
    assert_eq!([&scores["q_a"], &scores["ties"]], [&json!(0.5), &json!(20)]);
    sandbox.json("export run --out shared");
    sandbox.json("predict run --split val --out val.csv");
    let printed =
        |command| String::from_utf8(sandbox.command(command).output().unwrap().stdout).unwrap();
    for text in [
        sandbox.read("shared/README.md"),
        printed("report run --out page.html"),
        printed("compare run val.csv"),
    ] {
        // Always picking the first answer is right here, and the majority's row says so.
        let own = String::from_iter(text.lines().filter(|line| !line.contains("majority")));
        assert!(own.contains("50.0") && !own.contains("100.0"), "{text}");
    }
}

fn with_csv(header: &str, row: impl Fn(usize) -> String) -> Sandbox {
    let sandbox = Sandbox::colours([0, 1, 0]);
    sandbox.remove("data/val.jsonl");
    let rows = (0..20).map(|n| format!("{n},images/val0.png,How many?,{}\n", row(n)));
    sandbox
        .write("data/val.csv", format!("id,image,question,{header}\n{}", rows.collect::<String>()));
    sandbox
}

fn right_answers(sandbox: &Sandbox) -> Vec<String> {
    let split = vcr_data::Split::read(&sandbox.path("data"), "val").unwrap();
    let right = |record: &vcr_data::Record| {
        record.answer_choices[record.labels.unwrap().answer].to_string()
    };
    split.records().iter().map(right).collect()
}

#[test]
fn a_quote_that_never_closes_is_refused_at_its_line() {
    let sandbox = with_csv("answer_0,answer_1,answer,note", |n| {
        format!("red,blue,0,{}", if n == 1 { "\"blurry" } else { "fine" })
    });
    let found = problems(&sandbox);
    assert!(found.contains("line 3") && found.contains("quote"), "{found}");
}

#[test]
fn lists_are_read_as_numpy_prints_them() {
    let sandbox =
        with_csv("answers,answer", |_| "\"['a mug' \"\"the cook's hat\"\"\n 'a pan']\",1".into());
    assert_eq!(right_answers(&sandbox), ["the cook's hat"; 20]);
}

#[test]
fn nesting_is_limited_even_behind_quoted_brackets() {
    let cell = format!("\"[{{x:{}\"", "[']',".repeat(150_000));
    let sandbox = with_csv("answers,objects,answer", |n| {
        format!("\"[1,2]\",{},0", if n == 0 { &cell } else { "" })
    });
    let found = problems(&sandbox);
    assert!(found.contains("line 2") && found.contains("nest"), "{:.500}", found);
}

#[test]
fn a_label_that_may_be_a_place_or_a_count_is_refused_until_it_is_named() {
    let with_label =
        |name| with_csv(&format!("answer_0,answer_1,answer_2,{name}"), |_| "2,0,1,0".into());
    assert!(problems(&with_label("answer")).contains("`answer_text`"));
    assert_eq!(right_answers(&with_label("answer_text")), ["0"; 20]);
    assert_eq!(right_answers(&with_label("answer_index")), ["2"; 20]);
}

#[test]
fn labels_that_count_from_1_are_refused_even_with_skip_invalid() {
    let sandbox = Sandbox::colours([12, 4, 0]);
    sandbox.edit_split("train", |records| records[5]["answer"] = json!(4));
    sandbox.train("stray", &format!("{QUICK} --skip-invalid"));
    sandbox.edit_split("train", |records| {
        records.iter_mut().zip(0..).for_each(|(record, n)| record["answer"] = json!(n % 4 + 1))
    });
    sandbox
        .refuses(&format!("train --data data --out run {QUICK} --skip-invalid"), &["count from 1"]);
}

#[test]
fn alignment_is_not_studied_without_rationales() {
    let sandbox = Sandbox::colours([8, 4, 0]);
    sandbox.refuses(
        "study alignment --data data --preset scenes-vanilla --out study",
        &["rationales"],
    );
}

#[test]
fn a_study_that_reports_on_val_chooses_on_a_part_of_train() {
    let sandbox = Sandbox::new();
    sandbox.remove("data/test.jsonl");
    sandbox.write("one.toml", "seeds = 1\n[[variants]]\nname = 'a'\nset = { train.epochs = 2 }");
    sandbox.json("study one.toml --data data --out study");
    let (name, lines) = crate::support::files(&sandbox.path("study"))
        .into_iter()
        .find(|(name, _)| name.ends_with("metrics.jsonl"))
        .unwrap();
    let first: Value =
        serde_json::from_slice(lines.split(|&byte| byte == b'\n').next().unwrap()).unwrap();
    // A scene has three questions, and val has twelve.
    assert_eq!(first["val"]["questions"], 3, "{name:?}");
    assert!(!sandbox.read("study/results.md").contains("flatters"));
}

#[test]
fn training_from_untrained_weights_takes_steps() {
    let sandbox = Sandbox::colours([8, 4, 0]);
    sandbox.train("zero", &format!("{SIGLIP} --epochs 0"));
    sandbox.json("train --init zero --data data --out tuned");
    assert!(sandbox.lines("tuned/metrics.jsonl").pop().unwrap()["step"].as_u64() > Some(0));
}

#[test]
fn rationales_that_copy_the_answers_are_not_trained_on() {
    let sandbox = Sandbox::colours([8, 4, 0]);
    let alone = sandbox.train("alone", QUICK);
    for split in ["train", "val"] {
        sandbox.edit_split(split, |records| {
            for record in records {
                (record["rationales"], record["rationale"]) =
                    (record["answers"].clone(), record["answer"].clone());
            }
        });
    }
    assert_eq!(sandbox.train("copies", QUICK)["qa_r"], alone["qa_r"]);
    assert_eq!(sandbox.weight_gap("alone", "copies"), 0.0);
}

#[test]
fn a_resume_notices_other_evidence_and_other_classes() {
    let edits: [fn(&mut Value); 2] = [
        |record| record["evidence_object"] = json!(u8::from(record["evidence_object"] == 0)),
        |record| *record["objects"].as_array_mut().unwrap().last_mut().unwrap() = json!("zebra"),
    ];
    for edit in edits {
        let sandbox = Sandbox::trained("scenes-vanilla");
        sandbox.edit_split("train", |records| records[..3].iter_mut().for_each(edit));
        sandbox.refuses_and_keeps(
            "run",
            "train --data data --out run --resume --epochs 2",
            &["train"],
        );
    }
}
