//! From a pod's manifest to its cards.

use gpuslice_allocation::{Bytes, Card, Placed, Placement};
use gpuslice_kubernetes::{names::*, *};
use k8s_openapi::api::core::v1::Pod;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

fn demand_of(metadata: Value, init: Vec<Value>, main: Vec<Value>) -> Result<Option<Demand>, BadRequest> {
    let name = |prefix: &str, list: Vec<Value>| -> Vec<Value> {
        let container = |(number, mut limits): (usize, Value)| {
            let restart = limits.as_object_mut().unwrap().remove("restartPolicy");
            json!({"name": format!("{prefix}{number}"), "restartPolicy": restart, "resources": {"limits": limits}})
        };
        list.into_iter().enumerate().map(container).collect()
    };
    let pod = json!({"metadata": metadata, "spec": {"initContainers": name("init", init), "containers": name("main", main)}});
    let pod: Pod = serde_json::from_value(pod).unwrap();
    Demand::of(&pod.metadata, &pod.spec.unwrap())
}

fn simple(metadata: Value, limits: Value) -> Demand {
    demand_of(metadata, vec![], vec![limits]).unwrap().unwrap()
}

fn cards(sizes: &[(&str, u32)]) -> Vec<Card> {
    let card = |(number, &(model, bookable_mib)): (usize, &(&str, u32))| CardReport {
        uuid: format!("GPU-{number}"),
        model: model.into(),
        bookable_mib,
        most_slices: 20,
        ..Default::default()
    };
    NodeReport { cards: sizes.iter().enumerate().map(card).collect(), ..Default::default() }.cards()
}

/// Books the pod, and gives each container's cards and memory.
fn take(demand: &Demand, cards: &mut [Card]) -> Result<String, String> {
    let placement = fit(demand, cards, Preferences::default())
        .map_err(|shortage| shortage.to_string())?
        .placement(demand, cards);
    placement.book(cards);
    let grants = placement.containers.iter().flat_map(|placed| &placed.cards);
    Ok(grants.map(|grant| format!("{}:{}", &grant.uuid[4..], grant.mib)).collect::<Vec<_>>().join(" "))
}

#[test]
fn requests_mean_what_they_do_in_xgpu() {
    let none = json!({});
    for (metadata, limits, expected) in [
        (&none, json!({BLOCKS: "40", CORES: "25"}), "0:5120"),
        (&none, json!({BLOCKS: "40", GPUS: "0"}), "0:5120"),
        (&json!({"labels": {CARD_COUNT: "2"}}), json!({BLOCKS: "64", CORES: "150"}), "0:4096 1:4096"),
        (&none, json!({GPUS: "0.1"}), "0:2304"),
        (&none, json!({GPUS: "100m"}), "0:2304"),
        (&none, json!({GPUS: "1e-1"}), "0:2304"),
        (&none, json!({GPUS: "2"}), "0:24258 1:24258"),
    ] {
        assert_eq!(
            take(&simple(metadata.clone(), limits), &mut cards(&[("A", 24_258); 2])).unwrap(),
            expected
        );
    }
    assert_eq!(
        demand_of(json!({"annotations": {PRIORITY: "?"}}), vec![], vec![json!({"cpu": "1"})]),
        Ok(None)
    );
}

fn annotated(annotations: Value) -> Value {
    json!({"annotations": annotations})
}

#[test]
fn other_dialects_mean_what_they_do_at_home() {
    let none = || json!({});
    for (annotations, limits, grants, core) in [
        (none(), json!({GPUS: "2", HAMI_MEMORY: "3k", HAMI_CORES: "30"}), "0:3000 1:3000", 30),
        (none(), json!({HAMI_PERCENT: "50"}), "0:7936", 0),
        (
            json!({"hami.io/gpu-scheduler-policy": "binpack, numa"}),
            json!({HAMI_MEMORY: "9", HAMI_PERCENT: "50"}),
            "0:9",
            0,
        ),
        (none(), json!({HAMI_PERCENT: "100"}), "0:16000", 100),
        (none(), json!({GPUS: "1", HAMI_MEMORY: "0", HAMI_CORES: "20"}), "0:16000", 20),
        (json!({"nvidia.com/use-gputype": "v100, a10"}), json!({HAMI_MEMORY: "1"}), "0:1", 0),
        (json!({"nvidia.com/nouse-gputype": "NVIDIA-A100"}), json!({HAMI_MEMORY: "1"}), "1:1", 0),
        (json!({"nvidia.com/use-gpuuuid": "GPU-1,"}), json!({HAMI_MEMORY: "1"}), "1:1", 0),
        (none(), json!({VGPU_COUNT: "1"}), "0:16000", 0),
        (none(), json!({VGPU_COUNT: "2", VGPU_MEMORY: "3000", VGPU_CORES: "25"}), "0:3000 1:3000", 25),
        (json!({KAI_FRACTION: "0.5"}), none(), "0:7936", 0),
        (json!({KAI_FRACTION: " 500m\r\n", KAI_CARDS: "2"}), none(), "0:7936 1:7936", 0),
        (json!({KAI_MEMORY: "2000"}), none(), "0:2000", 0),
        (json!({KAI_MEMORY: "2G"}), none(), "0:2048", 0),
    ] {
        let demand = simple(annotated(annotations), limits);
        assert_eq!(
            take(&demand, &mut cards(&[("NVIDIA A100", 16_000), ("Tesla T4", 16_000)])).unwrap(),
            grants
        );
        assert_eq!(demand.needs[0].want.core().map_or(0, u32::from), core, "{grants}");
    }
    let priorities = ["0", "1"]
        .map(|level| simple(json!({}), json!({GPUS: "1", HAMI_PRIORITY: level})).priority.to_string());
    assert_eq!(priorities, ["high", "normal"]);
}

