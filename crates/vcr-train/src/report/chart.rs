//! Drawing a chart as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::report::font::font;

const WIDTH: u32 = 460;
const PLOT_HEIGHT: u32 = 290;
const LEGEND_LINE: i32 = 20;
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
    /// A group of bars for each name, at x = 0, 1, …
    Bars(Vec<String>),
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

impl Chart {
    pub fn svg(&self) -> Result<String> {
        let (mut svg, legend) = (String::new(), self.legend_places()?);
        let height = PLOT_HEIGHT + (legend.last().map_or(0, |place| place.1) + LEGEND_LINE) as u32;
        {
            let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
            page.fill(&WHITE)?;
            let (plot, strip) = page.split_vertically(PLOT_HEIGHT);
            self.draw(&plot)?;
            for ((series, (x, y)), colour) in
                self.series.iter().zip(legend).zip(COLOURS.iter().cycle())
            {
                strip.draw(&Rectangle::new([(x, y), (x + 11, y + 11)], colour.filled()))?;
                strip.draw_text(&series.name, &font(15).into(), (x + 16, y + 1))?;
            }
            page.present()?;
        }
        Ok(svg)
    }

    /// Below the plot, where the legend hides no data.
    fn legend_places(&self) -> Result<Vec<(i32, i32)>> {
        const LEFT: i32 = 56;
        let (mut places, mut x, mut y) = (Vec::new(), LEFT, 0);
        for series in &self.series {
            let width = 16 + font(15).box_size(&series.name)?.0 as i32;
            if x > LEFT && x + width > WIDTH as i32 {
                (x, y) = (LEFT, y + LEGEND_LINE);
            }
            places.push((x, y));
            x += width + 16;
        }
        Ok(places)
    }

    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let (mut xs, mut ys) =
            (padded(points().map(|point| point.x)), padded(points().flat_map(Point::reach)));
        let mut ticks = 8;
        match &self.x.1 {
            Axis::Bars(names) => {
                (xs, ys.start, ticks) = (-0.5..names.len() as f64 - 0.5, 0.0, names.len() + 1)
            }
            Axis::Whole => ticks = ticks.min(xs.end as usize + 1),
            Axis::Real => {}
        }
        let x_label = |&x: &f64| match &self.x.1 {
            Axis::Real => format!("{}", x as f32),
            _ if (x - x.round()).abs() > 1e-6 => String::new(),
            Axis::Whole => format!("{x:.0}"),
            Axis::Bars(names) => names.get(x.round() as usize).cloned().unwrap_or_default(),
        };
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

        let bar = 0.84 / self.series.len() as f64;
        for (index, (Series { points, .. }, colour)) in
            self.series.iter().zip(COLOURS.iter().cycle()).enumerate()
        {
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
