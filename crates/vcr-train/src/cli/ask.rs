//! The command `ask`.

use std::path::PathBuf;

use anyhow::Result;
use burn::tensor::backend::AutodiffBackend;
use serde_json::json;

use super::output::{Output, check_free, check_name, unused_path};
use crate::backend::Job;
use crate::{Question, Run, Verdict};

#[derive(clap::Args)]
pub struct Ask {
    /// The run folder
    run: PathBuf,
    /// A JPEG, PNG or WebP
    #[arg(long, value_name = "FILE")]
    image: PathBuf,
    /// The image's VCR metadata file; without it, the model sees only the whole image
    #[arg(long, value_name = "FILE.json", alias = "metadata")]
    boxes: Option<PathBuf>,
    /// Plain text, in which [0] points at the first box
    #[arg(long, value_name = "TEXT")]
    question: String,
    /// An answer to choose from; give two or more
    #[arg(long, value_name = "TEXT", alias = "choice", required = true)]
    answer: Vec<String>,
    /// A rationale to choose from; give none, or two or more
    #[arg(long, value_name = "TEXT")]
    rationale: Vec<String>,
    /// The picture to write, as PNG, JPEG or WebP [default: attention.png, numbered if that is taken]
    #[arg(long, value_name = "FILE.png")]
    out: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long)]
    overwrite: bool,
}

impl Job for Ask {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let out = self.out.unwrap_or_else(|| unused_path("attention", ".png"));
        check_name(&out, &["png", "jpg", "jpeg", "webp"]).and(check_free(&out, self.overwrite))?;
        let mut question = Question::new(self.image, &self.question, &self.answer)
            .with_rationales(&self.rationale);
        if let Some(boxes) = self.boxes {
            question = question.with_boxes(boxes);
        }
        let reply = Run::open(self.run)?.load::<B::InnerBackend>(device)?.ask(&question)?;
        reply.draw(&out)?;

        let mut text = listing("answer", &self.answer, &reply.answers);
        text.extend(
            reply.rationales.as_ref().map(|verdict| listing("rationale", &self.rationale, verdict)),
        );
        let picture = out.display().to_string();
        let json = json!({
            "answer": reply.answer(),
            "rationale": reply.rationale(),
            "answers": reply.answers,
            "rationales": reply.rationales,
            "picture": picture,
        });
        Ok(Output::new(format!("{text}attention: {picture}"), json))
    }
}

fn listing(kind: &str, choices: &[String], verdict: &Verdict) -> String {
    let lines = choices
        .iter()
        .zip(&verdict.probabilities)
        .map(|(text, share)| format!("  {:5.1} %  {text}\n", 100.0 * share));
    format!("{kind}: {}\n{}", choices[verdict.pick()], lines.collect::<String>())
}
