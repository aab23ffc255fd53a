//! The network of each task, and its parameters by name.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, anyhow, bail, ensure};
use burn::module::{AutodiffModule, ModuleMapper, Param, ParamId};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use burn_store::{ModuleSnapshot, TensorSnapshot};
use vcr_data::Task;
use vcr_data::batch::{Batch, TaskInput};
use vcr_data::files::Fingerprint;
use vcr_models::{Backbone, Needs, Prediction, with_shared_weights};

use super::Tensors;
use crate::Settings;

pub struct Networks<M> {
    /// One network that both tasks share, or Q→A's and then, if there are rationales, QA→R's.
    pub list: Vec<M>,
    /// What each one's parameters' names begin with.
    prefixes: &'static [&'static str],
    /// The modules of each that are neither trained nor saved.
    frozen: Vec<String>,
    /// The module of each that is trained at the tower's rate.
    tower: Option<String>,
}

impl<M> Networks<M> {
    pub fn build<B: Backend>(
        settings: &Settings,
        needs: &Needs,
        answers_only: bool,
        build: impl Fn() -> Result<M>,
    ) -> Result<Self>
    where
        M: Module<B>,
    {
        let prefixes: &[_] = match (settings.train.share_networks, answers_only) {
            (true, _) => &["shared."],
            (false, true) => &["answer."],
            (false, false) => &["answer.", "rationale."],
        };
        let mut networks = Self {
            list: with_shared_weights(|| prefixes.iter().map(|_| build()).collect::<Result<_>>())?,
            tower: needs.trained_tower.clone(),
            prefixes,
            frozen: needs.frozen.iter().flat_map(|frozen| frozen.modules.clone()).collect(),
        };
        for module in &networks.frozen {
            let ids = networks.names().into_iter().filter(|(_, name)| is_within(name, module));
            let ids: HashSet<_> = ids.map(|(id, _)| id).collect();
            ensure!(!ids.is_empty(), "the backbone has no module `{module}` to keep frozen");
            networks.list = networks.list.map(&mut Freezer(ids));
        }
        Ok(networks)
    }

    /// Other copies of these networks.
    pub fn with_list<T>(&self, list: Vec<T>) -> Networks<T> {
        Networks {
            list,
            prefixes: self.prefixes,
            frozen: self.frozen.clone(),
            tower: self.tower.clone(),
        }
    }

    /// Each network with its task's name, or with `shared`.
    pub fn named(&self) -> impl Iterator<Item = (&str, &M)> {
        self.prefixes.iter().map(|prefix| prefix.trim_end_matches('.')).zip(&self.list)
    }

    pub fn for_task(&self, task: Task) -> &M {
        &self.list[if task == Task::Answer { 0 } else { self.list.len() - 1 }]
    }

    /// A prediction for each of the batch's tasks.
    pub fn forward<B: Backend>(&self, batch: &Batch<B>) -> Vec<Prediction<B>>
    where
        M: Backbone<B>,
    {
        let encoded = self.encode_images(&batch.answers);
        let forward = |(task, input, _): (_, &TaskInput<B>, _)| {
            let Some(images) = &encoded else { return self.for_task(task).forward(input) };
            let mut input = input.clone();
            input.image_inputs = images.clone();
            self.for_task(task).forward(&input)
        };
        batch.tasks().map(forward).collect()
    }

    /// What can take the place of the pixels in every task of these questions, if one network has them all.
    pub fn encode_images<B: Backend>(
        &self,
        input: &TaskInput<B>,
    ) -> Option<BTreeMap<String, Tensor<B, 3>>>
    where
        M: Backbone<B>,
    {
        if let [only] = &self.list[..] { only.encode_images(input) } else { None }
    }

    /// The same weights, without gradients or dropout.
    pub fn valid<B: AutodiffBackend>(&self) -> Networks<M::InnerModule>
    where
        M: AutodiffModule<B>,
    {
        self.with_list(self.list.valid())
    }

