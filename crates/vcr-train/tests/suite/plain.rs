//! Datasets that are not VCR: plain text, any number of choices, and optional boxes and rationales.

use serde_json::{Value, json};
use vcr_data::Split;

use crate::photographs::{SIGLIP, with_models};
use crate::support::{PRESETS, Sandbox};

const QUICK: &str = "--preset scenes-vanilla --epochs 2";

/// The sandbox's scenes, rewritten as a plain dataset. `edit` gets each record and its index.
fn plain(edit: impl Fn(&mut serde_json::Map<String, Value>, usize)) -> Sandbox {
    let sandbox = Sandbox::new();
    for name in ["train", "val", "test"] {
        let split = Split::read(&sandbox.path("data"), name).unwrap();
        let line = |(index, record): (usize, &vcr_data::Record)| {
            let texts = |choices: &[vcr_data::Sentence]| {
                Vec::from_iter(choices.iter().map(ToString::to_string))
            };
            let boxes = split.load_image(split.image_of(index)).unwrap().regions;
            let objects = record
                .objects
                .iter()
                .zip(&boxes[1..])
                .map(|(name, corners)| json!({"name": name, "box": corners}));
            let mut line = json!({
                "id": record.annot_id, "image": format!("vcr1images/{}", record.img_fn),
                "question": record.question.to_string(), "objects": Vec::from_iter(objects),
                "answers": texts(&record.answer_choices), "answer": record.labels.map(|labels| labels.answer),
                "rationales": texts(&record.rationale_choices), "rationale": record.labels.map(|labels| labels.rationale),
            });
            edit(line.as_object_mut().unwrap(), index);
            format!("{line}\n")
        };
        sandbox.write(
            &format!("data/{name}.jsonl"),
            split.records().iter().enumerate().map(line).collect::<String>(),
        );
    }
    sandbox
}

/// No objects and no rationales, and from 2 to 16 answers.
fn bare() -> Sandbox {
    plain(|record, index| {
        record.retain(|key, _| ["id", "image"].contains(&&**key));
        let answers = Vec::from_iter(
            (0..[2, 3, 16][index % 3]).map(|choice| format!("It's {choice}, \"I\" think")),
        );
        record.extend([
            ("question".into(), json!("What, then?")),
            ("answers".into(), json!(answers)),
            ("answer".into(), json!(index % 2)),
        ]);
    })
}

#[test]
fn the_same_questions_train_the_same_weights_in_either_format() {
    let [vcr, plain] = [Sandbox::new(), plain(|_, _| ())].map(|sandbox| {
        sandbox.train("run", QUICK);
        (sandbox.weights("run/best.safetensors"), sandbox.predict())
    });
    assert!(vcr == plain);
}

#[test]
fn answers_alone_go_through_every_command_and_backbone() {
    let sandbox = with_models(bare());
    let options = PRESETS.map(|preset| format!("--preset {preset}"));
    let chat = "--preset smolvlm --set text.model=models/smolvlm --set model.maps=[]";
    let with_words =
        "--preset scenes-vanilla --set text.input=features --set text.model=models/bert"
            .to_string();
    for (index, options) in
        options.into_iter().chain([with_words, SIGLIP.into(), chat.into()]).enumerate()
    {
        let trained = sandbox.train(&format!("run{index}"), &format!("{options} --epochs 1"));
        assert!(
            trained["q_a"].is_number() && trained.get("qa_r").or(trained.get("q_ar")).is_none()
        );
        sandbox.json(&format!("predict run{index} --split val --out {index}.csv"));
        assert_eq!(sandbox.json(&format!("score {index}.csv --data data"))["q_a"], trained["q_a"]);
    }
    let file = sandbox.read("0.csv");
    let cells =
        |line| file.lines().nth(line).unwrap().split(',').filter(|cell| !cell.is_empty()).count();
    assert!(file.starts_with("id,answer_0,") && [0, 1, 2, 3].map(cells) == [17, 3, 4, 17]);
    assert!(
        sandbox.weights("run0/best.safetensors").keys().all(|name| !name.starts_with("rationale."))
    );

    let shown = sandbox
        .command("eval run0 --faithfulness --images blank --dump dump.jsonl")
        .output()
        .unwrap();
    let shown = String::from_utf8(shown.stdout).unwrap();
    assert!(
        shown.contains("blank images") && !shown.contains("QA→R") && !shown.contains("NaN"),
        "{shown}"
    );
    assert!(!sandbox.read("dump.jsonl").contains("rationale"));
    sandbox.train("run0", "--epochs 2 --resume");
    sandbox.json("report run0 run1 --split val --out page.html");
    assert!(!sandbox.read("page.html").contains("NaN"));
    sandbox.json("study reattention --data data --out study --preset scenes-vanilla --seeds 1 --set train.epochs=1");
    assert_eq!(sandbox.read("study/results.csv").lines().count(), 4);
}

#[test]
fn rationales_may_differ_in_number_from_answers() {
    let sandbox = plain(|record, index| {
        record["rationales"].as_array_mut().unwrap().extend(vec![json!("No reason"); index % 2]);
    });
    let trained = sandbox.train("run", QUICK);
    sandbox.json("predict run --split val --out val.csv");
    assert_eq!(sandbox.json("score val.csv --data data")["qa_r"], trained["qa_r"]);
    assert!(trained["agreement"].is_number());
}

