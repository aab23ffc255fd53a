//! Parsers for the options that several commands share.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use vcr_data::scenes::Level;

#[derive(clap::Args, Clone)]
pub struct Columns {
    /// The column of a published file that holds one of our keys, such as answers=options; can be repeated
    #[arg(id = "column", long, value_name = "OURS=THEIRS", value_parser = assignment)]
    pub pairs: Vec<(String, String)>,
}

pub fn level() -> impl TypedValueParser<Value = Level> {
    PossibleValuesParser::new(Level::NAMES).try_map(|name| name.parse::<Level>())
}

pub fn question_count(text: &str) -> Result<usize, &'static str> {
    text.parse()
        .ok()
        .filter(|count| (1..=10_000_000).contains(count))
        .ok_or("expected a number from 1 to 10000000")
}

pub fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE, such as train.batch=16")?;
    Ok((key.trim().into(), value.trim().into()))
}
