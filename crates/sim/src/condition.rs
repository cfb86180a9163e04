//! A card's faults. Only NVML shows them: programs run on.

const KEPT_XIDS: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Condition {
    pub is_lost: bool,
    pub needs_reset: bool,
    /// Every NVML call about the card blocks.
    pub hangs: bool,
    pub is_in_mig_mode: bool,
    /// The card has no memory of its own, as a GB10, so NVML gives no figures for its memory.
    pub shares_host_memory: bool,
    pub xid_count: usize,
    xids: [u64; KEPT_XIDS],
}

impl Condition {
    /// Documented: 79 is a card that has fallen off the bus, and these others call for a reset.
    pub fn raise(&mut self, xid: u64) {
        self.is_lost |= xid == 79;
        self.needs_reset |= [48, 95, 119, 120].contains(&xid);
        self.xids[self.xid_count % KEPT_XIDS] = xid;
        self.xid_count += 1;
    }

    /// `number` counts from the first Xid that the card ever raised.
    pub fn xid(&self, number: usize) -> Option<u64> {
        (number < self.xid_count).then(|| self.xids[number % KEPT_XIDS])
    }

    pub fn reset(&mut self) {
        *self = Self { xid_count: self.xid_count, xids: self.xids, ..Self::default() };
    }
}
