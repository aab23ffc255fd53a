//! The network of each task, and its parameters by name.

use std::collections::HashMap;

use anyhow::{Result, anyhow, bail, ensure};
use burn::module::{AutodiffModule, ParamId};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use burn_store::{ModuleSnapshot, TensorSnapshot};
use vcr_data::Task;
use vcr_data::batch::Batch;
use vcr_models::{Backbone, Prediction};

use crate::run::Tensors;

/// One network that both tasks share, or Q→A's and then QA→R's.
pub struct Networks<M>(pub Vec<M>);

impl<M> Networks<M> {
    pub fn build(is_shared: bool, build: impl Fn() -> Result<M>) -> Result<Self> {
        (0..if is_shared { 1 } else { 2 }).map(|_| build()).collect::<Result<_>>().map(Self)
    }

    pub fn for_task(&self, task: Task) -> &M {
        &self.0[if task == Task::Answer { 0 } else { self.0.len() - 1 }]
    }

    pub fn forward<B: Backend>(&self, batch: &Batch<B>) -> [Prediction<B>; 2]
    where
        M: Backbone<B>,
    {
        [
            self.for_task(Task::Answer).forward(&batch.answers),
            self.for_task(Task::Rationale(0)).forward(&batch.rationales),
        ]
    }

    /// The same weights, without gradients or dropout.
    pub fn valid<B: AutodiffBackend>(&self) -> Networks<M::InnerModule>
    where
        M: AutodiffModule<B>,
    {
        Networks(self.0.valid())
    }

    fn prefixes(&self) -> &'static [&'static str] {
        if self.0.len() == 1 { &["shared."] } else { &["answer.", "rationale."] }
    }

    /// Every parameter with its name. Burn initialises lazily, and this call forces it.
    fn parameters<B: Backend>(&self) -> impl Iterator<Item = (String, TensorSnapshot)>
    where
        M: Module<B>,
    {
        self.0.iter().zip(self.prefixes()).flat_map(|(network, prefix)| {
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

    pub fn weights<B: Backend>(&self) -> Result<Tensors>
    where
        M: Module<B>,
    {
        self.parameters()
            .map(|(name, tensor)| Ok((name, tensor.to_data().map_err(|error| anyhow!("{error}"))?)))
            .collect()
    }

    /// Sets every parameter, and refuses weights that are missing, unused or of another shape.
    pub fn load<B: Backend>(&mut self, mut weights: Tensors) -> Result<()>
    where
        M: Module<B>,
    {
        let (mut missing, mut unused) = (Vec::new(), Vec::new());
        for (prefix, network) in self.prefixes().iter().zip(&mut self.0) {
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
        unused.extend(weights.into_keys());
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
