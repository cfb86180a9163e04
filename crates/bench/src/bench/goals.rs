//! Targets, and whether a run meets them. No I/O.

use super::results::{Got, Latency, MemoryGot, Run};

/// Shares are in points of the bare card.
#[derive(Debug, Clone, Copy)]
pub enum Goal {
    Within(f64),
    FirstWithin(f64),
    NoneAbove(f64),
    EverySecond(f64),
    Sum(f64),
    /// The work that all do, in percent of what they do under the driver's own time-slicing.
    OfDriver(f64),
    FirstOfDriver(f64),
    NoFaults,
    /// The busy tenants divide the whole card by their shares while another is idle.
    Lent(f64),
    BackWithin(f64),
    /// The mean of the servers' median times, against the same under the driver's own time-slicing.
    MedianOfDriver(f64),
    P99Added(f64),
    P99Ratio(f64),
    /// The percentage of what the first tenant leaves that the others use.
    Fill(f64),
    WithinQuota,
    NeighbourSurvives,
    LaunchNanos(f64),
    LaunchPercent(f64),
    AllWake,
    WakeAdded(f64),
    /// The share that is due, and the points by which it may be missed.
    NeighbourKeeps(f64, f64),
}

/// The measurements that a run is compared with.
#[derive(Default)]
pub struct Baseline<'a> {
    /// The same tenants with no sharing system.
    pub driver: Option<&'a Run>,
    pub latency_alone: Option<&'a Latency>,
    /// Each tenant's work is measured by a load that leaves the bare card no time, so the shares add up.
    pub fill_the_card: bool,
}

/// Two measurements of the same speed can differ by this much.
const MOST_OF_A_CARD: f64 = 102.0;

/// Returns the percentage that a run got, if it is more than a whole card. The speed on the bare card was then
/// measured too low.
fn impossible(run: &Run, fill_the_card: bool) -> Option<f64> {
    let most = run.tenants.iter().map(|tenant| tenant.got).fold(0.0, f64::max);
    let percent = if fill_the_card { sum(&run.tenants) } else { most };
    (percent > MOST_OF_A_CARD).then_some(percent)
}

fn list(values: &[f64]) -> String {
    let least = values.iter().copied().reduce(f64::min).unwrap_or(0.0);
    let most = values.iter().copied().reduce(f64::max).unwrap_or(0.0);
    match values.len() {
        ..=4 => values.iter().map(|value| format!("{value:.1}")).collect::<Vec<_>>().join(", "),
        _ => format!("{least:.1} to {most:.1}"),
    }
}

fn sum(tenants: &[Got]) -> f64 {
    tenants.iter().map(|tenant| tenant.got).sum()
}

/// Returns the shares as text, and whether `accepts` holds for each one's distance from its due.
fn each(tenants: &[Got], accepts: impl Fn(f64) -> bool) -> (String, bool) {
    let got: Vec<f64> = tenants.iter().map(|tenant| tenant.got).collect();
    let is_met = tenants.iter().all(|tenant| tenant.due.is_none_or(|due| accepts(tenant.got - due)));
    (list(&got), is_met)
}

fn of_driver(tenants: &[Got], under_driver: &[Got], least: f64) -> Option<(String, bool)> {
    let percent = Some(sum(tenants) * 100.0 / sum(under_driver)).filter(|percent| percent.is_finite())?;
    Some((format!("{percent:.1}%"), percent >= least))
}

fn mean_median(servers: &[Got]) -> Option<f64> {
    let medians = servers.iter().map(|server| Some(server.latency.as_ref()?.p50_ms));
    Some(medians.sum::<Option<f64>>()? / servers.len() as f64)
}

fn lent(tenants: &[Got], points: f64) -> Option<(String, bool)> {
    // Only the tenant that was idle at first has `most_behind_ms`, and it was due nothing then.
    let weight = |tenant: &Got| tenant.due.filter(|_| tenant.most_behind_ms.is_none()).unwrap_or(0.0);
    let whole: f64 = tenants.iter().map(weight).sum();
    let got: Vec<f64> = tenants.iter().map(|tenant| tenant.got_before).collect::<Option<_>>()?;
    let is_near = |(tenant, got): (&Got, &f64)| (got - weight(tenant) * 100.0 / whole).abs() <= points;
    Some((list(&got), tenants.iter().zip(&got).all(is_near)))
}

