//! The results, for people.

use super::Row;

pub fn render(rows: &[Row]) -> String {
    let peers: Vec<_> = rows[0].peers_ms.keys().collect();
    let mut header =
        ["loss", "lists × items", "fused ms", "composed ms", "fused MB", "composed MB"]
            .map(String::from)
            .to_vec();
    header.extend(peers.iter().map(|peer| format!("{peer} ms")));
    header.extend((!peers.is_empty()).then(|| "speedup".into()));

    let line = |row: &Row| {
        let mut numbers = vec![
            Some(row.fused_ms),
            row.composed_ms,
            Some(row.fused_peak_mb),
            row.composed_peak_mb,
        ];
        numbers.extend(peers.iter().map(|&peer| row.peers_ms.get(peer).copied()));
        numbers.extend((!peers.is_empty()).then_some(row.speedup));
        ([row.loss.into(), format!("{} × {}", row.lists, row.items)], numbers)
    };
    crate::table::render(header, rows.iter().map(line))
}
