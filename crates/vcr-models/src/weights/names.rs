//! From the names in the original implementations' checkpoints to our parameters.

use burn::prelude::*;
use burn_store::ModuleSnapshot;

use crate::Result;
use crate::layers::BertConfig;
use crate::weights::Weights;

/// Parts of names within a BERT layer: ours, and the originals'.
const BERT_NAMES: [(&str, &str); 7] = [
    (".attention.query.", ".attention.self.query."),
    (".attention.key.", ".attention.self.key."),
    (".attention.value.", ".attention.self.value."),
    (".intermediate.", ".intermediate.dense."),
    (".norm.", ".LayerNorm."),
    (".gamma", ".weight"),
    (".beta", ".bias"),
];

/// How a checkpoint has fitted its model. Tensors are named as checkpoints name them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loaded {
    /// What the file lacks, and so keeps its random values.
    pub missing: Vec<String>,
    /// What the model has no place for.
    pub unused: Vec<String>,
    /// What was changed on the way, as the original changes it.
    pub notes: Vec<String>,
}

/// A family of checkpoints.
pub(crate) struct Naming {
    pub family: &'static str,
    /// How our parameters' paths begin, and how the checkpoints' do. The first that fits counts.
    pub prefixes: &'static [(&'static str, &'static str)],
}

impl Naming {
    fn name_of(&self, path: &str) -> String {
        let renamed = (self.prefixes.iter())
            .find_map(|(ours, theirs)| Some(format!("{theirs}{}", path.strip_prefix(ours)?)));
        let name = renamed.unwrap_or_else(|| path.into());
        BERT_NAMES.iter().fold(name, |name, (ours, theirs)| name.replace(ours, theirs))
    }

    /// Refuses another family, or another size than the settings give.
    pub fn check_sizes(&self, weights: &Weights, own: &BertConfig) -> Result<()> {
        let name = |layer| self.name_of(&format!("layers.{layer}.intermediate.weight"));
        let Some(&[inner_width, width]) = weights.shape(&name(0)) else {
            let (family, name) = (self.family, name(0));
            return Err(weights.error(format!("is no checkpoint of {family}: it has no `{name}`")));
        };
        let layers = (0..).take_while(|&layer| weights.has(&name(layer))).count();
        if [width, inner_width, layers]
            != [own.hidden_size, own.intermediate_size, own.num_hidden_layers]
        {
            return Err(weights.error(format!(
                "needs `model.width={width}`, `model.inner_width={inner_width}`, `model.layers={layers}` and its own `model.heads`; the presets that end in -large have the large models' sizes"
            )));
        }
        Ok(())
    }

    /// Sets each parameter that the checkpoint has.
    pub fn load<B: Backend, M: Module<B>>(
        &self,
        mut weights: Weights,
        mut model: M,
        notes: Vec<String>,
    ) -> Result<(M, Loaded)> {
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for parameter in model.collect(None, None, false) {
            let (path, mut expected) = (parameter.full_path(), parameter.shape.to_vec());
            let name = self.name_of(&path);
            if parameter.module_type().as_deref() == Some("Struct:Linear") {
                expected.reverse();
            }
            match weights.shape(&name) {
                None => missing.push(name),
                Some(shape) if shape == expected => found.extend(weights.take(&name, &path)),
                Some(shape) => {
                    return Err(weights.error(format!(
                        "`{name}` is {shape:?}, but this model needs {expected:?}; are the tokeniser and the region features those that it was trained with?"
                    )));
                }
            }
        }
        weights.apply(&mut model, found)?;
        Ok((model, Loaded { missing, unused: weights.names().map(String::from).collect(), notes }))
    }
}
