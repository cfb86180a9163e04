use gpuslice_abi::{Holdings, Shortfall, Usage, tenant_total};
use proptest::{prelude::*, test_runner::RngSeed};
use std::sync::atomic::Ordering::SeqCst;

const QUOTA: u64 = 1000;

#[test]
fn an_earmark_blocks_others_until_it_is_dropped() {
    let all: [Holdings; 2] = Default::default();
    let earmark = |process: usize| all[process].earmark(all.iter(), 600, QUOTA);
    let first = earmark(0).unwrap();
    assert_eq!(earmark(1).err(), Some(Shortfall::Contended));
    drop(first);
    earmark(1).unwrap().commit(600);
    assert_eq!(earmark(0).err(), Some(Shortfall::Full));
}

#[test]
fn shared_memory_is_charged_once_and_until_its_importer_lets_go() {
    let all: [Holdings; 3] = Default::default();
    let ([exporter, importers @ ..], total) = (&all, || tenant_total(all.iter(), false));
    exporter.adjust(0, 100);
    exporter.adjust_exported(0, 100);
    importers.iter().for_each(|importer| importer.adjust_imported(0, 100));
    assert_eq!(total(), 100);
    exporter.adjust_exported(100, 0);
    exporter.adjust(100, 0);
    assert_eq!(total(), 100);
    importers.iter().for_each(|importer| importer.adjust_imported(100, 0));
    assert_eq!(total(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn exactly_what_fits_is_granted(
        steps in prop::collection::vec((0..3usize, 0..4u8, prop_oneof![9 => 1..700u64, 1 => any::<u64>()]), 0..200),
    ) {
        let usage = Usage::boxed();
        usage.slot_count.store(3, SeqCst);
        let mut held = [0u64; 3];
        for (slot, action, bytes) in steps {
            let own = &usage.slots[slot].slices[0].memory;
            let earmark = || own.earmark(usage.holdings(0), bytes, QUOTA);
            let fits = held.iter().sum::<u64>().saturating_add(bytes) <= QUOTA;
            match action {
                0 => {
                    prop_assert_eq!(earmark().map(|earmark| earmark.commit(bytes)).is_ok(), fits);
                    held[slot] += if fits { bytes } else { 0 };
                }
                1 => prop_assert_eq!(earmark().is_ok(), fits),
                2 => {
                    own.adjust(bytes, 0);
                    held[slot] = held[slot].saturating_sub(bytes);
                }
                _ => {
                    usage.slots[slot].clear(|_| 0);
                    held[slot] = 0;
                }
            }
            prop_assert_eq!(usage.held(0), held.iter().sum::<u64>());
        }
    }
}
