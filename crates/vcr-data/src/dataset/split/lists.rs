//! A list in one cell of a CSV file: as JSON, or as Python or NumPy prints it.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Far deeper than a list of objects, and far from the end of a thread's stack.
const MAX_DEPTH: usize = 64;

pub fn list<T: DeserializeOwned + Serialize>(cell: &str, example: &str) -> Result<Value, String> {
    let items = as_json5(cell)
        .and_then(|text| json5::from_str::<Vec<T>>(&text).map_err(|error| error.to_string()));
    items
        .map(|items| json!(items))
        .map_err(|error| format!("{error}; write a list such as {example}"))
}

/// JSON5 covers Python's lists. NumPy leaves out the commas, and writes an inner list as
/// `array([…], dtype=…)`.
fn as_json5(cell: &str) -> Result<String, String> {
    let (mut text, mut rest, mut depth, mut follows_value) =
        (String::new(), cell.trim_start(), 0_usize, false);
    while let Some(first) = rest.chars().next() {
        let token;
        (token, rest) = rest.split_at(token_length(rest, first));
        rest = rest.trim_start();
        match token {
            "[" | "{" => depth += 1,
            "]" | "}" => depth = depth.saturating_sub(1),
            "array" | "(" | ")" => continue,
            "," if rest.starts_with("dtype=") => {
                rest = rest.split_once(')').map_or("", |(_, after)| after.trim_start());
                continue;
            }
            // A comment could hide brackets from the count.
            _ if first == '/' => return Err("has text outside quotes".into()),
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(format!("nests brackets more than {MAX_DEPTH} deep"));
        }
        if follows_value && !",:]}".contains(first) {
            text.push(',');
        }
        text += token;
        follows_value = !",:[{".contains(first);
    }
    Ok(text)
}

/// Of the string, the mark or the bare word that `text` begins with.
fn token_length(text: &str, first: char) -> usize {
    let is_mark = |c: char| c.is_whitespace() || "[]{}(),:/'\"".contains(c);
    if !"'\"".contains(first) {
        return text.find(is_mark).unwrap_or(text.len()).max(first.len_utf8());
    }
    let mut characters = text.char_indices().skip(1);
    while let Some((at, character)) = characters.next() {
        if character == first {
            return at + 1;
        } else if character == '\\' {
            characters.next();
        }
    }
    text.len()
}
