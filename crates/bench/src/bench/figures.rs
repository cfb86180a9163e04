//! Works out from a tenant's reports what it got. No I/O.

use super::results::{Got, Latency};
use crate::progress::Progress;
use std::collections::BTreeMap;
use std::ops::Range;

const SECOND: u64 = 1_000_000_000;
const STEP: u64 = SECOND / 10;
/// The plots show means over this long.
pub const PLOT_WINDOW: u64 = 4 * STEP;

/// A woken tenant's lag is watched for this long. Later, a lag would only measure how exact the share is.
const WAKING_MILLIS: u64 = 250;

/// Work over time, as a curve for each process.
pub struct Curves(Vec<Vec<(u64, f64)>>);

fn value_at(curve: &[(u64, f64)], at: u64) -> f64 {
    let next = curve.partition_point(|(time, _)| *time <= at);
    match (next.checked_sub(1).map(|last| curve[last]), curve.get(next)) {
        (Some((from, before)), Some(&(until, after))) => {
            before + (after - before) * (at - from) as f64 / (until - from) as f64
        }
        (Some((_, work)), None) | (None, Some(&(_, work))) => work,
        (None, None) => 0.0,
    }
}

impl Curves {
    pub fn new(reports: &[Progress]) -> Self {
        let mut curves = BTreeMap::<u32, Vec<_>>::new();
        for report in reports {
            curves.entry(report.source).or_default().push((report.at, report.work as f64));
        }
        Self(curves.into_values().collect())
    }

    /// Work per second between the first and the last report within `span`. A silence at either
    /// end that is longer than its reports explain counts as a stall.
    pub fn rate(&self, span: &Range<u64>) -> f64 {
        let of_curve = |curve: &Vec<(u64, f64)>| {
            let within: Vec<_> = curve.iter().filter(|(at, _)| span.contains(at)).collect();
            let &&(first_at, first_work) = within.first()?;
            let &&(last_at, last_work) = within.last()?;
            let longest_gap = within.windows(2).map(|pair| pair[1].0 - pair[0].0).max()?;
            let from = if first_at - span.start > 2 * longest_gap { span.start } else { first_at };
            let until = if span.end - last_at > 2 * longest_gap { span.end } else { last_at };
            Some((last_work - first_work) * SECOND as f64 / (until - from) as f64)
        };
        self.0.iter().filter_map(of_curve).fold(0.0, |sum, rate| sum + rate)
    }

    fn between(&self, from: u64, until: u64) -> f64 {
        self.0.iter().map(|curve| value_at(curve, until) - value_at(curve, from)).sum()
    }

    /// The end of each window that reports cover, with the work per second in it.
    fn windows(&self, span: &Range<u64>, length: u64) -> impl Iterator<Item = (u64, f64)> {
        let reported = self.0.iter().filter_map(|curve| curve.last()).map(|(at, _)| *at).min().unwrap_or(0);
        let ends = (span.start + length..=span.end.min(reported)).step_by(STEP as usize);
        ends.map(move |end| (end, self.between(end - length, end) * SECOND as f64 / length as f64))
    }

    /// Returns the most milliseconds by which the work lags behind that of a tenant that has `rate` from `start` on.
    fn most_behind(&self, start: u64, rate: f64) -> f64 {
        let behind =
            |millis: u64| millis as f64 - self.between(start, start + millis * 1_000_000) / rate * 1e3;
        (0..=WAKING_MILLIS).map(behind).fold(0.0, f64::max)
    }
}

pub fn latency(reports: &[Progress], span: &Range<u64>) -> Option<Latency> {
    let within = reports.iter().filter(|report| span.contains(&report.at));
    let mut sorted_ms: Vec<f64> =
        within.filter_map(|report| Some((report.latency? / 1000) as f64 / 1e3)).collect();
    sorted_ms.sort_by(f64::total_cmp);
    let percentile =
        |percent: usize| sorted_ms.get((sorted_ms.len() * percent).div_ceil(100).checked_sub(1)?).copied();
    Some(Latency { p50_ms: percentile(50)?, p99_ms: percentile(99)?, sorted_ms })
}

/// `whole` is the rate of the same work on the bare card. Where some tenant turns busy at `turn`,
/// the figures are for the time after that.
pub fn got(reports: &[Progress], span: &Range<u64>, turn: Option<u64>, whole: f64, due: Option<f64>) -> Got {
    let curves = Curves::new(reports);
    let percent = |rate: f64| (rate * 1e4 / whole).round() / 100.0;
    let after = turn.unwrap_or(span.start)..span.end;
    let each_second = || curves.windows(&after, SECOND).map(|(_, rate)| percent(rate));
    let seconds = |at: u64| (at - span.start - PLOT_WINDOW / 2) as f64 / SECOND as f64;
    let woke_at = reports.last().and_then(|report| report.rests_until).filter(|&at| at < span.end);
    Got {
        label: String::new(),
        due,
        got: percent(curves.rate(&after)),
        lowest_second: each_second().reduce(f64::min),
        highest_second: each_second().reduce(f64::max),
        got_before: turn.map(|turn| percent(curves.rate(&(span.start..turn)))),
        most_behind_ms: woke_at.zip(due).map(|(start, due)| curves.most_behind(start, whole * due / 100.0)),
        faults: reports.iter().map(|report| report.faults).max().unwrap_or(0),
        latency: latency(reports, span),
        over_time: curves
            .windows(span, PLOT_WINDOW)
            .map(|(end, rate)| [seconds(end), percent(rate)])
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A report every 10 ms for 4 s, of work that `done` gives for each millisecond.
    fn reports(source: u32, done: impl Fn(u64) -> u64) -> Vec<Progress> {
        let report = |millis: u64| Progress {
            at: millis * 1_000_000,
            source,
            work: done(millis),
            ..Default::default()
        };
        (0..=4000).step_by(10).map(report).collect()
    }

    const SPAN: Range<u64> = 0..4 * SECOND + 1;

    #[test]
    fn processes_add_up_and_a_stall_shows_in_its_second() {
        let all = [reports(1, |millis| millis), reports(2, |millis| millis.min(3000))].concat();
        let got = got(&all, &SPAN, None, 10_000.0, None);
        assert_eq!((got.got, got.lowest_second, got.highest_second), (17.5, Some(10.0), Some(20.0)));
    }

    #[test]
    fn a_program_that_falls_silent_has_stalled() {
        assert_eq!(got(&reports(1, |millis| millis)[..=100], &SPAN, None, 1000.0, None).got, 25.0);
    }

    #[test]
    fn a_late_start_is_measured_from_when_the_tenant_woke() {
        let mut all = reports(1, |millis| millis.saturating_sub(2030));
        all.iter_mut().for_each(|report| report.rests_until = Some(2 * SECOND));
        let got = got(&all, &SPAN, Some(2 * SECOND), 2000.0, Some(50.0));
        assert_eq!(
            (got.got_before, got.got, got.most_behind_ms.map(f64::round)),
            (Some(0.0), 49.25, Some(30.0))
        );
    }

    #[test]
    fn the_99th_percentile_leaves_out_one_in_a_hundred() {
        let request = |millis: u64| Progress { latency: Some(millis * 1_000_000), ..Default::default() };
        let Latency { p50_ms, p99_ms, .. } =
            latency(&(1..=200).map(request).collect::<Vec<_>>(), &SPAN).unwrap();
        assert_eq!((p50_ms, p99_ms), (100.0, 198.0));
    }
}
