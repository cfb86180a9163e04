//! One slice as the mover follows it: what its processes report, and the orders that they have been given.

use crate::books::ending::GRACE;
use crate::os::{marks::Marks, processes::ProcessId, processes::is_stopped, sync::now};
use crate::tenants::folder::Folder;
use gpuslice_abi::{
    Holdings, MILLIS, Nanos, Obstacle, Orders, Place, Residency, SliceLimits, Usage, Whereabouts, room_needed,
};
use gpuslice_admin::api;
use gpuslice_allocation::swapping::{Member, Mobility, Situation, expected_move};
use std::sync::{Arc, atomic::Ordering::SeqCst};

const SECOND: Nanos = 1000 * MILLIS;
/// A process that has not begun by then is stopped, as by Ctrl-Z.
const LONGEST_ANSWER: Nanos = 2 * SECOND;
const PAUSE_AFTER_REFUSAL: Nanos = 5 * SECOND;
const SILENT: &str = "does not answer: it is stopped, or has ended and left its memory to a forked child";

/// The driver's calls can hang, and others must not wait for that for ever.
fn longest_move(bytes: u64) -> Nanos {
    20 * SECOND + 6 * expected_move(bytes)
}

/// A process that holds memory, on the card or on the host.
struct Process {
    slot: u32,
    place: Place,
    held: u64,
    wants_back: bool,
    /// The process was stopped in the midst of a move, as by Ctrl-Z.
    is_stopped: bool,
    /// For a process on the card: the last order to leave that it could not follow, and why.
    declined: Option<(u32, Obstacle)>,
    /// How long the driver took for the last copy in each direction.
    copied_out_in: Nanos,
    copied_back_in: Nanos,
}

/// An order to move that has not been carried out yet.
#[derive(Clone, Copy)]
struct Move {
    since: Nanos,
    bytes: u64,
}

/// A move that has ended well.
pub struct FinishedMove {
    pub bytes: u64,
    pub took: Nanos,
}

/// A pause in which the slice is left alone, after an order has come to nothing.
#[derive(Clone, Copy)]
struct Refusal {
    until: Nanos,
    mobility: Mobility,
    reason: &'static str,
}

/// One reading of the slice's shared files.
#[derive(Default)]
struct Sight {
    processes: Vec<Process>,
    need: u64,
    on_card: u64,
    calls: u64,
    is_in_call: bool,
    obstacle: Option<Obstacle>,
}

/// The mover's report to the rest of the daemon, on a tenant that is or was suspendable.
#[derive(Clone, Default)]
pub struct Report {
    pub shown: api::Suspension,
    /// An obstacle for which the tenant asks to be resident.
    pub lasting_obstacle: Option<Obstacle>,
    /// How often an order to leave has come to nothing.
    pub failed_exits: u64,
    /// How often a process has not answered its order to come back.
    pub failed_returns: u64,
    pub is_all_out: bool,
    pub is_all_in: bool,
    /// The tenant wants its memory back, and has to wait for that.
    pub is_coming_back: bool,
}

pub struct Tracker {
    pub folder: Arc<Folder>,
    slice: usize,
    sight: Sight,
    pub member: Member,
    leaving: Option<Move>,
    restoring: Option<Move>,
    refusal: Option<Refusal>,
    /// A user has asked for the tenant to come back, whether its processes want to or not.
    is_called_back: bool,
    /// The slice is leaving because another one needs its room.
    is_evicted: bool,
    hurried_until: Nanos,
    /// When the tenant was last active before it left.
    left_after: Option<Nanos>,
    /// How often in a row the tenant has come straight back.
    quick_returns: u32,
    /// Since when no room could be made for the slice.
    hopeless_since: Option<Nanos>,
    /// Until when allocations that lack room fail instead of waiting.
    denied_until: Nanos,
    looked_at: Nanos,
    /// When memory last left the slice or came back.
    pub changed_at: Nanos,
    report: Report,
}

fn count_move(moves: &mut Option<api::Moves>, took: Nanos, copying: Nanos) {
    let moves = moves.get_or_insert_default();
    let seconds = took as f64 / 1e9;
    moves.count += 1;
    moves.seconds += seconds;
    moves.last_seconds = seconds;
    moves.last_copy_seconds = copying.min(took) as f64 / 1e9;
}

