//! Whatever in a model's folder changes its output in `transformers` is applied, or refused by name.

use serde_json::{Value, json};

use crate::colours::SMOLVLM;
use crate::photographs::{SIGLIP, with_models};
use crate::support::{Sandbox, assert_close};

const ANSWERS: [&str; 2] = ["It is red", "A blue star"];
const ASK: &str =
    "ask --image models/picture.png --question why --answer a --answer b --box 0,0,9,9";

#[test]
fn one_name_sets_a_whole_model_and_towers_of_two_are_refused() {
    let sandbox = Sandbox::colours([0, 2, 0]);
    sandbox.copy_in(&sandbox.path("models/siglip"), "second");
    sandbox.edit_weights("second/model.safetensors", |weights| {
        weights.values_mut().for_each(|tensor| tensor.1[0] += 0.1)
    });
    sandbox.refuses(
        &format!("train --data data --out mixed --epochs 0 {SIGLIP} --set objects.encoder=second"),
        &["objects.encoder", "text.model", "--model"],
    );
    sandbox.train("whole", "--model second --epochs 0");
    let settings: toml::Table = sandbox.read("whole/config.toml").parse().unwrap();
    assert_eq!(settings["preset"].as_str(), Some("siglip"));
    assert_eq!(settings["objects"]["encoder"], settings["text"]["model"]);

    sandbox.train("other", "--preset smolvlm --set text.model=models/smolvlm --epochs 0");
    let settings: toml::Table = sandbox.read("other/config.toml").parse().unwrap();
    assert_eq!(settings["model"]["maps"], toml::Value::Array(Vec::new()));
}

#[test]
fn image_settings_are_read_where_transformers_5_saves_them() {
    let sandbox = Sandbox::colours([0; 3]);
    let file = "preprocessor_config.json";
    sandbox.edited_model("smolvlm", "flat", file, json!({"image_mean": [0.1, 0.1, 0.1]}));
    let settings: Value = serde_json::from_str(&sandbox.read(&format!("flat/{file}"))).unwrap();
    let expected = sandbox.ask("--model flat", &ANSWERS);
    assert_ne!(expected, sandbox.ask(SMOLVLM, &ANSWERS));

    let nested = json!({"image_processor": settings});
    sandbox.edited_model("smolvlm", "nested", "processor_config.json", nested);
    assert_eq!(sandbox.ask("--model nested", &ANSWERS), expected);
    sandbox.remove(&format!("nested/{file}"));
    assert_eq!(sandbox.ask("--model nested", &ANSWERS), expected);

    sandbox.edited_model("siglip", "large", file, json!({"size": {"height": 999, "width": 999}}));
    sandbox.refuses(&format!("{ASK} --model large"), &[file, "`size.height`"]);
}

#[test]
fn each_way_to_state_the_detectors_size_is_applied() {
    let sandbox = Sandbox::colours([0; 3]);
    let detect = |name: &str, keys| {
        sandbox.edited_model("detr", name, "preprocessor_config.json", keys);
        let options = format!("--detector {name} --threshold 0 --out {name}.json");
        sandbox.json(&format!("detect --image models/picture.png {options}"))["boxes"].take()
    };
    // The picture is 768 × 320.
    let expected = detect("edges", json!({"size": {"shortest_edge": 80, "longest_edge": 200}}));
    assert!(expected.is_array());
    assert_eq!(detect("within", json!({"size": {"max_height": 80, "max_width": 200}})), expected);
    assert_eq!(detect("exact", json!({"size": {"height": 80, "width": 192}})), expected);
    assert_eq!(detect("number", json!({"size": 80, "max_size": 200})), expected);
    assert_ne!(detect("other", json!({"size": {"height": 96, "width": 96}})), expected);
}

#[test]
fn a_bert_whose_files_disagree_about_case_is_refused() {
    let sandbox = with_models(Sandbox::new());
    let rules: Value = serde_json::from_str(&sandbox.read("models/bert/tokenizer.json")).unwrap();
    let opposite = json!({"do_lower_case": rules["normalizer"]["lowercase"] != true});
    sandbox.edited_model("bert", "mixed", "tokenizer_config.json", opposite);
    sandbox.refuses(
        "train --data data --out run --set text.input=features --set text.model=mixed",
        &["tokenizer_config.json", "do_lower_case"],
    );
}

#[test]
fn an_adapter_beside_the_weights_is_refused() {
    let sandbox = Sandbox::colours([0; 3]);
    sandbox.edited_model("smolvlm", "tuned", "adapter_config.json", json!({"peft_type": "LORA"}));
    sandbox.refuses(&format!("{ASK} --model tuned"), &["adapter_config.json"]);
}

#[test]
fn templates_that_render_the_same_text_give_the_same_probabilities() {
    let sandbox = Sandbox::colours([0; 3]);
    let (template, expected) =
        (sandbox.read("models/smolvlm/chat_template.jinja"), sandbox.ask(SMOLVLM, &ANSWERS));
    let tokens = json!({"eos_token": "<end_of_utterance>"});
    sandbox.edited_model("smolvlm", "own", "tokenizer_config.json", tokens);
    for dialect in [
        template.replace("<end_of_utterance>", "{{ eos_token }}"),
        template.replace("part.text if", "part.text.strip() if"),
        (template.replace("{%- for part", "{%- generation %}{%- for part"))
            .replace("{% endfor %}\n<end", "{% endfor %}{% endgeneration %}\n<end"),
    ] {
        assert_ne!(dialect, template);
        sandbox.write("own/chat_template.jinja", dialect);
        assert_close(&sandbox.ask("--model own", &ANSWERS), &expected, 1e-6);
    }
    sandbox
        .write("own/chat_template.jinja", template.replace("part.text if", "part.text.upper() if"));
    sandbox
        .refuses(&format!("{ASK} --model own"), &["chat_template.jinja", "changes a turn's text"]);
}
