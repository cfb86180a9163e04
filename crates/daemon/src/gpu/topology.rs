//! Where the cards sit in the machine, and how they are linked. No I/O.

use crate::os::pci::BusPlace;
use gpuslice_allocation::{Link, Links};
use std::collections::{BTreeMap, BTreeSet};

/// One card's place in the machine. A missing value or link is unknown.
#[derive(Debug, Clone, Default)]
pub struct Position {
    pub numa_node: Option<u32>,
    /// The card's place on the PCI bus, as the kernel has it.
    pub on_bus: Option<BusPlace>,
    /// The key is the other card's UUID.
    pub links: BTreeMap<String, Link>,
}

/// The key is the card's UUID, so the topology stays true while the list of cards changes.
#[derive(Debug, Clone, Default)]
pub struct Topology(pub BTreeMap<String, Position>);

/// A card's index and UUID.
pub type Named<'a> = (u32, &'a str);

impl Topology {
    pub fn numa_node(&self, uuid: &str) -> Option<u32> {
        self.0.get(uuid)?.numa_node
    }

    pub fn on_bus(&self, uuid: &str) -> Option<&BusPlace> {
        self.0.get(uuid)?.on_bus.as_ref()
    }

    fn link(&self, uuid: &str, other: &str) -> Option<Link> {
        self.0.get(uuid)?.links.get(other).copied()
    }

    /// The known links of a card to these others, by their indices.
    pub fn links_of(&self, uuid: &str, cards: &[Named]) -> Vec<(u32, Link)> {
        cards.iter().filter_map(|&(index, other)| Some((index, self.link(uuid, other)?))).collect()
    }

    /// Returns each card's links. Where all pairs are linked alike, placement has nothing to go by, and all are empty.
    pub fn links_for_placement(&self, cards: &[Named]) -> Vec<Links> {
        let mut kinds = BTreeSet::new();
        for (place, (_, uuid)) in cards.iter().enumerate() {
            for (_, other) in &cards[..place] {
                kinds.insert(self.link(uuid, other).unwrap_or(Link::System));
            }
        }
        if kinds.len() < 2 {
            return vec![Links::default(); cards.len()];
        }
        cards.iter().map(|(_, uuid)| Links::from_iter(self.links_of(uuid, cards))).collect()
    }

    /// The card and all that NVLink reaches from it.
    fn nvlink_reach<'a>(&'a self, uuid: &'a str) -> BTreeSet<&'a str> {
        let links = self.0.get(uuid).into_iter().flat_map(|position| &position.links);
        let peers = links.filter(|(_, link)| **link == Link::NvLink).map(|(peer, _)| peer.as_str());
        peers.chain([uuid]).collect()
    }

    /// Names the card's group by its first UUID. In a group, NVLink joins each card to each other and to no more.
    pub fn nvlink_group<'a>(&'a self, uuid: &'a str) -> Option<&'a str> {
        let group = self.nvlink_reach(uuid);
        let is_closed = group.iter().all(|member| self.nvlink_reach(member) == group);
        group.first().copied().filter(|_| is_closed && group.len() > 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CARDS: [Named; 3] = [(0, "a"), (1, "b"), (5, "c")];

    /// The links are those of a and b, a and c, and b and c.
    fn topology(links: [Link; 3]) -> Topology {
        let mut topology = Topology::default();
        for ([one, other], link) in [["a", "b"], ["a", "c"], ["b", "c"]].into_iter().zip(links) {
            topology.0.entry(one.into()).or_default().links.insert(other.into(), link);
            topology.0.entry(other.into()).or_default().links.insert(one.into(), link);
        }
        topology
    }

    #[test]
    fn links_that_are_all_alike_give_placement_nothing_to_go_by() {
        assert_eq!(topology([Link::NvLink; 3]).links_for_placement(&CARDS), [Links::default(); 3]);
        let links = topology([Link::NumaNode, Link::NvLink, Link::NumaNode]).links_for_placement(&CARDS);
        assert_eq!([1, 5].map(|index| links[0].to(index)), [Link::NumaNode, Link::NvLink]);
    }

    #[test]
    fn a_chain_of_nvlinks_is_no_group() {
        let groups = |links| CARDS.map(|(_, uuid)| topology(links).nvlink_group(uuid).map(String::from));
        assert_eq!(
            groups([Link::System, Link::System, Link::NvLink]),
            [None, Some("b".into()), Some("b".into())]
        );
        assert_eq!(groups([Link::NvLink, Link::System, Link::NvLink]), [None, None, None]);
    }
}
