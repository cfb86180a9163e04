//! Tenants with two cards.

use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::{MICROS, MILLIS, Nanos};
use std::rc::Rc;

fn on_both(share: u32, programs: [Program; 2]) -> Tenant {
    Tenant {
        processes: programs.into_iter().map(|program| vec![program]).enumerate().collect(),
        ..tenant(share, mid())
    }
}

/// Each step is `work`, and then a wait for the other rank's. The second rank is `late` once.
fn collective(share: u32, work: Nanos, late: Nanos) -> Tenant {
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

#[test]
fn every_card_gives_its_share_to_unrelated_work() {
    for switch in SWITCHES {
        let tenants = [
            on_both(30, [mid(), long()]),
            tenant(70, mid()),
            tenant(30, mid()).on(1),
            tenant(40, long()).on(1),
        ];
        assert_near(&Simulation::new(switch, &tenants).settled(), &[30.0, 30.0, 70.0, 30.0, 40.0], 3.5);
    }
}

#[test]
fn cards_that_give_different_rates_each_give_their_own() {
    let tenants = [on_both(0, [mid(), mid()]), tenant(80, mid()), tenant(30, mid()).on(1)];
    assert_near(&Simulation::new(SWITCHES[1], &tenants).settled(), &[20.0, 70.0, 80.0, 30.0], 3.0);
}

#[test]
fn ranks_that_wait_for_each_other_run_at_their_share() {
    for switch in SWITCHES {
        for (work, late) in [(MILLIS, 0), (MILLIS, 250 * MILLIS), (8 * MILLIS, 0), (400 * MICROS, 0)] {
            let tenants = [
                collective(40, work, late),
                tenant(60, mid()),
                tenant(20, mid()).on(1),
                tenant(40, burner(2 * MILLIS)).on(1),
            ];
            let mut simulation = Simulation::new(switch, &tenants);
            simulation.run(2 * SECOND);
            assert_near(&simulation.run(4 * SECOND), &[40.0, 40.0, 60.0, 20.0, 40.0], 4.0);
        }
    }
}

#[test]
fn two_collectives_take_turns() {
    assert_near(
        &Simulation::new(SWITCHES[1], &[collective(40, MILLIS, 0), collective(40, MILLIS, 0)]).settled(),
        &[40.0; 4],
        4.0,
    );
}
