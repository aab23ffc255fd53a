//! The command `ask`.

use std::path::PathBuf;

use anyhow::Result;
use burn::tensor::backend::AutodiffBackend;
use serde_json::json;
use vcr_data::{BoxOrigin, Object};

use super::detect::DetectorChoice;
use super::output::{Output, check_free, check_name, unused_path};
use crate::backend::Job;
use crate::inputs::model_type;
use crate::{Question, Run, Settings, Trained, Verdict};

#[derive(clap::Args)]
pub struct Ask {
    /// The run folder, or the Hugging Face name of an exported run; without one, an untrained model answers
    run: Option<PathBuf>,
    /// A JPEG, PNG or WebP
    #[arg(long, value_name = "FILE")]
    image: PathBuf,
    /// The image's VCR metadata file, with its boxes
    #[arg(long, value_name = "FILE.json")]
    boxes: Option<PathBuf>,
    /// An object, in pixels, such as person:40,10,220,400; can be repeated
    #[arg(long = "box", value_name = "[NAME:]X1,Y1,X2,Y2", value_parser = object, allow_hyphen_values = true)]
    objects: Vec<Object>,
    /// Add the objects that a detector finds [default: if there is no box, unless the run has learnt from a grid]
    #[arg(long)]
    detect: bool,
    #[command(flatten)]
    detector: DetectorChoice,
    /// Plain text, in which [0] points at the first box
    #[arg(long, value_name = "TEXT")]
    question: String,
    /// An answer to choose from; give two or more, or none to have a language model write an answer and a reason
    #[arg(long, value_name = "TEXT")]
    answer: Vec<String>,
    /// A rationale to choose from; give none, or two or more
    #[arg(long, value_name = "TEXT")]
    rationale: Vec<String>,
    /// Have a language model write a reason for the answer that it picks
    #[arg(long, conflicts_with = "rationale")]
    explain: bool,
    /// Draw the model's attention, in place of what hiding each object changes
    #[arg(long)]
    attention: bool,
    /// The picture to write, as PNG, JPEG or WebP [default: effects.png or attention.png, numbered if that is taken]
    #[arg(long, value_name = "FILE.png")]
    out: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long)]
    overwrite: bool,
    /// Without a run: what answers [default: that of --model, else smolvlm]
    #[arg(long, value_name = "NAME", conflicts_with = "run", value_parser = ["siglip", "smolvlm", "smolvlm-256m", "qwen3-vl-2b", "qwen3-vl-4b", "qwen3-vl-8b"])]
    preset: Option<String>,
    /// Without a run: another SmolVLM, Qwen3-VL or SigLIP, by its Hugging Face name or folder
    #[arg(long, value_name = "NAME", conflicts_with = "run")]
    model: Option<String>,
}

fn object(text: &str) -> Result<Object, &'static str> {
    let (name, corners) = text.rsplit_once(':').unwrap_or(("object", text));
    let numbers =
        corners.split(',').map(|number| number.trim().parse().ok().filter(|n: &f32| n.is_finite()));
    let corners = numbers.collect::<Option<Vec<_>>>().and_then(|numbers| numbers.try_into().ok());
    let corners = corners.filter(|_| !name.trim().is_empty());
    Ok(Object::new(
        name.trim(),
        corners.ok_or("expected a name and corners in pixels, such as person:40,10,220,400")?,
    ))
}

impl Job for Ask {
    type Output = Output;

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<Output> {
        let drawn = if self.attention { "attention" } else { "effects" };
        let out = self.out.unwrap_or_else(|| unused_path(drawn, ".png"));
        check_name(&out, &["png", "jpg", "jpeg", "webp"]).and(check_free(&out, self.overwrite))?;
        let mut question = Question::new(&self.image, &self.question, &self.answer)
            .with_rationales(&self.rationale)
            .with_objects(self.objects);
        if self.explain {
            question = question.with_reason();
        }
        if !self.attention {
            question = question.with_effects();
        }
        // What is cheap to check comes before any download.
        let run = self.run.map(Run::find).transpose()?;
        question.check_choices()?;
        if let Some(boxes) = self.boxes {
            question = question.with_boxes(boxes);
        }
        question = question.loaded()?;
        // A run that knows where its boxes came from finds them itself.
        let origin = run.as_ref().and_then(|run| run.inputs.boxes.clone());
        let lists_objects = self.detect || (!question.has_boxes && origin != Some(BoxOrigin::Grid));
        if self.detect || (!question.has_boxes && (origin.is_none() || self.detector.is_given())) {
            let of_run = if let Some(BoxOrigin::Detected(settings)) = &origin {
                Some(settings)
            } else {
                None
            };
            question = question
                .with_detections(&self.detector.load::<B::InnerBackend>(of_run, device)?)?;
        }
        let trained = match run {
            Some(run) => run.load::<B::InnerBackend>(device)?,
            None => Trained::zero_shot(untrained(self.preset.as_deref(), self.model)?, device)?,
        };
        let reply = trained.ask(&question)?;
        reply.draw(&out)?;

        let mut text = String::new();
        if lists_objects {
            let names = reply
                .objects
                .iter()
                .enumerate()
                .map(|(index, object)| format!("[{index}] {}", object.name));
            let names = if reply.objects.is_empty() {
                "none found".into()
            } else {
                Vec::from_iter(names).join(", ")
            };
            text = format!("objects: {names}\n");
        }
        text += &listing("answer", reply.answer(), &self.answer, &reply.answers);
        text.extend(
            (reply.rationale().zip(reply.rationales.as_ref()))
                .map(|(picked, verdict)| listing("rationale", picked, &self.rationale, verdict)),
        );
        let picture = out.display().to_string();
        let json = json!({
            "answer": reply.answer(),
            "rationale": reply.rationale(),
            "answers": reply.answers,
            "rationales": reply.rationales,
            "objects": reply.objects,
            "effects": reply.effects,
            "picture": picture,
        });
        Ok(Output::new(format!("{text}{drawn}: {picture}"), json))
    }
}

fn untrained(preset: Option<&str>, model: Option<String>) -> Result<Settings> {
    let model_type = model.as_deref().map(model_type).transpose()?.unwrap_or_default();
    let preset = preset.or(Settings::preset_for(&model_type)).unwrap_or("smolvlm");
    if preset == "siglip" {
        note!(
            "untrained, SigLIP picks the choice that best describes the picture, without reading the question"
        );
    }
    match model {
        Some(name) => Settings::preset(preset)?.with_model(&name, &model_type),
        None => Settings::preset(preset),
    }
}

fn listing(kind: &str, picked: &str, choices: &[String], verdict: &Verdict) -> String {
    let lines = choices
        .iter()
        .zip(&verdict.probabilities)
        .map(|(text, share)| format!("  {:5.1} %  {text}\n", 100.0 * share));
    format!("{kind}: {picked}\n{}", lines.collect::<String>())
}
