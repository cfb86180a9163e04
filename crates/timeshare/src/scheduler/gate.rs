//! One contender, wired to its tenant's files.

use super::arbiter::GateOrder;
use super::contender::Observed;
use super::files::{Files, Gauge};
use super::instalments::Instalments;
use crate::tuning::{ACTIVITY_WINDOW, LINGER, MOST_DUE_AT_ONCE};
use core::sync::atomic::Ordering::{Relaxed, Release};
use gpuslice_abi::{Nanos, SliceLimits};

pub struct Gate<F> {
    pub files: F,
    pub slice: usize,
    seen: Observed,
    seen_at: Nanos,
    charged: Option<Nanos>,
    instalments: Instalments,
    arrivals: Option<u64>,
    /// Card time that is charged but not yet shown as use, since the card cannot have done the work yet.
    ahead: i64,
    /// The card time that has counted as use since `show_use` was last called.
    used: Nanos,
}

impl<F: Files> Gate<F> {
    pub fn new(files: F, slice: usize, now: Nanos) -> Self {
        let seen = Observed::default();
        Self {
            files,
            slice,
            seen,
            seen_at: now,
            charged: None,
            instalments: Instalments::default(),
            arrivals: None,
            ahead: 0,
            used: 0,
        }
    }

    pub fn limits(&self) -> &SliceLimits {
        &self.files.limits().slices[self.slice]
    }

    pub fn gauge(&self) -> &Gauge {
        self.files.gauge(self.slice)
    }

    pub fn observe(&mut self, now: Nanos, check_locks: bool) -> Observed {
        let was = self.seen;
        self.seen = self.files.read_usage(|usage| {
            if usage.taken_slots().next().is_none() {
                self.charged.get_or_insert(0);
                return Observed::default();
            }
            let slice = &usage.slices[self.slice];
            let charged = slice.charged.load(Relaxed);
            let ends_at = slice.ends_at.load(Relaxed);
            let spent = charged.wrapping_sub(self.charged.unwrap_or(charged)) as i64;
            self.charged = Some(charged);
            let arrivals = slice.arrivals.load(Relaxed);
            let new_arrivals = arrivals.saturating_sub(self.arrivals.unwrap_or(arrivals));
            self.arrivals = Some(arrivals);
            let busy_at = usage.busy_at(self.slice, now);
            // Work is late only if it was seen running. A process that has lost its CPU says nothing.
            let is_late = ends_at <= now && busy_at.is_some_and(|seen_at| seen_at + LINGER >= ends_at);
            Observed {
                attached: was.attached,
                busy: busy_at.is_some(),
                is_split: usage.presences(self.slice).filter(|process| process.is_busy(now)).count() > 1,
                is_coupled: usage.is_coupled(now, ACTIVITY_WINDOW),
                ends_at: (!is_late).then_some(ends_at),
                asked_at: usage.waiting_at(self.slice, now),
                spent,
                arrivals: new_arrivals,
            }
        });
        self.seen.spent =
            self.instalments.due(self.seen.spent, self.seen.busy, now.saturating_sub(self.seen_at));
        if self.seen.busy || self.seen.asked_at.is_some() || self.seen.spent > 0 {
            self.seen.attached = true;
        } else if check_locks {
            self.seen.attached = self.files.has_gpu_processes();
        }
        self.count_time(was, now);
        self.seen
    }

    /// Counts the time since the last look as use, as far as it was charged. The rest counts as throttled if the slice
    /// wanted the card at that look, and otherwise as idle.
    fn count_time(&mut self, was: Observed, now: Nanos) {
        let span = now.saturating_sub(self.seen_at);
        self.seen_at = now;
        let queued = self.seen.ends_at.filter(|_| self.seen.busy).map_or(0, |end| end.saturating_sub(now));
        self.ahead = (self.ahead + self.seen.spent).clamp(-(ACTIVITY_WINDOW as i64), MOST_DUE_AT_ONCE as i64);
        // The instalments of a longer queue have not reached `ahead` yet.
        let queued = queued.min(MOST_DUE_AT_ONCE / 2);
        let used = (self.ahead.saturating_sub_unsigned(queued).max(0) as Nanos).min(span);
        self.ahead -= used as i64;
        self.used += used;
        if self.files.limits().is_paced(self.slice) {
            let gauge = self.gauge();
            gauge.busy.fetch_add(used, Relaxed);
            let rest = if was.asked_at.is_some() || was.busy { &gauge.throttled } else { &gauge.idle };
            rest.fetch_add(span - used, Relaxed);
        }
    }

    /// Tells the tenant what it used in the `span` since the last call.
    pub fn show_use(&mut self, span: Nanos) {
        let thousandths = (self.used * 1000 / span).min(1000);
        self.used = 0;
        self.limits().recent_use.store(thousandths as u32, Relaxed);
    }

    pub fn set(&self, grant: GateOrder, is_high: bool) {
        let limits = self.limits();
        let budget = grant
            .allowance
            .map_or(0, |allowance| self.charged.unwrap_or(0).saturating_add_signed(allowance).max(1));
        limits.budget.store(budget, Relaxed);
        limits.depth.store(grant.depth, Relaxed);
        let gate = if grant.is_open && is_high { SliceLimits::ON_CALL } else { grant.is_open.into() };
        limits.gate.store(gate, Release);
        if grant.wakes {
            self.files.wake(&limits.gate);
        }
    }
}
