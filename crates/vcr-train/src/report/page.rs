//! The HTML page. Its policy forbids every request, and users' text is only ever escaped.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::Chart;
use super::tables::{Grid, markdown_text};
use super::{Comparison, Report, gallery, slug, summary};

const POLICY: &str =
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// `charts` holds each table's charts, with their files' SVG.
pub fn render(
    report: &Report,
    types: &[(String, usize)],
    charts: &[Vec<(Chart, String)>],
) -> Result<Markup> {
    let Report { title, comparisons, .. } = report;
    // Escaped, no `<` in the data can end its element.
    let data = gallery::data(report, gallery::BUDGET_BYTES)?.to_string().replace('<', "\\u003c");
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
                    p #verdict { (report.opening()) }
                    nav {
                        @if report.is_labelled() {
                            @for (index, table) in comparisons.iter().enumerate() { a href={ "#table-" (index) } { (table.title) } }
                            a href="#terms" { "Terms" }
                        }
                        a href="#gallery" { "Questions" }
                    }
                }
                main {
                    @for (index, (table, charts)) in comparisons.iter().zip(charts).enumerate() {
                        section id={ "table-" (index) } {
                            h2 { (table.title) }
                            @if index > 0 { p { (report.verdict(table)) (report.at_chance(table)) } }
                            (scores(report, table, types)?)
                            .charts { @for (chart, svg) in charts {
                                figure {
                                    (PreEscaped(chart.svg("")?))
                                    figcaption {
                                        (chart.caption) " "
                                        (download("SVG", chart.title, "svg", svg))
                                    }
                                }
                            } }
                        }
                    }
                    section #terms hidden[!report.is_labelled()] {
                        h2 { "Terms" }
                        dl { @for (term, meaning) in report.glossary() { dt { (term) } dd { (meaning) } } }
                    }
                    (gallery_frame(report))
                }
                script #data type="application/json" { (PreEscaped(data)) }
                script { (PreEscaped(include_str!("picture.js"))) (PreEscaped(include_str!("page.js"))) }
            }
        }
    })
}

fn scores(report: &Report, table: &Comparison, types: &[(String, usize)]) -> Result<Markup> {
    let (main, by_type) = (Grid::main(table), Grid::by_type(table, types));
    let (setup, one) = (Grid::setup(table)?, std::slice::from_ref(table));
    let (about, caption) = (&report.about(), report.caption(table));
    let named = |part: &str| format!("{} {part}", table.title);
    Ok(html! {
        (main.html())
        p.note {
            "↑ and ↓ mark a clear gain or loss, and † an interval from one seed. Save as "
            (download("CSV", &table.title, "csv", summary::results_csv(one, about)?)) ", "
            (download("CSV by seed", &named("seeds"), "csv", summary::runs_csv(one, about)?)) ", "
            (download("Markdown", &table.title, "md", format!("{}\n\n{}", markdown_text(&caption), main.markdown()))) " or "
            (download("LaTeX", &table.title, "tex", main.latex(&caption))) "."
        }
        .setup { (setup.html()) }
        p.note {
            "Each run is scored at the epoch that did best on val or, with train.holdout, on that part of train. Save as "
            (download("CSV", &named("settings"), "csv", setup.csv(about)?)) "."
        }
        details {
            summary { "More scores, and all by question type" }
            (Grid::details(table).html())
            (by_type.html())
            p.note { "Save as " (download("CSV", &named("types"), "csv", by_type.csv(about)?)) "." }
        }
    })
}

fn download(label: &str, name: &str, extension: &str, content: impl AsRef<[u8]>) -> Markup {
    let address =
        format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(content));
    html! { a download={ "report-" (slug(name)) "." (extension) } href=(address) { (label) } }
}

/// What the script fills.
fn gallery_frame(report: &Report) -> Markup {
    html! {
        section #gallery {
            h2 { "What the models looked at" }
            p.note {
                @if report.is_labelled() {
                    "Each variant's first seed. ✓ marks the correct choice. A model's pick is green if it is right, "
                    "and red if it is wrong. The pictures show the correct choice's map. "
                } @else { "A model's pick is in bold. The pictures show the map of the choice that B picks. " }
                "The more a box is attended, the more orange it is. "
                @if report.split.names_evidence() { "The objects in question are dashed. " }
                "Point at another choice to see its map, and click it "
                "or press Enter to keep that. Click a picture to enlarge it."
            }
            .controls {
                label { "A " select #a autocomplete="off" {} }
                label { "B " select #b autocomplete="off" {} }
                select #type aria-label="Question type" autocomplete="off" {}
                input #search type="search" aria-label="Search" placeholder="Words, \"a phrase\" or an id" autocomplete="off";
            }
            #filters {}
            p.note #count aria-live="polite" {}
            #cards {}
            button #more { "Show more" }
            dialog #enlarged { form method="dialog" { button { "Close" } } div {} }
        }
    }
}
