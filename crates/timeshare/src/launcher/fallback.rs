//! While there is no daemon, a slice grants itself its share, in a window that overlaps no other.

use super::shared::{Permit, Shared};
use crate::tuning::{POLL_PERIOD, TICK};
use gpuslice_abi::Nanos;

#[derive(Default)]
pub(super) struct Fallback {
    /// A budget, and when it was last raised. Debt carries over from one window to the next.
    earned: Option<(Nanos, Nanos)>,
}

impl Fallback {
    pub fn permit(&mut self, shared: &Shared, now: Nanos) -> Permit {
        let Some(permit) = shared.permit(now) else { return self.own_permit(shared, now) };
        self.earned = None;
        permit
    }

    #[cold]
    fn own_permit(&mut self, shared: &Shared, now: Nanos) -> Permit {
        let window = shared.limits.window();
        let charged = shared.charged();
        let (before, since) = self.earned.unwrap_or((charged, now));
        let income = now.saturating_sub(since).saturating_mul(window.length) / window.period.max(1);
        let budget =
            before.saturating_add(income).min(charged.saturating_add(window.length.saturating_mul(2)));
        self.earned = Some((budget, now));
        let opens_in = window.opens_in(now);
        Permit {
            // Time that light neighbours took from the slice's window is made up outside the window.
            gate: (opens_in == 0 || budget.saturating_sub(charged) > window.length).into(),
            budget,
            depth: window.length,
            changes_in: Some(if opens_in == 0 { POLL_PERIOD } else { opens_in.min(TICK) }),
        }
    }
}
