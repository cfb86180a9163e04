//! What each mechanism of the gate buys: plays mixes on the whole family of cards, with and without it.
//!
//! With no argument it prints how far the standard mixes are off. `all` goes through the mechanisms, and a
//! mechanism's name picks one.

#[path = "../tests/scenarios/mixes.rs"]
#[allow(dead_code)]
mod mixes;
#[path = "../tests/scenarios/programs.rs"]
#[allow(dead_code)]
mod programs;
#[path = "../tests/scenarios/simulation/mod.rs"]
#[allow(dead_code, unused_imports)]
mod simulation;

use gpuslice_abi::{MICROS, MILLIS};
use gpuslice_timeshare::Mechanism::{self, *};
use mixes::{Mix, collective, mix, shares};
use programs::*;
use simulation::*;
use std::rc::Rc;

/// Together they are due what the driver alone gives them. The miss is in percent of that.
fn work(name: &'static str, tenants: Vec<Tenant>) -> Mix {
    mix(name, move |card| {
        let got: f64 = Simulation::new(card, &tenants).settled().iter().sum();
        let due: f64 = by_driver(card, &tenants).iter().sum();
        vec![(got * 100.0 / due - 100.0).min(0.0)]
    })
}

/// The first tenant's slow times are due what it has alone on the bare card. The miss is in percent of speed.
fn speed(name: &'static str, tenants: Vec<Tenant>) -> Mix {
    mix(name, move |card| {
        let time = |tenants: &[Tenant]| {
            let mut simulation = Simulation::new(card, tenants);
            simulation.settled();
            simulation.percentile(0, 90) as f64
        };
        vec![(time(&[tenants[0].clone().outside()]) * 100.0 / time(&tenants) - 100.0).min(0.0)]
    })
}

/// A mix in which a mechanism matters.
fn case_for(mechanism: Mechanism) -> Mix {
    let on_streams = |count: usize, time: fn(u64) -> u64| -> Program {
        Rc::new(move |round, _| {
            let launches = (0..2000).map(|number| launch(number % count, 1, Command::Work(time(round))));
            launches.chain((0..count).map(Step::Synchronise)).collect()
        })
    };
    let slower = |round| if round < 10 { 10 * MICROS } else { 30 * MICROS };
    let ranks = vec![collective(40, MILLIS, 0), tenant(60, mid()), tenant(60, mid()).on(1)];
    match mechanism {
        BlankMarks => work("Four `eager`", vec![tenant(25, eager()); 4]),
        ShelteredSamples | LateMarks => work("Ten small models", vec![tenant(10, small_model()); 10]),
        DoubtedSamples => {
            shares("`mid` 50 beside `token`", vec![tenant(50, mid()), tenant(40, token())], [50.0])
        }
        Surcharges | FinerMarks => {
            shares("Eight streams that turn slow", vec![tenant(25, on_streams(8, slower))], [25.0])
        }
        Refunds | TurnsWhenSpent => {
            shares("Four streams of 10 us", vec![tenant(25, on_streams(4, |_| 10 * MICROS))], [25.0])
        }
        Stopwatch => speed("An autotuner", vec![tenant(25, tuner(30 * MILLIS, None))]),
        StallRelease | Gangs => shares("A collective on two cards", ranks, [40.0, 40.0]),
        Crowding => shares("`long` 50 beside `token`", vec![tenant(50, long()), tenant(50, token())], [50.0]),
        BusyOutsiders => {
            shares("`mid` 30, busy outsider", vec![tenant(30, mid()), tenant(0, long()).outside()], [30.0])
        }
        SwitchFees => shares(
            "`mid` 82 beside a medium model",
            vec![tenant(82, mid()), tenant(18, medium_model())],
            [82.0],
        ),
        Turns => shares("`long` 70, `mid` 30", vec![tenant(70, long()), tenant(30, mid())], [70.0, 30.0]),
        CuttingIn => {
            speed("A server beside a burner", vec![tenant(70, server(10 * MILLIS)), tenant(0, mid())])
        }
        OnCall => {
            speed("A high server beside a burner", vec![tenant(20, server(MILLIS)).high(), tenant(0, mid())])
        }
        Savings => speed("Requests of 50 ms", vec![tenant(25, requests(50 * MILLIS))]),
        Forgiveness => mix("`mid` 70 and 30, busy outsider: the first one's part", |card| {
            let mut simulation =
                Simulation::new(card, &[tenant(70, mid()), tenant(30, mid()), tenant(0, long()).outside()]);
            simulation.run(10 * SECOND);
            let got = simulation.run(4 * SECOND);
            vec![got[0] * 100.0 / (got[0] + got[1]) - 70.0]
        }),
    }
}

const MECHANISMS: [Mechanism; 19] = [
    BlankMarks,
    ShelteredSamples,
    DoubtedSamples,
    Surcharges,
    Refunds,
    FinerMarks,
    LateMarks,
    Stopwatch,
    StallRelease,
    TurnsWhenSpent,
    Crowding,
    BusyOutsiders,
    SwitchFees,
    Turns,
    CuttingIn,
    OnCall,
    Gangs,
    Forgiveness,
    Savings,
];

fn print_standard_mixes() {
    let mixes = mixes::standard();
    println!("| Card | {} |", mixes.iter().map(|mix| mix.name).collect::<Vec<_>>().join(" | "));
    for card in family() {
        let cell = |mix: &Mix| {
            (mix.miss)(card).iter().map(|miss| format!("{miss:+.1}")).collect::<Vec<_>>().join(", ")
        };
        println!("| `{}` | {} |", card.name, mixes.iter().map(cell).collect::<Vec<_>>().join(" | "));
    }
}

fn print_worth(mechanism: Mechanism) {
    let case = case_for(mechanism);
    let off = |card| (case.miss)(card).into_iter().map(f64::abs).fold(0.0, f64::max);
    let gains: Vec<f64> = family()
        .into_iter()
        .map(|card| off(FamilyCard { without: Some(mechanism), ..card }) - off(card))
        .collect();
    let mean = gains.iter().sum::<f64>() / gains.len() as f64;
    let most = gains.iter().copied().fold(f64::MIN, f64::max);
    println!("| {mechanism:?} | {} | {mean:.1} | {most:.1} |", case.name);
}

fn main() {
    let Some(choice) = std::env::args().skip(1).find(|argument| !argument.starts_with('-')) else {
        return print_standard_mixes();
    };
    println!("| Mechanism | Mix | Points that it buys, mean | On the card where it buys most |");
    for mechanism in MECHANISMS {
        if choice == "all" || choice == format!("{mechanism:?}") {
            print_worth(mechanism);
        }
    }
}
