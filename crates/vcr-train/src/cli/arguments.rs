//! The command line's grammar.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Args, Parser, Subcommand};
use vcr_data::Part;
use vcr_data::scenes::{Level, Scenes};

use super::ask::Ask;
use super::compare::Compare;
use super::detect::Detect;
use super::eval::Eval;
use super::export::Export;
use super::heads::Heads;
use super::predict::Predict;
use super::presets::Presets;
use super::score::Score;
use super::study::WriteReport;
use crate::backend::BackendChoice;
use crate::evaluation::{MOST_TOKENS, Subject};
use crate::inputs::{Dataset, model_type};
use crate::run::{CONFIG, folder_of, locate};
use crate::settings::arguments::{Columns, assignment, level, question_count};
use crate::settings::{Align, preset_names};
use crate::study::Study;
use crate::{Run, Settings, Source};

/// Train, evaluate and submit Visual Commonsense Reasoning models with GIST.
///
/// A model picks the answer to a question about an image, and then the rationale for that answer.
/// GIST trains both tasks to attend to the same objects. With no command, this runs the demo.
#[derive(Parser)]
#[command(name = "vcr-train", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Where to compute
    #[arg(long, global = true, value_enum, default_value_t)]
    pub backend: BackendChoice,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Draw scenes, train a run without alignment and one with it, and compare the two
    Demo(Demo),
    /// Draw a dataset of scenes, with all three splits
    Scenes(WriteScenes),
    /// Validate a dataset and list every problem
    Check(Check),
    /// Compute the encoders' features into feature stores; can be interrupted and repeated
    Prepare(Prepare),
    /// Turn the feature files of another project into feature stores
    #[command(subcommand)]
    Import(super::import::ImportCommand),
    /// Compute any missing features, then train a run
    Train(Train),
    /// Score a run's best checkpoint, an ensemble of runs, or an untrained preset
    Eval(Eval),
    /// Write the leaderboard file of a run or an ensemble, or its predictions as text
    Predict(Predict),
    /// Score any tool's leaderboard file, or its answers and explanations
    Score(Score),
    /// Say how much better one run or leaderboard file is than another, and how surely
    Compare(Compare),
    /// Train variants over several seeds, and compare them
    Study(Study),
    /// Write a web page with the scores and the maps of one or more runs
    Report(WriteReport),
    /// Answer a question about your own image, and draw the map of what was attended to
    Ask(Ask),
    /// Find the objects of an image, or of a plain dataset
    Detect(Detect),
    /// Measure which of a language model's heads find the objects that a choice tags
    Heads(Heads),
    /// Write a run's best weights as a small folder to share, with a model card
    Export(Export),
    /// List the presets, or print every setting of one
    Presets(Presets),
    /// Print a shell's completions for this command
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args, Default)]
pub struct Demo {
    /// A new folder for the scenes, both runs and the report [default: runs/demo, numbered if that is taken]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

#[derive(Args)]
pub struct WriteScenes {
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Training questions
    #[arg(long, value_name = "N", value_parser = question_count, default_value_t = Scenes::default().train)]
    pub train: usize,
    /// Validation questions
    #[arg(long, value_name = "N", value_parser = question_count, default_value_t = Scenes::default().val)]
    pub val: usize,
    /// Test questions
    #[arg(long, value_name = "N", value_parser = question_count, default_value_t = Scenes::default().test)]
    pub test: usize,
    /// The same seed gives the same files
    #[arg(long, value_name = "N", default_value_t = Scenes::default().seed)]
    pub seed: u64,
    /// How hard the questions are
    #[arg(long, value_parser = level(), default_value_t)]
    pub level: Level,
}

#[derive(Args)]
pub struct Data {
    /// The dataset: a folder, a published file, or a name on the Hugging Face hub
    #[arg(id = "data", long, value_name = "DATA")]
    pub name: PathBuf,
    #[command(flatten)]
    pub columns: Columns,
}

impl Data {
    pub fn dataset(&self) -> Dataset {
        Dataset { name: self.name.clone(), columns: self.columns.pairs.clone() }
    }
}

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    pub data: Data,
    /// Leave the images and their metadata unread
    #[arg(long)]
    pub records_only: bool,
}

#[derive(Args)]
pub struct Prepare {
    #[command(flatten)]
    pub setup: Setup,
    /// Compute only every n-th shard of each store, for one of n processes
    #[arg(long, value_name = "i/n")]
    pub shard: Option<Part>,
}

#[derive(Args)]
pub struct Setup {
    #[command(flatten)]
    pub data: Data,
    /// Where feature stores are kept
    #[arg(long, value_name = "DIR", default_value = "features")]
    pub features: PathBuf,
    /// Built-in settings, which `presets` lists [default: scenes-vanilla for generated scenes, else siglip]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(preset_names()), hide_possible_values = true)]
    preset: Option<String>,
    /// A settings file, such as a run's config.toml
    #[arg(long, value_name = "FILE", conflicts_with = "preset")]
    config: Option<PathBuf>,
    /// Another pretrained model, by its Hugging Face name or folder: a SigLIP, a SmolVLM, a Qwen3-VL, a BERT or an image encoder
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Change one setting, such as optimizer.learning_rate=1e-4; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Leave out the questions whose record or image is wrong, and count them
    #[arg(long)]
    skip_invalid: bool,
}

