//! The links between a node's cards, as its report has them.

use gpuslice_allocation::{Card, Link, Links, has_links};
use serde::{Deserialize, Serialize};

/// Any other letter is the slowest link, or one that is not known.
const LETTERS: [(char, Link); 3] = [('V', Link::NvLink), ('P', Link::PcieSwitch), ('N', Link::NumaNode)];
const SLOWEST: char = '.';

/// A row for each card of the node's report, with a letter for its link to each card. The table is empty
/// where links make no difference.
///
/// The report has no indices, so rows and letters go by a card's position in the report.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkTable(Vec<String>);

fn letter_of(link: Link) -> char {
    LETTERS.iter().find(|(_, known)| *known == link).map_or(SLOWEST, |(letter, _)| *letter)
}

fn link_of(letter: char) -> Link {
    LETTERS.iter().find(|(known, _)| *known == letter).map_or(Link::System, |(_, link)| *link)
}

impl LinkTable {
    pub fn of(cards: &[Card]) -> Self {
        let loads = || cards.iter().map(|card| &card.load);
        if !has_links(loads()) {
            return Self::default();
        }
        let row = |own: &Card| loads().map(|other| letter_of(own.load.links.to(other.index))).collect();
        Self(cards.iter().map(row).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn links_at(&self, position: u32) -> Links {
        let letters = self.0.get(position as usize).map_or("", String::as_str).chars();
        (0..).zip(letters.map(link_of)).collect()
    }
}
