//! One quota for many processes, without a lock.
//!
//! A process writes only its own counters. It first earmarks the bytes that it wants, and then adds up everyone's
//! counters. So of two processes that race, at least one sees the other's earmark.

use crate::atomic::{AtomicU64, Ordering::SeqCst, fence};

/// The bytes of one process on one slice.
#[repr(C)]
#[derive(Default)]
pub struct Holdings {
    held: AtomicU64,
    /// The bytes that the process is about to ask the driver for.
    earmarked: AtomicU64,
    /// The sum of all bytes ever earmarked or added. With it, the audit bounds what was held between two looks.
    granted: AtomicU64,
    /// The part of `held` that NVML does not show: managed memory, and what is only promised.
    off_card: AtomicU64,
    /// The part of `held` that other processes may have mapped.
    exported: AtomicU64,
    /// Other processes' memory that this one keeps alive.
    imported: AtomicU64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortfall {
    /// The memory that is already held leaves no room.
    Full,
    /// Only other earmarks are in the way, and they may yet be withdrawn.
    Contended,
}

/// Bytes that are set aside under the quota. Dropping the earmark withdraws it.
#[must_use]
pub struct Earmark<'a> {
    own: &'a Holdings,
    bytes: u64,
}

/// Returns the bytes that these processes hold together.
///
/// Shared memory is charged to its exporter, and the driver does not say which export an import is. But if a
/// process imports more than all live exports, their exporter has freed the difference. That still takes room on
/// the card, so it is counted too.
pub fn tenant_total<'a>(all: impl Iterator<Item = &'a Holdings>, with_earmarks: bool) -> u64 {
    let mut total = 0u64;
    let mut exported = 0u64;
    let mut imported = 0u64;
    for process in all {
        // Bytes enter `held` before they leave `earmarked`: read in this order, they are never missed.
        let earmarked = if with_earmarks { process.earmarked.load(SeqCst) } else { 0 };
        total = total.saturating_add(earmarked).saturating_add(process.held.load(SeqCst));
        exported = exported.saturating_add(process.exported.load(SeqCst));
        imported = imported.max(process.imported.load(SeqCst));
    }
    total.saturating_add(imported.saturating_sub(exported))
}

/// Returns the part of the tenant's total that only importers keep alive.
pub fn orphaned<'a>(all: impl Iterator<Item = &'a Holdings> + Clone) -> u64 {
    let exported = all.clone().map(Holdings::exported).fold(0, u64::saturating_add);
    all.map(Holdings::imported).max().unwrap_or(0).saturating_sub(exported)
}

fn shift(counter: &AtomicU64, before: u64, after: u64) {
    if before != after {
        // The update cannot fail, since its closure always gives a value.
        let _ = counter
            .fetch_update(SeqCst, SeqCst, |count| Some(count.saturating_add(after).saturating_sub(before)));
    }
}

impl Holdings {
    /// Sets `bytes` aside if they fit under `quota` beside `all` the tenant's holdings, which must include these.
    pub fn earmark<'a>(
        &'a self,
        all: impl Iterator<Item = &'a Self> + Clone,
        bytes: u64,
        quota: u64,
    ) -> Result<Earmark<'a>, Shortfall> {
        if bytes == 0 {
            return Ok(Earmark { own: self, bytes });
        }
        // A hopeless request is never published, so it cannot get in the way of one that fits.
        if tenant_total(all.clone(), false).saturating_add(bytes) > quota {
            return Err(Shortfall::Full);
        }
        self.granted.fetch_add(bytes, SeqCst);
        self.earmarked.fetch_add(bytes, SeqCst);
        let earmark = Earmark { own: self, bytes };
        fence(SeqCst);
        if tenant_total(all, true) <= quota { Ok(earmark) } else { Err(Shortfall::Contended) }
    }

    /// Records a change that the driver has already made, whether or not it fits the quota.
    pub fn adjust(&self, before: u64, after: u64) {
        if after > before {
            self.granted.fetch_add(after - before, SeqCst);
        }
        shift(&self.held, before, after);
    }

    pub fn adjust_off_card(&self, before: u64, after: u64) {
        shift(&self.off_card, before, after);
    }

    pub fn adjust_exported(&self, before: u64, after: u64) {
        shift(&self.exported, before, after);
    }

    pub fn adjust_imported(&self, before: u64, after: u64) {
        shift(&self.imported, before, after);
    }

    pub fn held(&self) -> u64 {
        self.held.load(SeqCst)
    }

    /// The most that NVML should show for this process now.
    pub fn on_card(&self) -> u64 {
        self.earmarked.load(SeqCst).saturating_add(self.held()).saturating_sub(self.off_card.load(SeqCst))
    }

    pub fn earmarked(&self) -> u64 {
        self.earmarked.load(SeqCst)
    }

    pub fn exported(&self) -> u64 {
        self.exported.load(SeqCst)
    }

    pub fn imported(&self) -> u64 {
        self.imported.load(SeqCst)
    }

    pub fn granted(&self) -> u64 {
        self.granted.load(SeqCst)
    }

    /// Empties the holdings, except for `exports` bytes, which stay held and exported.
    pub(crate) fn clear(&self, exports: u64) {
        self.earmarked.store(0, SeqCst);
        self.off_card.store(0, SeqCst);
        self.imported.store(0, SeqCst);
        self.held.store(exports, SeqCst);
        self.exported.store(exports, SeqCst);
    }
}

impl Earmark<'_> {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Replaces the earmark with the bytes that the call really took.
    pub fn commit(self, taken: u64) {
        self.own.adjust(0, taken);
    }
}

impl Drop for Earmark<'_> {
    fn drop(&mut self) {
        shift(&self.own.earmarked, self.bytes, 0);
    }
}
