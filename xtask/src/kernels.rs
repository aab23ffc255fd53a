//! `check-kernels`: every kernel against its plain form on the CPU, value by value.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::backend::AutodiffBackend;
use fused_ops::Target;
use vcr_data::Part;
use vcr_models::Precision;
use vcr_models::checks::{self, Check, Comparison, Cpu};
use vcr_train::backend::Job;
use vcr_train::stepper::{check_optimizer, trains_in};

use crate::bench::workloads::{self, Workload};
use crate::case::{Case, Outcome};

#[derive(clap::Args)]
pub struct CheckKernels {
    /// Only the checks whose name contains each of these, such as `attention` and `, bf16`
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// In their place, each kernel for products with every sum of 8 to 256 terms
    #[arg(long)]
    sweep: bool,
    /// Only every n-th check, so that processes can share them
    #[arg(long, value_name = "i/n", default_value = "0/1")]
    part: Part,
}

impl Job for CheckKernels {
    type Output = ();

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<()> {
        let mut dtypes = vec![DType::F32];
        // The CPU has no kernels in 16 bits.
        if fused_ops::target::<B>() == Some(Target::Gpu) {
            if trains_in::<B>(Precision::Bf16, device) {
                dtypes.push(DType::BF16);
            }
            if B::supports_dtype(device, DType::F16) {
                dtypes.push(DType::F16);
            }
        }
        let mut all = if self.sweep { sweep::<B>(&dtypes)? } else { all::<B>(&dtypes) };
        all.retain(|check| self.only.iter().all(|text| check.name.contains(text)));
        ensure!(!all.is_empty(), "no check's name contains `{}`", self.only.join("` and `"));

        let mut failed = 0;
        for check in self.part.of(all) {
            let name = check.name.clone();
            let Comparison { allowed, widest_gap, values, wrong_values, first_fault } = check.run();
            match first_fault {
                Some(fault) => {
                    println!("FAILED {name}: {wrong_values} of {values} values; {fault}")
                }
                None if values == 0 => println!("skipped {name}: this device cannot run it"),
                None if allowed == 0.0 => println!("ok {name}: {values} values, all exact"),
                None => println!(
                    "ok {name}: {values} values, {widest_gap:.1e} of {allowed:.0e} allowed"
                ),
            }
            failed += usize::from(wrong_values > 0);
        }
        ensure!(failed == 0, "{failed} checks failed");
        Ok(())
    }
}

fn all<B: AutodiffBackend>(dtypes: &[DType]) -> Vec<Check> {
    let mut all = checks::all::<B>(dtypes);
    all.extend([check_optimizer::<B::InnerBackend>(), losses::<B>()]);
    all
}

#[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), expect(unused_variables))]
fn sweep<B: AutodiffBackend>(dtypes: &[DType]) -> Result<Vec<Check>> {
    #[cfg(any(feature = "wgpu", feature = "cuda"))]
    if fused_ops::target::<B>() == Some(Target::Gpu) {
        return Ok(dtypes
            .iter()
            .flat_map(|&dtype| checks::sweep::<B::InnerBackend>(dtype))
            .collect());
    }
    anyhow::bail!(
        "{} has no kernels for products; use --backend cuda or wgpu",
        B::name(&Default::default())
    )
}

/// The benchmark's losses, on padded lists that are shorter and longer than a cube.
fn losses<B: AutodiffBackend>() -> Check {
    fn outcome<B: AutodiffBackend>(case: &Case) -> Vec<TensorData> {
        let call = case.load::<B>(&Default::default()).expect("a workload is a valid case");
        let Outcome { value, gradients } = call();
        // The loss is a mean, so its gradients are far below the comparison's floor.
        let gradients = gradients.into_iter().map(|(_, own)| own * case.mask.len() as f32);
        [value].into_iter().chain(gradients).map(Tensor::into_data).collect()
    }
    Check::new("the losses, f32".into(), |comparison| {
        comparison.allowed = 1e-3;
        let mut workloads = workloads::all(align_losses::path::<B>());
        workloads.dedup_by_key(|workload| workload.loss);
        for (workload, items) in workloads.iter().flat_map(|own| [(own, 7), (own, 301)]) {
            let mut case = Workload { lists: 12, items, ..*workload }.case();
            for (list, mask) in case.mask.iter_mut().enumerate() {
                mask[items - list * items / 16..].fill(false);
            }
            let expected = align_losses::composed(|| outcome::<Cpu>(&case));
            comparison.add(&outcome::<B>(&case), &expected, (workload.loss, items));
        }
    })
}
