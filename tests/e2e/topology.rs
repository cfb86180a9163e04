//! Cards that belong together, on the example machines.

use crate::support::*;
use gpuslice_sim::Quirks;
use serde_json::{Value, json};

fn example(name: &str) -> String {
    project(&format!("deploy/simulated/{name}.toml")).display().to_string()
}

fn cards_of(node: &Node, name: &str) -> Vec<u64> {
    let tenant = node.tenants().into_iter().find(|tenant| tenant["name"] == name).unwrap();
    tenant["slices"].as_array().unwrap().iter().map(|slice| slice["card"].as_u64().unwrap()).collect()
}

fn position(node: &Node, card: usize) -> Value {
    let card = &node.status()["cards"][card];
    json!([card["numa_node"], card["links"]])
}

#[test]
fn tenants_get_the_best_linked_cards_and_small_ones_keep_out_of_their_way() {
    let node = Node::with(&example("eight-cards"));
    let links = json!({"0": "system", "1": "system", "2": "system", "3": "system", "4": "nvlink", "6": "pcie-switch", "7": "pcie-switch"});
    assert_eq!(position(&node, 5), json!([1, links]));
    let _first = node.idler("--name first --memory 60Gi --card 2");
    let _small = node.idler("--name small --memory 30Gi");
    let _four = node.idler("--name four --memory 60Gi --cards 4");
    let _two = node.idler("--name two --memory 60Gi --cards 2");
    assert_eq!(
        ["small", "four", "two"].map(|name| cards_of(&node, name)),
        [vec![3], vec![4, 5, 6, 7], vec![0, 1]]
    );
}

#[test]
fn create_takes_a_pair_on_the_machine_that_the_settings_name() {
    let node = Node::configured(&format!("simulate = '{}'", example("two-pairs")));
    assert_eq!(position(&node, 0), json!([0, {"1": "numa-node", "2": "nvlink", "3": "numa-node"}]));
    node.gpuslice("create pair --memory 1Gi --cards 2").succeeds();
    assert_eq!(cards_of(&node, "pair"), [0, 2]);
}

#[test]
fn without_an_answer_from_nvml_nothing_is_known_and_the_first_cards_are_taken() {
    const UNKNOWN_ERROR: u32 = 999;
    let mut node = Node::with(&example("two-pairs"));
    let mut fail = |call| {
        node.board().set_quirks(Quirks::default().failing(call, UNKNOWN_ERROR));
        node.start(&format!("--simulate {}", example("two-pairs")));
        position(&node, 0)
    };
    assert_eq!(fail("nvmlDeviceGetMemoryAffinity")[0], Value::Null);
    assert_eq!(fail("nvmlDeviceGetTopologyCommonAncestor"), json!([0, {"2": "nvlink"}]));
    assert_eq!(fail("nvmlDeviceGetP2PStatus"), json!([0, {}]));
    let _pair = node.idler("--name pair --memory 1Gi --cards 2");
    assert_eq!(cards_of(&node, "pair"), [0, 1]);
    assert_eq!(position(&Node::with("t4,t4"), 0), json!([null, {}]));
}

#[test]
fn a_card_that_comes_later_brings_its_links() {
    let mut node = Node::with(&example("two-pairs"));
    let board = node.board();
    board.card(2, |card| card.condition.is_lost = true);
    node.start(&format!("--simulate {}", example("two-pairs")));
    assert_eq!(position(&node, 0), json!([0, {"1": "numa-node", "3": "numa-node"}]));
    board.card(2, |card| card.condition.is_lost = false);
    eventually("its link is known", || position(&node, 0)[1]["2"] == "nvlink");
}

#[test]
fn a_mistake_in_a_machines_file_is_refused_in_one_line() {
    let node = Node::empty();
    let file = node.path("machine.toml").display().to_string();
    let refusal = |cards: &str| node.gpuslice(&format!("daemon --simulate {cards}")).refuses();
    assert!(refusal(&file).contains("machine.toml"));
    std::fs::write(&file, "cards = ['t4', 't4']\nnvlink = [[1, 2]]").unwrap();
    assert!(refusal(&file).ends_with("machine.toml: nvlink names card 2, but the cards are numbered 0 to 1"));
    assert!(refusal(&format!("t4,{file}")).ends_with("name it alone"));
}

#[test]
fn selftest_reports_the_links() {
    let node = Node::empty();
    let report = |cards: &str| {
        node.gpuslice(&format!("selftest --simulate {cards} --only links --report"))
            .arg(node.path("report"))
            .succeeds()
    };
    let row = "| 3 | ok: NUMA node 0; numa-node to 0, nvlink to 1, numa-node to 2 |";
    assert!(report(&example("two-pairs")).contains(row));
    assert!(report("t4,t4").contains("| 1 | skipped, as NVML tells none of its links"));
    assert!(report("t4").contains("skipped, as the machine has one card"));
}
