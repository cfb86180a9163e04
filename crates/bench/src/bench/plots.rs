//! The page's plots, as SVG.

use super::results::{Latency, MemoryGot, Outcome, Run};
use anyhow::Result;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use std::ops::Range;

type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

/// Readers with any common colour blindness can tell these apart.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
const GRID: RGBColor = RGBColor(228, 228, 228);

fn colour(number: usize) -> RGBColor {
    COLOURS[number % COLOURS.len()]
}

pub fn css_colour(number: usize) -> String {
    let RGBColor(red, green, blue) = colour(number);
    format!("color:rgb({red},{green},{blue})")
}

fn number(value: &f64) -> String {
    format!("{}", (value * 100.0).round() / 100.0)
}

fn plot(
    size: (u32, u32),
    axes: [(&str, Range<f64>); 2],
    draw: impl FnOnce(&mut Chart) -> Result<()>,
) -> Result<String> {
    labelled_plot(size, axes, &number, draw)
}

fn labelled_plot(
    size: (u32, u32),
    axes: [(&str, Range<f64>); 2],
    label_across: &dyn Fn(&f64) -> String,
    draw: impl FnOnce(&mut Chart) -> Result<()>,
) -> Result<String> {
    let [(across, x), (up, y)] = axes;
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .x_label_area_size(38)
            .y_label_area_size(44.max(size.0 / 11))
            .build_cartesian_2d(x, y)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(across)
            .y_desc(up)
            .x_labels(7)
            .y_labels(7)
            .x_label_formatter(label_across)
            .y_label_formatter(&number);
        mesh.label_style(("sans-serif", 15)).bold_line_style(GRID).max_light_lines(0).draw()?;
        draw(&mut chart)?;
        area.present()?;
    }
    Ok(svg)
}

/// Plots each tenant's share, with a dashed line for its due. All runs of a trial have the same scale.
pub fn share_over_time(trial: &Outcome, run: &Run) -> Result<String> {
    let all = || trial.runs.iter().flat_map(|run| &run.tenants);
    let most =
        |axis: usize| all().flat_map(|tenant| &tenant.over_time).map(|point| point[axis]).fold(1.0, f64::max);
    let end = most(0).ceil();
    let top = all().filter_map(|tenant| tenant.due).fold(most(1), f64::max) * 1.15;
    plot((340, 220), [("seconds", 0.0..end), ("% of the card", 0.0..top)], |chart| {
        for (number, tenant) in run.tenants.iter().enumerate() {
            let points = tenant.over_time.iter().map(|&[seconds, share]| (seconds, share));
            chart.draw_series(LineSeries::new(points, colour(number).stroke_width(2)))?;
            if let Some(due) = tenant.due {
                chart.draw_series(DashedLineSeries::new(
                    [(0.0, due), (end, due)],
                    4,
                    4,
                    colour(number).into(),
                ))?;
            }
        }
        Ok(())
    })
}

/// Plots the memory of the greedy program and its neighbour, with a dashed line for their quota.
/// A line may leave the plot at the top.
pub fn memory_over_time(got: &MemoryGot) -> Result<String> {
    let end = 3.5;
    let quota = got.quota_mib as f64 / 1024.0;
    plot((340, 220), [("seconds", 0.0..end), ("GiB held", 0.0..2.0 * quota)], |chart| {
        chart.draw_series(DashedLineSeries::new([(0.0, quota), (end, quota)], 4, 4, BLACK.into()))?;
        for (number, points) in got.over_time.iter().enumerate() {
            let points = points.iter().map(|&[seconds, mib]| (seconds, mib / 1024.0));
            let points = points.take_while(|&(seconds, held)| seconds <= end && held <= 2.0 * quota);
            chart.draw_series(LineSeries::new(points, colour(number).stroke_width(2)))?;
        }
        Ok(())
    })
}

/// Plots a point for each tenant that is due a share.
pub fn asked_against_got(trials: &[Outcome], system: &str) -> Result<String> {
    let runs = trials.iter().flat_map(|trial| &trial.runs).filter(|run| run.system == system);
    let points =
        runs.flat_map(|run| &run.tenants).filter_map(|tenant| Some((tenant.due?, tenant.got.min(105.0))));
    plot((340, 320), [("asked, % of the card", 0.0..105.0), ("got", 0.0..105.0)], |chart| {
        chart.draw_series(DashedLineSeries::new([(0.0, 0.0), (105.0, 105.0)], 4, 4, BLACK.into()))?;
        chart.draw_series(points.map(|point| Circle::new(point, 4, colour(0).mix(0.55).filled())))?;
        Ok(())
    })
}

/// Plots, for each latency, the percentage of requests that took no longer.
pub fn latency(series: &[&Latency]) -> Result<String> {
    let end = series.iter().map(|latency| latency.p99_ms).fold(0.1, f64::max) * 1.2;
    plot((680, 240), [("latency, ms", 0.0..end), ("% of requests", 0.0..101.0)], |chart| {
        for (number, Latency { sorted_ms, .. }) in series.iter().enumerate() {
            let point =
                |(rank, millis): (usize, &f64)| (*millis, (rank + 1) as f64 * 100.0 / sorted_ms.len() as f64);
            let points = sorted_ms.iter().enumerate().map(point).filter(|(millis, _)| *millis <= end);
            chart.draw_series(LineSeries::new(points, colour(number).stroke_width(2)))?;
        }
        Ok(())
    })
}

/// Plots each series in its colour, with a dot at each point.
pub fn lines(
    axes: [(&str, Range<f64>); 2],
    label_across: &dyn Fn(&f64) -> String,
    series: &[Vec<(f64, f64)>],
) -> Result<String> {
    labelled_plot((680, 240), axes, label_across, |chart| {
        for (number, points) in series.iter().enumerate() {
            chart.draw_series(
                LineSeries::new(points.clone(), colour(number).filled().stroke_width(2)).point_size(2),
            )?;
        }
        Ok(())
    })
}