#[test]
fn a_run_on_both_tasks_is_fine_tuned_on_answers_alone() {
    let (sandbox, both) = (bare(), Sandbox::new());
    both.train("run", &format!("{QUICK} --set train.share_networks=false"));
    sandbox.copy_in(&both.path("run"), "both");
    sandbox.train("run", "--init both --epochs 0");
    let mut expected = sandbox.weights("both/best.safetensors");
    expected.retain(|name, _| name.starts_with("answer."));
    assert!(sandbox.weights("run/best.safetensors") == expected);
}

#[test]
fn detections_take_the_place_of_the_grid() {
    let sandbox = with_models(bare());
    let regions =
        || Split::read(&sandbox.path("data"), "val").unwrap().load_image(0).unwrap().regions;
    let (grid, [_, _, width, height]) = (regions(), regions()[0]);
    let areas = grid[1..].iter().map(|[x1, y1, x2, y2]| (x2 - x1) * (y2 - y1));
    assert_eq!((grid.len(), areas.sum::<f32>()), (10, width * height));
    let detect = "detect --data data --detector models/detr --threshold 0";
    assert_eq!([(); 2].map(|()| sandbox.json(detect)["images"].clone()), [15, 0]);
    assert_eq!(regions().len(), 6);
    sandbox.write("data/objects.jsonl", "");
    sandbox.refuses("check --data data", &["objects.jsonl", "is empty"]);
    with_models(Sandbox::new()).refuses(detect, &["VCR's format"]);
}

#[test]
fn a_table_gives_the_same_records_as_its_lines() {
    let sandbox = Sandbox::empty();
    let read = |name: &str, text: &str| {
        sandbox.write(name, text);
        let split = Split::read(&sandbox.path(""), "val").unwrap();
        sandbox.remove(name);
        let mut record = split.records()[0].clone();
        record.line = 0;
        record
    };
    let expected = read(
        "val.jsonl",
        r#"{"id": 7, "image": "a/b.png", "question": "Who, [0]?", "answers": ["It's é", 2], "answer": 1.0, "objects": [{"name": "dog", "box": [0, 1, 2, 3]}]}"#,
    );
    for table in [
        "id,image,question,answers,answer,objects\n7,a/b.png,\"Who, [0]?\",\"[\"\"It's é\"\", \"\"2\"\"]\",1,\"[{\"\"name\"\": \"\"dog\"\", \"\"box\"\": [0, 1, 2, 3]}]\"",
        "\u{feff};ID;Image;Answers;answer;objects;question\r\n0;7;a\\b.png;\"[\"\"It's é\"\", '2']\";1,0;[{'name': 'dog', 'box': [0, 1, 2, 3]}];Who, [0]?\r\n",
        "id\timage\tquestion\tAnswer 0\tanswer_1\tanswer_2\tanswer\tobjects\trationales\n7\ta/b.png\tWho, [0]?\tIt's é\t2\t\t1\t[{'name': 'dog', 'box': [0, 1, 2, 3]}]\t",
    ] {
        assert_eq!(read("val.csv", table), expected, "{table}");
    }
    let deep = format!("[{{'other': {}", "[".repeat(200_000));
    for (table, words) in [
        ("id,image,question,answer_1,answer_2\n1,a,b,c,d", ["line 1", "`answer_0`"]),
        ("id,image,question,answers\n1,a,b,yes or no", ["line 2", "`answers`"]),
        ("id,image,question,answers\n1,a,b", ["line 2", "has 3 cells"]),
        ("id,image,question,answer_0,answer_1,answer\n1,a,b,c,d,c", ["`answer`", "counted from 0"]),
        (
            &format!("id,image,question,answer_0,answer_1,objects\n1,a,b,c,d,{deep}"),
            ["`objects`", "deep"],
        ),
    ] {
        sandbox.write("val.csv", table);
        sandbox.refuses("check --data . --records-only", &words);
    }
}

#[test]
fn a_bad_record_is_named_by_line_and_field() {
    let sandbox = bare();
    let clean = sandbox.read("data/val.jsonl");
    for (changes, field, words) in [
        (json!({"id": "val-0"}), "id", "also on line 1"),
        (json!({"image": "../x.png"}), "image", "relative path"),
        (json!({"image": "none.png"}), "image", "none.png"),
        (json!({"question": " "}), "question", "is empty"),
        (
            json!({"question": "Who is [1]?", "objects": [{"name": "a", "box": [3, 3, 9, 9]}]}),
            "question",
            "out of range",
        ),
        (json!({"question": ["Who"]}), "question", "expected text"),
        (json!({"answers": ["a"]}), "answers", "give 2 to 16"),
        (json!({"answers": vec!["a"; 17]}), "answers", "give 2 to 16"),
        (json!({"answer": 3}), "answer", "use 0 to 2"),
        (json!({"answer": null}), "answer", "need labels"),
        (json!({"rationales": ["a", "b"]}), "rationale", "both labels or neither"),
        (
            json!({"rationales": ["a", "b"], "rationale": 0}),
            "rationales",
            "every question or to none",
        ),
        (json!({"objects": [{"name": "a", "box": [9, 9, 3, 3]}]}), "objects[0]", "is no box"),
        (
            json!({"objects": [{"name": "a", "box": [0.1, 0.1, 0.5, 0.5]}]}),
            "objects",
            "shares of the image",
        ),
        (json!({"objects": [{"name": "a"}]}), "objects[0]", "missing field `box`"),
    ] {
        sandbox.write("data/val.jsonl", &clean);
        sandbox.edit_split("val", |records| {
            records[1].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone())
        });
        sandbox.refuses(
            &format!("train --data data --out run {QUICK}"),
            &["val.jsonl, line 2", &format!("`{field}`"), words],
        );
    }
}
