//! Drawing a chart as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::drawing::font;

const WIDTH: u32 = 460;
const TITLE_HEIGHT: u32 = 24;
const PLOT_HEIGHT: u32 = 290;
const LEGEND_LINE: i32 = 20;
const LEGEND_LEFT: i32 = 12;
/// Between a legend's swatch and its name, and after the name.
const GAP: i32 = 16;
/// Grey for the baseline, and then Okabe and Ito's and Tol's colours, which the colour-blind tell apart.
const COLOURS: [RGBColor; 11] = [
    RGBColor(125, 133, 144),
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(51, 34, 136),
    RGBColor(153, 153, 51),
    RGBColor(136, 34, 85),
    RGBColor(0, 0, 0),
];

pub struct Chart {
    pub title: &'static str,
    pub caption: &'static str,
    pub x: (&'static str, Axis),
    pub y: &'static str,
    pub series: Vec<Series>,
}

pub enum Axis {
    /// Lines over whole numbers.
    Whole,
    /// Lines over any numbers.
    Real,
    /// A group of bars for each name, at x = 0, 1, …, with any count above it.
    Bars(Vec<(String, Option<usize>)>),
}

pub struct Series {
    pub name: String,
    pub points: Vec<Point>,
}

/// Its height and spread are shares, and are drawn as percentages.
pub struct Point {
    pub x: f64,
    pub y: f64,
    pub spread: Option<f64>,
}

impl Point {
    pub fn new(x: f64, y: f64) -> Self {
        Self { x, y, spread: None }
    }

    fn reach(&self) -> [f64; 2] {
        [-1.0, 1.0].map(|sign| (self.y + sign * self.spread.unwrap_or(0.0)).clamp(0.0, 1.0))
    }
}

/// Beyond the fixed ones, hues go round by the golden angle, which never repeats one.
fn colour(series: usize) -> RGBAColor {
    let further = || {
        HSLColor((series as f64 * 0.381_966).fract(), 0.7, [0.3, 0.5, 0.7][series % 3]).to_rgba()
    };
    COLOURS.get(series).map_or_else(further, Color::to_rgba)
}

/// A series' name, in lines that fit the chart.
struct LegendEntry {
    x: i32,
    y: i32,
    lines: Vec<String>,
}

fn width_of(text: &str) -> Result<i32> {
    Ok(font(15).box_size(text)?.0 as i32)
}

/// Run names are often paths without spaces, so a line may end within a word.
fn wrap(name: &str) -> Result<Vec<String>> {
    let (mut lines, mut line) = (Vec::new(), String::new());
    for letter in name.chars() {
        if width_of(&format!("{line}{letter}"))? > WIDTH as i32 - LEGEND_LEFT - 2 * GAP {
            let rest = line.rfind(' ').map_or(String::new(), |space| line.split_off(space + 1));
            lines.push(std::mem::replace(&mut line, rest));
        }
        line.push(letter);
    }
    lines.push(line);
    Ok(lines)
}

impl Chart {
    /// `about` stands below it, for a file that is read without the page.
    pub fn svg(&self, about: &str) -> Result<String> {
        let (mut svg, legend) = (String::new(), self.legend()?);
        let below =
            legend.last().map_or(0, |entry| entry.y + LEGEND_LINE * entry.lines.len() as i32);
        let about = if about.is_empty() { Vec::new() } else { wrap(about)? };
        let height = TITLE_HEIGHT + PLOT_HEIGHT + (below + LEGEND_LINE * about.len() as i32) as u32;
        {
            let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
            page.fill(&WHITE)?;
            page.draw_text(self.title, &font(17).into(), (LEGEND_LEFT, 4))?;
            let (plot, strip) = page.split_vertically(TITLE_HEIGHT).1.split_vertically(PLOT_HEIGHT);
            for (row, line) in (0..).zip(about) {
                strip.draw_text(
                    &line,
                    &font(13).into(),
                    (LEGEND_LEFT, below + 4 + row * LEGEND_LINE),
                )?;
            }
            self.draw(&plot)?;
            for (series, LegendEntry { x, y, lines }) in legend.into_iter().enumerate() {
                strip.draw(&Rectangle::new([(x, y), (x + 11, y + 11)], colour(series).filled()))?;
                for (row, line) in (0..).zip(lines) {
                    strip.draw_text(
                        &line,
                        &font(15).into(),
                        (x + GAP, y + 1 + row * LEGEND_LINE),
                    )?;
                }
            }
            page.present()?;
        }
        Ok(svg)
    }

