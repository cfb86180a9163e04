//! The time between a tenant's SIGTERM and its SIGKILL.

use gpuslice_admin::api::LONGEST_RETURN;
use std::time::Duration;

/// How long a tenant has to end after each signal.
pub const GRACE: Duration = Duration::from_secs(5);

/// Times are by the steady clock.
#[derive(Clone, Copy)]
pub struct Ending {
    pub began: u64,
    grace_began: u64,
}

impl Ending {
    pub fn begin(now: u64) -> Self {
        Self { began: now, grace_began: now }
    }

    /// Starts the grace anew for a tenant that waits for its memory, without which it cannot save its work.
    pub fn put_off(&mut self, now: u64) {
        self.grace_began = now.min(self.began + LONGEST_RETURN.as_millis() as u64);
    }

    /// Returns for how long the tenant has been due for SIGKILL, or None during its grace.
    pub fn overdue(&self, now: u64) -> Option<Duration> {
        Duration::from_millis(now.saturating_sub(self.grace_began)).checked_sub(GRACE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grace_starts_when_a_tenant_is_back_and_not_later_than_its_limit() {
        let mut ending = Ending { began: 0, grace_began: 0 };
        assert_eq!([4999, 5000].map(|now| ending.overdue(now).is_some()), [false, true]);
        ending.put_off(4000);
        assert_eq!([8999, 9000].map(|now| ending.overdue(now).is_some()), [false, true]);
        ending.put_off(125_000);
        assert!(ending.overdue(125_000).is_some());
    }
}
