//! MIG: the profiles of instances, and the device nodes that lead to them.

use crate::models::{Model, model};

/// A card's multiprocessors come in this many parts. Its memory comes in one part more.
pub const MOST_INSTANCES: usize = 7;
/// This file lies beside the stand-in libraries, in place of `/proc/driver/nvidia-caps/mig-minors`.
pub const MIG_MINORS_FILE: &str = "mig-minors";

/// Documented: each card has minor numbers for so many GPU instances, and each of those for so many compute instances.
const NUMBERED_INSTANCES: usize = 15;
const NUMBERED_COMPUTE_INSTANCES: usize = 8;
const FIRST_MINOR: usize = 3;

#[derive(Debug, PartialEq, Eq)]
pub struct Profile {
    /// The key of the card's model.
    card: &'static str,
    /// The instance as a model of card, whose key is the profile's name.
    pub model: Model,
    compute_parts: usize,
    memory_parts: usize,
}

macro_rules! profiles {
    ($($card:literal $name:literal $capability:expr => [$(($key:literal, $mib:literal, $multiprocessors:literal, $compute:literal, $memory:literal)),*],)*) => {
        &[$($(Profile {
            card: $card,
            // The context's size is assumed.
            model: model($key, concat!($name, " MIG ", $key), [$mib, 0, 60 + 3 * $multiprocessors], ($multiprocessors, 2048), $capability),
            compute_parts: $compute,
            memory_parts: $memory,
        },)*)*]
    };
}

/// Documented: the name, the MiB, the multiprocessors, and the parts of the card's compute and memory.
static PROFILES: &[Profile] = profiles! {
    "a100" "NVIDIA A100-SXM4-40GB (simulated)" (8, 0) => [
        ("1g.5gb", 4864, 14, 1, 1), ("1g.10gb", 9856, 14, 1, 2), ("2g.10gb", 9856, 28, 2, 2),
        ("3g.20gb", 19_968, 42, 3, 4), ("4g.20gb", 19_968, 56, 4, 4), ("7g.40gb", 40_192, 98, 7, 8)
    ],
    "h100" "NVIDIA H100 80GB HBM3 (simulated)" (9, 0) => [
        ("1g.10gb", 9984, 16, 1, 1), ("1g.20gb", 20_096, 26, 1, 2), ("2g.20gb", 20_096, 32, 2, 2),
        ("3g.40gb", 40_448, 60, 3, 4), ("4g.40gb", 40_448, 64, 4, 4), ("7g.80gb", 81_152, 132, 7, 8)
    ],
};

/// The instances that a card is divided into. Each is the number of a profile.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Division([Option<usize>; MOST_INSTANCES]);

impl Division {
    /// Says whether a word is meant as a profile's name, such as `1g.10gb`.
    pub fn looks_like_profile(word: &str) -> bool {
        word.to_lowercase().split_once("g.").is_some_and(|(parts, _)| parts.trim().parse::<u8>().is_ok())
    }

    pub fn of(card: &Model, names: &[&str]) -> Result<Self, String> {
        if !names.is_empty() && !card.has_mig() {
            return Err("that card has no MIG; simulate an a100 or h100".into());
        }
        let numbers = names.iter().map(|name| find_profile(card, name)).collect::<Result<Vec<_>, _>>()?;
        let compute_parts: usize = numbers.iter().map(|&number| PROFILES[number].compute_parts).sum();
        let memory_parts: usize = numbers.iter().map(|&number| PROFILES[number].memory_parts).sum();
        if compute_parts > MOST_INSTANCES || memory_parts > MOST_INSTANCES + 1 {
            return Err("those instances do not fit on one card; name fewer".into());
        }
        Ok(Self(std::array::from_fn(|position| numbers.get(position).copied())))
    }

    pub fn profiles(&self) -> impl Iterator<Item = usize> {
        self.0.into_iter().flatten()
    }
}

fn find_profile(card: &Model, name: &str) -> Result<usize, String> {
    let own = || PROFILES.iter().enumerate().filter(|(_, profile)| profile.card == card.key);
    let found = own().find(|(_, profile)| profile.model.key.eq_ignore_ascii_case(name.trim()));
    found.map(|(number, _)| number).ok_or_else(|| {
        let names = Vec::from_iter(own().map(|(_, profile)| profile.model.key));
        format!("no MIG profile {name:?}; choose from {}", names.join(", "))
    })
}

/// The facts that make a place on the board a MIG instance. All-zero bytes are a real card, or a free place.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Instance {
    pub(crate) exists: bool,
    /// The index of its card.
    pub parent: usize,
    pub(crate) profile: usize,
    /// Its place in NVML's list of its card's instances.
    pub position: usize,
    /// A count of the instances made on the board, which gives each a new UUID.
    pub(crate) serial: u8,
}

impl Instance {
    pub(crate) fn model(&self) -> &'static Model {
        &PROFILES[self.profile].model
    }

    /// Reported: the ids are not the positions.
    pub fn id(&self) -> usize {
        self.position + 3
    }

    /// The minor numbers of the nodes for the GPU instance, and for its one compute instance.
    pub fn minors(&self) -> [usize; 2] {
        let own = instance_minor(self.parent, self.id());
        [own, own + 1]
    }
}

fn instance_minor(card: usize, id: usize) -> usize {
    FIRST_MINOR + (card * NUMBERED_INSTANCES + id) * (1 + NUMBERED_COMPUTE_INSTANCES)
}

/// The text of `MIG_MINORS_FILE`.
pub fn mig_minors(cards: usize) -> String {
    let mut text = String::from("config 1\nmonitor 2\n");
    for card in 0..cards {
        for id in 0..NUMBERED_INSTANCES {
            let minor = instance_minor(card, id);
            text += &format!("gpu{card}/gi{id}/access {minor}\n");
            for compute in 0..NUMBERED_COMPUTE_INSTANCES {
                text += &format!("gpu{card}/gi{id}/ci{compute}/access {}\n", minor + 1 + compute);
            }
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_division_must_fit_its_card() {
        let divide = |card: &str, names: &[&str]| Division::of(card.parse().unwrap(), names);
        assert_eq!(divide("h100", &["3g.40gb", " 1G.10GB"]).unwrap().profiles().count(), 2);
        assert!(divide("h100", &["4g.40gb"; 2]).unwrap_err().contains("do not fit"));
        assert!(divide("a100", &["3g.40gb"]).unwrap_err().contains("choose from 1g.5gb"));
        assert!(divide("t4", &["1g.5gb"]).unwrap_err().contains("no MIG"));
    }
}
