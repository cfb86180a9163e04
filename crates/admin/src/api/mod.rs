//! The messages of the admin API, and what is derived from them.

pub mod application;
pub mod metrics;
pub mod remarks;

tonic::include_proto!("gpuslice.admin.v1");

/// This key is in the metadata of an error that only means that there is no room now.
pub const RETRY_METADATA: &str = "gpuslice-retry";

/// The `request_id` of a Slurm job starts with this.
pub const SLURM_REQUEST: &str = "slurm ";

/// `Stop` waits this long for a suspended tenant to come back to its card, before its grace begins.
pub const LONGEST_RETURN: std::time::Duration = std::time::Duration::from_secs(120);

impl Container {
    pub fn key(&self) -> String {
        format!("{}/{}", self.pod_uid, self.name)
    }
}

/// The namespace, the workload, its container, the model of card, and whether the cards were whole.
pub type WorkloadKey = (String, String, String, String, bool);

impl Workload {
    pub fn key(&self) -> WorkloadKey {
        (self.namespace.clone(), self.name.clone(), self.container.clone(), self.model.clone(), self.whole)
    }

    pub fn add(&mut self, more: &Self) {
        self.occupied_card_seconds += more.occupied_card_seconds;
        self.booked_card_seconds += more.booked_card_seconds;
        self.used_card_seconds += more.used_card_seconds;
        self.booked_byte_seconds += more.booked_byte_seconds;
        self.used_byte_seconds += more.used_byte_seconds;
        self.memory_quota_bytes = self.memory_quota_bytes.max(more.memory_quota_bytes);
        self.memory_peak_bytes = self.memory_peak_bytes.max(more.memory_peak_bytes);
        self.refused |= more.refused;
    }
}

impl StatusResponse {
    pub fn waiting_count(&self) -> usize {
        self.users.iter().map(|user| user.waiting as usize).sum()
    }

    pub fn slices(&self) -> impl Iterator<Item = (&Tenant, &Slice)> {
        self.tenants.iter().flat_map(|tenant| tenant.slices.iter().map(move |slice| (tenant, slice)))
    }

    /// Returns the percentage of its card's time that the slice uses. A slice that nothing limits is not timed,
    /// but if it alone holds memory on the card, the card's figure is its own.
    pub fn core_used_by(&self, slice: &Slice) -> Option<f64> {
        let holders =
            || self.slices().filter(|(_, other)| other.card == slice.card && other.memory_used_bytes > 0);
        let card = || self.cards.iter().find(|card| card.index == slice.card);
        match slice.core_used_percent {
            None if slice.memory_used_bytes == 0 => Some(0.0),
            None if holders().count() == 1 => card()?.core_used_percent.map(f64::from),
            timed => timed,
        }
    }
}

/// A number of seconds, as `--time` takes it.
pub fn in_words(seconds: u64) -> String {
    let units = [(86_400, u64::MAX, 'd'), (3600, 24, 'h'), (60, 60, 'm'), (1, 60, 's')];
    let counts = units.iter().map(|&(length, most, unit)| (seconds / length % most, unit));
    let words: String =
        counts.filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect();
    if words.is_empty() { "0s".into() } else { words }
}
