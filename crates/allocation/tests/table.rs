//! The allocation table under random calls and crashes, from every kind of caller.

use gpuslice_allocation::*;
use proptest::{prelude::*, strategy::Strategy as _, test_runner::RngSeed};
use std::collections::BTreeMap;

const CARD_MIB: u32 = 1000;
const MAX_SLICES: u32 = 4;

fn table() -> AllocationTable {
    let card = |index| Card {
        uuid: format!("GPU-{index}"),
        model: String::new(),
        load: CardLoad { max_slices: MAX_SLICES, ..CardLoad::empty(index, Bytes::mib(CARD_MIB.into())) },
    };
    let mut table = AllocationTable::default();
    table.set_cards((0..2).map(card).collect());
    table
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Caller {
    Run,
    Claim,
    Pod,
    WholeCardPod,
}

/// Asking again with other figures is a resize.
#[derive(Debug, Clone)]
struct Ask {
    cards: Vec<u32>,
    mib: u32,
    core: u32,
}

#[derive(Debug, Clone)]
enum Step {
    Admit(Caller, u8, Ask),
    Release(Caller, u8),
    /// The daemon starts again from what it had stored.
    Crash,
}

fn owner(caller: Caller, number: u8) -> Owner {
    match caller {
        Caller::Run | Caller::Claim => Owner::Tenant(format!("{caller:?}{number}").parse().unwrap()),
        Caller::Pod | Caller::WholeCardPod => Owner::Pod(format!("{caller:?}{number}")),
    }
}

fn allocation(caller: Caller, Ask { cards, mib, core }: &Ask) -> Allocation {
    let (uuids, core) = (cards.iter().map(|card| format!("GPU-{card}")), Share::try_from(*core).ok());
    let slices = Slices {
        memory: uuids.clone().map(|uuid| (uuid, Bytes::mib((*mib).into()))).collect(),
        core,
        suspendable: false,
    };
    let cards = uuids.map(|uuid| CardGrant { uuid, mib: *mib }).collect();
    let placed = Placed {
        container: "main".into(),
        role: Role::Main,
        cards,
        core,
        suspendable: false,
        whole: caller == Caller::WholeCardPod,
    };
    match caller {
        Caller::Run => Allocation::Slices(slices),
        Caller::Claim => Allocation::Claim(slices),
        Caller::Pod | Caller::WholeCardPod => {
            Allocation::Pod(Placement { version: 1, containers: vec![placed] })
        }
    }
}

/// The rules, stated apart from the table's own sums.
fn is_sound(granted: &BTreeMap<(Caller, u8), Ask>) -> bool {
    (0..2).all(|card| {
        let here = || granted.iter().filter(|(_, ask)| ask.cards.contains(&card));
        let has = |kind| here().any(|((caller, _), _)| *caller == kind);
        let is_exclusive = has(Caller::WholeCardPod)
            || here().any(|((caller, _), ask)| *caller == Caller::Pod && ask.core == 100);
        here().map(|(_, ask)| ask.mib).sum::<u32>() <= CARD_MIB
            && here().map(|(_, ask)| ask.core).sum::<u32>() <= 100
            && here().count() <= if is_exclusive { 1 } else { MAX_SLICES as usize }
            && !(has(Caller::Pod) && has(Caller::Claim))
    })
}

fn any_step() -> impl proptest::strategy::Strategy<Value = Step> {
    let caller = || prop::sample::select(vec![Caller::Run, Caller::Claim, Caller::Pod, Caller::WholeCardPod]);
    let cards = prop::sample::select(vec![vec![0], vec![1], vec![0, 1]]);
    let ask = (cards, prop_oneof![1..200u32, 1..1100u32], prop_oneof![Just(0), Just(100), 1..60u32]);
    prop_oneof![
        5 => (caller(), 0..4u8, ask).prop_map(|(caller, number, (cards, mib, core))| Step::Admit(caller, number, Ask { cards, mib, core })),
        5 => (caller(), 0..4u8).prop_map(|(caller, number)| Step::Release(caller, number)),
        1 => Just(Step::Crash),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn just_what_fits_is_admitted_and_a_repeated_call_changes_nothing(steps in prop::collection::vec(any_step(), 0..200)) {
        let (mut live, mut granted) = (table(), BTreeMap::new());
        for step in steps {
            let before = live.clone();
            match step {
                Step::Admit(caller, number, ask) => {
                    let mut wanted = granted.clone();
                    wanted.insert((caller, number), ask.clone());
                    let admit = |table: &mut AllocationTable| table.admit(owner(caller, number), allocation(caller, &ask), Arrival::New);
                    let (answer, after) = (admit(&mut live), live.clone());
                    prop_assert_eq!(answer.is_ok(), is_sound(&wanted), "{:?}", answer);
                    prop_assert_eq!((admit(&mut live), &live), (answer.clone(), &after));
                    if answer.is_ok() { granted = wanted } else { prop_assert_eq!(&live, &before) }
                }
                Step::Release(caller, number) => {
                    granted.remove(&(caller, number));
                    live.release(&owner(caller, number));
                }
                Step::Crash => {
                    live = table();
                    granted.iter().for_each(|(&(caller, number), ask)| live.restore(owner(caller, number), allocation(caller, ask)));
                    prop_assert_eq!(&live, &before);
                }
            }
        }
    }
}

fn ask(mib: u32) -> Ask {
    Ask { cards: vec![0], mib, core: 0 }
}

#[test]
fn a_container_counts_only_once_its_pod_has_gone() {
    let (mut table, pod) = (table(), Owner::Pod("uid".into()));
    table.restore(
        Owner::Container { pod: "uid".into(), name: "main".into() },
        allocation(Caller::Run, &ask(600)),
    );
    table.admit(pod.clone(), allocation(Caller::Pod, &ask(700)), Arrival::New).unwrap();
    assert_eq!(table.cards()[0].load.free(), Bytes::mib(300));
    table.release(&pod);
    assert_eq!(table.cards()[0].load.free(), Bytes::mib(400));
}

#[test]
fn another_plugins_pod_is_recorded_and_keeps_everyone_off_its_card() {
    let mut table = table();
    table.admit(owner(Caller::Run, 0), allocation(Caller::Run, &ask(9)), Arrival::New).unwrap();
    table
        .admit(
            Owner::Pod("theirs".into()),
            Allocation::OtherPlugin(["GPU-0".into()].into()),
            Arrival::Running,
        )
        .unwrap();
    for caller in [Caller::Run, Caller::Claim, Caller::Pod] {
        assert!(
            table.admit(owner(caller, 1), allocation(caller, &ask(1)), Arrival::New).is_err(),
            "{caller:?}"
        );
    }
    table.admit(owner(Caller::Run, 0), allocation(Caller::Run, &ask(5)), Arrival::New).expect("shrinking");
}
