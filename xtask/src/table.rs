//! Results, for people.

use comfy_table::{CellAlignment, Table};

/// Each row has two labels, and then its numbers.
pub fn render(
    header: impl IntoIterator<Item = impl ToString>,
    rows: impl IntoIterator<Item = ([String; 2], Vec<Option<f64>>)>,
) -> String {
    let mut table = Table::new();
    table.load_preset(comfy_table::presets::NOTHING);
    table.set_header(header.into_iter().map(|title| title.to_string()));
    for (labels, numbers) in rows {
        let numbers = numbers.into_iter().map(|number| number.map_or("–".into(), three_digits));
        table.add_row(labels.into_iter().chain(numbers));
    }
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}

pub fn three_digits(number: f64) -> String {
    if number.fract() == 0.0 {
        return number.to_string();
    }
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| number < bound).count();
    format!("{number:.decimals$}")
}
