//! Finds the best-linked cards for a tenant of several, and the links that taking an empty card would break up.

use crate::card::CardLoad;
use crate::links::{CardSet, Link};
use std::cmp::Reverse;

/// Up to this many sets are compared one by one. That covers any request among 13 cards, and one for four among 16.
const MOST_SETS: u64 = 2000;
/// `Group::places` has a bit for each candidate.
const MOST_CANDIDATES: usize = u64::BITS as usize;

/// A measure of how well the cards of a set are linked. Among sets of one size, the greater is better.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Closeness {
    /// The weakest link is compared first, since a collective goes at the pace of its slowest link.
    pub weakest: Link,
    /// For each of `Link::GROUPING`, the pairs that are linked at least so well.
    pairs: [u32; 3],
}

impl Closeness {
    pub fn of<'a>(cards: impl IntoIterator<Item = &'a CardLoad>) -> Self {
        cards.into_iter().fold(Group::default(), Group::with).closeness()
    }
}

/// A set of cards that is being put together.
#[derive(Clone, Copy, Default)]
struct Group {
    cards: CardSet,
    size: u32,
    pairs: [u32; 3],
    /// One bit for each member's place among the candidates.
    places: u64,
}

impl Group {
    fn with(self, card: &CardLoad) -> Self {
        let new_pairs = card.links.count_among(self.cards);
        Self {
            cards: self.cards.with(card.index),
            size: self.size + 1,
            pairs: std::array::from_fn(|level| self.pairs[level] + new_pairs[level]),
            ..self
        }
    }

    fn with_candidate(self, candidates: &[&CardLoad], place: usize) -> Self {
        Self { places: self.places | 1 << place, ..self.with(candidates[place]) }
    }

    fn has_candidate(self, place: usize) -> bool {
        self.places >> place & 1 == 1
    }

    fn closeness(self) -> Closeness {
        let all_pairs = self.size * self.size.saturating_sub(1) / 2;
        let common = Link::GROUPING.into_iter().zip(self.pairs).find(|(_, pairs)| *pairs == all_pairs);
        Closeness { weakest: common.map_or(Link::System, |(link, _)| link), pairs: self.pairs }
    }

    /// Of two groups that are linked alike, the one wins whose last candidate comes earlier.
    fn merit(&self) -> (Closeness, Reverse<u64>) {
        (self.closeness(), Reverse(self.places))
    }
}

/// Returns the best of all ways to add `missing` candidates from the place `first` on.
fn try_all(group: Group, candidates: &[&CardLoad], first: usize, missing: usize) -> Group {
    if missing == 0 {
        return group;
    }
    let go_on = |place| try_all(group.with_candidate(candidates, place), candidates, place + 1, missing - 1);
    (first..=candidates.len() - missing).map(go_on).max_by_key(Group::merit).unwrap_or(group)
}

/// Starts from each candidate in turn, and always adds the one that suits best.
fn grow_greedily(group: Group, candidates: &[&CardLoad], missing: usize) -> Group {
    let add_best = |group: Group| {
        let unused = (0..candidates.len()).filter(|&place| !group.has_candidate(place));
        unused.map(|place| group.with_candidate(candidates, place)).max_by_key(Group::merit).unwrap_or(group)
    };
    let grow_from =
        |place| (1..missing).fold(group.with_candidate(candidates, place), |so_far, _| add_best(so_far));
    (0..candidates.len()).map(grow_from).max_by_key(Group::merit).unwrap_or(group)
}

/// Returns whether there are at most `MOST_SETS` ways to choose `missing` of the candidates.
fn has_few_sets(candidates: usize, missing: usize) -> bool {
    let steps = missing.min(candidates - missing) as u64;
    let mut sets = 1;
    for step in 0..steps {
        sets = sets * (candidates as u64 - step) / (step + 1);
        if sets > MOST_SETS {
            return false;
        }
    }
    true
}

/// Returns whether placement has any link to go by.
pub fn has_links<'a>(cards: impl IntoIterator<Item = &'a CardLoad>) -> bool {
    cards.into_iter().any(|card| !card.links.is_empty())
}

/// Returns the best-linked `count` of the `ranked` cards, or None if there are fewer.
/// Their order decides between equal sets.
///
/// Each card comes with its *drawback*, which counts before any link, and by which they must be sorted.
pub fn best_linked<'a, Drawback: Ord>(
    ranked: &[(Drawback, &'a CardLoad)],
    count: usize,
) -> Option<Vec<&'a CardLoad>> {
    let (worst, _) = ranked.get(count.checked_sub(1)?)?;
    let with_drawback = |order| {
        ranked.iter().filter(move |(drawback, _)| drawback.cmp(worst) == order).map(|(_, card)| *card)
    };
    // Cards with a lesser drawback than the last one needed are certain. Links choose among those that tie with it.
    let mut chosen = Vec::from_iter(with_drawback(std::cmp::Ordering::Less));
    let candidates = Vec::from_iter(with_drawback(std::cmp::Ordering::Equal).take(MOST_CANDIDATES));
    let missing = count - chosen.len();
    if missing > candidates.len() {
        return None;
    }
    let settled = chosen.iter().copied().fold(Group::default(), Group::with);
    let best = if has_few_sets(candidates.len(), missing) {
        try_all(settled, &candidates, 0, missing)
    } else {
        grow_greedily(settled, &candidates, missing)
    };
    chosen.extend(
        (0..candidates.len()).filter(|&place| best.has_candidate(place)).map(|place| candidates[place]),
    );
    Some(chosen)
}

/// The cards that a tenant of several could still have to itself.
#[derive(Debug, Clone, Copy)]
pub struct EmptyCards(CardSet);

impl EmptyCards {
    pub fn among<'a>(cards: impl IntoIterator<Item = &'a CardLoad>) -> Self {
        let empty = cards.into_iter().filter(|card| card.is_empty());
        Self(empty.fold(CardSet::default(), |set, card| set.with(card.index)))
    }

    /// Counts the pairs of empty cards that a slice on this card would break up, the fastest first. Less is better.
    pub fn broken_by(self, card: &CardLoad) -> [u32; 3] {
        if card.is_empty() { card.links.count_among(self.0) } else { [0; 3] }
    }
}
