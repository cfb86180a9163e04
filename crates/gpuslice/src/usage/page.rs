//! A report as one HTML page, which needs no other file and runs no script.

use super::period::{DAY, Period, date};
use super::{Report, columns};
use anyhow::Result;
use gpuslice_bench::bench::{PAGE_STYLE, css_colour, lines};
use gpuslice_daemon::history::report::Line;
use maud::{DOCTYPE, Markup, PreEscaped, html};

const WORDS: [(&str, &str); 5] = [
    ("Card-hour", "One whole card for one hour."),
    (
        "Occupied",
        "The part of a card that a job kept from others: the largest of its memory, its compute, and a twentieth.",
    ),
    ("Booked", "The compute or the memory that was set aside for jobs."),
    ("Used", "The time for which their kernels ran, or the memory that they held."),
    ("Waited", "The time in the queue, of the jobs that started."),
];

type Measure = (&'static str, fn(&Line) -> f64);

/// Plots the measures for each day. A day without use counts as zero.
fn by_day(days: &[Line], period: Period, unit: &str, measures: &[Measure]) -> Result<Markup> {
    // The plot of a very long period starts at its first day of use.
    let first_use = days.first().and_then(|line| line.started).unwrap_or(0).max(period.since);
    let start = if period.hours() <= 24.0 * 400.0 { period.since } else { first_use };
    let first = start / DAY;
    let points = |(_, measure): &Measure| {
        let of = |day: i64| days.iter().find(|line| line.started == Some(day * DAY)).map_or(0.0, measure);
        Vec::from_iter((first..=(period.until - 1) / DAY).map(|day| ((day - first + 1) as f64, of(day))))
    };
    let series = Vec::from_iter(measures.iter().map(points));
    let top = series.iter().flatten().map(|(_, value)| *value).fold(0.1, f64::max) * 1.15;
    let last = series[0].len() as f64;
    let label = |day: &f64| match day.fract() == 0.0 && (1.0..=last).contains(day) {
        true => format!("{:.10}", date((first + *day as i64 - 1) * DAY)),
        false => String::new(),
    };
    let svg = lines([("", 0.0..last + 1.0), (unit, 0.0..top)], &label, &series)?;
    Ok(html! {
        div.legend { @for (number, (name, _)) in measures.iter().enumerate() {
            span { b style=(css_colour(number)) { "━ " } (name) " " }
        } }
        figure { (PreEscaped(svg)) }
    })
}

/// Draws a bar for each of the lines that occupied most.
fn bars(lines: &[Line]) -> Markup {
    const MOST_BARS: usize = 20;
    let named = |line: &Line| {
        let (_, name) = columns::cells(line, columns::Form::Table).swap_remove(0);
        (name, line.card_hours_occupied.unwrap_or(0.0))
    };
    let mut bars = Vec::from_iter(lines.iter().map(named));
    bars.sort_by(|one, other| other.1.total_cmp(&one.1));
    let most = bars.first().map_or(0.0, |(_, hours)| *hours).max(f64::MIN_POSITIVE);
    html! { dl { @for (name, hours) in bars.iter().take(MOST_BARS) {
        dt { (name) }
        dd { meter value=(hours / most) style="width:70%" {} (format!(" {hours:.1}")) }
    } } }
}

pub fn page(report: &Report, days: &[Line]) -> Result<String> {
    let period = report.period.so_far();
    let total = &report.total;
    let title = format!("GPU use from {:.10} to {:.10}", date(period.since), date(period.until - 1));
    let occupied: fn(&Line) -> f64 = |line| line.card_hours_occupied.unwrap_or(0.0);
    let table = (!report.lines.is_empty()).then(|| columns::table(&report.lines, total));
    let page = html! { (DOCTYPE) html lang="en" {
        head {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { (title) }
            style { (PreEscaped(PAGE_STYLE)) }
        }
        body {
            h1 { (title) }
            @if let Some((header, rows)) = table {
                p {
                    (format!("Jobs occupied {:.1} card-hours", occupied(total)))
                    @if let Some(percent) = total.percent_of_capacity { (format!(", or {percent:.1}% of the machine")) }
                    (format!(". They computed for {:.1} card-hours, and waited for {:.1} hours.", total.card_hours_used, total.hours_waited))
                }
                div.wide { table {
                    tr { @for name in header { th { (name) } } }
                    @for row in rows { tr { @for cell in row { td { (cell) } } } }
                } }
                h2 { "Card-hours occupied" }
                (bars(&report.lines))
                h2 { "Each day" }
                (by_day(days, period, "card-hours", &[("occupied", occupied), ("used", |line| line.card_hours_used)])?)
                (by_day(days, period, "hours", &[("waited in the queue", |line| line.hours_waited)])?)
                h2 { "The words on this page" }
                dl { @for (word, meaning) in WORDS { dt { (word) } dd { (meaning) } } }
            } @else {
                p { "Nothing was booked in that time." }
            }
        }
    } };
    Ok(page.into_string())
}