/// Returns true if the process in this slot is stopped. The pid of a process in a container means another process
/// here, so a stop in a container is not seen.
fn is_slot_stopped(folder: &Folder, usage: &Usage, slot: usize) -> bool {
    let Some(slot) = usage.taken_slots().nth(slot) else { return false };
    let pid = slot.pid.load(SeqCst) as i32;
    if !is_stopped(pid) {
        return false;
    }
    let Ok(Some(process)) = ProcessId::find(pid) else { return false };
    let Ok(Some(marks)) = Marks::of(process) else { return false };
    marks.folder.as_ref() == Some(&folder.path)
}

/// Returns true if some processes ask for more room, and all of those are stopped.
fn are_askers_stopped(folder: &Folder, usage: &Usage, whereabouts: &[Whereabouts]) -> bool {
    let asks = |(memory, process): (&Holdings, &Whereabouts)| {
        memory.earmarked() > 0
            || process.needs_quota.load(SeqCst) != 0
            || process.wants_back.load(SeqCst) != 0
    };
    let processes = usage.holdings(0).zip(whereabouts).enumerate();
    let askers = Vec::from_iter(processes.filter(|(_, process)| asks(*process)).map(|(slot, _)| slot));
    !askers.is_empty() && askers.iter().all(|&slot| is_slot_stopped(folder, usage, slot))
}

impl Tracker {
    /// Orders that an earlier daemon has given stay in force.
    pub fn new(folder: Arc<Folder>, slice: usize) -> Self {
        let now = now();
        let orders = &folder.limits.orders;
        let quota = folder.limits.slices[slice].quota.load(SeqCst);
        let earlier_move = Move { since: now, bytes: quota };
        let leaving = (orders.leave.load(SeqCst) != 0).then_some(earlier_move);
        let restoring = (orders.restorer.load(SeqCst) != 0).then_some(earlier_move);
        Self {
            folder,
            slice,
            sight: Default::default(),
            member: Member { arrived_at: now, active_at: now, ..Member::default() },
            leaving,
            restoring,
            refusal: Default::default(),
            is_called_back: Default::default(),
            is_evicted: false,
            hurried_until: 0,
            left_after: Default::default(),
            quick_returns: Default::default(),
            hopeless_since: Default::default(),
            denied_until: Default::default(),
            looked_at: now,
            changed_at: now,
            report: Default::default(),
        }
    }

    fn orders(&self) -> &Orders {
        &self.folder.limits.orders
    }

    fn limits(&self) -> &SliceLimits {
        &self.folder.limits.slices[self.slice]
    }

    pub fn residency(&self) -> Residency {
        self.orders().residency.get()
    }

    fn read(&self) -> Sight {
        let quota = self.limits().quota.load(SeqCst);
        self.folder.live_usage(|usage| {
            let whereabouts = self.folder.whereabouts(usage);
            if self.is_called_back {
                // This changes only the daemon's copy.
                for process in &whereabouts {
                    process.wants_back.store(1, SeqCst);
                }
            }
            let mut sight = Sight { need: room_needed(usage, &whereabouts, quota), ..Sight::default() };
            if let Some(ceiling) = self.limits().ceiling()
                && ceiling < sight.need
                && are_askers_stopped(&self.folder, usage, &whereabouts)
            {
                // The slice gets no more room, but keeps what it was given, which it may be about to use.
                sight.need = ceiling;
            }
            for (slot, memory) in usage.holdings(self.slice).enumerate() {
                let own = whereabouts.get(slot);
                if own.is_none_or(|own| matches!(own.place.get(), Place::Card | Place::Draining)) {
                    let allocated = memory.on_card().saturating_sub(memory.earmarked());
                    sight.on_card = sight.on_card.saturating_add(allocated).min(quota);
                }
                let Some(own) = own else { continue };
                let (calls, is_in_call) = own.activity();
                sight.calls += calls;
                sight.is_in_call |= is_in_call;
                let obstacle = own.obstacle.get();
                if sight.obstacle.is_none() && obstacle != Obstacle::None {
                    sight.obstacle = Some(obstacle);
                }
                let place = own.place.get();
                if memory.held() == 0 && place == Place::Card {
                    continue;
                }
                let is_in_move = matches!(place, Place::Draining | Place::CopyingOut | Place::CopyingIn);
                let declined = (own.declined.load(SeqCst), own.declined_for.get());
                sight.processes.push(Process {
                    slot: slot as u32,
                    place,
                    held: memory.held().min(quota),
                    is_stopped: is_in_move && is_slot_stopped(&self.folder, usage, slot),
                    wants_back: own.wants_back.load(SeqCst) != 0,
                    declined: (place == Place::Card).then_some(declined),
                    copied_out_in: own.copied_out_in.load(SeqCst),
                    copied_back_in: own.copied_back_in.load(SeqCst),
                });
            }
            sight
        })
    }

