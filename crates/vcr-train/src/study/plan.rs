//! From a design to the runs that it needs. Variants with the same settings share theirs.

use anyhow::{Context, Result, ensure};
use vcr_data::files::{Fingerprint, printable};

use super::design::{Design, Variant, plain};
use crate::Settings;
use crate::report::slug;
use crate::settings::{FIT, leaves};

pub struct Plan {
    /// The distinct settings.
    pub configs: Vec<Config>,
    pub seeds: Vec<u32>,
    pub tables: Vec<PlannedTable>,
}

pub struct Config {
    pub settings: Settings,
    /// The same in every study, so that studies in one folder share runs too.
    pub folder: String,
}

pub struct PlannedTable {
    pub title: String,
    /// Each variant's name, and its place among the configs.
    pub rows: Vec<(String, usize)>,
    pub baselines: Vec<usize>,
}

impl Plan {
    /// A variant's own settings come last, or `overrides` could erase what the study compares.
    pub fn new(
        title: &str,
        design: &Design,
        preset: &str,
        overrides: &[(String, String)],
    ) -> Result<Self> {
        let mut plan = Self { configs: Vec::new(), seeds: design.seeds()?, tables: Vec::new() };
        let variants = design.all_variants()?;
        for (key, _) in overrides {
            if variants
                .iter()
                .any(|variant| leaves(variant.set.clone()).iter().any(|leaf| leaf.0 == *key))
            {
                note!("note: variants that set `{key}` themselves keep their own value");
            }
        }
        for variant in variants {
            let config = Config::new(design, &variant, preset, overrides)
                .with_context(|| format!("variant {:?}", variant.name))?;
            let known = plan.configs.iter().position(|other| other.folder == config.folder);
            let row = (printable(&variant.name), known.unwrap_or(plan.configs.len()));
            plan.configs.extend(known.is_none().then_some(config));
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
        Ok(plan)
    }

    /// Each run's config and seed. Seed by seed, so that a study cut short has every variant.
    pub fn runs(&self) -> impl Iterator<Item = (usize, u32)> {
        self.seeds
            .iter()
            .flat_map(|&seed| (0..self.configs.len()).map(move |config| (config, seed)))
    }

    pub fn describe(&self) -> String {
        let mut lines =
            vec![format!("plan: {} runs, with seeds {:?}", self.runs().count(), self.seeds)];
        for PlannedTable { title, rows, .. } in &self.tables {
            lines.push(format!("  {title}"));
            lines.extend(rows.iter().map(|(name, config)| {
                format!("    {name:16} runs/{}", self.configs[*config].folder)
            }));
        }
        lines.join("\n")
    }
}

impl Config {
    fn new(
        design: &Design,
        variant: &Variant,
        preset: &str,
        overrides: &[(String, String)],
    ) -> Result<Self> {
        let base = Settings::preset(variant.preset.as_deref().unwrap_or(preset))?;
        let apply = |settings, table: &toml::Table| {
            (leaves(table.clone()).into_iter())
                .try_fold(settings, |settings: Settings, (key, value)| {
                    settings.with_value(&key, value)
                })
        };
        let shared = apply(base.clone(), &design.set)?;
        let shared = overrides
            .iter()
            .try_fold(shared, |settings, (key, value)| settings.with(key, value))?;
        let settings = apply(shared, &variant.set)?.with_absolute_paths()?;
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
