//! Hosts that do not run a thread when it asks.

use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::MILLIS;

fn on_busy_host(card: FamilyCard, tenants: &[Tenant]) -> Vec<f64> {
    let mut simulation = Simulation::new(card, tenants);
    simulation.is_host_busy = true;
    simulation.settled()
}

#[test]
fn shares_hold_on_a_busy_host() {
    on_every_card(|card| {
        let three = [tenant(10, long()), tenant(30, mid()), tenant(60, burner(10 * MILLIS))];
        card.assert_near(&on_busy_host(card, &three), &[10.0, 30.0, 60.0], 2.0);
        card.assert_near(&on_busy_host(card, &[tenant(50, mid()), tenant(50, mid())]), &[50.0, 50.0], 2.0);
    });
}

#[test]
fn a_tenant_under_a_cpu_limit_gets_its_share_and_leaves_its_neighbour_its_own() {
    on_every_card(|card| {
        // The second can queue only the 40 ms that it does not wait for.
        for (program, usual, elsewhere) in [(long(), 46.0, 43.0), (mid(), 38.0, 35.0)] {
            let limited = Tenant { cpu_limit: Some(25 * MILLIS), ..tenant(50, program) };
            let mut simulation = Simulation::new(card, &[limited, tenant(50, mid())]);
            simulation.run(2 * SECOND);
            let got = simulation.run(10 * SECOND);
            let (least, neighbours) = if card.is_usual() { (usual, 45.0) } else { (elsewhere, 40.0) };
            assert!((least..52.0).contains(&got[0]) && (neighbours..52.0).contains(&got[1]), "{got:?}");
        }
    });
}

#[test]
fn shares_hold_without_a_daemon() {
    on_every_card(|card| {
        let mut simulation = Simulation::new(
            card,
            &[tenant(20, long()), tenant(30, mid()), tenant(10, eager()), tenant(10, burner(300 * MILLIS))],
        );
        simulation.run(SECOND);
        simulation.scheduler = None;
        simulation.run(9 * SECOND);
        // Nobody says what the others take, so the long kernel and those that run beside it all pay for that time.
        let got = simulation.run(12 * SECOND);
        assert_within(&got, &[20.0, 30.0, 10.0, 10.0], -8.5..=2.0);
    });
}