    fn any_at(&self, places: &[Place]) -> bool {
        self.sight.processes.iter().any(|process| places.contains(&process.place))
    }

    fn is_stopped_in_move(&self) -> bool {
        self.sight.processes.iter().any(|process| process.is_stopped)
    }

    fn next_to_restore(&self) -> Option<&Process> {
        self.sight.processes.iter().find(|process| process.place == Place::Host && process.wants_back)
    }

    /// Follows the order to leave, and ends it once it has succeeded or failed. Returns the move if it has succeeded.
    fn follow_exit(&mut self, now: Nanos) -> Option<FinishedMove> {
        let Move { since, bytes } = self.leaving?;
        let order = self.orders().leave.load(SeqCst);
        let declined =
            self.sight.processes.iter().find_map(|process| process.declined.filter(|(to, _)| *to == order));
        let is_moving = self.any_at(&[Place::Draining, Place::CopyingOut]);
        let failure = match declined {
            _ if self.is_stopped_in_move() => Some((Mobility::Later, SILENT)),
            _ if is_moving && now - since < longest_move(bytes) => return None,
            _ if is_moving => Some((Mobility::Never, "has not finished its move, as when the driver hangs")),
            Some((_, Obstacle::Busy)) => Some((Mobility::Later, Obstacle::Busy.in_words())),
            Some((_, obstacle)) => Some((Mobility::Never, obstacle.in_words())),
            // All processes have left.
            None if !self.any_at(&[Place::Card, Place::CopyingIn]) => None,
            None if now - since.max(self.changed_at) < LONGEST_ANSWER => {
                self.folder.signal();
                return None;
            }
            None => Some((Mobility::Later, SILENT)),
        };
        self.orders().leave.store(0, SeqCst);
        self.leaving = None;
        self.changed_at = now;
        let was_evicted = std::mem::take(&mut self.is_evicted);
        if let Some((mobility, reason)) = failure {
            self.refusal = Some(Refusal { until: now + PAUSE_AFTER_REFUSAL, mobility, reason });
            self.report.failed_exits += 1;
            return None;
        }
        // A busy tenant wants back at once, and with its old ceiling it would pass those who wait.
        if was_evicted {
            self.set_ceiling(Some(self.sight.on_card));
        }
        let copying = self.sight.processes.iter().map(|process| process.copied_out_in).max()?;
        let took = now - since;
        count_move(&mut self.report.shown.moves_out, took, copying);
        Some(FinishedMove { bytes, took })
    }

    /// Follows the order to come back, as `follow_exit` does the order to leave.
    fn follow_return(&mut self, now: Nanos) -> Option<FinishedMove> {
        let Move { since, bytes } = self.restoring?;
        let restorer = self.orders().restorer.load(SeqCst);
        let process = self.sight.processes.iter().find(|process| process.slot + 1 == restorer);
        let place = process.map(|process| process.place);
        let copying = process.map(|process| process.copied_back_in);
        match place {
            Some(Place::CopyingIn) if now - since < longest_move(bytes) && !self.is_stopped_in_move() => {
                return None;
            }
            Some(Place::Host) if now - since < LONGEST_ANSWER && !self.lacks_room() => return None,
            Some(Place::Host) if now - since >= LONGEST_ANSWER => {
                self.refusal = Some(Refusal {
                    until: now + PAUSE_AFTER_REFUSAL,
                    mobility: Mobility::Later,
                    reason: SILENT,
                });
                self.report.failed_returns += 1;
                // The wish is withdrawn, or the room would be kept for the process for as long as it is stopped.
                self.is_called_back = false;
                self.folder.withdraw_wish_to_return(restorer - 1);
            }
            _ => {}
        }
        self.orders().restorer.store(0, SeqCst);
        // The process may have begun to move just now. It then keeps its room, but others may be restored too.
        self.restoring = None;
        self.changed_at = now;
        self.member.arrived_at = now;
        self.member.active_at = now;
        if place != Some(Place::Card) {
            return None;
        }
        let took = now - since;
        count_move(&mut self.report.shown.moves_in, took, copying?);
        Some(FinishedMove { bytes, took })
    }

