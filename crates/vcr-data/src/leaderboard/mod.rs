//! The leaderboard's CSV file.

mod table;

use std::collections::HashMap;
use std::path::Path;

use csv::StringRecord;
use table::Table;

use crate::files::{spreadsheet_text, write_atomically};
use crate::{CHOICES, Error, Problem, Result, Split};

const ID_COLUMN: &str = "annot_id";
/// Rows that may stand above the header, such as a title or Excel's `sep=`.
const MAX_TITLE_ROWS: usize = 10;

/// One question's probabilities.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// The question.
    pub annot_id: String,
    /// Of each answer.
    pub answers: [f64; CHOICES],
    /// Of each rationale, under each answer in turn, since the correct one is hidden.
    pub rationales: [[f64; CHOICES]; CHOICES],
}

impl Row {
    /// `groups` holds the answers, then the rationales under each answer.
    pub fn new(annot_id: &str, groups: [[f64; CHOICES]; CHOICES + 1]) -> Self {
        let [answers, rationales @ ..] = groups;
        Self { annot_id: annot_id.into(), answers, rationales }
    }
}

fn probability_columns() -> Vec<String> {
    let rationales = (0..CHOICES).map(|answer| format!("rationale_conditioned_on_a{answer}"));
    (["answer".to_string()].into_iter().chain(rationales))
        .flat_map(|group| (0..CHOICES).map(move |choice| format!("{group}_{choice}")))
        .collect()
}

/// Writes a leaderboard file. An id that a spreadsheet would run gets a leading `'`.
pub fn write(path: &Path, rows: &[Row]) -> Result<()> {
    write_atomically(path, |file| {
        let mut csv = csv::Writer::from_writer(file);
        csv.write_record([ID_COLUMN.to_string()].into_iter().chain(probability_columns()))?;
        for row in rows {
            let numbers =
                row.answers.iter().chain(row.rationales.as_flattened()).map(|p| format!("{p:?}"));
            csv.write_record([spreadsheet_text(&row.annot_id)].into_iter().chain(numbers))?;
        }
        csv.flush()
    })
}

/// Reads any tool's leaderboard file, and returns one row for each question of `split`, in the
/// split's order. Rows and columns may come in any order, and as a spreadsheet saves them in any
/// locale.
pub fn read(path: &Path, split: &Split) -> Result<Vec<Row>> {
    let mut table = Table::open(path, "answer_0")?;
    let Some((header_line, header)) = find_header(&mut table)? else {
        return Err(Problem::new(path, "is empty; write it again").into());
    };
    let column = |name: &str| {
        find_column(&header, name)
            .map_err(|message| Problem::new(path, message).on_line(header_line).in_field(name))
    };
    let id_place = column(ID_COLUMN)?;
    let places =
        probability_columns().iter().map(|name| column(name)).collect::<Result<Vec<_>, _>>()?;

    let questions: HashMap<_, _> = (split.records().iter().enumerate())
        .flat_map(|(index, record)| {
            [record.annot_id.clone(), spreadsheet_text(&record.annot_id)]
                .map(|id| (id.trim().to_owned(), index))
        })
        .collect();
    let mut rows = vec![None; split.records().len()];
    let mut problems = Vec::new();
    while let Some((line, cells)) = table.next_row()? {
        let fault = |message: String| Problem::new(path, message).on_line(line);
        if cells.len() != header.len() {
            problems.push(fault(format!(
                "has {} cells, but the header has {}",
                cells.len(),
                header.len()
            )));
            continue;
        }
        let mut groups = [[0.0; CHOICES]; CHOICES + 1];
        for (value, &place) in groups.as_flattened_mut().iter_mut().zip(&places) {
            match cells[place].replacen(',', ".", 1).parse::<f64>() {
                Ok(number) if number.is_finite() => *value = number,
                _ => problems.push(
                    fault(format!("{:?} is not a finite number such as 0.25", &cells[place]))
                        .in_field(&header[place]),
                ),
            }
        }
        let id = &cells[id_place];
        match questions.get(id) {
            None => problems.push(
                fault(format!(
                    "{id:?} is not in {}; is this the right split?",
                    split.path().display()
                ))
                .in_field(ID_COLUMN),
            ),
            Some(&index) if rows[index].is_some() => problems
                .push(fault(format!("{id:?} has a row already; keep one")).in_field(ID_COLUMN)),
            Some(&index) => rows[index] = Some(Row::new(&split.records()[index].annot_id, groups)),
        }
    }
    Error::unless_empty(problems)?;
    if let Some(first) = rows.iter().position(Option::is_none) {
        let missing = rows.iter().filter(|row| row.is_none()).count();
        let message = format!(
            "has no row for {missing} of the split's questions, the first being {:?}",
            split.records()[first].annot_id
        );
        return Err(Problem::new(path, message).into());
    }
    Ok(rows.into_iter().flatten().collect())
}

/// The first row that names the ids' column, or else the very first.
fn find_header(table: &mut Table) -> Result<Option<(usize, StringRecord)>> {
    let mut first = None;
    for _ in 0..=MAX_TITLE_ROWS {
        let Some(row) = table.next_row()? else { break };
        if row.1.iter().any(|cell| cell.eq_ignore_ascii_case(ID_COLUMN)) {
            return Ok(Some(row));
        }
        first.get_or_insert(row);
    }
    Ok(first)
}

fn find_column(header: &StringRecord, name: &str) -> Result<usize, &'static str> {
    let places: Vec<_> =
        (0..header.len()).filter(|&at| header[at].eq_ignore_ascii_case(name)).collect();
    match places[..] {
        [place] => Ok(place),
        [] => Err("this column is missing; the first line must name the columns"),
        _ => Err("this column appears more than once; keep one"),
    }
}
