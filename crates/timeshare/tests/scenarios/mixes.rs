//! Mixes of tenants, and by how much each misses what it should get. `benches/mechanisms.rs` adds more.

use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, Nanos};
use std::rc::Rc;

pub struct Mix {
    pub name: &'static str,
    /// For each tenant that matters: points of the card above its due, or below.
    pub miss: Box<dyn Fn(FamilyCard) -> Vec<f64>>,
}

pub fn mix(name: &'static str, miss: impl Fn(FamilyCard) -> Vec<f64> + 'static) -> Mix {
    Mix { name, miss: Box::new(miss) }
}

/// The first processes are due so much of the card.
pub fn shares<const DUE: usize>(name: &'static str, tenants: Vec<Tenant>, due: [f64; DUE]) -> Mix {
    mix(name, move |card| {
        let mut simulation = Simulation::new(card, &tenants);
        simulation.run(2 * SECOND);
        let got = simulation.run(8 * SECOND);
        got.iter().zip(due).map(|(got, due)| got - due).collect()
    })
}

pub fn on_both(share: u32, programs: [Program; 2]) -> Tenant {
    Tenant {
        processes: programs.into_iter().map(|program| vec![program]).enumerate().collect(),
        ..tenant(share, mid())
    }
}

/// Each step is `work`, and then a wait for the other rank's. The second rank is `late` once.
pub fn collective(share: u32, work: Nanos, late: Nanos) -> Tenant {
    let rank = |own: u64| -> Program {
        Rc::new(move |round, _| {
            let exchange = [
                Command::Set((0, 2 * round + own)),
                Command::Spin { flag: (0, 2 * round + 1 - own), limit: Nanos::MAX },
            ];
            let pause = (round == 30 && own == 1).then_some(Step::Host(late));
            let exchange =
                exchange.into_iter().enumerate().map(|(code, command)| launch(0, code + 1, command));
            kernels(4, work / 4)
                .into_iter()
                .chain(pause)
                .chain(exchange)
                .chain((round % 20 == 19).then_some(SYNC))
                .collect()
        })
    };
    on_both(share, [rank(0), rank(1)])
}

/// It fills first one card's queue and then the other's.
pub fn one_thread_on_both(share: u32) -> Tenant {
    let fill = |card| [vec![Step::UseCard(card)], kernels(200, 200 * MICROS)].concat();
    let program = repeating([fill(0), fill(1), vec![SYNC, Step::UseCard(0), SYNC]]);
    Tenant { processes: vec![(0, vec![program]), (1, vec![])], ..tenant(share, mid()) }
}

pub const UNEVEN_TRAINERS: &str = "Uneven trainers 60, 30";
pub const BUSY_OUTSIDER: &str = "`mid` 30, busy outsider";

/// Those of the manual's table.
pub fn standard() -> Vec<Mix> {
    vec![
        shares("`long` 70, `mid` 30", vec![tenant(70, long()), tenant(30, mid())], [70.0, 30.0]),
        shares("`mid` 50 beside `token`", vec![tenant(50, mid()), tenant(40, token())], [50.0]),
        shares("`long` 20 beside a small model", vec![tenant(20, long()), tenant(25, small_model())], [20.0]),
        shares("`mid` 30, trainer 50", vec![tenant(30, mid()), tenant(50, trainer())], [30.0, 50.0]),
        shares(
            UNEVEN_TRAINERS,
            vec![tenant(60, uneven_trainer()), tenant(30, uneven_trainer())],
            [60.0, 30.0],
        ),
        shares(BUSY_OUTSIDER, vec![tenant(30, mid()), tenant(0, long()).outside()], [30.0]),
        shares("`mid` 20, idle outsider", vec![tenant(20, mid()), tenant(0, idle()).outside()], [20.0]),
    ]
}
