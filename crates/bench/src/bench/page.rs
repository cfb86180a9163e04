//! The results as one HTML page, which needs no other file and runs no script.

use super::results::{Figure, HEADLINE, Latency, Outcome, Results};
use super::systems::System;
use super::{answers::answers, plots, words};
use crate::workers::Shape;
use anyhow::Result;
use clap::ValueEnum;
use maud::{DOCTYPE, Markup, PreEscaped, html};

fn captioned(caption: &str, svg: String) -> Markup {
    html! { figure { figcaption { (caption) } (PreEscaped(svg)) } }
}

fn legend(labels: impl Iterator<Item = String>) -> Markup {
    html! { div.legend { @for (number, label) in labels.enumerate() {
        span { b style=(plots::css_colour(number)) { "━ " } (label) " " }
    } } }
}

fn cell(figure: &Figure, system: &str) -> Markup {
    html! { @match figure.under(system) {
        Some(verdict) if system == System::BARE => td.aside { (verdict.measured) },
        Some(verdict) if verdict.met => td { (verdict.measured) },
        Some(verdict) => td.missed { (verdict.measured) ", missed" },
        None => td.aside { "–" },
    } }
}

fn summary(results: &Results, systems: &[&str]) -> Markup {
    html! { div.wide { table {
        tr { th { "Trial" } th { "Target" } @for system in systems { th { (system) } } }
        @for (number, trial) in results.trials.iter().enumerate() {
            @for (row, figure) in trial.figures.iter().enumerate() { tr {
                @if row == 0 {
                    td rowspan=(trial.figures.len()) { a href={ "#trial-" (number) } { (trial.scenario) ": " (trial.title) } }
                }
                td { (figure.target) }
                @for system in systems { (cell(figure, system)) }
            } }
        }
    } } }
}

fn latencies(trial: &Outcome) -> Result<Markup> {
    let under_systems =
        trial.runs.iter().filter_map(|run| Some((run.system, run.tenants.first()?.latency.as_ref()?)));
    let (names, series): (Vec<&str>, Vec<&Latency>) =
        under_systems.chain(trial.latency_alone.iter().map(|latency| ("alone", latency))).unzip();
    let label = |(name, latency): (&&str, &&Latency)| {
        format!(
            "{name}: p50 {:.2}, p99 {:.2} ms, of {}",
            latency.p50_ms,
            latency.p99_ms,
            latency.sorted_ms.len()
        )
    };
    Ok(html! { @if !series.is_empty() {
        (legend(names.iter().zip(&series).map(label)))
        figure { (PreEscaped(plots::latency(&series)?)) }
    } })
}

fn memory(results: &Results) -> Result<Markup> {
    let runs = results.trials.iter().flat_map(|trial| &trial.runs);
    let runs: Vec<_> = runs.filter_map(|run| Some((run.system, run.memory.as_ref()?))).collect();
    Ok(html! { @if !runs.is_empty() {
        h2 { "Memory" }
        p { "One program asks for the whole card. Two seconds later, its neighbour asks for half its own quota. "
            "Dashes mark the quota." }
        (legend(["the greedy program", "its neighbour"].map(String::from).into_iter()))
        div.plots { @for (system, got) in runs {
            @let fate = if got.neighbour_survived { "runs on" } else { "is refused" };
            (captioned(&format!("{system}: the neighbour {fate}"), plots::memory_over_time(got)?))
        } }
    } })
}

fn glossary() -> Markup {
    let shapes = Shape::value_variants().iter().filter_map(ValueEnum::to_possible_value);
    html! {
        h2 #words { "Words" }
        dl { @for (word, meaning) in words::TERMS { dt { (word) } dd { (meaning) } } }
        h3 { "The programs" }
        dl {
            @for shape in shapes { dt { (shape.get_name()) } dd { (shape.get_help().cloned().unwrap_or_default()) "." } }
            @for (name, work) in words::PROGRAMS { dt { (name) } dd { (work) "." } }
        }
    }
}