#[derive(Args)]
pub struct Train {
    #[command(flatten)]
    pub setup: Setup,
    /// The run folder to write
    #[arg(long, value_name = "RUN")]
    pub out: PathBuf,
    /// The similarity that aligns the two tasks' attention, or a control in its place
    #[arg(long, value_enum)]
    align: Option<Align>,
    /// The weight of the alignment loss
    #[arg(long, allow_negative_numbers = true)]
    lambda: Option<f64>,
    /// Start from a run, by folder or Hugging Face name, or from a checkpoint of the original UNITER, VILLA or VL-BERT
    #[arg(long, value_name = "RUN|FILE")]
    init: Option<PathBuf>,
    /// Passes over the training split; 0 only scores the weights of --init, or siglip or smolvlm untrained
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// Decides the initial weights, the order of questions and dropout
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// The numbers that matrices are multiplied in; the weights stay f32
    #[arg(long, value_parser = ["f32", "bf16", "f16"])]
    precision: Option<String>,
    /// Share each update between these GPUs, such as 0,1
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    pub devices: Vec<u16>,
    /// Continue the run, or start it if there is none
    #[arg(long)]
    pub resume: bool,
    /// Then write the test split's leaderboard file, or its predictions as FILE.jsonl
    #[arg(long, value_name = "FILE.csv")]
    pub predict: Option<PathBuf>,
}

#[derive(Args)]
pub struct DataOptions {
    /// The dataset: a folder, a published file, or a name on the Hugging Face hub [default: the run's]
    #[arg(long, value_name = "DATA")]
    pub data: Option<PathBuf>,
    #[command(flatten)]
    columns: Columns,
    /// Leave out the invalid questions, as scoring a run that was trained so does anyway
    #[arg(long)]
    pub skip_invalid: bool,
    /// Where feature stores are kept [default: the run's if it still exists, else features]
    #[arg(long, value_name = "DIR")]
    features: Option<PathBuf>,
}

impl Setup {
    /// `fallback` is a settings file to start from when neither a preset nor a file is named.
    pub fn settings(&self, fallback: Option<&Path>) -> Result<Settings> {
        let model_type = self.model.as_deref().map(model_type).transpose()?.unwrap_or_default();
        let mut settings = match (&self.preset, self.config.as_deref().or(fallback)) {
            (Some(preset), _) => Settings::preset(preset)?,
            (None, Some(file)) => Settings::read(file)?,
            (None, None) => Settings::preset(
                Settings::preset_for(&model_type)
                    .unwrap_or(Settings::default_preset(&self.data.name)),
            )?,
        };
        if let Some(name) = &self.model {
            settings = settings.with_model(name, &model_type)?;
        }
        settings = settings.with_all(&self.set)?;
        settings.train.skip_invalid |= self.skip_invalid;
        Ok(settings)
    }
}

impl Train {
    pub fn settings(&self) -> Result<Settings> {
        let own = Some(self.out.join(CONFIG)).filter(|own| self.resume && own.exists());
        let init = self.init.as_deref().map(locate).transpose()?;
        let of_init = init.as_deref().and_then(folder_of).map(|run| run.join(CONFIG));
        let mut settings = self.setup.settings(own.as_deref().or(of_init.as_deref()))?;
        // The weights of a run that was only scored are now to be trained.
        let is_inherited = own.is_none() && of_init.is_some() && self.setup.config.is_none();
        if is_inherited
            && settings.train.epochs == 0
            && !self.setup.set.iter().any(|(key, _)| key == "train.epochs")
        {
            settings.train.epochs = Settings::preset(&settings.preset)?.train.epochs;
        }
        if let Some(init) = &init {
            settings = settings.with_init(init)?;
        }
        let Settings { align, train, .. } = &mut settings;
        align.similarity = self.align.unwrap_or(align.similarity);
        align.lambda = self.lambda.unwrap_or(align.lambda);
        train.epochs = self.epochs.unwrap_or(train.epochs);
        train.seed = self.seed.map_or(train.seed, u64::from);
        match &self.precision {
            Some(name) => settings.with("train.precision", name),
            None => Ok(settings),
        }
    }
}

impl DataOptions {
    /// Without a `run`, the options must name the dataset.
    pub fn source(&self, run: Option<&Run>, split: &str) -> Result<Source> {
        ensure!(
            run.is_some() || self.data.is_some(),
            "without a run, there is no dataset to go by; add --data"
        );
        let own = run.map(|run| run.source(split));
        let kept = own.as_ref().map(|own| own.features.clone()).filter(|folder| folder.is_dir());
        let skip_invalid = self.skip_invalid || own.as_ref().is_some_and(|own| own.skip_invalid);
        let (data, mut columns) = match own.filter(|_| self.data.is_none()) {
            Some(own) => (own.data, own.columns),
            None => (self.data.clone().unwrap_or_default(), Vec::new()),
        };
        columns.extend_from_slice(&self.columns.pairs);
        let features = self.features.clone().or(kept).unwrap_or("features".into());
        Ok(Source { data, columns, split: split.into(), features, skip_invalid })
    }

    /// The questions of `first`, with the features of another member of its ensemble.
    pub fn source_like(&self, first: &Source, member: &Subject) -> Source {
        let own = self.source(member.run(), &first.split);
        Source { features: own.map_or(first.features.clone(), |own| own.features), ..first.clone() }
    }
}

#[derive(Args)]
pub struct Explain {
    /// Have a language model write a reason for each of its own answers
    #[arg(long)]
    explain: bool,
    /// The most tokens of such a reason
    #[arg(long, value_name = "N", requires = "explain", default_value_t = MOST_TOKENS as u16, value_parser = clap::value_parser!(u16).range(1..=1024))]
    max_tokens: u16,
}

impl Explain {
    /// The most tokens, if reasons are wanted. Refuses what cannot write them.
    pub fn tokens(&self, subjects: &[Subject]) -> Result<Option<usize>> {
        ensure!(
            !self.explain || subjects.iter().all(|own| own.settings().model.needs().can_write),
            "only a language model such as `smolvlm` writes text; leave out --explain"
        );
        Ok(self.explain.then_some(self.max_tokens.into()))
    }
}
