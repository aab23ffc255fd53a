//! The model's own tokeniser and chat template: from a conversation to its tokens.
//!
//! The template is rendered once, around placeholders, and cut at its special tokens. A user's text
//! then goes into the gaps, so nothing in it can become a special token.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::family::{Family, Grid, Layout};
use super::template::Template;
use crate::{Error, Result};

/// Stands for all of the picture in a prompt.
const PICTURE: Part = Part::Token(Token::Image(0));
/// What the user says to ask for a rationale.
const FOLLOW_UP: &str = "How can you tell?";
/// Stand for the question and the answer.
const PLACEHOLDERS: [&str; 2] = ["\u{e000}", "\u{e001}"];
/// Shows what a template does to a user's text.
const PROBE: &str = " \u{e002}A b, \"1\"\n<é>.\n";

/// What the decoder reads at one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Token {
    Id(u32),
    /// One of the image's tokens.
    Image(usize),
    /// The mean of the image's tokens within this object's box.
    Object(usize),
}

impl Token {
    pub fn id(&self) -> Option<u32> {
        if let Self::Id(id) = *self { Some(id) } else { None }
    }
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
    /// Says what takes the picture's place in those.
    layout: Arc<dyn Layout>,
    /// What comes between a prompt and the reply's text.
    lead: String,
    /// Whether the template strips the white space around a question, and around an answer.
    strips: [bool; 2],
    /// The token that ends a reply.
    pub end: u32,
}

impl Chat {
    pub fn read(folder: &Path, family: &Family) -> Result<Self> {
        let (path, ids) = (folder.join("tokenizer.json"), family.decoder.vocab_size);
        let mut tokenizer =
            read_tokenizer(&path, ids).map_err(|error| Error::file(&path, error))?;
        let template = Template::read(folder)?;
        let path = &template.path;
        let [blank, question, follow_up, answered] =
            conversations(PLACEHOLDERS).map(|(messages, is_open)| {
                let text = template.render(messages, is_open)?;
                cut_at_special_tokens(&tokenizer, &text, family.image_token)
            });
        let checked = |parts: tokenizers::Result<_>| {
            parts.map_err(|error| Error::file(path, format!("the chat template fails: {error}")))
        };
        let mut prompts = [checked(blank)?, checked(question)?, checked(follow_up)?];
        let has_image = prompts[1..].iter().all(|parts| parts.contains(&PICTURE));
        let Some((mut lead, closing, end)) =
            around_reply(&prompts[1], &checked(answered)?).filter(|_| has_image)
        else {
            let fault =
                "the chat template must place the image, and end a reply with a special token";
            return Err(Error::file(path, fault));
        };
        // A model that thinks first is given the end of its thoughts.
        if !closing.is_empty() {
            let all = [&[Part::Text(std::mem::take(&mut lead))], &closing[..]].concat();
            prompts.iter_mut().for_each(|prompt| prompt.extend_from_slice(&all));
        }
        let changes = "the chat template changes a turn's text by more than stripping it, which is not supported";
        let strips = strips(&template).ok_or_else(|| Error::file(path, changes))?;
        tokenizer.set_encode_special_tokens(true);
        Ok(Self { tokenizer, prompts, layout: family.layout.clone(), lead, strips, end })
    }

    /// The prompt after so many `turns`: none, a question, or a question and its answer.
    /// Any picture has this `grid`.
    pub fn prompt(&self, grid: Grid, turns: &[&[Part]]) -> Vec<Token> {
        self.encode(self.around_the_last_turns_end(grid, turns).iter().flatten())
    }

    /// That prompt up to the end of the user's last text, and the rest of it.
    pub fn around_the_last_turns_end(&self, grid: Grid, turns: &[&[Part]]) -> [Vec<Part>; 2] {
        let (parts, last) = (&self.prompts[turns.len()], [PLACEHOLDERS[0], FOLLOW_UP]);
        let is = |part: &Part, wanted: &str| matches!(part, Part::Text(text) if text == wanted);
        let end = parts.iter().rposition(|part| last.iter().any(|text| is(part, text)));
        let fill = |part: &Part| match PLACEHOLDERS.iter().position(|own| is(part, own)) {
            Some(turn) => stripped(turns[turn], self.strips[turn]),
            None if *part == PICTURE => self.layout.in_prompt(grid, &|text| self.special(text)),
            None => vec![part.clone()],
        };
        let (before, after) = parts.split_at(end.map_or(0, |at| at + 1));
        [before, after].map(|parts| parts.iter().flat_map(fill).collect())
    }

    /// The special token with this `text`, or the text if there is none.
    fn special(&self, text: &str) -> Part {
        let is_special = self.tokenizer.get_added_vocabulary().is_special_token(text);
        let id = self.tokenizer.token_to_id(text).filter(|_| is_special);
        id.map_or_else(|| Part::Text(text.into()), |id| Part::Token(Token::Id(id)))
    }

