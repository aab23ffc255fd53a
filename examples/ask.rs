//! Asks a trained run a question about one of the scenes in `data/`, and draws its attention.
//!
//! ```sh
//! cargo run --release -p vcr-train        # the demo, which leaves runs/demo/gist
//! cargo run --release -p examples --example ask -- runs/demo/gist
//! ```

use anyhow::{Context, Result};
use burn_flex::Flex;
use vcr_train::{Question, Run};

const SCENE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../data/scenes-tiny/vcr1images/val/000000");

fn main() -> Result<()> {
    let run = std::env::args_os().nth(1).context("name a run folder, such as runs/demo/gist")?;
    let trained = Run::open(run)?.load::<Flex>(&Default::default())?;

    let answers = ["It is a star.", "It is a square.", "It is a diamond.", "It is a triangle."];
    let rationales = ["It is also yellow.", "It is also purple.", "It is also red."];
    let question = Question::new(format!("{SCENE}.jpg"), "What shape is [2]?", &answers)
        .with_boxes(format!("{SCENE}.json"))
        .with_rationales(&rationales);
    let reply = trained.ask(&question)?;
    println!("{} {}", reply.answer(), reply.rationale().unwrap_or_default());
    reply.draw("attention.png".as_ref())
}
