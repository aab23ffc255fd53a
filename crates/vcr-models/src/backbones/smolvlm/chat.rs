//! The model's own tokeniser and chat template: from a conversation to its tokens.
//!
//! The template is rendered once, around placeholders, and cut at its special tokens. A user's text
//! then goes into the gaps, so nothing in it can become a special token.

use std::path::{Path, PathBuf};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::encoders::read_json;
use crate::{Error, Result};

const IMAGE: &str = "<image>";
/// What the user says to ask for a rationale.
const FOLLOW_UP: &str = "How can you tell?";
/// Stand for the question and the answer.
const PLACEHOLDERS: [&str; 2] = ["\u{e000}", "\u{e001}"];
/// Steps of a template. A real one takes a few hundred.
const FUEL: u64 = 100_000;

/// What the decoder reads at one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Id(u32),
    /// One of the image's tokens.
    Image(usize),
    /// The mean of the image's tokens within this object's box.
    Object(usize),
}

/// Text, or a token that no text can spell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Text(String),
    Token(Token),
}

pub struct Chat {
    tokenizer: Tokenizer,
    /// Each ends where the assistant starts to reply: to nothing, to a question about the image, and
    /// to the follow-up on its answer.
    prompts: [Vec<Part>; 3],
    /// What comes between that and the reply's text.
    lead: String,
    /// The token that ends a reply.
    pub end: u32,
}

/// The file in a SmolVLM's `folder` that `transformers` takes the chat template from.
pub(super) fn template_file(folder: &Path) -> PathBuf {
    let own = ["chat_template.jinja", "chat_template.json"].map(|name| folder.join(name));
    own.into_iter().find(|file| file.exists()).unwrap_or(folder.join("tokenizer_config.json"))
}

impl Chat {
    /// The decoder knows so many `ids`, and an image has `image_tokens`.
    pub fn read(folder: &Path, ids: usize, image_tokens: usize) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let mut tokenizer =
            read_tokenizer(&path, ids).map_err(|error| Error::file(&path, error))?;
        let path = template_file(folder);
        let template = read_template(&path)?;
        let [blank, question, follow_up, answered] = conversations().map(|(messages, is_open)| {
            let text = render(&template, messages, is_open)?;
            cut_at_special_tokens(&tokenizer, &text, image_tokens)
        });
        let checked = |parts: tokenizers::Result<_>| {
            parts.map_err(|error| Error::file(&path, format!("the chat template fails: {error}")))
        };
        let prompts = [checked(blank)?, checked(question)?, checked(follow_up)?];
        let has_image =
            prompts[1..].iter().all(|parts| parts.contains(&Part::Token(Token::Image(0))));
        let Some((lead, end)) =
            around_reply(&prompts[1], &checked(answered)?).filter(|_| has_image)
        else {
            let fault =
                "the chat template must place the image, and end a reply with a special token";
            return Err(Error::file(&path, fault));
        };
        tokenizer.set_encode_special_tokens(true);
        Ok(Self { tokenizer, prompts, lead, end })
    }

    /// The prompt after so many `turns`: none, a question, or a question and its answer.
    pub fn prompt(&self, turns: &[&[Part]]) -> Vec<Token> {
        self.encode(self.prompts[turns.len()].iter().flat_map(|part| {
            let is_here =
                |placeholder: &&str| matches!(part, Part::Text(text) if text == placeholder);
            let turn = PLACEHOLDERS.iter().position(is_here);
            turn.map_or(std::slice::from_ref(part), |turn| turns[turn])
        }))
    }

    /// What follows a prompt, without the [`end`](Self::end).
    pub fn reply(&self, text: &[Part]) -> Vec<Token> {
        self.encode([&Part::Text(self.lead.clone())].into_iter().chain(text))
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        self.tokenizer.decode(ids, true).unwrap_or_default().trim().into()
    }

    fn encode<'a>(&self, parts: impl Iterator<Item = &'a Part>) -> Vec<Token> {
        let (mut tokens, mut text) = (Vec::new(), String::new());
        let ids = |text: String| {
            let encoding = self.tokenizer.encode_fast(text, false).unwrap_or_default();
            Vec::from_iter(encoding.get_ids().iter().map(|&id| Token::Id(id)))
        };
        for part in parts {
            match part {
                Part::Text(more) => text += more,
                Part::Token(token) if text.is_empty() => tokens.push(*token),
                Part::Token(token) => {
                    tokens.extend(ids(std::mem::take(&mut text)).into_iter().chain([*token]))
                }
            }
        }
        tokens.extend(ids(text));
        tokens
    }
}

