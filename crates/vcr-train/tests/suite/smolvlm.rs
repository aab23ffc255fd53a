//! SmolVLM with adapters, on a tiny random network. The pitfalls' tests run on it too.

use serde_json::{Value, json};

use crate::support::{SMOLVLM, Sandbox, assert_close, files, numbers};

const ASK: &str = "--image data/vcr1images/val/000000.jpg --box star:5,5,60,50 --question why";
const UNTRAINED: &str = "--preset smolvlm --model smolvlm";

fn train(sandbox: &Sandbox, run: &str, options: &str) -> Value {
    sandbox.train(run, &format!("--preset {SMOLVLM} --epochs 1 {options}"))
}

fn lines(sandbox: &Sandbox, file: &str) -> Vec<Value> {
    sandbox.read(file).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn it_learns_with_each_kind_of_tag_and_stores_only_its_adapters() {
    let sandbox = Sandbox::with_model(SMOLVLM);
    let first_losses = ["names", "positions", "tokens"].map(|tags| {
        let options = format!(
            "--epochs 4 --lambda 2 --set optimizer.learning_rate=0.01 --set model.tags={tags}"
        );
        sandbox.train(tags, &format!("--preset {SMOLVLM} {options}"));
        let epochs = lines(&sandbox, &format!("{tags}/metrics.jsonl"));
        let loss = |epoch: usize, name: &str| epochs[epoch]["train"][name].as_f64().unwrap();
        for name in ["answer_loss", "rationale_loss", "align_loss"] {
            assert!(loss(3, name) < loss(0, name), "{tags}: {name}");
        }
        loss(0, "loss")
    });
    assert!(first_losses[0] != first_losses[1] && first_losses[0] != first_losses[2]);
    let weights = sandbox.weights("names/best.safetensors");
    let others =
        Vec::from_iter(weights.keys().filter(|name| !name.starts_with("shared.adapters.")));
    assert!(weights.len() == 17 && others == ["shared.measured.chosen"]);
}

#[test]
fn tiles_and_marks_have_stores_of_their_own_and_no_score_depends_on_the_batch() {
    let sandbox = Sandbox::with_model(SMOLVLM);
    // Pictures of other proportions have other numbers of tiles.
    let mut lines = String::new();
    for (index, (width, height)) in [(90, 90), (120, 40), (40, 120)].into_iter().enumerate() {
        let colour = |x: u32, y: u32| image::Rgb([2 * x as u8, 2 * y as u8, (x * y) as u8]);
        let picture = image::RgbImage::from_fn(width, height, colour);
        std::fs::create_dir_all(sandbox.path("shapes")).unwrap();
        picture.save(sandbox.path(&format!("shapes/{index}.png"))).unwrap();
        let line = json!({
            "id": index, "image": format!("{index}.png"), "question": "What is [1]?", "answer": index % 2,
            "answers": ["a red star", "the square by [0]"],
            "objects": [{"name": "star", "box": [2, 2, 20, 30]}, {"name": "square", "box": [22, 5, 38, 38]}],
        });
        lines += &format!("{line}\n");
    }
    sandbox.write("shapes/val.jsonl", &lines);
    let scores = |run: &str, options: &str| {
        sandbox.train(run, &format!("--preset {SMOLVLM} --epochs 1 {options}"));
        let dumped = |name: &str, lines: &str| {
            sandbox.write("shapes/val.jsonl", lines);
            sandbox
                .json(&format!("predict {run} --data shapes --split val --out {run}-{name}.jsonl"));
            let lines = self::lines(&sandbox, &format!("{run}-{name}.jsonl"));
            numbers(&lines.last().unwrap()["answers"]["probabilities"])
        };
        let together = dumped("all", &lines);
        assert_close(&together, &dumped("last", lines.lines().last().unwrap()), 1e-5);
        together
    };
    let found = [
        scores("one", "--set model.tags=marks"),
        scores("marks", "--set model.tags=marks --set model.tiles=3"),
        scores("names", "--set model.tags=names --set model.tiles=3"),
    ];
    assert!(found[0] != found[1] && found[1] != found[2]);
    let tower = |run: &str| {
        let inputs: Value =
            serde_json::from_str(&sandbox.read(&format!("{run}/inputs.json"))).unwrap();
        inputs["encoders"][1]["fingerprint"].as_str().unwrap().to_owned()
    };
    assert!(tower("one") != tower("marks") && tower("marks") != tower("names"));
    let judged = sandbox.json("eval marks --faithfulness --explain --max-tokens 3");
    assert!(judged["faithfulness"]["random"]["q_a"].is_f64());
    sandbox.json(&format!("ask marks {ASK} --answer yes --answer no --out tiled.png"));
    sandbox.json("export marks --out exported");
    assert!(!sandbox.path("exported/adapter_config.json").exists());
}

#[test]
fn every_similarity_reaches_the_adapters_and_the_other_commands_read_the_maps() {
    let sandbox = Sandbox::with_model(SMOLVLM);
    train(&sandbox, "none", "--align none");
    for similarity in ["dot", "rank", "cosine", "kl", "mse"] {
        train(&sandbox, similarity, &format!("--align {similarity}"));
        assert_eq!(lines(&sandbox, &format!("{similarity}/metrics.jsonl"))[0]["skipped_steps"], 0);
        assert!(sandbox.weight_gap(similarity, "none") > 1e-5, "{similarity}");
    }
    assert!(sandbox.json("eval dot --faithfulness")["faithfulness"]["random"]["q_a"].is_f64());
    assert_eq!(
        sandbox.json("report none dot --out page.html")["rows"].as_array().unwrap().len(),
        2
    );
    let study = format!("study alignment --data data --out study --seeds 1 --preset {SMOLVLM}");
    assert_eq!(sandbox.json(&format!("{study} --set train.epochs=1"))["trained"], 3);
}

#[test]
fn micro_batches_replicas_checkpointing_and_bf16_keep_the_update() {
    let sandbox = Sandbox::with_model(SMOLVLM);
    let plain = "--set optimizer.epsilon=1 --set optimizer.learning_rate=0.5";
    train(&sandbox, "whole", plain);
    sandbox.train("start", &format!("--preset {SMOLVLM} --epochs 0"));
    let step = sandbox.weight_gap("whole", "start");
    for (run, options, share) in [
        ("checkpointed", "--set train.gradient_checkpointing=always", 0.0),
        ("accumulated", "--set train.micro_batch=3", 2e-3),
        ("shared", "--devices 0,1", 2e-3),
        ("bf16", "--precision bf16", 0.15),
    ] {
        train(&sandbox, run, &format!("{plain} {options}"));
        let gap = sandbox.weight_gap("whole", run) / step;
        assert!(gap <= share, "{run}: {gap}");
    }
}

#[test]
fn it_sees_the_image_unless_it_is_shown_none() {
    let sandbox = Sandbox::trained(SMOLVLM);
    train(&sandbox, "blind", "--set objects.encoder=none");
    for (run, sees) in [("run", true), ("blind", false)] {
        let scores = sandbox.json(&format!("eval {run} --images swapped"));
        assert_eq!(scores["images"]["scores"]["entropy"] != scores["entropy"], sees);
    }
}

#[test]
fn ask_needs_no_run_and_writes_what_it_is_not_given() {
    let sandbox = Sandbox::with_model(SMOLVLM);
    sandbox.train("run", &format!("--preset {SMOLVLM} --epochs 0 --seed 5"));
    let choices = "--answer red --answer [0]";
    let [with_run, without] =
        ["run", UNTRAINED].map(|model| sandbox.json(&format!("ask {model} {ASK} {choices}")));
    assert_eq!(with_run["answers"]["probabilities"], without["answers"]["probabilities"]);
    assert!(without["rationale"].is_null());
    let template = sandbox.read("smolvlm/chat_template.jinja");
    sandbox.write("smolvlm/chat_template.jinja", template.replace('\n', "\r\n"));
    assert_eq!(
        sandbox.json(&format!("ask {UNTRAINED} {ASK} {choices}"))["answers"],
        without["answers"]
    );
    sandbox.write("smolvlm/chat_template.jinja", template);

    let explained = sandbox.json(&format!("ask run {ASK} {choices} --explain"));
    assert!(explained["answers"] == with_run["answers"] && explained["rationale"].is_string());
    let written = sandbox.json(&format!("ask {ASK} --model smolvlm"));
    assert!(written["answer"].is_string() && written["rationale"] != written["answer"]);
    assert_close(&[numbers(&written["rationales"]["maps"]).iter().sum()], &[1.0], 1e-5);
    sandbox.refuses(&format!("ask run {ASK} --answer red"), &["2 to 64 answers"]);
    sandbox.train("other", "--epochs 1");
    let scene = "--image data/vcr1images/val/000000.jpg --boxes data/vcr1images/val/000000.json";
    sandbox
        .refuses(&format!("ask other {scene} --question why"), &["smolvlm", "two or more answers"]);
}

#[test]
fn heads_counts_the_hits_that_the_dumped_maps_have() {
    let sandbox = Sandbox::with_model(SMOLVLM);
    sandbox.edit_split("val", |records| {
        for (index, record) in records.iter_mut().enumerate() {
            record["answer_choices"] = json!([[[index % 2], "is"], ["red"], [[2], [3]], ["a"]]);
            record["rationale_choices"] = json!([["red"], ["blue"], ["star"], ["a"]]);
        }
    });
    let scores = train(&sandbox, "run", "");
    sandbox.json("eval run --dump dump.jsonl");
    let mut hits = 0;
    for (index, line) in lines(&sandbox, "dump.jsonl").iter().enumerate() {
        for (choice, tagged) in [(0, &[index % 2][..]), (2, &[2, 3])] {
            let boxes = numbers(&line["answers"]["maps"][choice]).split_off(1);
            let top = (0..boxes.len()).max_by(|&a, &b| boxes[a].total_cmp(&boxes[b])).unwrap();
            hits += i32::from(tagged.contains(&top));
        }
    }
    let found = sandbox.json("heads run --split val");
    assert_eq!((&found["choices"], found["heads"].as_array().unwrap().len()), (&json!(24), 8));
    let accuracy = (numbers(&scores["q_a"])[0] + numbers(&scores["qa_r"])[0]) / 2.0;
    assert_close(
        &numbers(&json!([found["maps"], found["accuracy"]])),
        &[f64::from(hits) / 24.0, accuracy],
        1e-9,
    );
    sandbox.train("other", "--epochs 1");
    sandbox.refuses("heads other", &["smolvlm"]);
}

#[test]
fn a_run_keeps_the_heads_that_it_has_measured() {
    let sandbox = Sandbox::with_model(SMOLVLM);
    let options =
        "--preset smolvlm --model smolvlm --set schedule.kind=constant --set model.heads=2";
    let chosen = |epochs: &str| {
        sandbox.train("run", &format!("{options} {epochs}"));
        sandbox.weights("run/latest.safetensors").remove("shared.measured.chosen").unwrap().1
    };
    let heads = chosen("--epochs 1");
    assert_eq!(chosen("--epochs 2 --resume"), heads);
    sandbox.json("eval run --dump measured.jsonl");
    let (config, named) =
        (sandbox.read("run/config.toml"), Vec::from_iter(heads.iter().map(|&at| at as usize)));
    assert!(config.contains("maps = []"));
    let named = format!("maps = {:?}", Vec::from_iter(named.chunks(2)));
    sandbox.write("run/config.toml", config.replace("maps = []", &named));
    sandbox.json("eval run --dump named.jsonl");
    assert_eq!(sandbox.read("named.jsonl"), sandbox.read("measured.jsonl"));
}

#[test]
fn export_writes_each_networks_adapters_and_overwrites_nothing() {
    let sandbox = Sandbox::trained(SMOLVLM);
    assert!(sandbox.log("export run --out tokens").contains("--peft"));
    assert!(!sandbox.path("tokens/adapter_config.json").exists());
    sandbox.json("export run --out peft --peft");
    let (exported, own) = (
        sandbox.weights("peft/adapter_model.safetensors"),
        sandbox.weights("run/best.safetensors"),
    );
    let name = "base_model.model.model.text_model.layers.1.mlp.down_proj.lora_A.weight";
    assert!(exported.len() == 28 && exported[name] == own["shared.adapters.1.3.down"]);
    sandbox.refuses_and_keeps("peft", "export run --out peft", &["new or empty"]);
    train(&sandbox, "two", "--set train.share_networks=false");
    sandbox.json("export two --out both --peft");
    for task in ["answer", "rationale"] {
        assert!(
            files(&sandbox.path("both"))
                .contains_key(&*std::path::Path::new(task).join("adapter_model.safetensors"))
        );
    }
}

#[test]
fn cut_text_nan_and_missing_adapters_are_named() {
    let sandbox = Sandbox::with_model(SMOLVLM);
    sandbox.edit_split("train", |records| records[3]["question"] = vec!["x".repeat(999); 9].into());
    let log = sandbox.log(&format!(
        "train --data data --out run --epochs 1 --preset {SMOLVLM} --set text.max_pieces=48"
    ));
    assert!(log.contains("cuts the text of 1 of 24"), "{log}");
    let name = "shared.adapters.0.2.up";
    sandbox.edit_weights("run/best.safetensors", |weights| {
        weights.get_mut(name).unwrap().1[0] = f32::NAN
    });
    sandbox.refuses("eval run", &[name, "NaN"]);
    sandbox.edit_weights("run/best.safetensors", |weights| _ = weights.remove(name));
    sandbox.refuses("eval run", &[name, "missing"]);
}

#[test]
fn a_wrong_or_changed_model_is_refused_by_name() {
    let sandbox = Sandbox::trained(SMOLVLM);
    let train = format!("train --data data --out new --preset {SMOLVLM}");
    for (change, words) in [
        ("model.maps=[[2,0]]", "2 layers"),
        ("model.rank=0", "model.rank"),
        ("model.heads=9", "model.heads"),
        ("model.beams=0", "model.beams"),
        ("objects.encoder=pixels", "text.model"),
        ("text.input=pieces", "chat"),
    ] {
        sandbox.refuses(&format!("{train} --set {change}"), &[words]);
    }
    let (config, index, template) =
        ("config.json", "model.safetensors.index.json", "chat_template.jinja");
    for (file, from, to, words) in [
        (config, "\"idefics3\"", "\"llava\"", "model_type"),
        (config, "\"default\"", "\"yarn\"", "rope_type"),
        (config, "\"scale_factor\": 2", "\"scale_factor\": 0", "scale_factor"),
        (config, "\"num_key_value_heads\": 2", "\"num_key_value_heads\": 0", "key heads"),
        (config, "\"head_dim\": 8", "\"head_dim\": 4", "q_proj"),
        (index, "\"model-00002", "\"../model-00002", "same folder"),
        (index, "\"model-00002", "\"model-00003", "has no model-00003"),
        (template, "'<image>'", "''", "place the image"),
        (template, "endfor", "end", "template fails"),
    ] {
        let (file, original) =
            (format!("smolvlm/{file}"), sandbox.read(&format!("smolvlm/{file}")));
        sandbox.write(&file, original.replace(from, to));
        sandbox.refuses(&train, &[words]);
        sandbox.write(&file, original);
    }
    sandbox.write(
        "smolvlm/chat_template.jinja",
        sandbox.read("smolvlm/chat_template.jinja").replace("title", "title|trim"),
    );
    sandbox.refuses("eval run", &["restore the original"]);
}