    fn lacks_room(&self) -> bool {
        self.limits().ceiling().is_some_and(|ceiling| ceiling < self.sight.need)
    }

    /// Learns how long the tenant usually pauses. One that wants back sooner than its stay on the card would last was
    /// not idle. If that happens twice in a row, such pauses are its habit.
    fn learn_pause(&mut self, situation: &Situation) {
        let Some(active_at) = self.left_after.take() else { return };
        let pause = situation.now - active_at;
        self.quick_returns =
            if pause < situation.turn(self.member.need) { self.quick_returns + 1 } else { 0 };
        self.member.usual_pause = (self.quick_returns >= 2).then_some(pause);
    }

    /// Brings `member` up to date. Returns a move that has just ended well.
    pub fn look(&mut self, situation: &Situation) -> Option<FinishedMove> {
        let now = situation.now;
        let sight = self.read();
        let was_waiting = self.member.is_waiting();
        if sight.calls != self.sight.calls || sight.is_in_call {
            self.member.active_at = now;
        }
        if sight.on_card < self.sight.on_card || sight.processes.len() < self.sight.processes.len() {
            self.changed_at = now;
        }
        if self.sight.processes.is_empty() {
            self.member.arrived_at = now;
        }
        self.sight = sight;
        let finished_exit = self.follow_exit(now);
        let finished_return = self.follow_return(now);
        self.is_called_back &= self.any_at(&[Place::Host, Place::CopyingOut]);
        if self.refusal.is_some_and(|refusal| refusal.until <= now) {
            self.refusal = None;
        }
        let quota = self.limits().quota.load(SeqCst);
        let is_suspendable = self.residency() == Residency::Suspendable;
        let is_silent = self.refusal.is_some_and(|refusal| refusal.reason == SILENT);
        self.member = Member {
            is_suspendable,
            is_ending: now < self.hurried_until,
            quota,
            ceiling: self.limits().ceiling().unwrap_or(quota).min(quota),
            need: if is_suspendable { self.sight.need } else { quota },
            on_card: self.sight.on_card,
            wants_restore: self.next_to_restore().is_some() && self.restoring.is_none() && !is_silent,
            mobility: self.mobility(),
            ..self.member
        };
        if self.member.wants_restore {
            self.learn_pause(situation);
        }
        match was_waiting {
            true => self.report.shown.waited_seconds += (now - self.looked_at) as f64 / 1e9,
            false => self.member.waiting_since = now,
        }
        self.looked_at = now;
        finished_exit.or(finished_return)
    }

    fn mobility(&self) -> Mobility {
        if self.leaving.is_some() {
            Mobility::Leaving
        } else if self.sight.obstacle.is_some() {
            Mobility::Never
        } else if self.is_stopped_in_move() {
            Mobility::Later
        } else {
            self.refusal.map_or(Mobility::Free, |refusal| refusal.mobility)
        }
    }

    pub fn is_restoring(&self) -> bool {
        self.restoring.is_some()
    }

    pub fn is_moving(&self) -> bool {
        self.leaving.is_some() || self.restoring.is_some()
    }

    pub fn copying_out(&self) -> u64 {
        self.leaving.map_or(0, |leaving| leaving.bytes)
    }

    pub fn is_suspended(&self) -> bool {
        self.report.is_all_out && self.any_at(&[Place::Host]) && !self.is_restoring()
    }

    /// Returns true if the card still needs the mover for this slice's sake.
    pub fn may_be_away(&self) -> bool {
        self.member.is_suspendable || self.any_at(&[Place::CopyingOut, Place::Host, Place::CopyingIn])
    }

    pub fn set_ceiling(&self, bytes: Option<u64>) {
        if self.limits().ceiling() != bytes {
            self.limits().set_ceiling(bytes);
            self.folder.signal();
        }
    }

