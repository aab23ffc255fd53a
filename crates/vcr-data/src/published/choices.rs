//! A question's choices, from a list, from a column each, or from the question's own text.

use serde_json::Value;

use super::rows::Row;
use crate::dataset::split::rows::value;

/// What pandas makes of a missing choice, once it has been turned into text.
const MISSING: &str = "nan";
/// MathVista's questions in MMStar begin with a line that asks for a letter, and then with this.
const ASKS_FOR_LETTER: (&str, &str) = ("Hint: Please answer the question", "\nQuestion: ");

/// Each choice's text, after its place in the file. A place may be empty, and its letter unused.
pub struct Choices(pub Vec<(usize, String)>);

impl Choices {
    /// `key` is `answers` or `rationales`.
    pub fn read(row: &Row, key: &str, columns: &[String]) -> Result<Self, String> {
        let cell = |name: &String| row.fields.get(name).unwrap_or(&Value::Null);
        let cells = match columns {
            [only] => match cell(only) {
                Value::Null => Value::Array(Vec::new()),
                Value::String(list) => value(key, list)?,
                list => list.clone(),
            },
            several => several.iter().map(cell).cloned().collect(),
        };
        let Value::Array(cells) = cells else {
            return Err(format!("is {}, and not a list of texts", kind_of(&cells)));
        };
        let mut choices = Vec::new();
        for (place, cell) in cells.iter().enumerate() {
            match text_of(cell)? {
                Some(text) => choices.push((place, text)),
                None if columns.len() == 1 => return Err(format!("has no text at place {place}")),
                None => {}
            }
        }
        Ok(Self(choices))
    }

    /// Cuts MMStar's choices off its question. They follow `Options: A: `, or have a line each that
    /// begins with `(A) `.
    pub fn cut_from(question: &mut String) -> Result<Self, String> {
        type Mark = fn(char) -> String;
        let forms: [(&str, Mark); 2] = [
            ("Options: A: ", |letter| format!(", {letter}: ")),
            ("\n(A) ", |letter| format!("\n({letter}) ")),
        ];
        let found =
            forms.into_iter().find_map(|(first, mark)| Some((question.rsplit_once(first)?, mark)));
        let ((before, mut rest), mark) =
            found.ok_or("lists no choices after \"Options: A: \" or \"(A) \"")?;
        let mut texts = Vec::new();
        for letter in 'B'..='Z' {
            let Some((text, after)) = rest.split_once(&mark(letter)) else { break };
            texts.push(text);
            rest = after;
        }
        let choices = Self(
            texts.into_iter().chain([rest]).map(|text| text.trim().into()).enumerate().collect(),
        );
        let mut before = before.trim_end().trim_end_matches("Choices:").trim_end();
        if before.starts_with(ASKS_FOR_LETTER.0) {
            before = before.split_once(ASKS_FOR_LETTER.1).map_or(before, |parts| parts.1);
        }
        *question = before.into();
        Ok(choices)
    }

    /// Drops the missing ones at the end, short of the one that the `letter` names.
    pub fn without_missing(mut self, letter: Option<usize>) -> Self {
        while self.0.len() > 2
            && self.0.last().is_some_and(|(place, text)| text == MISSING && Some(*place) != letter)
        {
            self.0.pop();
        }
        self
    }

    pub fn texts(&self) -> Value {
        self.0.iter().map(|choice| &*choice.1).collect()
    }
}

/// A cell as text; `None` if it is empty.
pub fn text_of(cell: &Value) -> Result<Option<String>, String> {
    match cell {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
        Value::Number(number) => Ok(Some(
            number
                .as_f64()
                .filter(|_| number.is_f64())
                .map_or(number.to_string(), |own| own.to_string()),
        )),
        other => Err(format!("is {}, and not text", kind_of(other))),
    }
}

pub fn kind_of(cell: &Value) -> &'static str {
    match cell {
        Value::Null => "empty",
        Value::Bool(_) => "true or false",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "a struct",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_of_mmstars_forms_give_the_question_and_its_choices() {
        for (text, asked, choices) in [
            (
                "Where?\nOptions: A: On it., B: Here, there., C: nan, D: nan",
                "Where?",
                json!(["On it.", "Here, there."]),
            ),
            ("How many?\nOptions: A: 2, B: nan, C: 3", "How many?", json!(["2", "nan", "3"])),
            (
                "Hint: Please answer the question with a letter.\nQuestion: Sum?\nChoices:\n(A) 4\n(B) 7",
                "Sum?",
                json!(["4", "7"]),
            ),
        ] {
            let mut question = text.to_string();
            assert_eq!(
                Choices::cut_from(&mut question).unwrap().without_missing(None).texts(),
                choices
            );
            assert_eq!(question, asked);
        }
    }
}
