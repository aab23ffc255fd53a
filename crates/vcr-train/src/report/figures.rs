//! What each chart of a table shows.

use std::collections::BTreeSet;

use super::chart::{Axis, Chart, Point, Series};
use super::question_types::QuestionType;
use super::statistics::Spread;
use super::{Comparison, Trials};
use crate::evaluation::mean;
use crate::settings::Align;

const BINS: usize = 10;

pub fn charts(comparison: &Comparison, types: &[QuestionType]) -> Vec<Chart> {
    let series = |points: &dyn Fn(&Trials) -> Vec<Point>| {
        comparison
            .rows
            .iter()
            .map(|(name, trials)| Series { name: name.clone(), points: points(trials) })
            .collect()
    };
    let bins = (0..BINS)
        .map(|bin| format!("<{:.1}", (bin + 1) as f64 / BINS as f64).replace("<1.0", "≤1"));
    let by_type = |trials: &Trials| {
        let accuracies = types.iter().filter_map(|kind| kind.accuracy(trials, 2));
        accuracies.enumerate().map(|(place, share)| Point::new(place as f64, share)).collect()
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
        Some(Chart {
            title: "Attention similarity",
            caption: "The product of the correct answer's and the correct rationale's maps.",
            x: ("agreement", Axis::Bars(bins.collect())),
            y: "questions, %",
            series: series(&histogram),
        }),
        Some(Chart {
            title: "Question types",
            caption: "Accuracy by the question's first question word.",
            x: ("", Axis::Bars(types.iter().map(|kind| kind.name.clone()).collect())),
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
    let after = |epoch| mean(trials.runs.iter().filter_map(|run| run.history.get(epoch).copied()));
    let epochs: BTreeSet<_> = trials.runs.iter().flat_map(|run| run.history.keys()).collect();
    epochs.into_iter().filter_map(|epoch| Some(Point::new(*epoch as f64, after(epoch)?))).collect()
}

fn histogram(trials: &Trials) -> Vec<Point> {
    let bins = || {
        trials
            .runs
            .iter()
            .flat_map(|run| &run.agreements)
            .map(|value| ((value * BINS as f64) as usize).min(BINS - 1))
    };
    let share = |bin| mean(bins().map(|found| f64::from(found == bin)));
    (0..BINS).filter_map(|bin| Some(Point::new(bin as f64, share(bin)?))).collect()
}

/// A line through each set of variants that differ in λ alone. No alignment counts as λ = 0.
fn sweep(comparison: &Comparison) -> Option<Chart> {
    let all = || comparison.rows.iter().map(|row| &*row.1);
    let apart_from_lambda = |trials: &Trials, aligned: &Trials| {
        let mut settings = trials.settings.clone();
        if settings.align.similarity == Align::None {
            settings.align = aligned.settings.align.clone();
        }
        settings.align.lambda = aligned.settings.align.lambda;
        settings == aligned.settings
    };
    let aligned: Vec<_> =
        all().filter(|trials| trials.settings.align.similarity != Align::None).collect();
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
                &trials.settings.align,
                Spread::of(trials.runs.iter().map(|run| run.scores.headline()))?,
            );
            let lambda = if align.similarity == Align::None { 0.0 } else { align.lambda };
            Some(Point { spread: spread.sd, ..Point::new(lambda, spread.mean) })
        };
        let mut points: Vec<_> =
            all().filter(|other| apart_from_lambda(other, first)).filter_map(point).collect();
        points.sort_by(|a, b| a.x.total_cmp(&b.x));
        series.push(Series {
            name: format!("{:?}, {}", first.settings.align.similarity, first.settings.preset),
            points,
        });
    }
    (!series.is_empty()).then_some(Chart {
        title: "Lambda sweep",
        caption: "Accuracy by the weight λ of alignment. Whiskers are one standard deviation over seeds.",
        x: ("λ", Axis::Real),
        y: accuracy_axis(comparison),
        series,
    })
}
