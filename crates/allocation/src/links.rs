//! The links between the cards of one machine.

use std::fmt;

/// The best path between two cards. A later variant is faster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// The path crosses NUMA nodes.
    System,
    NumaNode,
    PcieSwitch,
    NvLink,
}

impl Link {
    /// The links that make cards a group, the fastest first.
    pub const GROUPING: [Self; 3] = [Self::NvLink, Self::PcieSwitch, Self::NumaNode];
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::System => "system",
            Self::NumaNode => "numa-node",
            Self::PcieSwitch => "pcie-switch",
            Self::NvLink => "nvlink",
        })
    }
}

/// A set of cards, by index. It cannot hold an index of 32 or more, so such cards count as having no links.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CardSet(u32);

impl CardSet {
    pub fn with(self, index: u32) -> Self {
        Self(self.0 | 1u32.checked_shl(index).unwrap_or(0))
    }

    fn count_among(self, others: Self) -> u32 {
        (self.0 & others.0).count_ones()
    }
}

/// One card's links. It is small, since the extender copies it for every card of the cluster.
///
/// A link that is not known counts as the slowest. So the default gives placement nothing to go by.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Links {
    /// For each of `Link::GROUPING`, the cards that are reached at least so well.
    reached: [CardSet; 3],
}

impl Links {
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub fn to(self, index: u32) -> Link {
        let counts = self.count_among(CardSet::default().with(index));
        let best = Link::GROUPING.into_iter().zip(counts).find(|(_, count)| *count > 0);
        best.map_or(Link::System, |(link, _)| link)
    }

    /// For each of `Link::GROUPING`, how many of these cards are reached at least so well.
    pub(crate) fn count_among(self, cards: CardSet) -> [u32; 3] {
        self.reached.map(|reached| reached.count_among(cards))
    }
}

/// Each item is another card's index, with the link to that card.
impl FromIterator<(u32, Link)> for Links {
    fn from_iter<Peers: IntoIterator<Item = (u32, Link)>>(peers: Peers) -> Self {
        let mut links = Self::default();
        for (index, link) in peers {
            for (reached, least) in links.reached.iter_mut().zip(Link::GROUPING) {
                if link >= least {
                    *reached = reached.with(index);
                }
            }
        }
        links
    }
}