impl Goal {
    pub fn target(self) -> String {
        match self {
            Self::Within(points) => format!("each share within {points}"),
            Self::FirstWithin(points) => format!("the first tenant within {points}"),
            Self::NoneAbove(points) => format!("none more than {points} above its share"),
            Self::EverySecond(points) => format!("every 1 s window within {points}"),
            Self::Sum(least) => format!("{least} or more in all"),
            Self::OfDriver(least) => format!("{least}% of the work done under the driver's time-slicing"),
            Self::FirstOfDriver(least) => {
                format!("the first tenant at {least}% of its speed under the driver's time-slicing")
            }
            Self::NoFaults => "no wrong results".into(),
            Self::Lent(points) => format!("all lent while one is idle, within {points}"),
            Self::BackWithin(millis) => format!("its share back within {millis} ms"),
            Self::MedianOfDriver(ratio) => {
                format!("a request's median time within {ratio}x of the bare card's")
            }
            Self::P99Added(millis) => format!("p99 at most {millis} ms above alone"),
            Self::P99Ratio(ratio) => format!("p99 within {ratio}x of alone"),
            Self::Fill(percent) => format!("the others fill {percent}% of the time left"),
            Self::WithinQuota => "no more than the quota".into(),
            Self::NeighbourSurvives => "the neighbour then gets its own memory".into(),
            Self::LaunchNanos(nanos) => format!("at most {nanos} ns added"),
            Self::LaunchPercent(percent) => format!("at most {percent}% added"),
            Self::AllWake => "each wakes with its data".into(),
            Self::WakeAdded(millis) => format!("a wake at most {millis} ms beyond the driver's copying"),
            Self::NeighbourKeeps(due, points) => format!("the resident neighbour within {points} of {due}"),
        }
    }

    /// Returns what was measured and whether that meets the target, unless the run does not tell.
    pub fn judge(self, run: &Run, baseline: &Baseline) -> Option<(String, bool)> {
        let (measured, met) = self.measure(run, baseline)?;
        let driver = baseline.driver.filter(|_| matches!(self, Self::OfDriver(_) | Self::FirstOfDriver(_)));
        let mut runs = [run].into_iter().chain(driver);
        Some(match runs.find_map(|run| impossible(run, baseline.fill_the_card)) {
            Some(percent) => {
                (format!("{measured}, which cannot be true: it makes {percent:.0}% of a card"), false)
            }
            None => (measured, met),
        })
    }

