//! Leaderboard files from other tools.

use vcr_data::leaderboard::{self, Probabilities};
use vcr_data::{Result, Split};

use crate::support::{Dataset, assert_refused};

/// A dataset's rows, and the text that they are written as.
pub struct Submission {
    dataset: Dataset,
    split: Split,
    pub rows: Vec<Probabilities>,
    pub text: String,
}

impl Submission {
    pub fn new(dataset: Dataset) -> Self {
        let split = dataset.read().unwrap();
        let rows: Vec<_> = (split.records().iter())
            .map(|record| {
                let value = |group: usize, choice: usize| {
                    (20 * record.line + 4 * group + choice) as f64 / 256.0
                };
                let groups =
                    (0..5).map(|group| (0..4).map(|choice| value(group, choice)).collect());
                Probabilities::new(&record.annot_id, groups.collect())
            })
            .collect();
        leaderboard::write(&dataset.path("val.csv"), &split, &rows).unwrap();
        let text = std::fs::read_to_string(dataset.path("val.csv")).unwrap();
        Self { dataset, split, rows, text }
    }

    pub fn read(&self, bytes: impl AsRef<[u8]>) -> Result<Vec<Probabilities>> {
        self.dataset.write("val.csv", bytes);
        leaderboard::read(&self.dataset.path("val.csv"), &self.split)
    }
}

#[test]
fn the_spelling_of_a_file_changes_nothing() {
    let submission = Submission::new(Dataset::new());
    let text = &submission.text;
    let each_line = |edit: fn(usize, &str) -> String| -> String {
        text.lines().enumerate().map(|(index, line)| edit(index, line) + "\n").collect()
    };
    let (header, rows) = text.split_once('\n').unwrap();
    for respelt in [
        format!("\u{feff}{}", text.replace('\n', "\r\n\r\n")),
        format!("\n,,\n{}", text.trim_end()),
        text.replace('\n', "\r"),
        text.replace(',', " , "),
        text.replace("0.5,", "5E-01,"),
        text.replace(',', ";").replace('.', ","),
        text.replace(',', "\t"),
        each_line(|_, line| format!("\"{}\"", line.replace(',', "\",\"").replace('.', ","))),
        format!("sep=,\r\n{text}"),
        format!("Results, second try;;\n\n{}", text.replace(',', ";")),
        rows.lines().rev().fold(header.to_uppercase(), |text, row| text + "\n" + row),
        each_line(|_, line| Vec::from_iter(line.rsplit(',')).join(",")),
        each_line(|_, line| format!("\"{}\",\"备注\n\"", line.replace(',', "\",\""))),
        // The index of a pandas frame.
        each_line(|index, line| match index {
            0 => format!(",{line}"),
            _ => format!("{},{line}", index - 1),
        }),
    ] {
        assert_ne!(&respelt, text);
        assert_eq!(submission.read(&respelt).unwrap(), submission.rows, "{respelt}");
    }
}

#[test]
fn any_id_reads_back() {
    let dataset = Dataset::new();
    dataset.edit_records(|records| {
        for (record, id) in records.iter_mut().zip(["=1+1", "问题 1", "a,\"b\"", "a\nb", " c "]) {
            record["annot_id"] = id.into();
        }
    });
    let submission = Submission::new(dataset);
    assert_eq!(submission.read(&submission.text).unwrap(), submission.rows);
}

#[test]
fn a_problem_names_its_true_line() {
    let submission = Submission::new(Dataset::new());
    let text = submission.text.replace("val-2", "val-9");
    for (ending, line) in [("\n", "line 4,"), ("\r\n", "line 4,"), ("\r\n\r\n", "line 7,")] {
        assert_refused(submission.read(text.replace('\n', ending)), &[line, "val-9"]);
    }
}

#[test]
fn a_wrong_spelling_is_refused_with_its_cause() {
    let submission = Submission::new(Dataset::new());
    let text = &submission.text;
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, cause) in [
        (utf16, "UTF-8"),
        (text.replace(',', " ").into(), "column is missing"),
        (text.replace("0.5,", "0,5,").into(), "22 cells"),
        (text.replace("0.5,", ",").into(), "not a finite number"),
        (text.replace("answer_1", "answer_0").into(), "more than once"),
        (Vec::new(), "is empty"),
    ] {
        assert_refused(submission.read(bytes), &["val.csv", cause]);
    }
}

#[test]
fn a_long_row_or_an_open_quote_is_refused_where_it_begins() {
    let submission = Submission::new(Dataset::new());
    for tail in ["0".repeat(2 << 20), format!("\"{}", "more text\n".repeat(200_000))] {
        let text = format!("{}{tail}", submission.text);
        assert_refused(submission.read(text), &["line 8:", "longer than"]);
    }
}
