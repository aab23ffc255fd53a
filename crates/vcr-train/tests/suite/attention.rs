//! Looking into a model: `eval --dump`, `eval --faithfulness` and `ask`.

use std::process::Command;

use serde_json::Value;
use vcr_data::Split;

use crate::photographs::{SIGLIP, with_models};
use crate::support::{ALIGNED, PRESETS, SMOLVLM, Sandbox, VLMS, assert_close, json_of, numbers};

fn dump(sandbox: &Sandbox) -> Vec<Value> {
    sandbox.json("eval run --dump dump.jsonl --overwrite");
    sandbox.read("dump.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn ask(sandbox: &Sandbox, options: &str, question: &str) -> Command {
    let record = Split::read(&sandbox.path("data"), "val").unwrap().records()[0].clone();
    let mut command = sandbox.command(&format!(
        "ask run --image data/vcr1images/{} {}",
        record.img_fn,
        options.replace("BOXES", &format!("--boxes data/vcr1images/{}", record.metadata_fn))
    ));
    command.args(["--question", question]);
    command
}

#[test]
fn the_dump_holds_what_predict_writes_and_a_map_per_choice() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    let (predicted, split) =
        (sandbox.predict(), Split::read(&sandbox.path("data"), "val").unwrap());
    let lines = dump(&sandbox);
    assert_eq!(lines.len(), 12);
    for (line, record) in lines.iter().zip(split.records()) {
        let row = &predicted[line["annot_id"].as_str().unwrap()];
        let given = 4 + 4 * record.labels.unwrap().answer;
        assert_close(&numbers(&line["answers"]["probabilities"]), &row[..4], 1e-5);
        assert_close(&numbers(&line["rationales"]["probabilities"]), &row[given..][..4], 1e-5);
        let maps = numbers(&line["answers"]["maps"]);
        let sums: Vec<_> = maps.chunks(1 + record.objects.len()).map(|m| m.iter().sum()).collect();
        assert_close(&sums, &[1.0; 4], 1e-5);
    }
    sandbox.refuses("eval run --dump dump.jsonl", &["dump.jsonl", "--overwrite"]);
}

#[test]
fn a_typed_question_is_answered_as_its_record_is() {
    for preset in ALIGNED.into_iter().chain(VLMS) {
        let sandbox = Sandbox::trained(preset);
        let record = Split::read(&sandbox.path("data"), "val").unwrap().records()[0].clone();
        let mut command = ask(&sandbox, "BOXES --json", &record.question.to_string());
        for (flag, choices) in
            [("--answer", &record.answer_choices), ("--rationale", &record.rationale_choices)]
        {
            command.args(choices.iter().flat_map(|choice| [flag.into(), choice.to_string()]));
        }
        let (reply, dumped) = (json_of(&mut command), dump(&sandbox));
        for key in ["probabilities", "maps"] {
            assert_close(
                &numbers(&reply["answers"][key]),
                &numbers(&dumped[0]["answers"][key]),
                1e-5,
            );
        }
        let is_picked = |choice: &vcr_data::Sentence| reply["answer"] == choice.to_string();
        let given = 4 + 4 * record.answer_choices.iter().position(is_picked).unwrap();
        let expected = &sandbox.predict()[&record.annot_id][given..][..4];
        assert_close(&numbers(&reply["rationales"]["probabilities"]), expected, 1e-5);
        assert!(image::open(sandbox.path("effects.png")).unwrap().width() > 400);
    }
}

