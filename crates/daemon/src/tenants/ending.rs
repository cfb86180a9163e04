//! The time between a tenant's SIGTERM and its SIGKILL. It is noted in a file, so the next daemon goes on with it.

use crate::os::processes::ProcessId;
use crate::state::files::{read_stored, store_for_this_boot};
use gpuslice_admin::api::LONGEST_RETURN;
use serde::{Deserialize, Serialize};
use std::{fs, path::Path, time::Duration};

/// How long a tenant has to end after each signal.
pub const GRACE: Duration = Duration::from_secs(5);
const FILE: &str = "ending";

/// Times are by the steady clock.
#[derive(Clone, Copy)]
pub struct Ending {
    began: u64,
    grace_began: u64,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    began: u64,
    /// Some may bear no mark of the tenant, and lose their ancestors at SIGTERM.
    processes: Vec<ProcessId>,
}

impl Ending {
    pub fn begin(now: u64) -> Self {
        Self { began: now, grace_began: now }
    }

    /// On a full disk it lasts as long as this daemon does.
    pub fn store(&self, folder: &Path, processes: Vec<ProcessId>) {
        let _ = store_for_this_boot(&folder.join(FILE), &Stored { began: self.began, processes }, 0o600);
    }

    pub fn load(folder: &Path) -> Option<(Self, Vec<ProcessId>)> {
        let Stored { began, processes } = read_stored(&folder.join(FILE)).ok()??;
        Some((Self::begin(began), processes))
    }

    pub fn clear(folder: &Path) {
        let _ = fs::remove_file(folder.join(FILE));
    }

    /// For a tenant that waits for its memory, without which it cannot save its work.
    pub fn put_off(&mut self, now: u64) {
        self.grace_began = now.min(self.began + LONGEST_RETURN.as_millis() as u64);
    }

    /// For how long it has been due for SIGKILL.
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
