//! A module's parameters, or their gradients, as a list of flat tensors.

use std::collections::HashMap;

use burn::module::{ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;

/// In the module's order, each as one row.
pub struct Flat<B: AutodiffBackend>(pub Vec<(ParamId, Tensor<B::InnerBackend, 2>)>);

pub fn flatten<B: Backend, const D: usize>(values: Tensor<B, D>) -> Tensor<B, 2> {
    let length = values.shape().num_elements();
    values.reshape([1, length])
}

impl<B: AutodiffBackend> Flat<B> {
    /// Every float tensor of `module`, running statistics included.
    pub fn values(module: &impl Module<B>) -> Self {
        Self::collect(module, Collected::Values)
    }

    /// Those that are not learnt, among which are batch norm's running statistics.
    pub fn statistics(module: &impl Module<B>) -> Self {
        Self::collect(module, Collected::Statistics)
    }

    pub fn gradients(module: &impl Module<B>, gradients: GradientsParams) -> Self {
        Self::collect(module, Collected::Gradients(gradients))
    }

    fn collect(module: &impl Module<B>, collected: Collected) -> Self {
        let mut collector = Collector { collected, found: Self(Vec::new()) };
        module.visit(&mut collector);
        collector.found
    }

    /// `module` with these values. Its clones share its running statistics, so they get those too.
    pub fn put_into<M: Module<B>>(&self, module: M) -> M {
        module.map(&mut Replacer::<B>(self.0.iter().cloned().collect()))
    }

    /// Adds gradients, of which either side may lack some.
    pub fn add(&mut self, other: Self) {
        for (id, values) in other.0 {
            match self.0.iter_mut().find(|own| own.0 == id) {
                Some((_, own)) => own.inplace(|own| own + values),
                None => self.0.push((id, values)),
            }
        }
    }
}

enum Collected {
    Values,
    Statistics,
    Gradients(GradientsParams),
}

struct Collector<B: AutodiffBackend> {
    collected: Collected,
    found: Flat<B>,
}

impl<B: AutodiffBackend> ModuleVisitor<B> for Collector<B> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        let values = match &mut self.collected {
            Collected::Values => Some(param.val().inner()),
            Collected::Statistics => {
                Some(param.val()).filter(|x| !x.is_require_grad()).map(Tensor::inner)
            }
            Collected::Gradients(gradients) => gradients.remove::<B::InnerBackend, D>(param.id),
        };
        self.found.0.extend(values.map(|values| (param.id, flatten(values))));
    }
}

struct Replacer<B: AutodiffBackend>(HashMap<ParamId, Tensor<B::InnerBackend, 2>>);

impl<B: AutodiffBackend> ModuleMapper<B> for Replacer<B> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        let Some(new) = self.0.get(&param.id) else { return param };
        param.map(|old| {
            Tensor::from_inner(new.clone().reshape(old.shape()))
                .set_require_grad(old.is_require_grad())
        })
    }
}
