//! What each chart of a table shows.

use std::collections::BTreeSet;

use super::chart::{Axis, Chart, Point, Series};
use super::{Comparison, Trials};
use crate::Settings;
use crate::scores::mean;
use crate::settings::Align;
use crate::statistics::Spread;

const BINS: usize = 10;

pub fn charts(comparison: &Comparison, types: &[(String, usize)]) -> Vec<Chart> {
    let series = |points: &dyn Fn(&Trials) -> Vec<Point>| {
        comparison
            .rows
            .iter()
            .map(|(name, trials)| Series { name: name.clone(), points: points(trials) })
            .collect()
    };
    let bins = (0..BINS).map(|bin| format!("{}", 100 * (bin + 1) / BINS));
    let by_type = |trials: &Trials| {
        let point = |(place, (kind, _)): (usize, &(String, usize))| {
            Some(Point::new(place as f64, trials.accuracy_on(kind, comparison.accuracies() - 1)?))
        };
        types.iter().enumerate().filter_map(point).collect()
    };
    let agreement = |title, caption, which| Chart {
        title,
        caption,
        x: (
            "agreement, up to so many %",
            Axis::Bars(bins.clone().map(|name| (name, None)).collect()),
        ),
        y: "questions, %",
        series: series(&|trials| histogram(trials, which)),
    };
    let charts = [
        Some(Chart {
            title: "Convergence",
            caption: "Accuracy on val after each epoch, as the mean of the seeds that got that far.",
            x: ("epoch", Axis::Whole),
            y: accuracy_axis(comparison),
            series: series(&convergence),
        }),
        sweep(comparison),
        Some(agreement(
            "Agreement of the correct choices",
            "The product of the correct answer's and the correct rationale's maps.",
            0,
        )),
        Some(agreement(
            "Agreement with wrong choices",
            "The same between a correct choice and the other task's wrong ones.",
            1,
        )),
        Some(Chart {
            title: "Question types",
            caption: "Accuracy by the question's first question word. Above each type is its number of questions.",
            x: (
                "",
                Axis::Bars(
                    types.iter().map(|(name, count)| (name.clone(), Some(*count))).collect(),
                ),
            ),
            y: accuracy_axis(comparison),
            series: series(&by_type),
        }),
    ];
    charts
        .into_iter()
        .flatten()
        .filter(|chart| chart.series.iter().any(|series| !series.points.is_empty()))
        .collect()
}

fn accuracy_axis(comparison: &Comparison) -> &'static str {
    if comparison.accuracies() == 1 { "Q→A, %" } else { "Q→AR, %" }
}

fn convergence(trials: &Trials) -> Vec<Point> {
    let lines = || trials.runs.iter().flat_map(|run| &run.history);
    let after = |epoch| mean(lines().filter(|line| line.0 == epoch).map(|line| line.1));
    let epochs: BTreeSet<_> = lines().map(|line| line.0).collect();
    epochs.into_iter().filter_map(|epoch| Some(Point::new(epoch as f64, after(epoch)?))).collect()
}

fn histogram(trials: &Trials, which: usize) -> Vec<Point> {
    let bins = || {
        trials
            .runs
            .iter()
            .flat_map(|run| &run.agreements)
            .map(|values| ((values[which] * BINS as f64) as usize).min(BINS - 1))
    };
    let share = |bin| mean(bins().map(|found| f64::from(found == bin)));
    (0..BINS).filter_map(|bin| Some(Point::new(bin as f64, share(bin)?))).collect()
}

/// A line through each set of variants that differ in λ alone. No alignment counts as λ = 0.
fn sweep(comparison: &Comparison) -> Option<Chart> {
    let all = || comparison.rows.iter().map(|row| &*row.1);
    let apart_from_lambda = |trials: &Trials, aligned: &Trials| {
        let mut settings = trials.settings[0].clone();
        if settings.align.similarity == Align::None {
            settings.align = aligned.settings[0].align.clone();
        }
        settings.align.lambda = aligned.settings[0].align.lambda;
        settings == aligned.settings[0]
    };
    let aligned: Vec<_> =
        all().filter(|trials| trials.settings[0].align.similarity != Align::None).collect();
    let mut series = Vec::new();
    for (index, first) in aligned.iter().enumerate() {
        let peers = |others: &[&Trials]| {
            others.iter().filter(|other| apart_from_lambda(other, first)).count()
        };
        if peers(&aligned[..index]) > 0 || peers(&aligned) < 2 {
            continue;
        }
        let point = |trials: &Trials| {
            let (align, spread) = (
                &trials.settings[0].align,
                Spread::of(trials.runs.iter().map(|run| run.scores.headline()))?,
            );
            let lambda = if align.similarity == Align::None { 0.0 } else { align.lambda };
            Some(Point { spread: spread.sd, ..Point::new(lambda, spread.mean) })
        };
        let mut points: Vec<_> =
            all().filter(|other| apart_from_lambda(other, first)).filter_map(point).collect();
        points.sort_by(|a, b| a.x.total_cmp(&b.x));
        let Settings { align, preset, .. } = &first.settings[0];
        let mut name = format!("{:?}, {preset}", align.similarity);
        if series.iter().any(|other: &Series| other.name == name) {
            let row = comparison.rows.iter().find(|row| std::ptr::eq(&*row.1, *first))?;
            name += &format!(", as in {}", row.0);
        }
        series.push(Series { name, points });
    }
    (!series.is_empty()).then_some(Chart {
        title: "Lambda sweep",
        caption: "Accuracy by the weight λ of alignment. Whiskers are one standard deviation over seeds.",
        x: ("λ", Axis::Real),
        y: accuracy_axis(comparison),
        series,
    })
}
