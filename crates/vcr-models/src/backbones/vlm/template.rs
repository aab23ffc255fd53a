//! A model's chat template, rendered as `transformers` renders it.

use std::path::{Path, PathBuf};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use regex::Regex;
use serde_json::{Map, Value};

use crate::encoders::read_json;
use crate::{Error, Result};

/// Steps of a template. A real one takes a few hundred.
const FUEL: u64 = 100_000;

pub struct Template {
    pub path: PathBuf,
    source: String,
    /// Such as `eos_token`.
    special_tokens: Map<String, Value>,
}

/// The file in a model's `folder` that `transformers` takes the chat template from.
pub(super) fn template_file(folder: &Path) -> PathBuf {
    let own = ["chat_template.jinja", "chat_template.json"].map(|name| folder.join(name));
    own.into_iter().find(|file| file.exists()).unwrap_or(folder.join("tokenizer_config.json"))
}

impl Template {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = template_file(folder);
        let source = if path.extension().is_some_and(|end| end == "jinja") {
            std::fs::read_to_string(&path).map_err(|error| Error::file(&path, error))?
        } else {
            let source = read_json(&path)?["chat_template"].as_str().map(String::from);
            source.ok_or_else(|| {
                Error::file(&path, "has no `chat_template`; name an Instruct model")
            })?
        };
        // Python's Jinja reads every line ending as LF.
        let source =
            source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        // That block only marks the assistant's text, and renders it as it is.
        let block =
            Regex::new(r"(\{%[-+]?\s*(?:end)?)generation\b").expect("it is a regular expression");
        let source = block.replace_all(&source, "${1}with").into();

        let mut special_tokens = Map::new();
        for (key, value) in
            read_json(&folder.join("tokenizer_config.json"))?.as_object().into_iter().flatten()
        {
            if let Some(text) =
                value.as_str().or(value["content"].as_str()).filter(|_| key.ends_with("_token"))
            {
                special_tokens.insert(key.clone(), text.into());
            }
        }
        Ok(Self { path, source, special_tokens })
    }

    /// `is_open` asks for the assistant's opening after the `messages`.
    pub fn render(&self, messages: Value, is_open: bool) -> tokenizers::Result<String> {
        let mut environment = minijinja::Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // Qwen's looks at the first message, even of none.
        if messages[0].is_null() {
            environment.set_undefined_behavior(minijinja::UndefinedBehavior::Chainable);
        }
        let mut context = self.special_tokens.clone();
        context.extend([
            ("messages".into(), messages),
            ("add_generation_prompt".into(), is_open.into()),
        ]);
        Ok(environment.render_str(&self.source, Serde(&context))?)
    }
}
