//! From a design to the runs that it needs. Variants with the same settings share theirs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use vcr_data::files::{Fingerprint, printable};

use super::design::{Design, MAX_COUNT, Variant};
use super::record::StudyRecord;
use crate::Settings;
use crate::inputs::Skip;
use crate::report::slug;
use crate::settings::{FIT, leaves, plain};

/// Far from any seed that is reported.
const FIRST_TUNING_SEED: u32 = 1_000_000;
/// The share of train that chooses the checkpoints and the settings, where val is reported on.
const HELD_OUT: f64 = 0.1;

/// What every variant starts from.
#[derive(Clone, Copy)]
pub struct Base<'a> {
    pub preset: &'a str,
    pub overrides: &'a [(String, String)],
    pub holds_out: bool,
}

#[derive(Default)]
pub struct Plan {
    /// The distinct settings.
    pub configs: Vec<Config>,
    /// Each distinct variant's candidates, by their places among the configs. Tuning picks one.
    pub variants: Vec<Vec<usize>>,
    pub seeds: Vec<u32>,
    /// None of `seeds`; empty if nothing is tuned.
    pub tuning_seeds: Vec<u32>,
    pub tables: Vec<PlannedTable>,
}

pub struct Config {
    pub settings: Settings,
    /// The same in every study, so that studies in one folder share runs too.
    pub folder: String,
}

pub struct PlannedTable {
    pub title: String,
    /// Each variant's name, and its place among the distinct variants.
    pub rows: Vec<(String, usize)>,
    pub baselines: Vec<usize>,
}

impl Plan {
    /// A variant's own settings come last, or `overrides` could erase what the study compares.
    pub fn new(title: &str, design: &Design, base: Base, record: &mut StudyRecord) -> Result<Self> {
        let mut plan = Self { seeds: design.seeds()?, ..Self::default() };
        let variants = design.all_variants()?;
        for (key, _) in base.overrides {
            if variants.iter().any(|variant| {
                [&variant.set, &variant.tune]
                    .into_iter()
                    .cloned()
                    .flat_map(leaves)
                    .any(|leaf| leaf.0 == *key)
            }) {
                note!("note: variants that set `{key}` themselves keep their own value");
            }
        }
        for variant in variants {
            let configs = variant.candidates().and_then(|all| {
                all.iter().map(|one| Config::new(design, one, base, record)).collect()
            });
            let configs = configs.with_context(|| format!("variant {:?}", variant.name))?;
            let row = (printable(&variant.name), plan.add_variant(configs));
            let title = printable(variant.table.as_deref().unwrap_or(title));
            let place =
                plan.tables.iter().position(|table| table.title == title).unwrap_or_else(|| {
                    plan.tables.push(PlannedTable {
                        title,
                        rows: Vec::new(),
                        baselines: Vec::new(),
                    });
                    plan.tables.len() - 1
                });
            let PlannedTable { rows, baselines, .. } = &mut plan.tables[place];
            rows.push(row);
            baselines.push(variant.baseline.map_or(Ok(0), |name| {
                rows.iter().position(|row| row.0 == printable(&name)).with_context(|| {
                    format!("the `baseline` {name:?} must be an earlier variant of the same table")
                })
            })?);
        }
        let count = design.tuning_seeds.unwrap_or(2) as usize;
        ensure!((1..=MAX_COUNT).contains(&count), "`tuning_seeds` must be from 1 to {MAX_COUNT}");
        if !plan.tuned().is_empty() {
            let free = (FIRST_TUNING_SEED..).filter(|seed| !plan.seeds.contains(seed));
            plan.tuning_seeds = free.take(count).collect();
        }
        Ok(plan)
    }