#[test]
fn an_annotation_that_changes_later_has_no_say() {
    let annotations = json!({KAI_FRACTION: "0.9", CONVERTED: r#"{"main0":{"thousandths":100,"blocks":11}}"#});
    assert_eq!(
        simple(annotated(annotations), json!({BLOCKS: "11"})).needs[0].want.size(),
        Size::Thousandths(100)
    );
}

#[test]
fn a_bad_request_names_its_field_and_the_fix() {
    let (none, two) = (json!({}), json!({"labels": {CARD_COUNT: "2"}}));
    for (metadata, limits, field, fix) in [
        (&none, json!({CORES: "25"}), CORES, "add volcano.sh/gpu-mem.128Mi"),
        (&none, json!({BLOCKS: "8", CORES: "101"}), CORES, "more than 100"),
        (&none, json!({BLOCKS: "4Gi"}), BLOCKS, "such as 40"),
        (&none, json!({BLOCKS: "1.5"}), BLOCKS, "whole number"),
        (&none, json!({BLOCKS: "-1"}), BLOCKS, "no amount"),
        (&none, json!({BLOCKS: "8", GPUS: "1"}), GPUS, "keep one"),
        (&none, json!({GPUS: "1.5"}), GPUS, "fraction below 1"),
        (&two, json!({BLOCKS: "9"}), BLOCKS, "ask for 10"),
        (&two, json!({BLOCKS: "8", CORES: "25"}), CORES, "ask for 26"),
        (&two, json!({GPUS: "0.5"}), GPUS, "remove that"),
        (&json!({"labels": {CARD_COUNT: "0"}}), json!({BLOCKS: "8"}), CARD_COUNT, "from 1 to 16"),
        (&json!({"annotations": {PLACEMENT: "x"}}), json!({BLOCKS: "8"}), PLACEMENT, "binpack or spread"),
        (&none, json!({HAMI_MEMORY: "512Mi"}), HAMI_MEMORY, "MiB with no unit"),
        (&none, json!({HAMI_CORES: "101"}), HAMI_CORES, "more than 100"),
        (&none, json!({GPUS: "0.5", HAMI_CORES: "10"}), GPUS, "whole number"),
        (&none, json!({HAMI_MEMORY: "1", BLOCKS: "1"}), HAMI_MEMORY, "keep one"),
        (&none, json!({GPUS: "1", VGPU_MEMORY: "1"}), GPUS, "keep one"),
        (&none, json!({VGPU_COUNT: "17"}), VGPU_COUNT, "from 1 to 16"),
        (&annotated(json!({"nvidia.com/vgpu-mode": "mps"})), json!({GPUS: "1"}), "vgpu-mode", "no MPS"),
        (&annotated(json!({KAI_FRACTION: "half"})), json!({}), KAI_FRACTION, "such as"),
        (&annotated(json!({KAI_FRACTION: "0.5"})), json!({GPUS: "1"}), KAI_FRACTION, "keep one"),
        (&annotated(json!({KAI_MEMORY: "1", KAI_CONTAINER: "x"})), json!({}), KAI_CONTAINER, "name one"),
        (
            &annotated(json!({CONVERTED: r#"{"main0":{"mib":9000,"blocks":1}}"#})),
            json!({BLOCKS: "1"}),
            BLOCKS,
            "disagrees",
        ),
    ] {
        let bad = demand_of(metadata.clone(), vec![], vec![limits]).unwrap_err();
        assert!(bad.field.contains(field) && bad.problem.contains(fix), "{bad}");
    }
}

#[test]
fn init_containers_count_by_their_peak_and_sidecars_add() {
    let blocks = |count: u32| json!({BLOCKS: count.to_string()});
    let sidecar = json!({BLOCKS: "5", "restartPolicy": "Always"});
    for (init, booked) in [(30, 35), (10, 25)] {
        let demand =
            demand_of(json!({}), vec![sidecar.clone(), blocks(init), blocks(9)], vec![blocks(8), blocks(12)]);
        let mut cards = cards(&[("A", 35 * 128), ("A", 99_000)]);
        take(&demand.unwrap().unwrap(), &mut cards).unwrap();
        assert_eq!(
            cards.iter().map(|card| card.load.booked.memory).collect::<Vec<_>>(),
            [Bytes::mib(booked * 128), Bytes(0)]
        );
    }
}

#[test]
fn filters_and_spreading_choose_the_card() {
    let on = |annotations: Value| {
        let mut cards =
            cards(&[("NVIDIA A100-SXM4-40GB", 40_000), ("NVIDIA A10", 23_000), ("Tesla T4", 15_000)]);
        take(&simple(json!({"annotations": annotations}), json!({BLOCKS: "1"})), &mut cards)
    };
    assert_eq!(on(json!({})).unwrap(), "2:128");
    assert_eq!(on(json!({PLACEMENT: " Spread\r\n"})).unwrap(), "0:128");
    assert_eq!(on(json!({MODELS: "v100 , a10,", PLACEMENT: "spread"})).unwrap(), "1:128");
    assert_eq!(on(json!({EXCLUDED_MODELS: "Tesla-T4", EXCLUDED_UUIDS: "gpu-1"})).unwrap(), "0:128");
    assert!(on(json!({UUIDS: "GPU-2", MODELS: "A100"})).unwrap_err().contains("filters"));
}

#[test]
fn a_shortage_is_told_in_numbers() {
    let mut cards = cards(&[("A", 8192); 2]);
    let mut ask = |limits| take(&simple(json!({}), limits), &mut cards);
    assert!(ask(json!({BLOCKS: "65"})).unwrap_err().contains("8320 MiB, and the largest card offers 8 GiB"));
    ask(json!({BLOCKS: "8", CORES: "100"})).unwrap();
    assert_eq!(ask(json!({BLOCKS: "40", CORES: "70"})).unwrap(), "1:5120");
    assert!(
        ask(json!({BLOCKS: "32"}))
            .unwrap_err()
            .contains("4 GiB, and at best card 1 has 3 GiB of 8 GiB and 30%")
    );
    assert!(ask(json!({GPUS: "1"})).unwrap_err().contains("too few cards are empty"));
    assert!(ask(json!({GPUS: "3"})).unwrap_err().contains("has 2 that suit"));
}

#[test]
fn under_a_quota_a_fraction_gets_no_more_than_it_was_charged() {
    let demand = simple(
        json!({"annotations": {CONVERTED: r#"{"main0":{"thousandths":500,"blocks":32}}"#}}),
        json!({BLOCKS: "32"}),
    );
    let (small, large, strict) = (
        cards(&[("A", 8192)]),
        cards(&[("B", 80_000)]),
        Preferences { within_charge: true, ..Default::default() },
    );
    assert!(fit(&demand, &small, strict).is_ok() && fit(&demand, &large, Preferences::default()).is_ok());
    assert!(matches!(fit(&demand, &large, strict), Err(Shortage::Uncharged(_))));
}

fn limits() -> impl Strategy<Value = Value> {
    prop_oneof![
        6 => (1..60u32, 0..=100u32).prop_map(|(blocks, cores)| json!({BLOCKS: blocks.to_string(), CORES: (cores * cores / 100).to_string()})),
        3 => (1..1000u32).prop_map(|part| json!({GPUS: format!("{part}m")})),
        1 => Just(json!({GPUS: "1"})),
        2 => Just(json!({BLOCKS: "1", "restartPolicy": "Always"})),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn no_order_of_pods_overbooks_a_card(
        sizes in prop::collection::vec(4000..80_000u32, 1..5),
        pods in prop::collection::vec((prop::collection::vec(limits(), 0..3), prop::collection::vec(limits(), 1..3), any::<bool>()), 1..60),
    ) {
        let mut cards = cards(&sizes.iter().map(|&size| ("A", size)).collect::<Vec<_>>());
        let mut placements = Vec::<Placement>::new();
        for (init, main, spread) in pods {
            let demand = demand_of(json!({}), init, main).unwrap().unwrap();
            let Ok(fitted) = fit(&demand, &cards, Preferences { spread, ..Default::default() }) else { continue };
            let placement = fitted.placement(&demand, &cards);
            placement.book(&mut cards);
            placements.push(placement);
        }
        for Card { load, uuid, .. } in &cards {
            prop_assert!(load.booked.memory <= load.bookable && load.booked.core <= 100 && load.booked.slices <= 20, "{load:?}");
            let holds = |placed: &Placed| placed.is_exclusive() && placed.cards.iter().any(|grant| grant.uuid == *uuid);
            let is_exclusive = placements.iter().flat_map(|placement| &placement.containers).any(holds);
            prop_assert!(!is_exclusive || placements.iter().filter(|placement| placement.uses(uuid)).count() == 1);
        }
    }
}