fn details(number: usize, trial: &Outcome) -> Result<Markup> {
    let shown: Vec<_> = trial.runs.iter().filter(|run| !run.tenants.is_empty()).collect();
    let tenants =
        shown.first().map(|run| &run.tenants[..]).filter(|tenants| tenants.len() <= 4).unwrap_or_default();
    let due = |due: Option<f64>| due.map(|due| format!(", due {due:.0}")).unwrap_or_default();
    Ok(html! {
        h3 id={ "trial-" (number) } { (trial.scenario) ": " (trial.title) }
        @for run in &trial.runs { @if let Some(error) = &run.error { p.failed { (run.system) " failed: " (error) } } }
        @if shown.is_empty() { @for figure in &trial.figures { @for verdict in &figure.verdicts {
            div { (verdict.system) ": " (verdict.measured) }
        } } }
        (legend(tenants.iter().map(|tenant| format!("{}{}", tenant.label, due(tenant.due)))))
        div.plots { @for run in shown { (captioned(run.system, plots::share_over_time(trial, run)?)) } }
        (latencies(trial)?)
    })
}

pub fn render(results: &Results) -> Result<String> {
    let mut systems = vec![System::GPUSLICE, System::BARE];
    if results.compared.is_some() {
        systems.push(System::OTHER);
    }
    let title = format!("gpuslice {} on {}", results.version, results.hardware);
    let [met, missed] = results.tally();
    let has_shares = results.trials.iter().flat_map(|trial| &trial.runs).any(|run| !run.tenants.is_empty());
    let page = html! { (DOCTYPE) html lang="en" {
        head {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { (title) }
            style { (PreEscaped(super::PAGE_STYLE)) }
        }
        body {
            h1 { (title) }
            @if results.simulated {
                p.simulated { "The card is " b { "simulated" } ". These figures show the logic, not a GPU's speed." }
            }
            @if results.host.spoils_the_run() { p.simulated { (results.host) } }
            @if results.trials.len() < results.planned { p.simulated { "This run is not complete: it has got to " (results.progress(results.trials.len())) "." } }
            dl.answers { @for answer in answers(results) {
                dt { (answer.question) }
                dd.missed[answer.is_good == Some(false)].aside[answer.is_good.is_none()] { (answer.text) }
            } }
            p.aside { "Run on " (results.date) ", with driver " (results.driver) ". "
                @if !results.host.spoils_the_run() { (results.host) " " }
                a href="#words" { "The words on this page" } " are explained below." }
            p { "gpuslice met " (met) " of " (met + missed) " targets. "
                @if results.failures() > 0 { span.failed { (results.failures()) " trials could not be run. " } }
                "A share is work done in " (results.seconds) " s or more, in percent of the same work alone on the bare "
                "card in this run. On the bare card, the driver divides the time between the same tenants." }
            @if let Some(prefix) = &results.compared { p { "The compared system runs each tenant behind " code { (prefix) } } }
            @if let Some(command) = &results.command { p { "The command is " code { (command) } } }
            @for (scenario, reason) in &results.skipped { p.aside { "The " (scenario) " scenario was left out: " (reason) "." } }
            @if !results.headline().is_empty() {
                h2 { (HEADLINE) }
                table {
                    tr { th { "Tenants" } @for system in &systems { th { (system) } } }
                    @for (title, figure) in results.headline() { tr { td { (title) } @for system in &systems { (cell(figure, system)) } } }
                }
            }
            (memory(results)?)
            @if has_shares {
                h2 { "Asked against got" }
                p { "Each dot is a tenant. One on the dashed line got exactly its share." }
                div.plots { @for system in &systems { (captioned(system, plots::asked_against_got(&results.trials, system)?)) } }
            }
            h2 { "Targets" }
            (summary(results, &systems))
            (glossary())
            h2 { "Trials" }
            p.aside { "Lines are means over 0.4 s. Dashes mark what each tenant is due." }
            @for (number, trial) in results.trials.iter().enumerate() { (details(number, trial)?) }
        }
    } };
    Ok(page.into_string())
}
