//! The drivers that can be simulated, and how they differ.

use crate::behaviour::Behaviour;
use crate::interface;
use crate::mig::Division;
use crate::models::Model;
use crate::sharing::ComputeMode;
use crate::wiring::Wiring;
use std::collections::BTreeSet;
use std::str::FromStr;

#[derive(Debug, PartialEq, Eq)]
pub struct Driver {
    pub branch: u32,
    /// A release of the branch that has all the faults below.
    pub version: &'static str,
    pub cuda: i32,
}

/// The first driver is the one that was measured.
pub static DRIVERS: [Driver; 7] = [
    Driver { branch: 580, version: "580.00.00", cuda: 13000 },
    Driver { branch: 615, version: "615.71.09", cuda: 13040 },
    Driver { branch: 595, version: "595.45.04", cuda: 13020 },
    Driver { branch: 570, version: "570.86.15", cuda: 12080 },
    Driver { branch: 550, version: "550.54.15", cuda: 12040 },
    Driver { branch: 535, version: "535.54.03", cuda: 12020 },
    Driver { branch: 470, version: "470.256.02", cuda: 11040 },
];

impl Driver {
    pub fn has(&self, since: i32) -> bool {
        since <= self.cuda
    }

    /// Returns a copy of a stand-in library in which the exports that this driver lacks are renamed, so that
    /// nobody finds them.
    pub fn fit(&self, library: &[u8]) -> Vec<u8> {
        let later = interface::cuda().chain(interface::nvml()).filter(|(_, since)| !self.has(*since));
        let lacking: BTreeSet<&[u8]> = later.map(|(name, _)| name.as_bytes()).collect();
        let mut fitted = library.to_vec();
        for text in fitted.split_mut(|&byte| byte == 0).filter(|text| text.len() > 4) {
            if lacking.contains(&*text) {
                text[0] = b'_';
            }
        }
        fitted
    }

    /// From the open kernel modules: inside a pid namespace, NVML gives zero for each process's memory.
    pub fn hides_memory_in_containers(&self) -> bool {
        self.branch <= 560
    }

    pub fn has_memory_limits(&self) -> bool {
        self.branch >= 615
    }

    /// From the open kernel modules: NVML lists a process under the id of the thread that opened the driver.
    pub fn lists_threads(&self) -> bool {
        self.branch <= 570
    }

    /// From its header: each entry of the third list of processes has eight more bytes.
    pub fn has_wide_process_entries(&self) -> bool {
        self.branch == 535
    }

    /// Documented: `cuStreamGetCtx` refuses a green context's stream.
    pub fn hides_green_streams(&self) -> bool {
        (12060..=12090).contains(&self.cuda)
    }
}

/// A card to simulate, as in `h100`, `h100@535`, `h100+short-slices`, `t4+exclusive` or `h100+3g.40gb+1g.10gb`.
/// A machine has one driver, so naming it once is enough.
#[derive(Debug, Clone, Copy)]
pub struct Simulated {
    pub model: &'static Model,
    pub driver: Option<&'static Driver>,
    pub behaviour: Behaviour,
    pub compute_mode: ComputeMode,
    pub division: Division,
    pub wiring: Wiring,
}

impl FromStr for Simulated {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (card, words) = text.split_once('+').unwrap_or((text, ""));
        let mut profiles = Vec::new();
        let mut timings = Vec::new();
        let mut compute_mode = ComputeMode::default();
        for word in words.split('+') {
            if Division::looks_like_profile(word) {
                profiles.push(word);
            } else if let Ok(mode) = word.parse() {
                compute_mode = mode;
            } else {
                timings.push(word);
            }
        }
        let (model, branch) = match card.split_once('@') {
            Some((model, branch)) => (model, Some(branch)),
            None => (card, None),
        };
        let driver = |branch: &str| {
            DRIVERS.iter().find(|driver| branch.trim().parse() == Ok(driver.branch)).ok_or_else(|| {
                let branches = DRIVERS.each_ref().map(|driver| driver.branch.to_string());
                format!("no such driver; choose from {}", branches.join(", "))
            })
        };
        let model = model.parse().map_err(|cause| format!("{cause}"))?;
        Ok(Self {
            model,
            compute_mode,
            division: Division::of(model, &profiles)?,
            driver: branch.map(driver).transpose()?,
            behaviour: timings.join("+").parse()?,
            wiring: Wiring::default(),
        })
    }
}