    fn measure(self, run: &Run, baseline: &Baseline) -> Option<(String, bool)> {
        let tenants = || Some(&run.tenants[..]).filter(|tenants| !tenants.is_empty());
        let p99 = || Some((tenants()?[0].latency.as_ref()?.p99_ms, baseline.latency_alone?.p99_ms));
        let launch = || run.launch_nanos.as_ref().map(|cost| (cost.hooked - cost.bare, cost.bare));
        match self {
            Self::Within(points) => Some(each(tenants()?, |off| off.abs() <= points)),
            Self::FirstWithin(points) => Some(each(&tenants()?[..1], |off| off.abs() <= points)),
            Self::NoneAbove(points) => Some(each(tenants()?, |off| off <= points)),
            Self::EverySecond(points) => {
                let worst = |tenant: &Got| {
                    Some((tenant.due? - tenant.lowest_second?).max(tenant.highest_second? - tenant.due?))
                };
                let with_due = tenants()?.iter().filter(|tenant| tenant.due.is_some());
                let worst = with_due.map(worst).try_fold(0.0, |most: f64, worst| Some(most.max(worst?)))?;
                Some((format!("{worst:.1} off at worst"), worst <= points))
            }
            Self::Sum(least) => tenants().map(sum).map(|sum| (format!("{sum:.1}"), sum >= least)),
            Self::OfDriver(least) => of_driver(tenants()?, &baseline.driver?.tenants, least),
            Self::FirstOfDriver(least) => {
                of_driver(&tenants()?[..1], baseline.driver?.tenants.get(..1)?, least)
            }
            Self::NoFaults => {
                let faults = tenants()?.iter().map(|tenant| tenant.faults).fold(0, u64::saturating_add);
                Some((format!("{faults} wrong"), faults == 0))
            }
            Self::Lent(points) => lent(tenants()?, points),
            Self::BackWithin(most) => {
                let behind = tenants()?.iter().find_map(|tenant| tenant.most_behind_ms)?;
                Some((format!("{behind:.0} ms behind at most"), behind <= most))
            }
            Self::MedianOfDriver(most) => {
                let ours = mean_median(tenants()?)?;
                let bare = mean_median(&baseline.driver?.tenants)?;
                Some((format!("{ours:.1} ms ({:.2}x)", ours / bare), ours / bare <= most))
            }
            Self::P99Added(most) => {
                let (p99, alone) = p99()?;
                Some((format!("{p99:.2} ms ({:+.2})", p99 - alone), p99 - alone <= most))
            }
            Self::P99Ratio(most) => {
                let (p99, alone) = p99()?;
                Some((format!("{p99:.2} ms ({:.2}x)", p99 / alone), p99 / alone <= most))
            }
            Self::Fill(least) => {
                let (first, others) = tenants()?.split_first()?;
                let percent = sum(others) * 100.0 / (100.0 - first.got);
                Some((format!("{percent:.1}%"), percent >= least))
            }
            Self::WithinQuota => {
                let MemoryGot { held_mib, quota_mib, .. } = run.memory.as_ref()?;
                Some((format!("{held_mib} MiB, with a quota of {quota_mib}"), held_mib <= quota_mib))
            }
            Self::NeighbourSurvives => {
                let survived = run.memory.as_ref()?.neighbour_survived;
                Some((if survived { "yes" } else { "refused" }.into(), survived))
            }
            Self::AllWake => {
                let failures = run.wakes.as_ref()?.failures;
                Some((format!("{failures} failed"), failures == 0))
            }
            Self::WakeAdded(most) => {
                let wakes = run.wakes.as_ref()?;
                let added = wakes.beyond_copying_ms;
                Some((format!("{added:.1} ms of {:.0}", wakes.wake_ms), added <= most))
            }
            Self::NeighbourKeeps(due, points) => {
                let share = run.wakes.as_ref()?.neighbour_share;
                Some((format!("{share:.1}"), (share - due).abs() <= points))
            }
            Self::LaunchNanos(most) => {
                let (added, bare) = launch()?;
                Some((format!("{added:.0} ns to {bare:.0}"), added <= most))
            }
            Self::LaunchPercent(most) => {
                let (added, bare) = launch()?;
                let percent = added * 100.0 / bare;
                Some((format!("{percent:.1}% of {bare:.0} ns"), percent <= most))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Goal::*, *};

    #[test]
    fn more_than_a_whole_card_meets_no_target() {
        let met = |shares: &[f64], fill_the_card| {
            let run = Run {
                tenants: shares.iter().map(|&got| Got { got, ..Default::default() }).collect(),
                ..Default::default()
            };
            Sum(99.0).judge(&run, &Baseline { fill_the_card, ..Default::default() }).unwrap().1
        };
        let verdicts =
            [met(&[100.5], true), met(&[111.0], false), met(&[60.0, 51.0], true), met(&[60.0, 51.0], false)];
        assert_eq!(verdicts, [true, false, false, true]);
    }

    #[test]
    fn a_target_is_missed_when_any_tenant_misses_it() {
        let tenant = |due, got| Got {
            due: Some(due),
            got,
            lowest_second: Some(got - 1.0),
            highest_second: Some(got),
            ..Default::default()
        };
        let run = Run { tenants: vec![tenant(30.0, 30.5), tenant(70.0, 67.5)], ..Default::default() };
        let met = |goal: Goal| goal.judge(&run, &Baseline::default()).map(|(_, met)| met);
        let goals = [
            Within(2.0),
            FirstWithin(2.0),
            NoneAbove(0.4),
            EverySecond(3.0),
            EverySecond(3.5),
            Sum(98.0),
            Sum(98.1),
        ];
        assert_eq!(goals.map(met), [false, true, false, false, true, true, false].map(Some));
        assert_eq!([P99Added(9.0), OfDriver(1.0), WithinQuota].map(met), [None; 3]);
        let driver = Run { tenants: vec![tenant(0.0, 40.0); 2], ..Default::default() };
        let judged = |goal: Goal| goal.judge(&run, &Baseline { driver: Some(&driver), ..Default::default() });
        assert_eq!(judged(OfDriver(100.0)), Some(("122.5%".into(), true)));
        assert_eq!(judged(FirstOfDriver(90.0)), Some(("76.2%".into(), false)));
    }
}
