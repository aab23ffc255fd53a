//! The SigLIP head reads the question, and decides through its map.

use burn_flex::Flex;
use serde_json::json;
use vcr_data::Split;
use vcr_data::scenes::Scenes;
use vcr_models::encoders::{RegionEncoder, SentenceEncoder, VisionTransformer};

use crate::photographs::{SIGLIP, cosine, with_models};
use crate::support::{Sandbox, assert_close, numbers};

/// The answer is "it is" for the half of the pictures that fit the question best, and otherwise "why".
fn true_or_false() -> Sandbox {
    let sandbox = with_models(Sandbox::empty());
    Scenes::new(300, 90, 3, 0).write(&sandbox.path("scenes"), |_| ()).unwrap();
    sandbox.copy_in(&sandbox.path("scenes/vcr1images"), "data");
    let (folder, device) = (sandbox.path("models/siglip"), Default::default());
    let questions = ["red", "a blue square", "is the circle left ?", "person"].map(String::from);
    let vectors = SentenceEncoder::<Flex>::load(&folder, &device).unwrap().encode(&questions);
    let tower = VisionTransformer::<Flex>::load(&folder, &device).unwrap();
    for name in ["train", "val"] {
        let split = Split::read(&sandbox.path("scenes"), name).unwrap();
        let images = (0..split.image_count()).map(|image| split.load_image(image).unwrap());
        let (images, mut lines) = (tower.encode(&Vec::from_iter(images)), Vec::new());
        for (question, vector) in questions.iter().zip(vectors.chunks(16)) {
            let fit = |image: &usize| cosine(vector, &images[*image][..16]);
            let mut order = Vec::from_iter(0..images.len());
            order.sort_by(|a, b| fit(a).total_cmp(&fit(b)));
            lines.extend(order.into_iter().enumerate().map(|(rank, image)| {
                json!({
                    "id": format!("{name} {question} {image}"),
                    "image": split.first_record_of(image).img_fn,
                    "question": question,
                    "answers": ["why", "it is"],
                    "answer": 2 * rank / images.len(),
                })
            }));
        }
        sandbox.write_lines(&format!("data/{name}.jsonl"), lines);
    }
    sandbox
}

#[test]
fn a_reply_that_says_nothing_by_itself_is_judged_by_the_question_and_the_picture() {
    let sandbox = true_or_false();
    let accuracy = |run: &str, options: &str| {
        let options = format!("{SIGLIP} --set optimizer.learning_rate=0.005 {options}");
        sandbox.train(run, &options)["q_a"].as_f64().unwrap()
    };
    let [seeing, blind] = [accuracy("run", ""), accuracy("blind", "--set objects.encoder=none")];
    assert!(seeing > 0.8 && blind == 0.5, "{seeing} {blind}");
}

#[test]
fn hiding_an_object_takes_its_share_of_the_map_from_each_choice() {
    let sandbox = with_models(Sandbox::new());
    sandbox.train("run", &format!("{SIGLIP} --epochs 3 --set optimizer.learning_rate=0.002"));
    let ask = |boxes: &str| {
        let question = "--image models/picture.png --question why --answer red --answer blue";
        sandbox.json(&format!("ask run {question} --box 5,5,300,300 {boxes}"))["answers"].take()
    };
    let (with, without) = (ask("--box 400,5,700,300"), ask(""));
    let [before, after] = [&with, &without].map(|own| {
        let shares = numbers(&own["probabilities"]);
        (shares[0] / shares[1]).ln()
    });
    let [red, blue] = [0, 1].map(|choice| (1.0 - numbers(&with["maps"][choice])[2]).ln() / 2.0);
    assert!((red - blue).abs() > 2e-3, "{with}");
    assert_close(&[after - before], &[red - blue], 1e-4);
}

#[test]
fn a_run_from_before_the_gates_resumes_with_the_command_that_began_it() {
    let sandbox = with_models(Sandbox::new());
    let constant = format!("{SIGLIP} --set schedule.kind=constant");
    sandbox.train("run", &format!("{constant} --epochs 1 --set model.gated=false"));
    let config = sandbox.read("run/config.toml");
    sandbox.write("run/config.toml", config.replace("gated = false\n", ""));
    sandbox.train("run", &format!("{constant} --epochs 2 --resume"));
    assert!(!sandbox.weights("run/latest.safetensors").keys().any(|name| name.contains("gates")));
    assert_eq!(sandbox.lines("run/metrics.jsonl").pop().unwrap()["epoch"], 2);
}

#[test]
fn a_trained_head_picks_the_rationale_that_fits_the_given_answer() {
    let sandbox = with_models(Sandbox::new());
    sandbox.train("run", &format!("{SIGLIP} --epochs 1"));
    sandbox.edit_split("val", |records| {
        let choices = json!([["red"], ["a", "blue", "square"], ["person"], ["is", "left"]]);
        for record in records {
            (record["answer_choices"], record["rationale_choices"]) =
                (choices.clone(), choices.clone());
        }
    });
    for row in sandbox.predict().values() {
        for (answer, rationales) in row[4..].chunks(4).enumerate() {
            let under_others = row[4..].chunks(4).map(|other| other[answer]);
            assert_eq!(under_others.fold(0.0, f64::max), rationales[answer], "{row:?}");
        }
    }
}