#[test]
fn an_effect_is_what_the_pick_loses_if_that_box_is_not_given() {
    let sandbox = with_models(Sandbox::new());
    sandbox.train("run", &format!("{SIGLIP} --epochs 2"));
    let boxes =
        Vec::from_iter((0..9).map(|at| format!("--box {},5,{},300", 80 * at, 80 * at + 70)));
    let ask = |boxes: &[String], options: &str| {
        let question = "--image models/picture.png --question why --answer red --answer blue";
        sandbox.json(&format!("ask run {question} {} {options}", boxes.join(" ")))
    };
    let shares = |reply: &Value| numbers(&reply["answers"]["probabilities"]);
    let reply = ask(&boxes, "");
    let (pick, effects) =
        (usize::from(reply["answer"] == "blue"), numbers(&reply["effects"]["answer"]));
    assert_eq!((effects.len(), &reply["picture"]), (9, &"effects.png".into()));
    for object in [0, 8] {
        let without = ask(&[&boxes[..object], &boxes[object + 1..]].concat(), "--attention");
        assert!(without["effects"].is_null() && effects[object].abs() > 2e-5, "{effects:?}");
        assert_close(&[effects[object]], &[shares(&reply)[pick] - shares(&without)[pick]], 2e-6);
    }
    let [effects, attention] =
        ["effects.png", "attention.png"].map(|name| image::open(sandbox.path(name)).unwrap());
    assert!(effects != attention);
}

#[test]
fn written_text_has_effects_too() {
    let sandbox = Sandbox::trained(SMOLVLM);
    let reply = json_of(&mut ask(&sandbox, "BOXES --json", "why"));
    for task in ["answer", "rationale"] {
        let effects = numbers(&reply["effects"][task]);
        assert_eq!(effects.len(), reply["objects"].as_array().unwrap().len());
        assert!(effects.iter().any(|fall| fall.abs() > 1e-5), "{effects:?}");
    }
}

#[test]
fn ask_names_what_a_question_lacks() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    let choices = "--answer red --answer blue";
    for (options, question, word) in [
        (choices, "What is it?", "--boxes"),
        (&format!("BOXES {choices}"), "What is [99]?", "99"),
        ("--answer red", "What is it?", "2 to 64 answers"),
    ] {
        let output = crate::support::ended_with(1, &mut ask(&sandbox, options, question));
        assert!(String::from_utf8(output.stderr).unwrap().contains(word), "{word}");
    }
}

#[test]
fn a_model_that_has_learnt_suffers_most_without_the_object_that_it_attends_to() {
    let sandbox = Sandbox::empty();
    sandbox.json("scenes --out data --train 1200 --val 150 --test 3");
    sandbox.json("train --data data --out run --epochs 5");
    let scores = sandbox.json("eval run --faithfulness");
    let drop = |kind: &str| scores["faithfulness"][kind]["q_a"].as_f64().unwrap();
    assert!(drop("most_attended") > drop("random") + 0.1, "{scores}");
    assert_eq!(scores["q_a"], sandbox.json("eval run")["q_a"]);
    for measure in [&scores["faithfulness"]["gap"], &scores["consistency"]] {
        assert!(measure["interval"][0].as_f64().unwrap() > 0.1, "{scores}");
    }
    let row =
        &sandbox.json("report run --split val --faithfulness --out page.html")["rows"][0]["scores"];
    let [here, there] =
        [&scores["follows"]["mean"], &row["follows"]["mean"]].map(|own| own.as_f64().unwrap());
    assert!((here - there).abs() < 1e-12 && scores["baselines"]["chance"]["q_ar"] == 0.0625);
    assert!(sandbox.read("page.html").contains("<th scope=\"row\">majority</th>"));
}

#[test]
fn ask_names_unknown_words_and_refuses_a_photograph_for_scenes() {
    let sandbox = Sandbox::trained(PRESETS[0]);
    let log = |mut command: Command| {
        String::from_utf8(crate::support::ended_with(0, &mut command).stderr).unwrap()
    };
    let choices = "--answer red --answer blue";
    assert!(!log(ask(&sandbox, &format!("BOXES {choices}"), "What is [0]?")).contains("warning"));
    let unknown = log(ask(&sandbox, &format!("BOXES {choices}"), "What is [0] cooking?"));
    assert!(unknown.contains("training split: cooking\n"), "{unknown}");

    image::RgbImage::new(90, 60).save(sandbox.path("photo.webp")).unwrap();
    sandbox.refuses(
        &format!("ask run --image photo.webp --question What {choices}"),
        &["generated scenes"],
    );
}
