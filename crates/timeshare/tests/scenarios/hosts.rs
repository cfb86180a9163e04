//! Hosts that do not run a thread when it asks.

use crate::programs::*;
use crate::simulation::*;
use gpuslice_abi::MILLIS;

fn on_busy_host(switch: u64, tenants: &[Tenant]) -> Vec<f64> {
    let mut simulation = Simulation::new(switch, tenants);
    simulation.is_host_busy = true;
    simulation.settled()
}

#[test]
fn shares_hold_on_a_busy_host() {
    for switch in SWITCHES {
        let three = [tenant(10, long()), tenant(30, mid()), tenant(60, burner(10 * MILLIS))];
        assert_near(&on_busy_host(switch, &three), &[10.0, 30.0, 60.0], 2.0);
        assert_near(&on_busy_host(switch, &[tenant(50, mid()), tenant(50, mid())]), &[50.0, 50.0], 2.0);
    }
}

#[test]
fn a_tenant_under_a_cpu_limit_gets_its_share_and_leaves_its_neighbour_its_own() {
    for switch in SWITCHES {
        // The first pays for cutting in. The second can queue only the 40 ms that it does not wait for.
        for (program, least) in [(long(), 41.0), (mid(), 38.0)] {
            let limited = Tenant { cpu_limit: Some(25 * MILLIS), ..tenant(50, program) };
            let mut simulation = Simulation::new(switch, &[limited, tenant(50, mid())]);
            let got = simulation.settled();
            assert!((least..51.0).contains(&got[0]) && (45.0..51.0).contains(&got[1]), "{got:?}");
            assert_near(&[simulation.shown(0)], &got[..1], 6.0);
        }
    }
}

#[test]
fn shares_hold_without_a_daemon() {
    let mut simulation = Simulation::new(
        SWITCHES[1],
        &[tenant(20, long()), tenant(30, mid()), tenant(10, eager()), tenant(10, burner(300 * MILLIS))],
    );
    simulation.run(SECOND);
    simulation.scheduler = None;
    simulation.run(9 * SECOND);
    assert_near(&simulation.run(12 * SECOND), &[20.0, 30.0, 10.0, 10.0], 3.0);
}
