//! Finding a CSV cell whose quote does not close at its end. The parser accepts one, and takes the
//! rows that follow for a part of that cell.

#[derive(Default)]
pub struct Quotes {
    place: Place,
    opened_on: usize,
    /// The line of the first such cell.
    pub fault: Option<usize>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    CellStart,
    Unquoted,
    Quoted,
    /// It closes the cell, or is the first of a pair.
    AfterQuote,
}

impl Quotes {
    /// Takes the next bytes of a line, or none at the end of the file.
    pub fn follow(&mut self, bytes: &[u8], delimiter: u8, line: usize) {
        if bytes.is_empty() && self.place == Place::Quoted {
            self.fault.get_or_insert(self.opened_on);
        }
        for &byte in super::without_bom(bytes) {
            self.place = match (self.place, byte) {
                (Place::Quoted, b'"') => Place::AfterQuote,
                (Place::Quoted, _) | (Place::AfterQuote, b'"') => Place::Quoted,
                _ if [delimiter, b'\r', b'\n'].contains(&byte) => Place::CellStart,
                (Place::CellStart, b'"') => {
                    self.opened_on = line;
                    Place::Quoted
                }
                (Place::AfterQuote, b' ') => Place::AfterQuote,
                (Place::AfterQuote, _) => {
                    self.fault.get_or_insert(self.opened_on);
                    Place::Unquoted
                }
                _ => Place::Unquoted,
            };
        }
    }
}
