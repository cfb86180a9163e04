//! The ledger's own source on loom's atomics, under every interleaving.

#[allow(dead_code)]
#[path = "../src/ledger.rs"]
mod ledger;

use ledger::{Holdings, Shortfall, tenant_total};
use loom::sync::{Arc, atomic};
use loom::thread;

const QUOTA: u64 = 1000;

/// Runs two processes on one slice, and hands their results and the ledger to `check`.
fn race<T: 'static>(processes: [fn(&Holdings, &[Holdings]) -> T; 2], check: fn([T; 2], u64)) {
    loom::model(move || {
        let all: Arc<[Holdings; 2]> = Arc::new(Default::default());
        let other = thread::spawn({
            let all = all.clone();
            move || processes[1](&all[1], &*all)
        });
        let results = [processes[0](&all[0], &*all), other.join().unwrap()];
        check(results, tenant_total(all.iter(), true));
    });
}

fn take<const BYTES: u64>(own: &Holdings, all: &[Holdings]) -> Result<u64, Shortfall> {
    own.earmark(all.iter(), BYTES, QUOTA).map(|earmark| earmark.commit(BYTES)).map(|()| BYTES)
}

#[test]
fn of_two_earmarks_that_do_not_both_fit_at_most_one_is_granted() {
    race([take::<600>, take::<600>], |results, total| {
        assert_eq!(results.iter().flatten().sum::<u64>(), total);
        assert!(total <= QUOTA);
        // A final refusal always has a cause; otherwise the loser is told to try again.
        assert!(total == 600 || results == [Err(Shortfall::Contended); 2]);
    });
}

#[test]
fn earmarks_that_fit_together_are_never_finally_refused() {
    race([take::<600>, take::<400>], |results, _| assert!(!results.contains(&Err(Shortfall::Full))));
}

#[test]
fn a_hopeless_earmark_gets_in_nobodys_way() {
    race([take::<1001>, take::<1000>], |results, _| assert_eq!(results, [Err(Shortfall::Full), Ok(1000)]));
}

#[test]
fn a_withdrawn_earmark_leaves_nothing_behind() {
    let fail = |own: &Holdings, all: &[Holdings]| own.earmark(all.iter(), 600, QUOTA).map(|_| 0);
    race([fail, take::<600>], |[_, taken], total| {
        assert_ne!(taken, Err(Shortfall::Full));
        assert_eq!(total, taken.unwrap_or(0));
    });
}
