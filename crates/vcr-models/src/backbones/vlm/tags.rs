//! How a tag reaches the model.

use vcr_data::batch::{Candidate, Piece, Span};

use super::chat::{Part, Token};

/// How a tag is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tags {
    /// A person's name, or an object's class.
    Names,
    /// Its class and where it is, such as "the person on the left".
    Positions,
    /// Its name, and then the mean of the image's tokens within its box.
    Tokens,
    /// Its class and its number, such as "person 2", which is drawn on the picture with its box.
    Marks,
}

impl Tags {
    /// The question, any given answer, and the response. `corners` are the objects' boxes.
    pub(super) fn write(self, candidate: &Candidate, corners: &[[f32; 4]]) -> [Vec<Part>; 3] {
        let mut spans = candidate.text.iter().flat_map(|text| &text.spans);
        [&candidate.question, &candidate.given_answer, &candidate.response].map(|pieces| {
            let mut parts = Vec::new();
            for (&Piece { region, .. }, span) in pieces.iter().zip(&mut spans) {
                let mut text = match self {
                    Self::Positions if region > 0 => by_position(span, corners[region]),
                    Self::Marks => by_number(span),
                    _ => span.text.clone(),
                };
                if span.needs_capital {
                    text.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
                }
                parts.push(Part::Text(if span.is_spaced { format!(" {text}") } else { text }));
                if self == Self::Tokens && region > 0 {
                    parts.push(Part::Token(Token::Object(region)));
                }
            }
            parts
        })
    }
}

fn by_position(span: &Span, [x1, _, x2, _]: [f32; 4]) -> String {
    let place = match (x1 + x2) / 2.0 {
        ..0.4 => "on the left",
        ..0.6 => "in the middle",
        _ => "on the right",
    };
    format!("the {} {place}", class(span))
}

fn by_number(span: &Span) -> String {
    span.object.map_or_else(|| span.text.clone(), |number| format!("{} {number}", class(span)))
}

fn class(span: &Span) -> &str {
    if span.is_person { "person" } else { &span.text }
}
