//! The `README.md` of an exported run, with the header that the Hugging Face hub reads.

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::Result;
use serde_json::json;
use vcr_data::files::printable;

use crate::Run;
use crate::inputs::Artifacts;
use crate::scores::{ACCURACIES, note_on_ties, present};

/// `shared` is `run` without its local paths.
pub fn write(run: &Run, shared: &Run, has_adapters: bool) -> Result<String> {
    let (settings, state, scores) = (run.settings(), run.state()?, run.validation_scores()?);
    let Artifacts { encoders, frozen, start, .. } = &shared.inputs.artifacts;
    // A frozen model's tower is among the encoders, under a name that is not the hub's.
    let is_tower = |fingerprint: &str| {
        frozen.as_ref().is_some_and(|model| fingerprint.starts_with(&model.fingerprint))
    };
    let others = encoders.iter().filter(|encoder| !is_tower(&encoder.fingerprint));
    let models = others.chain(frozen).chain(start);
    let on_hub: BTreeSet<_> = models.filter_map(|input| input.hub_name()).collect();

    let mut card = String::from("---\npipeline_tag: visual-question-answering\n");
    card += "tags: [visual-commonsense-reasoning, gist, burn]\n";
    // The hub takes several names for a merge, and a frozen encoder is not what was trained.
    if let Some(base) = frozen.iter().chain(start).find_map(|input| input.hub_name()) {
        let relation = if frozen.is_some() { "adapter" } else { "finetune" };
        writeln!(card, "base_model: {}\nbase_model_relation: {relation}", json!(base))?;
    }
    if has_adapters {
        card += "library_name: peft\n";
    }
    writeln!(card, "---\n\n# A model of the preset {}\n", code(&settings.preset))?;
    writeln!(card, "It answers multiple-choice questions about a picture. It was exported by")?;
    writeln!(
        card,
        "`vcr-train` {}, and `config.toml` has every setting.\n",
        env!("CARGO_PKG_VERSION")
    )?;

    let dataset = run.inputs.data.file_name().unwrap_or_default().to_string_lossy();
    if !dataset.is_empty() {
        writeln!(card, "- Dataset: {}", code(&dataset))?;
    }
    if run.inputs.is_generated {
        writeln!(card, "- The data is generated scenes, so these are not VCR results.")?;
    }
    if settings.train.epochs == 0 {
        writeln!(card, "- The weights were scored without training.")?;
    } else {
        let (best, epochs, seed) = (state.best_epoch, settings.train.epochs, settings.train.seed);
        let unfinished = if state.is_finished(settings) { "" } else { "; the run is unfinished" };
        writeln!(card, "- Weights: epoch {best} of {epochs}, with seed {seed}{unfinished}")?;
    }
    if settings.train.epochs > 0 && !run.inputs.answers_only && scores.agreement.is_some() {
        let similarity = if run.inputs.custom_similarity {
            json!("a similarity of the author's own")
        } else {
            json!(settings.align.similarity)
        };
        match similarity.as_str().unwrap_or_default() {
            "none" => writeln!(card, "- Alignment: none")?,
            name => writeln!(card, "- Alignment: {name}, with λ = {}", settings.align.lambda)?,
        }
    }
    for name in on_hub {
        writeln!(card, "- Built on {}, whose licence applies too", code(name))?;
    }
    for name in shared.local_models() {
        writeln!(card, "- Needs the model {} in the working directory", code(name))?;
    }
    if run.inputs.custom_backbone {
        writeln!(card, "- Needs its author's own backbone, so the commands cannot load it")?;
    }

    writeln!(
        card,
        "\n## Scores\n\nThese are on {} validation questions.{}",
        scores.questions,
        note_on_ties(scores.ties)
    )?;
    if settings.train.epochs > 1 {
        writeln!(card, "The same questions chose the epoch, which flatters them.")?;
    }
    writeln!(card, "\n| Task | Accuracy | 95 % interval |\n|---|--:|--:|")?;
    for ((key, task), share) in ACCURACIES.into_iter().zip([scores.q_a, scores.qa_r, scores.q_ar]) {
        let Some(share) = present(share) else { continue };
        let interval = scores.intervals.get(key).map(|ends| ends.map(|end| 100.0 * end));
        let interval =
            interval.map_or("–".into(), |[low, high]| format!("{low:.1} to {high:.1}"));
        writeln!(card, "| {task} | {:.1} % | {interval} |", 100.0 * share)?;
    }
    Ok(card + USE)
}

const USE: &str = r#"
## Using it

`MODEL` is this folder, or its name on the Hugging Face hub.

```sh
vcr-train eval MODEL --data DATASET
vcr-train ask MODEL --image photo.jpg --question "What is happening?" --answer "Eating." --answer "Reading."
vcr-train train --init MODEL --data DATASET --out runs/tuned
```
"#;

/// A user's text, which Markdown then shows as it is.
fn code(text: &str) -> String {
    format!("`{}`", printable(text).replace('`', "'"))
}