    /// Lowers the ceiling to what the slice needs. If an earmark has come in meanwhile, the old ceiling is put back.
    pub fn trim(&self) {
        let old = self.member.ceiling;
        let new = self.member.need.max(self.member.on_card);
        if self.member.is_suspendable && new < old {
            self.limits().set_ceiling(Some(new));
            if self.read().need > new {
                self.set_ceiling(Some(old));
            }
        }
    }

    /// Orders the tenant off the card. `others` is the memory that is on its way to the host already.
    pub fn order_out(&mut self, others: u64) {
        if self.leaving.is_some() {
            return;
        }
        let now = now();
        let bytes = self.member.on_card;
        // Each order needs a new number, which must not be zero.
        let order = (now / 1000) as u32 | 1;
        self.orders().copying.store(others + bytes, SeqCst);
        self.orders().leave.store(order, SeqCst);
        self.leaving = Some(Move { since: now, bytes });
        self.left_after = Some(self.member.active_at);
        self.is_called_back = false;
        self.folder.signal();
    }

    /// Like `order_out`, for the sake of another slice that needs the room.
    pub fn evict(&mut self, others: u64) {
        self.is_evicted = true;
        self.order_out(others);
    }

    pub fn order_in(&mut self) {
        let Some(&Process { slot, held, .. }) = self.next_to_restore() else { return };
        self.orders().restorer.store(slot + 1, SeqCst);
        self.restoring = Some(Move { since: now(), bytes: held });
        self.folder.signal();
    }

    /// Lets a tenant that is ending come back first, and stay on the card. That lasts only as long as its grace,
    /// since a slice of `create` outlives a stop.
    pub fn hurry(&mut self) {
        self.hurried_until = now() + GRACE.as_nanos() as Nanos + SECOND;
    }

    pub fn call_back(&mut self) {
        self.is_called_back = true;
    }

    pub fn refuse_for_host(&mut self) {
        let reason = "cannot move out, as the host has no room for the copy";
        self.refusal = Some(Refusal { until: now() + SECOND, mobility: Mobility::Free, reason });
        self.report.failed_exits += 1;
    }

    /// An allocation fails once no room could be made for it for a while, and so do quick repeats of it.
    pub fn note_prospect(&mut self, is_hopeless: bool, now: Nanos) {
        self.hopeless_since = is_hopeless.then(|| self.hopeless_since.unwrap_or(now));
        if self.hopeless_since.is_some_and(|since| now - since > PAUSE_AFTER_REFUSAL / 2) {
            self.denied_until = now + SECOND;
        }
        let is_denied = u32::from(now < self.denied_until);
        let was_denied = self.orders().is_denied.swap(is_denied, SeqCst);
        if was_denied != is_denied {
            self.folder.signal();
        }
    }

    pub fn report(&mut self) -> Option<Report> {
        let state = match () {
            _ if self.any_at(&[Place::Lost]) => "lost",
            _ if self.any_at(&[Place::CopyingIn]) => "moving in",
            _ if self.any_at(&[Place::Draining, Place::CopyingOut]) => "moving out",
            _ if self.member.is_waiting() || self.is_restoring() => "waiting",
            _ if self.any_at(&[Place::Host]) => "suspended",
            _ if self.member.is_suspendable => "on the card",
            _ => "resident",
        };
        let no_room = self.hopeless_since.map(|_| "waits, as nobody on the card can move out");
        let obstacle = self.sight.obstacle.map(Obstacle::in_words);
        let refusal = self.refusal.map(|refusal| refusal.reason);
        let is_away = |process: &&Process| matches!(process.place, Place::Host | Place::CopyingIn);
        let away = self.sight.processes.iter().filter(is_away);
        self.report.shown.memory_on_host_bytes = away.map(|process| process.held).sum();
        self.report.shown.state = state.into();
        self.report.shown.obstacle = obstacle.or(refusal).or(no_room).map(String::from);
        let wants_back = self.sight.processes.iter().any(|process| process.wants_back);
        self.report.is_coming_back = wants_back && state != "lost";
        self.report.lasting_obstacle = self.sight.obstacle;
        self.report.is_all_out = self.leaving.is_none()
            && !self.any_at(&[Place::Card, Place::Draining, Place::CopyingOut, Place::CopyingIn]);
        self.report.is_all_in =
            !self.is_moving() && !self.any_at(&[Place::CopyingOut, Place::Host, Place::CopyingIn]);
        (self.residency() != Residency::Resident).then(|| self.report.clone())
    }
}
