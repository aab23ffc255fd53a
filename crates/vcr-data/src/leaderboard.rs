//! The leaderboard's CSV file.

use std::collections::HashMap;
use std::path::Path;

use crate::files::table::Table;
use crate::files::{spreadsheet_text, write_atomically};
use crate::{Error, Problem, Result, Split};

const ID_COLUMN: &str = "annot_id";
const PLAIN_ID_COLUMN: &str = "id";

/// One question's row.
#[derive(Clone, Debug, PartialEq)]
pub struct Probabilities {
    /// The question.
    pub id: String,
    /// Of each answer, and then of any rationales under each answer in turn.
    pub groups: Vec<Vec<f64>>,
}

impl Probabilities {
    /// `groups` holds the answers, then any rationales under each answer.
    pub fn new(id: &str, groups: Vec<Vec<f64>>) -> Self {
        Self { id: id.into(), groups }
    }
}

/// The group and the choice of each probability of a question with so many answers and rationales.
fn places([answers, rationales]: [usize; 2]) -> impl Iterator<Item = (usize, usize)> {
    let under_each =
        (1..=answers).flat_map(move |group| (0..rationales).map(move |choice| (group, choice)));
    (0..answers).map(|choice| (0, choice)).chain(under_each)
}

fn column_name((group, choice): (usize, usize)) -> String {
    match group {
        0 => format!("answer_{choice}"),
        _ => format!("rationale_conditioned_on_a{}_{choice}", group - 1),
    }
}

fn most_choices(split: &Split) -> [usize; 2] {
    [0, 1].map(|task| {
        split.records().iter().map(|record| record.choice_counts()[task]).fold(0, Ord::max)
    })
}

/// Writes a leaderboard file. An id that a spreadsheet would run gets a leading `'`. A plain
/// dataset's ids are in the column `id`, and a question with fewer choices leaves cells empty.
pub fn write(path: &Path, split: &Split, rows: &[Probabilities]) -> Result<()> {
    let id = if split.is_plain() { PLAIN_ID_COLUMN } else { ID_COLUMN };
    let most = |task: usize| {
        rows.iter().filter_map(|row| row.groups.get(task)).map(Vec::len).fold(0, Ord::max)
    };
    let choices = [most(0), most(1)];
    write_atomically(path, |file| {
        let mut csv = csv::Writer::from_writer(file);
        csv.write_record([id.to_string()].into_iter().chain(places(choices).map(column_name)))?;
        for row in rows {
            let numbers = places(choices).map(|(group, choice)| row.groups.get(group)?.get(choice));
            let cells = numbers.map(|number| number.map_or(String::new(), |p| format!("{p:?}")));
            csv.write_record([spreadsheet_text(&row.id)].into_iter().chain(cells))?;
        }
        csv.flush()
    })
}

/// Reads any tool's leaderboard file, and returns one row for each question of `split`, in the
/// split's order. Rows and columns may come in any order, and as a spreadsheet saves them.
pub fn read(path: &Path, split: &Split) -> Result<Vec<Probabilities>> {
    let mut table = Table::open(path, ["answer_0", "answer_1"])?;
    let names = &[ID_COLUMN, PLAIN_ID_COLUMN][..1 + usize::from(split.is_plain())];
    let header = table.header(names)?;
    let id_column = names[if header.has(ID_COLUMN) { 0 } else { names.len() - 1 }];
    let id_place = header.place(id_column)?;
    // Another tool knows nothing of the rationales that we make.
    let answers_only = split.has_made_rationales() && !header.has(&column_name((1, 0)));
    let scored = |[answers, rationales]: [usize; 2]| {
        places([answers, if answers_only { 0 } else { rationales }])
    };
    let columns =
        scored(most_choices(split)).map(|place| Ok((place, header.place(&column_name(place))?)));
    let columns = columns.collect::<Result<HashMap<_, _>>>()?;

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
        if let Err(problem) = header.check(line, &cells) {
            problems.push(problem);
            continue;
        }
        let id = &cells[id_place];
        let Some(&index) = questions.get(id) else {
            let message =
                format!("{id:?} is not in {}; is this the right split?", split.path().display());
            problems.push(fault(message).in_field(id_column));
            continue;
        };
        let (record, mut groups) = (&split.records()[index], Vec::new());
        for place in scored(record.choice_counts()) {
            groups.resize(place.0 + 1, Vec::new());
            let (cell, name) = (&cells[columns[&place]], &header.cells[columns[&place]]);
            match cell.replacen(',', ".", 1).parse::<f64>() {
                Ok(number) if number.is_finite() => groups[place.0].push(number),
                _ => problems.push(
                    fault(format!("{cell:?} is not a finite number such as 0.25")).in_field(name),
                ),
            }
        }
        if rows[index].replace(Probabilities::new(&record.annot_id, groups)).is_some() {
            problems.push(fault(format!("{id:?} has a row already; keep one")).in_field(id_column));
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