    /// Below the plot, where the legend hides no data.
    fn legend(&self) -> Result<Vec<LegendEntry>> {
        let (mut entries, mut x, mut y) = (Vec::<LegendEntry>::new(), LEGEND_LEFT, 0);
        for series in &self.series {
            let (width, lines) = (2 * GAP + width_of(&series.name)?, wrap(&series.name)?);
            if let Some(last) = entries.last().filter(|_| x + width > WIDTH as i32) {
                (x, y) = (LEGEND_LEFT, y + LEGEND_LINE * last.lines.len() as i32);
            }
            entries.push(LegendEntry { x, y, lines });
            x += width;
        }
        Ok(entries)
    }

    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let (mut xs, mut ys) =
            (padded(points().map(|point| point.x)), padded(points().flat_map(Point::reach)));
        let mut ticks = 8;
        match &self.x.1 {
            Axis::Bars(names) => {
                (xs, ys.start, ticks) = (-0.5..names.len() as f64 - 0.5, 0.0, names.len() + 1);
                // Room for the counts.
                ys.end *= 1.06;
            }
            Axis::Whole => ticks = ticks.min(xs.end as usize + 1),
            Axis::Real => {}
        }
        let x_label = |&x: &f64| match &self.x.1 {
            Axis::Real => format!("{}", x as f32),
            _ if (x - x.round()).abs() > 1e-6 => String::new(),
            Axis::Whole => format!("{x:.0}"),
            Axis::Bars(names) => {
                names.get(x.round() as usize).map(|name| name.0.clone()).unwrap_or_default()
            }
        };
        let top = ys.end;
        let mut chart = ChartBuilder::on(area)
            .margin(10)
            .x_label_area_size(40)
            .y_label_area_size(48)
            .build_cartesian_2d(xs, ys)?;
        (chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(230, 233, 237)))
        .axis_style(COLOURS[0])
        .label_style(font(14))
        .axis_desc_style(font(15))
        .x_desc(self.x.0)
        .y_desc(self.y)
        .x_labels(ticks)
        .y_labels(7)
        .x_label_formatter(&x_label)
        .y_label_formatter(&|y| format!("{}", (1e4 * y).round() / 100.0 + 0.0))
        .draw()?;

        if let Axis::Bars(names) = &self.x.1 {
            let style = TextStyle::from(font(13)).pos(Pos::new(HPos::Center, VPos::Top));
            let counts = names.iter().enumerate().filter_map(|(x, name)| Some((x, name.1?)));
            chart.draw_series(
                counts.map(|(x, count)| Text::new(count.to_string(), (x as f64, top), &style)),
            )?;
        }
        let bar = 0.84 / self.series.len() as f64;
        for (index, Series { points, .. }) in self.series.iter().enumerate() {
            let colour = colour(index);
            if let Axis::Bars(_) = self.x.1 {
                let left = |point: &Point| point.x - 0.42 + index as f64 * bar;
                chart.draw_series(points.iter().map(|p| {
                    Rectangle::new([(left(p), 0.0), (left(p) + bar, p.y)], colour.filled())
                }))?;
                continue;
            }
            chart.draw_series(LineSeries::new(
                points.iter().map(|p| (p.x, p.y)),
                colour.stroke_width(2),
            ))?;
            chart
                .draw_series(points.iter().map(|p| Circle::new((p.x, p.y), 3, colour.filled())))?;
            let whiskers = points.iter().filter(|point| point.spread.is_some());
            chart.draw_series(
                whiskers.map(|p| PathElement::new(p.reach().map(|y| (p.x, y)), colour)),
            )?;
        }
        Ok(())
    }
}

fn padded(values: impl Iterator<Item = f64>) -> std::ops::Range<f64> {
    let (low, high) =
        values.fold((f64::MAX, f64::MIN), |(low, high), value| (value.min(low), value.max(high)));
    let margin = if high > low { 0.04 * (high - low) } else { 0.01 };
    low - margin..high + margin
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_legend_of_many_long_names_fits_and_has_a_colour_for_each() {
        let name = |index: usize| format!("{}{index}", "a/long/path/".repeat(index % 9));
        let series = (0..30).map(|index| Series { name: name(index), points: Vec::new() });
        let chart =
            Chart { title: "", caption: "", x: ("", Axis::Real), y: "", series: series.collect() };
        let mut last = (-1, 0);
        for (index, LegendEntry { x, y, lines }) in chart.legend().unwrap().into_iter().enumerate()
        {
            let right = x + GAP + lines.iter().map(|line| width_of(line).unwrap()).max().unwrap();
            assert!(lines.concat() == name(index) && right <= WIDTH as i32 && (y, x) > last);
            last = (y + LEGEND_LINE * (lines.len() as i32 - 1), right);
        }
        assert_eq!(HashSet::<_>::from_iter((0..30).map(|series| colour(series).rgb())).len(), 30);
    }
}
