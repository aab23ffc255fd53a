//! Tables for people: in the terminal, Markdown, LaTeX and HTML.

use maud::{Markup, html};

use super::Comparison;
use super::statistics::{Difference, Spread};
use super::summary::MEASURES;

/// Cells of plain text. The first row is the header, and the first column holds names.
pub struct Grid(pub Vec<Vec<String>>);

impl Grid {
    /// Each variant's mean ± standard deviation of some [`MEASURES`], and its difference from the
    /// baseline in others. Columns that no row fills are left out.
    pub fn new(comparison: &Comparison, measures: &[&str], differences: &[&str]) -> Self {
        let summaries: Vec<_> = comparison.summaries().collect();
        let mut columns = vec![
            (
                "variant".to_string(),
                summaries.iter().map(|row| Some(row.variant.to_string())).collect::<Vec<_>>(),
            ),
            ("seeds".into(), summaries.iter().map(|row| Some(row.seeds.to_string())).collect()),
        ];
        for (key, heading, _) in MEASURES {
            if measures.contains(&key) {
                let cells = summaries.iter().map(|row| Some(spread(key, row.scores.get(key)?)));
                columns.push((heading.into(), cells.collect()));
            }
            if differences.contains(&key) {
                let cells = summaries.iter().map(|row| Some(difference(row.differences.get(key)?)));
                columns.push((format!("Δ {heading} [95 %]"), cells.collect()));
            }
        }
        columns.retain(|(_, cells)| cells.iter().any(Option::is_some));
        let row = |row: usize| {
            columns.iter().map(|column| column.1[row].clone().unwrap_or("–".into())).collect()
        };
        let header = columns.iter().map(|column| column.0.clone()).collect();
        Self([header].into_iter().chain((0..summaries.len()).map(row)).collect())
    }

    /// The table of a paper.
    pub fn main(comparison: &Comparison) -> Self {
        Self::new(
            comparison,
            &["q_a", "qa_r", "q_ar", "agreement", "evidence"],
            &[MEASURES[comparison.accuracies() - 1].0],
        )
    }

    /// What that leaves out.
    pub fn details(comparison: &Comparison) -> Self {
        Self::new(comparison, &["agreement_wrong", "whole_image", "entropy"], &["q_a", "qa_r"])
    }

    pub fn terminal(&self) -> String {
        let mut table = comfy_table::Table::new();
        table.load_preset(comfy_table::presets::NOTHING).add_rows(&self.0);
        (table.column_iter_mut().skip(1))
            .for_each(|column| column.set_cell_alignment(comfy_table::CellAlignment::Right));
        table.trim_fmt()
    }

    pub fn markdown(&self) -> String {
        let line = |row: &Vec<String>| {
            format!("| {} | {} |\n", markdown_text(&row[0]), row[1..].join(" | "))
        };
        let rule = format!("|---|{}\n", "--:|".repeat(self.0[0].len() - 1));
        [line(&self.0[0]), rule].into_iter().chain(self.0[1..].iter().map(line)).collect()
    }

    /// Needs `booktabs`.
    pub fn latex(&self, caption: &str) -> String {
        let line = |row: &Vec<String>| {
            let cells: Vec<_> = row.iter().map(|cell| latex_text(cell)).collect();
            format!("{} \\\\\n", cells.join(" & "))
        };
        format!(
            "\\begin{{table*}}\n\\centering\\small\n\\caption{{{}}}\n\\begin{{tabular}}{{l{}}}\n\\toprule\n{}\\midrule\n{}\\bottomrule\n\\end{{tabular}}\n\\end{{table*}}\n",
            latex_text(caption),
            "r".repeat(self.0[0].len() - 1),
            line(&self.0[0]),
            self.0[1..].iter().map(line).collect::<String>()
        )
    }

    pub fn html(&self) -> Markup {
        html! {
            .scrolls { table {
                thead { tr { @for cell in &self.0[0] { th scope="col" { (cell) } } } }
                tbody { @for row in &self.0[1..] {
                    tr { th scope="row" { (row[0]) } @for cell in &row[1..] { td { (cell) } } }
                } }
            } }
        }
    }
}

fn spread(key: &str, Spread { mean, sd }: &Spread) -> String {
    let number = |value: f64| {
        if key == "entropy" { format!("{value:.2}") } else { format!("{:.1}", 100.0 * value) }
    };
    sd.map_or(number(*mean), |sd| format!("{} ± {}", number(*mean), number(sd)))
}

fn difference(Difference { mean, interval }: &Difference) -> String {
    let points = |share: f64| format!("{:+.1}", 100.0 * share).replace('-', "−");
    interval.map_or(points(*mean), |[low, high]| {
        format!("{} [{}, {}]", points(*mean), points(low), points(high))
    })
}

pub fn markdown_text(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '$' => format!("\\{c}"),
        '<' => "&lt;".into(),
        '&' => "&amp;".into(),
        c if c.is_control() => " ".into(),
        c => c.into(),
    };
    text.chars().map(escape).collect()
}

fn latex_text(text: &str) -> String {
    let escape = |c: char| match c {
        '&' | '%' | '$' | '#' | '_' | '{' | '}' => format!("\\{c}"),
        // After a row's `\\`, these would be read as its arguments.
        '[' | '*' => format!("{{{c}}}"),
        '\\' => "\\textbackslash{}".into(),
        '~' => "\\textasciitilde{}".into(),
        '^' => "\\textasciicircum{}".into(),
        '<' | '>' | '|' => format!("${c}$"),
        '−' => "$-$".into(),
        '±' => "$\\pm$".into(),
        '→' => "$\\to$".into(),
        'Δ' => "$\\Delta$".into(),
        'α' => "$\\alpha$".into(),
        'λ' => "$\\lambda$".into(),
        'τ' => "$\\tau$".into(),
        c if c.is_control() => " ".into(),
        c => c.into(),
    };
    text.chars().map(escape).collect()
}
