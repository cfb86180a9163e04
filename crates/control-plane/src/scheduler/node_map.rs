//! A map by node name, laid out for visits to thousands of nodes for each pod. With a name and a node in heap
//! blocks of their own, a large cluster's visits mostly wait for memory.

use slab::Slab;
use smallvec::SmallVec;

/// Few names are longer than a DNS label.
type Name = SmallVec<[u8; 64]>;

#[derive(Default)]
pub struct NodeMap<T> {
    /// With a quick hash, the processor overlaps one lookup's wait for memory with the next.
    slots: foldhash::HashMap<Name, usize>,
    nodes: Slab<(Box<str>, T)>,
}

impl<T: Default> NodeMap<T> {
    fn slot(&self, name: &str) -> Option<usize> {
        self.slots.get(name.as_bytes()).copied()
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.slot(name).map(|slot| &self.nodes[slot].1)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut T> {
        self.slot(name).map(|slot| &mut self.nodes[slot].1)
    }

    pub fn get_or_default(&mut self, name: &str) -> &mut T {
        let slot = self.slots.entry(name.as_bytes().into());
        let slot = *slot.or_insert_with(|| self.nodes.insert((name.into(), T::default())));
        &mut self.nodes[slot].1
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(slot) = self.slots.remove(name.as_bytes()) {
            self.nodes.remove(slot);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> + Clone {
        self.nodes.iter().map(|(_, (name, node))| (&**name, node))
    }

    /// Gives each name's position with its node, in the order in which the nodes lie in memory.
    pub fn look_up_all<'a>(
        &'a self,
        names: &[&str],
    ) -> impl Iterator<Item = (usize, Option<&'a T>)> + use<'a, T> {
        let mut order = Vec::from_iter(names.iter().map(|name| self.slot(name)).enumerate());
        order.sort_unstable_by_key(|(_, slot)| *slot);
        order.into_iter().map(|(position, slot)| (position, slot.map(|slot| &self.nodes[slot].1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn it_holds_what_a_plain_map_would(steps in proptest::collection::vec((0..6usize, 0..4u32), 0..40)) {
            let long = "n".repeat(253);
            let names = ["a", "b", "c", "d", &long[1..], &long];
            let mut map = NodeMap::<u32>::default();
            let mut plain = HashMap::new();
            for (name, amount) in steps.into_iter().map(|(name, amount)| (names[name], amount)) {
                if amount == 0 {
                    map.remove(name);
                    plain.remove(name);
                } else {
                    *map.get_or_default(name) += amount;
                    *plain.entry(name).or_default() += amount;
                }
            }
            let mut visited = Vec::from_iter(map.look_up_all(&names));
            visited.sort();
            assert_eq!(visited, Vec::from_iter(names.iter().map(|name| plain.get(name)).enumerate()));
            assert_eq!(HashMap::from_iter(map.iter().map(|(name, amount)| (name, *amount))), plain);
        }
    }
}
