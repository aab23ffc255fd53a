//! The HTML page. Its policy forbids every request, and users' text is only ever escaped.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::Chart;
use super::question_types::QuestionType;
use super::tables::Grid;
use super::{Report, gallery};

const POLICY: &str =
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// `charts` holds each table's charts, with their SVG.
pub fn render(
    report: &Report,
    types: &[QuestionType],
    charts: &[Vec<(Chart, String)>],
) -> Result<Markup> {
    let Report { title, split, comparisons, .. } = report;
    // Escaped, no `<` in the data can end its element.
    let data = gallery::data(split, comparisons, gallery::BUDGET_BYTES)?
        .to_string()
        .replace('<', "\\u003c");
    Ok(html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { (title) }
                    p { (report.scope()) }
                    nav {
                        @for (index, table) in comparisons.iter().enumerate() { a href={ "#table-" (index) } { (table.title) } }
                        a href="#gallery" { "Gallery" }
                    }
                }
                main {
                    @for (index, (table, charts)) in comparisons.iter().zip(charts).enumerate() {
                        section id={ "table-" (index) } {
                            h2 { (table.title) }
                            (Grid::main(table).html())
                            @if index == 0 { p.note { (Report::LEGEND) } }
                            details {
                                summary { "More scores, and all by question type" }
                                (Grid::details(table).html())
                                (QuestionType::grid(types, table).html())
                            }
                            .charts { @for (chart, svg) in charts {
                                figure { (PreEscaped(svg)) figcaption { b { (chart.title) ". " } (chart.caption) } }
                            } }
                        }
                    }
                    section #gallery {
                        h2 { "What the models looked at" }
                        p.note {
                            "Each variant's first seed. Boxes are shaded by attention. The pictures show the correct "
                            "choice's map: point at another choice, or focus it, to see its own."
                        }
                        .controls { select #pairing aria-label="Variants to show" {} #filters {} }
                        p.note #count aria-live="polite" {}
                        #cards {}
                        button #more { "Show more" }
                    }
                }
                script #data type="application/json" { (PreEscaped(data)) }
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    })
}