fn read_tokenizer(path: &Path, ids: usize) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_file(path)?;
    tokenizer.with_padding(None).with_truncation(None)?;
    if tokenizer.get_vocab(true).into_values().any(|id| id as usize >= ids) {
        return Err(format!("has more than the {ids} tokens that config.json states").into());
    }
    Ok(tokenizer)
}

fn read_template(path: &Path) -> Result<String> {
    if path.extension().is_some_and(|end| end == "jinja") {
        let text = std::fs::read_to_string(path).map_err(|error| Error::file(path, error))?;
        return Ok(text.trim_start_matches('\u{feff}').into());
    }
    let template = read_json(path)?["chat_template"].as_str().map(String::from);
    template.ok_or_else(|| Error::file(path, "has no `chat_template`; name an Instruct model"))
}

/// The three prompts, and an answered question. The flag asks for the assistant's opening.
fn conversations() -> [(Value, bool); 4] {
    let text = |text: &str| json!({"type": "text", "text": text});
    let question = json!({"role": "user", "content": [{"type": "image"}, text(PLACEHOLDERS[0])]});
    let answer = json!({"role": "assistant", "content": [text(PLACEHOLDERS[1])]});
    let follow_up = json!({"role": "user", "content": [text(FOLLOW_UP)]});
    [
        (json!([]), true),
        (json!([question]), true),
        (json!([question, answer, follow_up]), true),
        (json!([question, answer]), false),
    ]
}

fn render(template: &str, messages: Value, is_open: bool) -> tokenizers::Result<String> {
    let mut environment = minijinja::Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    let context = json!({"messages": messages, "add_generation_prompt": is_open});
    // Python's Jinja reads every line ending as LF.
    let template = template.replace("\r\n", "\n").replace('\r', "\n");
    Ok(environment.render_str(&template, Serde(&context))?)
}

/// Each placeholder is a part of its own.
fn cut_at_special_tokens(
    tokenizer: &Tokenizer,
    text: &str,
    image_tokens: usize,
) -> tokenizers::Result<Vec<Part>> {
    let text = text
        .replace(IMAGE, "<fake_token_around_image><global-img><image><fake_token_around_image>");
    let (encoding, added) =
        (tokenizer.encode(&*text, false)?, tokenizer.get_added_tokens_decoder());
    let special = (encoding.get_ids().iter().zip(encoding.get_offsets()))
        .filter(|&(id, &(start, end))| {
            added
                .get(id)
                .is_some_and(|token| token.special && text.get(start..end) == Some(&token.content))
        })
        .map(|(&id, &(start, end))| (start, end, Some(id)));
    let placeholders = PLACEHOLDERS.iter().flat_map(|placeholder| text.match_indices(placeholder));
    let mut cuts =
        Vec::from_iter(special.chain(placeholders.map(|(at, own)| (at, at + own.len(), None))));
    cuts.sort();
    let (mut parts, mut done) = (Vec::new(), 0);
    for (start, end, id) in cuts {
        parts.push(Part::Text(text[done..start].into()));
        match id {
            _ if &text[start..end] == IMAGE => {
                parts.extend((0..image_tokens).map(|at| Part::Token(Token::Image(at))))
            }
            Some(id) => parts.push(Part::Token(Token::Id(id))),
            None => parts.push(Part::Text(text[start..end].into())),
        }
        done = end;
    }
    parts.push(Part::Text(text[done..].into()));
    Ok(parts)
}

/// What `answered` has between `prompt` and the answer, and the token after the answer.
fn around_reply(prompt: &[Part], answered: &[Part]) -> Option<(String, u32)> {
    let (Part::Text(opening), shared) = prompt.split_last()? else { return None };
    match answered.strip_prefix(shared)? {
        [Part::Text(before), _answer, _, Part::Token(Token::Id(end)), ..] => {
            Some((before.strip_prefix(opening)?.into(), *end))
        }
        _ => None,
    }
}