    /// How a reply that begins with `text` follows a prompt.
    pub fn opening(&self, text: &str) -> Part {
        Part::Text(format!("{}{text}", self.lead))
    }

    /// What follows a prompt, without the [`end`](Self::end).
    pub fn reply(&self, text: &[Part]) -> Vec<Token> {
        self.encode([&self.opening("")].into_iter().chain(&stripped(text, self.strips[1])))
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        self.tokenizer.decode(ids, true).unwrap_or_default().trim().into()
    }

    pub fn encode<'a>(&self, parts: impl Iterator<Item = &'a Part>) -> Vec<Token> {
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
    // Qwen does not call `<think>` and its like special, and a user's text must not spell them either.
    let mut controls = Vec::from_iter(tokenizer.get_added_tokens_decoder().into_values());
    controls.retain(|token| token.content.starts_with('<') && token.content.ends_with('>'));
    tokenizer.add_special_tokens(controls.into_iter().map(|token| token.special(true)))?;
    Ok(tokenizer)
}

/// The three prompts, and an answered question. The flag asks for the assistant's opening.
fn conversations([question, answer]: [&str; 2]) -> [(Value, bool); 4] {
    let text = |text: &str| json!({"type": "text", "text": text});
    let question = json!({"role": "user", "content": [{"type": "image"}, text(question)]});
    let answer = json!({"role": "assistant", "content": [text(answer)]});
    let follow_up = json!({"role": "user", "content": [text(FOLLOW_UP)]});
    [
        (json!([]), true),
        (json!([question]), true),
        (json!([question, answer, follow_up]), true),
        (json!([question, answer]), false),
    ]
}

/// Whether `template` strips a question's text, and an answer's; `None` if it does anything else.
fn strips(template: &Template) -> Option<[bool; 2]> {
    let render = |texts| {
        let [.., (answered, _)] = conversations(texts);
        template.render(answered, false).ok()
    };
    let (frame, found) = (render(PLACEHOLDERS)?, render([PROBE; 2])?);
    [[false, false], [false, true], [true, false], [true, true]].into_iter().find(|strips| {
        let [question, answer] = strips.map(|strips| if strips { PROBE.trim() } else { PROBE });
        frame.replace(PLACEHOLDERS[0], question).replace(PLACEHOLDERS[1], answer) == found
    })
}

/// White space is a part of its own, except for one space before a word.
pub fn stripped(parts: &[Part], strips: bool) -> Vec<Part> {
    let is_kept =
        |part: &Part| !strips || !matches!(part, Part::Text(text) if text.trim().is_empty());
    let (Some(first), Some(last)) =
        (parts.iter().position(is_kept), parts.iter().rposition(is_kept))
    else {
        return Vec::new();
    };
    let mut parts = parts[first..=last].to_vec();
    if let (true, Part::Text(text)) = (strips, &mut parts[0]) {
        *text = text.trim_start().into();
    }
    parts
}

/// Each placeholder is a part of its own, and so is the follow-up.
fn cut_at_special_tokens(
    tokenizer: &Tokenizer,
    text: &str,
    image_token: &str,
) -> tokenizers::Result<Vec<Part>> {
    let (encoding, added) = (tokenizer.encode(text, false)?, tokenizer.get_added_tokens_decoder());
    let special = (encoding.get_ids().iter().zip(encoding.get_offsets()))
        .filter(|&(id, &(start, end))| {
            added
                .get(id)
                .is_some_and(|token| token.special && text.get(start..end) == Some(&token.content))
        })
        .map(|(&id, &(start, end))| (start, end, Some(id)));
    let placeholders =
        PLACEHOLDERS.iter().chain([&FOLLOW_UP]).flat_map(|own| text.match_indices(own));
    let mut cuts =
        Vec::from_iter(special.chain(placeholders.map(|(at, own)| (at, at + own.len(), None))));
    cuts.sort();
    let (mut parts, mut done) = (Vec::new(), 0);
    for (start, end, id) in cuts {
        parts.push(Part::Text(text[done..start].into()));
        match id {
            _ if &text[start..end] == image_token => parts.push(PICTURE),
            Some(id) => parts.push(Part::Token(Token::Id(id))),
            None => parts.push(Part::Text(text[start..end].into())),
        }
        done = end;
    }
    parts.push(Part::Text(text[done..].into()));
    Ok(parts)
}

/// What `answered` has between `prompt` and the answer: text, and all from any special token on. Then
/// the token after the answer.
fn around_reply(prompt: &[Part], answered: &[Part]) -> Option<(String, Vec<Part>, u32)> {
    let (Part::Text(opening), shared) = prompt.split_last()? else { return None };
    let rest = answered.strip_prefix(shared)?;
    let answer = rest.iter().position(|part| *part == Part::Text(PLACEHOLDERS[1].into()))?;
    match rest.split_at(answer) {
        ([Part::Text(before), more @ ..], [_answer, _, Part::Token(Token::Id(end)), ..]) => {
            Some((before.strip_prefix(opening)?.into(), more.into(), *end))
        }
        _ => None,
    }
}
