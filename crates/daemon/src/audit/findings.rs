//! Draws conclusions about one slice from successive samples. No I/O.

/// A tenant may be over its quota for this many samples, about two seconds, while a call is undone.
const GRACE: u32 = 7;

/// A slice may pass its quota by this much.
/// A kernel's code is loaded at its first launch, when it is too late to refuse.
pub const TOLERANCE: u64 = 16 << 20;

/// NVML's view of a slice, and the ledger's at the same time.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sample {
    /// The sum over the tenant's processes that NVML gave a figure for.
    pub on_card: u64,
    /// The bytes that the ledger had on the card just before NVML was asked.
    pub explained: u64,
    /// The bytes that the slice was granted while NVML was asked, though they may all have been freed again.
    pub granted_meanwhile: u64,
    pub quota: u64,
    /// The reason why NVML has no figure, where the ledger says that there should be one.
    pub blind: Option<&'static str>,
}

/// A finding counts only once two samples in a row have shown it, since processes start and end between samples.
#[derive(Debug, Clone, Copy, Default)]
pub struct Findings {
    last: Sample,
    unchecked: Option<&'static str>,
    samples_over_quota: u32,
    was_persistent: bool,
}

impl Sample {
    fn excess(&self) -> u64 {
        self.on_card.saturating_sub(self.explained).saturating_sub(self.granted_meanwhile)
    }
}

impl Findings {
    /// Returns the bytes to charge beyond the ledger.
    pub fn add(&mut self, sample: Sample) -> u64 {
        let before = std::mem::replace(&mut self.last, sample);
        let correction = sample.excess().min(before.excess());
        self.unchecked = before.blind.and(sample.blind);
        // Only NVML's figure can put a slice over its quota: the ledger also holds estimates,
        // and memory that other tenants own.
        let is_over = sample.on_card > sample.quota.saturating_add(TOLERANCE);
        self.samples_over_quota = if is_over { self.samples_over_quota.saturating_add(1) } else { 0 };
        correction
    }

    pub fn is_over_quota(&self) -> bool {
        self.samples_over_quota > GRACE
    }

    /// Is true for only one sample, when the grace runs out.
    pub fn has_just_gone_over(&self) -> bool {
        self.samples_over_quota == GRACE + 1
    }

    /// Notes whether the slice runs a kernel that does not end. Returns whether that has just begun.
    pub fn note_persistence(&mut self, is_persistent: bool) -> bool {
        let has_just_begun = is_persistent && !self.was_persistent;
        self.was_persistent = is_persistent;
        has_just_begun
    }

    pub fn unchecked(&self) -> Option<&'static str> {
        self.unchecked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(on_card: u64) -> Sample {
        Sample { on_card, explained: 500, granted_meanwhile: 0, quota: 1000, blind: None }
    }

    #[test]
    fn an_excess_is_charged_on_the_second_sample_and_dropped_on_the_first() {
        let mut findings = Findings::default();
        assert_eq!(
            [900, 500, 800, 900, 900, 400].map(|on_card| findings.add(sample(on_card))),
            [0, 0, 0, 300, 400, 0]
        );
    }

    #[test]
    fn memory_that_came_and_went_during_a_sample_is_no_excess() {
        let (mut findings, busy) = (Findings::default(), Sample { granted_meanwhile: 400, ..sample(900) });
        assert_eq!([busy; 3].map(|sample| findings.add(sample)), [0; 3]);
    }

    #[test]
    fn a_slice_is_over_its_quota_only_after_the_grace() {
        let mut findings = Findings::default();
        for _ in 0..GRACE {
            findings.add(sample(1001 + TOLERANCE));
            assert!(!findings.is_over_quota());
        }
        findings.add(sample(1001 + TOLERANCE));
        assert!(findings.is_over_quota() && findings.has_just_gone_over());
        findings.add(sample(1000 + TOLERANCE));
        assert!(!findings.is_over_quota());
    }

    #[test]
    fn one_missing_figure_is_not_reported() {
        let (mut findings, blind) = (Findings::default(), Sample { blind: Some("why"), ..sample(0) });
        let reasons =
            [blind, blind, sample(500)].map(|sample| (findings.add(sample), findings.unchecked()).1);
        assert_eq!(reasons, [None, Some("why"), None]);
    }
}