    /// Returns its place among the distinct variants.
    fn add_variant(&mut self, configs: Vec<Config>) -> usize {
        let mut candidates = Vec::new();
        for config in configs {
            let known = self.configs.iter().position(|other| other.folder == config.folder);
            candidates.push(known.unwrap_or(self.configs.len()));
            if known.is_none() {
                self.configs.push(config);
            }
        }
        self.variants.iter().position(|other| *other == candidates).unwrap_or_else(|| {
            self.variants.push(candidates);
            self.variants.len() - 1
        })
    }

    /// Whether any run makes rationales from explanations.
    pub fn uses_explanations(&self) -> bool {
        self.configs.iter().any(|config| config.settings.train.use_explanations)
    }

    /// The questions that every run can leave out.
    pub fn skip(&self) -> Skip {
        let skip = |Config { settings, .. }: &Config| {
            Skip::new(settings.train.skip_invalid, settings, &settings.model.needs())
        };
        self.configs.iter().map(skip).min().unwrap_or(Skip::None)
    }

    /// The names of two rows of one table that differ in nothing else.
    pub fn differing_only_in_alignment(&self) -> Option<[&str; 2]> {
        let settings = |variant: usize| &self.configs[self.variants[variant][0]].settings;
        let mut pairs = self.tables.iter().flat_map(|table| table.rows.iter().tuple_combinations());
        let found = pairs.find(|((_, one), (_, other))| {
            let (one, other) = (settings(*one), settings(*other));
            one.align != other.align
                && Settings { align: other.align.clone(), ..one.clone() } == *other
        });
        found.map(|(one, other)| [&*one.0, &*other.0])
    }

    /// The configs that tuning has to choose between.
    pub fn tuned(&self) -> BTreeSet<usize> {
        self.variants.iter().filter(|candidates| candidates.len() > 1).flatten().copied().collect()
    }

    /// `folds` is 1 without cross-validation.
    pub fn describe(&self, folds: usize) -> String {
        let runs = folds * self.variants.len() * self.seeds.len();
        let mut lines = vec![format!("plan: {runs} runs, with seeds {:?}", self.seeds)];
        if !self.tuning_seeds.is_empty() {
            let runs = folds * self.tuned().len() * self.tuning_seeds.len();
            lines[0] += &format!(", after {runs} that tune, with seeds {:?}", self.tuning_seeds);
        }
        for PlannedTable { title, rows, .. } in &self.tables {
            lines.push(format!("  {title}"));
            for (name, variant) in rows {
                let folders =
                    self.variants[*variant].iter().map(|&config| &self.configs[config].folder);
                lines.extend(folders.map(|folder| format!("    {name:16} runs/{folder}")));
            }
        }
        lines.join("\n")
    }
}

impl Config {
    fn new(
        design: &Design,
        variant: &Variant,
        Base { preset, overrides, holds_out }: Base,
        record: &mut StudyRecord,
    ) -> Result<Self> {
        let base = record.preset(variant.preset.as_deref().unwrap_or(preset))?;
        let shared = base.clone().with_table(design.set.clone())?.with_all(overrides)?;
        let mut settings = shared.with_table(variant.set.clone())?.with_absolute_paths()?;
        let chooses = settings.train.epochs > 0 || !variant.tune.is_empty();
        if holds_out && chooses && settings.train.holdout == 0.0 {
            settings.train.holdout = HELD_OUT;
        }
        settings.validate()?;
        ensure!(
            settings.train.seed == base.train.seed,
            "a study sets `train.seed` itself; use `seeds` or --seeds"
        );

        let (mut words, mut digest) = (base.preset.clone(), Fingerprint::default());
        digest.add(&base.preset);
        // Setting `train.micro_tokens` changes that key too, which must not rename a stored run.
        for (key, value, _) in
            settings.differences(&base)?.into_iter().filter(|(key, ..)| key != FIT)
        {
            words += &format!(" {} {}", key.rsplit('.').next().unwrap_or_default(), plain(&value));
            digest.add(key).add(plain(&value));
        }
        Ok(Self { settings, folder: format!("{}-{}", slug(&words), &digest.hex()[..8]) })
    }
}
