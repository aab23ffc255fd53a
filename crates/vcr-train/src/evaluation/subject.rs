//! What a command evaluates: a run, or a pretrained model as it was published.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::prelude::Backend;
use vcr_data::Split;

use crate::inputs::Skip;
use crate::settings::preset_names;
use crate::{Evaluation, Run, Settings, Source, Trained};

#[derive(Clone)]
pub enum Subject {
    Run(Box<Run>),
    ZeroShot(Box<Settings>),
}

impl From<Run> for Subject {
    fn from(run: Run) -> Self {
        Self::Run(run.into())
    }
}

impl Subject {
    /// A run that has weights or, if there is no folder of that name, a preset that needs none.
    pub fn find(name: &Path) -> Result<Self> {
        let Some(preset) =
            name.to_str().filter(|own| !name.exists() && preset_names().contains(own))
        else {
            let run = Run::find(name)?;
            return run.check_has_best().map(|()| run.into());
        };
        let settings = Settings::preset(preset)?;
        super::trained::check_is_zero_shot(&settings)?;
        Ok(Self::ZeroShot(settings.into()))
    }

    pub fn run(&self) -> Option<&Run> {
        if let Self::Run(run) = self { Some(run) } else { None }
    }

    pub fn settings(&self) -> &Settings {
        match self {
            Self::Run(run) => run.settings(),
            Self::ZeroShot(settings) => settings,
        }
    }

    fn name(&self) -> String {
        self.run().map_or(self.settings().preset.clone(), |run| run.folder().display().to_string())
    }

    pub fn load<B: Backend>(&self, device: &B::Device) -> Result<Trained<B>> {
        match self {
            Self::Run(run) => run.load(device),
            Self::ZeroShot(settings) => Trained::zero_shot(*settings.clone(), device),
        }
    }

    /// The split of `source` as it sees it, without loading its weights.
    pub fn read_split<B: Backend>(
        &self,
        source: &Source,
        needs_labels: bool,
        device: &B::Device,
    ) -> Result<Split> {
        let (settings, origin) =
            (self.settings(), self.run().and_then(|run| run.inputs.boxes.as_ref()));
        let skip = Skip::new(source.skip_invalid, settings, &settings.model.needs());
        Ok(source.read::<B>(skip, origin, needs_labels, device)?.split.with_made_rationales())
    }

    /// Evaluates it on `split`, which was read from `source` for a comparison with others.
    pub fn judge_on<B: Backend>(
        &self,
        source: &Source,
        split: &Split,
        device: &B::Device,
    ) -> Result<Evaluation> {
        let evaluation = self.load::<B>(device).and_then(|trained| trained.judge(source));
        let evaluation = evaluation.with_context(|| self.name())?;
        self.check_count(evaluation.questions.len(), split).map(|()| evaluation)
    }

    pub fn check_count(&self, questions: usize, split: &Split) -> Result<()> {
        ensure!(
            questions == split.records().len(),
            "{} leaves out other invalid questions than the first run; `check` lists the problems",
            self.name()
        );
        Ok(())
    }
}
