//! Weights as a product reads them, joined and cast once for all the passes of an update.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use burn::module::ParamId;
use burn::tensor::DType;

type Key = (ParamId, [usize; 3], DType);

thread_local! {
    static PREPARED: RefCell<Option<HashMap<Key, Prepared>>> = const { RefCell::new(None) };
}

/// Runs forward passes between which no weight changes, such as those of one update. On a GPU,
/// the built-in layers then cast and rearrange each weight once, and not in every pass.
pub fn with_fixed_weights<T>(passes: impl FnOnce() -> T) -> T {
    fused_ops::with_switch(&PREPARED, Some(HashMap::new()), passes)
}

/// Where a kernel keeps what it has made of a weight. The default is shared with no other call.
#[derive(Clone, Default)]
pub struct Prepared(
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))] Arc<OnceLock<Box<dyn Any + Send + Sync>>>,
);

impl Prepared {
    /// `form` tells the uses of one weight apart.
    pub fn of(weight: ParamId, form: [usize; 3]) -> Self {
        let key = (weight, form, crate::layers::product_type());
        PREPARED.with_borrow_mut(|prepared| match prepared {
            Some(prepared) => prepared.entry(key).or_default().clone(),
            None => Self::default(),
        })
    }

    #[cfg(feature = "gpu")]
    pub fn get_or_make<T: Any + Clone + Send + Sync>(&self, make: impl FnOnce() -> T) -> T {
        let made = self.0.get_or_init(|| Box::new(make()));
        made.downcast_ref::<T>().expect("a weight belongs to one layer").clone()
    }
}
