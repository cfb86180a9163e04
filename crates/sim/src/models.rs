//! The cards that can be simulated.

use std::{fmt, str::FromStr};

pub const MIB: u64 = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Model {
    pub key: &'static str,
    pub name: &'static str,
    pub total: u64,
    /// The bytes that the driver keeps for itself.
    pub reserved: u64,
    pub context: u64,
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    pub capability: (u32, u32),
}

/// Sizes and multiprocessors are documented. The H100's reserve and context are those measured on
/// an H200, which has the same chip; the others' are assumed.
static MODELS: [Model; 5] = [
    model("t4", "Tesla T4 (simulated)", [15_360, 430, 105], (40, 1024), (7, 5)),
    model("v100", "Tesla V100-SXM2-32GB (simulated)", [32_768, 268, 311], (80, 2048), (7, 0)),
    model("a100", "NVIDIA A100-SXM4-40GB (simulated)", [40_960, 520, 421], (108, 2048), (8, 0)),
    model("h100", "NVIDIA H100 80GB HBM3 (simulated)", [81_559, 615, 523], (132, 2048), (9, 0)),
    model("rtx4090", "NVIDIA GeForce RTX 4090 (simulated)", [24_564, 470, 386], (128, 1536), (8, 9)),
];

pub(crate) const fn model(
    key: &'static str,
    name: &'static str,
    [total, reserved, context]: [u64; 3],
    (multiprocessors, threads_per_multiprocessor): (u32, u32),
    capability: (u32, u32),
) -> Model {
    Model {
        key,
        name,
        total: total * MIB,
        reserved: reserved * MIB,
        context: context * MIB,
        multiprocessors,
        threads_per_multiprocessor,
        capability,
    }
}

impl Model {
    pub fn usable(&self) -> u64 {
        self.total - self.reserved
    }

    pub fn has_mig(&self) -> bool {
        ["a100", "h100"].contains(&self.key)
    }

    /// Assumed, as the worst case: NVML reports no Xids and no error counts for such a card.
    pub fn is_geforce(&self) -> bool {
        self.name.contains("GeForce")
    }

    pub fn resident_threads(&self) -> u64 {
        u64::from(self.multiprocessors * self.threads_per_multiprocessor)
    }

    pub(crate) fn number(&self) -> usize {
        MODELS.iter().position(|model| model == self).unwrap_or(0)
    }

    pub(crate) fn numbered(number: usize) -> &'static Self {
        &MODELS[number]
    }
}

#[derive(Debug)]
pub struct UnknownModel;

impl fmt::Display for UnknownModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no such card; choose from {}", MODELS.each_ref().map(|model| model.key).join(", "))
    }
}

impl std::error::Error for UnknownModel {}

impl FromStr for &'static Model {
    type Err = UnknownModel;

    fn from_str(text: &str) -> Result<Self, UnknownModel> {
        MODELS.iter().find(|model| model.key.eq_ignore_ascii_case(text.trim())).ok_or(UnknownModel)
    }
}
