//! Shares and overheads, beside their targets.

use crate::report::Report;
use anyhow::Result;
use gpuslice_bench::shares::Meter;
use gpuslice_bench::stage::{Process, Stage};
use gpuslice_bench::workers::{Shape::*, launch_cost::LaunchCost};
use std::time::Duration;

const SPAN: Duration = Duration::from_secs(4);
const LONG_SPAN: Duration = Duration::from_secs(8);

fn list(values: &[f64]) -> String {
    values.iter().map(|value| format!("{value:.1}")).collect::<Vec<_>>().join(", ")
}

fn shares(stage: &Stage, report: &mut Report) -> Result<()> {
    let mut meter = Meter::new(stage);
    for shape in [Long, Mid, Tiny, Graph, Mixed] {
        let got = meter.measure(&[(shape, Some(25))], SPAN)?;
        report.figure(
            &format!("`{shape}` alone at 25"),
            &list(&got),
            "within 1",
            (got[0] - 25.0).abs() <= 1.0,
        )?;
    }
    let got = meter.measure(&[(Long, Some(10)), (Mid, Some(30)), (Graph, Some(60))], LONG_SPAN)?;
    let near = got.iter().zip([10.0, 30.0, 60.0]).all(|(got, asked)| (got - asked).abs() <= 1.5);
    report.figure("`long` 10, `mid` 30, `graph` 60", &list(&got), "within 1.5 each", near)?;
    for (loads, name) in [
        ([(Long, Some(70)), (Mid, Some(30))], "`long` 70, `mid` 30"),
        ([(Long, Some(30)), (Tiny, Some(70))], "`long` 30, `tiny` 70"),
    ] {
        let got = meter.measure(&loads, SPAN)?;
        report.figure(name, &list(&got), "sum of 97 or more", got[0] + got[1] >= 97.0)?;
    }
    let got = meter.measure(&[(Mid, Some(5)); 20], LONG_SPAN)?;
    let (least, most) =
        got.iter().fold((f64::MAX, 0f64), |(least, most), &got| (least.min(got), most.max(got)));
    let measured = format!("{least:.1} to {most:.1}; sum {:.1}", got.iter().sum::<f64>());
    report.figure("20 of `mid` at 5", &measured, "within 1 each", least >= 4.0 && most <= 6.0)?;
    let got = meter.measure(&[(Tiny, Some(100))], SPAN)?;
    report.figure("`tiny` alone at 100", &list(&got), "99 or more", got[0] >= 99.0)
}

fn launch_cost(stage: &Stage, core: u32) -> Result<LaunchCost> {
    Process::start(&mut stage.own_in_slice(2048, Some(core), &["worker", "launch-cost"]))?
        .answer(Duration::from_secs(30))
}

pub fn record(stage: &Stage, report: &mut Report) -> Result<()> {
    let method =
        "Shares are work done, in percent of the same work on the bare card. Targets are for a real card.";
    report.table("Shares and overhead", method, ["Scenario", "Measured", "Target", ""])?;
    shares(stage, report)?;
    let LaunchCost { bare, hooked } = launch_cost(stage, 100)?;
    report.figure(
        "Added to a launch, not paced",
        &format!("{:.0} ns to {bare:.0}", hooked - bare),
        "100 ns or less",
        hooked - bare <= 100.0,
    )?;
    let LaunchCost { bare, hooked } = launch_cost(stage, 99)?;
    let percent = (hooked / bare - 1.0) * 100.0;
    report.figure(
        "Added to a launch, paced",
        &format!("{percent:.1}% of {bare:.0} ns"),
        "5% or less",
        percent <= 5.0,
    )
}