    /// Every parameter with its name. Burn initialises lazily, and this call forces it.
    fn parameters<B: Backend>(&self) -> impl Iterator<Item = (String, TensorSnapshot)>
    where
        M: Module<B>,
    {
        self.list.iter().zip(self.prefixes).flat_map(|(network, prefix)| {
            network
                .collect(None, None, true)
                .into_iter()
                .map(move |tensor| (format!("{prefix}{}", tensor.full_path()), tensor))
        })
    }

    /// Burn's ids are random, so whatever is stored goes by these names.
    pub fn names<B: Backend>(&self) -> HashMap<ParamId, String>
    where
        M: Module<B>,
    {
        self.parameters().filter_map(|(name, tensor)| Some((tensor.tensor_id?, name))).collect()
    }

    /// Those that are trained at the tower's rate.
    pub fn in_tower<B: Backend>(&self) -> HashSet<ParamId>
    where
        M: Module<B>,
    {
        let is_in_tower =
            |name: &str| self.tower.as_ref().is_some_and(|module| is_within(name, module));
        self.names().into_iter().filter(|(_, name)| is_in_tower(name)).map(|(id, _)| id).collect()
    }

    pub fn has_frozen(&self) -> bool {
        !self.frozen.is_empty()
    }

    fn is_frozen(&self, name: &str) -> bool {
        self.frozen.iter().any(|module| is_within(name, module))
    }

    /// A digest of the frozen weights, if there are any.
    pub fn frozen_fingerprint<B: Backend>(&self) -> Result<Option<String>>
    where
        M: Module<B>,
    {
        let mut digest = Fingerprint::default();
        for (name, tensor) in self.parameters().filter(|(name, _)| self.is_frozen(name)) {
            let values = tensor.to_data().map_err(|error| anyhow!("{error}"))?;
            digest.add(name).add(values.convert::<f32>().as_bytes());
        }
        Ok(self.has_frozen().then(|| digest.hex()))
    }

    /// All that training changes.
    pub fn weights<B: Backend>(&self) -> Result<Tensors>
    where
        M: Module<B>,
    {
        self.parameters()
            .filter(|(name, _)| !self.is_frozen(name))
            .map(|(name, tensor)| Ok((name, tensor.to_data().map_err(|error| anyhow!("{error}"))?)))
            .collect()
    }

    /// Sets all of those, and refuses weights that are missing, unused or of another shape.
    pub fn load<B: Backend>(&mut self, mut weights: Tensors) -> Result<()>
    where
        M: Module<B>,
    {
        let (mut missing, mut unused) = (Vec::new(), Vec::new());
        for (prefix, network) in self.prefixes.iter().zip(&mut self.list) {
            let own =
                weights.extract_if(.., |name, _| name.starts_with(prefix)).map(|(name, data)| {
                    let path = name[prefix.len()..].split('.').map(String::from).collect();
                    TensorSnapshot::from_data(data, path, Vec::new(), ParamId::new())
                });
            let outcome = network.apply(own.collect(), None, None, true);
            if let Some(error) = outcome.errors.first() {
                bail!("the weights do not fit the model's settings: {error}");
            }
            missing.extend(outcome.missing.iter().map(|(name, _)| format!("{prefix}{name}")));
            unused.extend(outcome.unused.iter().map(|name| format!("{prefix}{name}")));
        }
        // A run on both tasks can be the start of one on answers alone.
        unused.extend(
            weights
                .into_keys()
                .filter(|name| self.prefixes != ["answer."] || !name.starts_with("rationale.")),
        );
        missing.retain(|name| !self.is_frozen(name));
        ensure!(
            missing.is_empty(),
            "these tensors are missing, so the model would be partly untrained: {}",
            missing.join(", ")
        );
        ensure!(
            unused.is_empty(),
            "the model has no place for these tensors: {}",
            unused.join(", ")
        );
        Ok(())
    }
}

/// Whether a parameter, named with its network's prefix, is in `module`.
fn is_within(name: &str, module: &str) -> bool {
    let rest = name.split_once('.').and_then(|(_, path)| path.strip_prefix(module));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

struct Freezer(HashSet<ParamId>);

impl<B: Backend> ModuleMapper<B> for Freezer {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        if self.0.contains(&param.id) { param.set_require_grad(false) } else { param }
    }
}
