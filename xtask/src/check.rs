//! `check-losses`: the library against reference values.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use burn::prelude::*;
use burn::tensor::backend::AutodiffBackend;
use serde_json::Value;
use vcr_train::backend::Job;

use crate::case::{Case, Outcome};

const OWN_CASES: [(&str, &str); 2] = [
    ("xtask/cases/losses.json", include_str!("../cases/losses.json")),
    ("xtask/cases/variants.json", include_str!("../cases/variants.json")),
];

#[derive(clap::Args)]
pub struct CheckLosses {
    /// A JSON list of cases [default: those in xtask/cases]
    #[arg(long, value_name = "FILE")]
    cases: Option<PathBuf>,
}

impl Job for CheckLosses {
    type Output = ();

    fn run<B: AutodiffBackend>(self, device: &B::Device) -> Result<()> {
        let files = match &self.cases {
            None => OWN_CASES.map(|(name, text)| (name.to_string(), text.to_string())).to_vec(),
            Some(path) => {
                let name = path.display().to_string();
                vec![(name.clone(), std::fs::read_to_string(path).context(name)?)]
            }
        };
        let (mut total, mut failed) = (0, 0);
        for (name, text) in files {
            let cases: Vec<Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
                .with_context(|| format!("{name} is not a JSON list of cases"))?;
            ensure!(!cases.is_empty(), "{name} holds no cases");
            for (number, case) in (1..).zip(&cases) {
                let faults = faults::<B>(case, device).unwrap_or_else(|error| vec![error]);
                for fault in &faults {
                    println!("FAILED {name}, case {number} ({}): {fault:#}", case["function"]);
                }
                (total, failed) = (total + 1, failed + usize::from(!faults.is_empty()));
            }
        }
        ensure!(failed == 0, "{failed} of {total} cases failed");
        println!("all {total} cases pass, {:?} and Composed", align_losses::path::<B>());
        Ok(())
    }
}

fn faults<B: AutodiffBackend>(case: &Value, device: &B::Device) -> Result<Vec<anyhow::Error>> {
    let call = serde_path_to_error::deserialize::<_, Case>(case)?.load::<B>(device)?;
    let mut faults = Vec::new();
    for (path, Outcome { value, gradients }) in
        [("fused", call()), ("composed", align_losses::composed(&call))]
    {
        for (key, found) in [("value", value)].into_iter().chain(gradients) {
            let outcome = compare(found, &case[key]);
            faults.extend(outcome.with_context(|| format!("`{key}`, {path}")).err());
        }
    }
    Ok(faults)
}

fn compare<B: Backend>(found: Tensor<B, 1>, expected: &Value) -> Result<()> {
    let (found, expected): (Vec<f64>, _) = (found.into_data().iter().collect(), numbers(expected)?);
    ensure!(
        found.len() == expected.len(),
        "the case gives {} numbers for {}",
        expected.len(),
        found.len()
    );
    let tolerance = 1e-7 + 1e-3 * expected.iter().fold(0.0, |most, value| value.abs().max(most));
    for (index, (found, expected)) in found.into_iter().zip(expected).enumerate() {
        let is_close = (found - expected).abs() <= tolerance;
        ensure!(is_close, "element {index} is {found:e}, not {expected:e} ± {tolerance:.1e}");
    }
    Ok(())
}

fn numbers(value: &Value) -> Result<Vec<f64>> {
    match (value.as_array(), value.as_f64()) {
        (Some(parts), _) => Ok(parts.iter().map(numbers).collect::<Result<Vec<_>>>()?.concat()),
        (_, Some(number)) => Ok(vec![number]),
        _ => bail!("the case gives {value}, not numbers"),
    }
}
