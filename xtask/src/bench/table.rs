//! The results, for people.

use comfy_table::{CellAlignment, Table};

use super::Row;

pub fn render(rows: &[Row]) -> String {
    let peers: Vec<_> = rows[0].peers_ms.keys().collect();
    let mut header =
        ["loss", "lists × items", "fused ms", "composed ms", "fused MB", "composed MB"]
            .map(String::from)
            .to_vec();
    header.extend(peers.iter().map(|peer| format!("{peer} ms")));
    header.extend((!peers.is_empty()).then(|| "speedup".into()));

    let mut table = Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header);
    for row in rows {
        let mut numbers = vec![
            Some(row.fused_ms),
            row.composed_ms,
            Some(row.fused_peak_mb),
            row.composed_peak_mb,
        ];
        numbers.extend(peers.iter().map(|&peer| row.peers_ms.get(peer).copied()));
        numbers.extend((!peers.is_empty()).then_some(row.speedup));
        let names = [row.loss.into(), format!("{} × {}", row.lists, row.items)];
        let numbers = numbers.into_iter().map(|number| number.map_or("–".into(), three_digits));
        table.add_row(names.into_iter().chain(numbers));
    }
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}

fn three_digits(number: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| number < bound).count();
    format!("{number:.decimals$}")
}
