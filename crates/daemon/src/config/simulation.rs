//! Reads the value of `--simulate`: cards, or a file that describes a machine with its links.

use crate::error::{Error, OnPath};
use gpuslice_sim::{MAX_CARDS, Simulated, Wiring};
use serde::Deserialize;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs::File, str::FromStr};

const LONGEST_FILE: u64 = 1 << 20;

/// One entry of the list that `--simulate` takes.
#[derive(Debug, Clone)]
pub enum Simulation {
    Card(Box<Simulated>),
    Machine(PathBuf),
}

impl FromStr for Simulation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.trim().ends_with(".toml") {
            return text.parse().map(Box::new).map(Self::Card);
        }
        // The path is made absolute, since a daemon that detaches leaves its working folder.
        std::path::absolute(text.trim()).map(Self::Machine).map_err(|cause| cause.to_string())
    }
}

/// Each list of groups names cards by index.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Machine {
    cards: Vec<String>,
    #[serde(default)]
    nvlink: Vec<Vec<usize>>,
    #[serde(default, alias = "pcie-switches")]
    pcie_switches: Vec<Vec<usize>>,
    #[serde(default, alias = "numa-nodes")]
    numa_nodes: Vec<Vec<usize>>,
}

/// Returns a mask with one bit for each other card that is in a group with this one.
fn companions(groups: &[Vec<usize>], card: usize) -> u32 {
    let members = groups.iter().filter(|group| group.contains(&card)).flatten();
    members.filter(|&&other| other != card).fold(0, |bits, other| bits | 1 << other)
}

fn times_named(groups: &[Vec<usize>], card: usize) -> usize {
    groups.iter().flatten().filter(|&&named| named == card).count()
}

impl Machine {
    fn numa_node_of(&self, card: usize) -> usize {
        self.numa_nodes.iter().position(|node| node.contains(&card)).unwrap_or(0)
    }

    fn check_numbers(&self) -> Result<(), String> {
        let count = self.cards.len();
        if !(1..=MAX_CARDS).contains(&count) {
            return Err(format!("cards has {count} entries; give from 1 to {MAX_CARDS}"));
        }
        let lists = [
            ("nvlink", &self.nvlink),
            ("pcie_switches", &self.pcie_switches),
            ("numa_nodes", &self.numa_nodes),
        ];
        for (key, groups) in lists {
            if let Some(card) = groups.iter().flatten().find(|&&card| card >= count) {
                return Err(format!(
                    "{key} names card {card}, but the cards are numbered 0 to {}",
                    count - 1
                ));
            }
        }
        Ok(())
    }

    /// Switches and NUMA nodes form a tree. NVLink need not.
    fn check_tree(&self) -> Result<(), String> {
        for card in 0..self.cards.len() {
            if times_named(&self.pcie_switches, card) > 1 {
                return Err(format!("pcie_switches names card {card} more than once; a card has one switch"));
            }
            if !self.numa_nodes.is_empty() && times_named(&self.numa_nodes, card) != 1 {
                return Err(format!("numa_nodes must name card {card} exactly once"));
            }
        }
        let mut neighbours = self.pcie_switches.iter().flat_map(|switch| switch.array_windows());
        match neighbours.find(|&&[card, other]| self.numa_node_of(card) != self.numa_node_of(other)) {
            Some([card, other]) => {
                Err(format!("cards {card} and {other} share a PCIe switch, so put them on one NUMA node"))
            }
            None => Ok(()),
        }
    }

    fn card(&self, index: usize) -> Result<Simulated, String> {
        let card: Simulated = self.cards[index].parse().map_err(|cause| format!("card {index}: {cause}"))?;
        let wiring = Wiring {
            is_known: true,
            numa_node: self.numa_node_of(index) as u32,
            same_switch: companions(&self.pcie_switches, index),
            by_nvlink: companions(&self.nvlink, index),
        };
        Ok(Simulated { wiring, ..card })
    }
}

fn parse(text: &str) -> Result<Vec<Simulated>, String> {
    let machine: Machine = toml::from_str(text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or(text);
        format!("line {}: {}", before.matches('\n').count() + 1, error.message().replace('\n', "; "))
    })?;
    machine.check_numbers()?;
    machine.check_tree()?;
    (0..machine.cards.len()).map(|index| machine.card(index)).collect()
}

fn mistake_in(path: &Path, mistake: &str) -> Error {
    Error::BadSettings(format!("{}: {mistake}", path.display()).replace(char::is_control, "?"))
}

fn read(path: &Path) -> Result<Vec<Simulated>, Error> {
    let mut text = String::new();
    File::open(path).on("open", path)?.take(LONGEST_FILE).read_to_string(&mut text).on("read", path)?;
    parse(&text).map_err(|mistake| mistake_in(path, &mistake))
}

pub fn simulated_cards(entries: &[Simulation]) -> Result<Vec<Simulated>, Error> {
    if let [Simulation::Machine(path)] = entries {
        return read(path);
    }
    let card = |entry: &Simulation| match entry {
        Simulation::Card(card) => Ok(**card),
        Simulation::Machine(path) => {
            Err(mistake_in(path, "it describes the whole machine, so name it alone"))
        }
    };
    entries.iter().map(card).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_named_with_its_place() {
        for (rest, expected) in [
            ("nvlinks = []", "line 2: unknown field `nvlinks`"),
            ("nvlink = [0, 1]", "line 2: invalid type"),
            ("nvlink = [[0, 3]]", "nvlink names card 3, but the cards are numbered 0 to 2"),
            ("pcie_switches = [[0, 1], [1, 2]]", "pcie_switches names card 1 more than once"),
            ("numa_nodes = [[0], [1]]", "numa_nodes must name card 2 exactly once"),
            ("numa_nodes = [[0, 1], [2]]\npcie_switches = [[1, 2]]", "cards 1 and 2 share a PCIe switch"),
        ] {
            let mistake = parse(&format!("cards = ['t4', 't4', 't4']\n{rest}")).unwrap_err();
            assert!(mistake.starts_with(expected), "{mistake}");
        }
        assert!(parse("cards = []").unwrap_err().starts_with("cards has 0 entries"));
        assert!(parse("cards = ['t4', 't5']").unwrap_err().starts_with("card 1: no such card"));
    }

    #[test]
    fn nvlink_groups_may_overlap() {
        let cards = parse("cards = ['t4', 't4', 't4']\nnvlink = [[0, 1], [1, 2]]").unwrap();
        assert_eq!(Vec::from_iter(cards.iter().map(|card| card.wiring.by_nvlink)), [0b010, 0b101, 0b010]);
    }
}
