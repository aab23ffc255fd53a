//! The command `export`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::output::Output;
use crate::Run;

#[derive(clap::Args)]
pub struct Export {
    /// The run folder
    run: PathBuf,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Write PEFT's files even for a run whose tags were tokens, which PEFT cannot spell
    #[arg(long)]
    peft: bool,
}

impl Export {
    pub fn write(self) -> Result<Output> {
        Run::open(self.run)?.export(&self.out, self.peft)?;
        let out = self.out.display().to_string();
        let text = format!("wrote {out}; its README.md is the model card");
        Ok(Output::new(text, json!({"out": out})))
    }
}
