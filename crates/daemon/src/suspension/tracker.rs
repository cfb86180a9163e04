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

/// A process with memory.
struct Process {
    slot: u32,
    place: Place,
    held: u64,
    wants_back: bool,
    /// It was stopped in the midst of a move, as by Ctrl-Z.
    is_stopped: bool,
    declined: Option<(u32, Obstacle)>,
    copied_in: [Nanos; 2],
}

#[derive(Default)]
struct Sight {
    processes: Vec<Process>,
    need: u64,
    on_card: u64,
    calls: u64,
    is_in_call: bool,
    obstacle: Option<Obstacle>,
}

/// What the rest of the daemon is told of a tenant that is or was suspendable.
#[derive(Clone, Default)]
pub struct Report {
    pub shown: api::Suspension,
    /// It asks to be resident for this.
    pub lasting_obstacle: Option<Obstacle>,
    /// How often an order to leave has come to nothing.
    pub failed_exits: u64,
    /// How often a process has not answered its order to come back.
    pub failed_returns: u64,
    pub is_all_out: bool,
    pub is_all_in: bool,
    /// It wants its memory, and has to wait for that.
    pub is_coming_back: bool,
}

pub struct Tracker {
    pub folder: Arc<Folder>,
    slice: usize,
    sight: Sight,
    pub member: Member,
    /// Since when each order has stood, and the bytes that it is about.
    leaving: Option<(Nanos, u64)>,
    restoring: Option<(Nanos, u64)>,
    /// Until when it is left alone, and why.
    refusal: Option<(Nanos, Mobility, &'static str)>,
    is_called_back: bool,
    is_evicted: bool,
    hurried_until: Nanos,
    /// When it was last active before it left, and how often in a row it has come straight back.
    left_after: Option<Nanos>,
    quick_returns: u32,
    hopeless_since: Option<Nanos>,
    denied_until: Nanos,
    looked_at: Nanos,
    /// Memory has left it or come back.
    pub changed_at: Nanos,
    report: Report,
}

fn count(moves: &mut Option<api::Moves>, took: Nanos, copying: Nanos) {
    let (moves, seconds) = (moves.get_or_insert_default(), took as f64 / 1e9);
    (moves.count, moves.seconds) = (moves.count + 1, moves.seconds + seconds);
    (moves.last_seconds, moves.last_copy_seconds) = (seconds, copying.min(took) as f64 / 1e9);
}

/// In a container, a slot's pid is another process's here. So a stop there is not seen.
fn is_slot_stopped(folder: &Folder, usage: &Usage, slot: usize) -> bool {
    let pid = usage.taken_slots().nth(slot).map(|slot| slot.pid.load(SeqCst) as i32);
    let named = |pid| Marks::of(ProcessId::find(pid).ok()??).ok()??.folder;
    pid.filter(|&pid| is_stopped(pid)).and_then(named).is_some_and(|named| named == folder.path)
}

/// Whether only stopped processes ask for more room.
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
        let (now, orders) = (now(), &folder.limits.orders);
        let size = folder.limits.slices[slice].quota.load(SeqCst);
        let [leaving, restoring] =
            [&orders.leave, &orders.restorer].map(|order| (order.load(SeqCst) != 0).then_some((now, size)));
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
            whereabouts
                .iter()
                .filter(|_| self.is_called_back)
                .for_each(|process| process.wants_back.store(1, SeqCst));
            let mut sight = Sight { need: room_needed(usage, &whereabouts, quota), ..Sight::default() };
            if let Some(ceiling) = self.limits().ceiling().filter(|&ceiling| ceiling < sight.need)
                && are_askers_stopped(&self.folder, usage, &whereabouts)
            {
                // It keeps the room that it was given, which it may be about to use.
                sight.need = ceiling;
            }
            for (slot, memory) in usage.holdings(self.slice).enumerate() {
                let own = whereabouts.get(slot);
                if own.is_none_or(|own| matches!(own.place.get(), Place::Card | Place::Draining)) {
                    sight.on_card = sight
                        .on_card
                        .saturating_add(memory.on_card().saturating_sub(memory.earmarked()))
                        .min(quota);
                }
                let Some(own) = own else { continue };
                let (calls, is_in_call) = own.activity();
                (sight.calls, sight.is_in_call) = (sight.calls + calls, sight.is_in_call || is_in_call);
                sight.obstacle =
                    sight.obstacle.or(Some(own.obstacle.get()).filter(|found| *found != Obstacle::None));
                let place = own.place.get();
                sight.processes.extend((memory.held() > 0 || place != Place::Card).then(|| {
                    Process {
                        slot: slot as u32,
                        place,
                        held: memory.held().min(quota),
                        is_stopped: matches!(place, Place::Draining | Place::CopyingOut | Place::CopyingIn)
                            && is_slot_stopped(&self.folder, usage, slot),
                        wants_back: own.wants_back.load(SeqCst) != 0,
                        declined: Some((own.declined.load(SeqCst), own.declined_for.get()))
                            .filter(|_| place == Place::Card),
                        copied_in: [&own.copied_out_in, &own.copied_back_in].map(|time| time.load(SeqCst)),
                    }
                }));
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

    /// Returns the bytes and the time of a move that has ended.
    fn follow_exit(&mut self, now: Nanos) -> Option<(u64, Nanos)> {
        let ((since, bytes), order) = (self.leaving?, self.orders().leave.load(SeqCst));
        let declined =
            self.sight.processes.iter().find_map(|process| process.declined.filter(|(to, _)| *to == order));
        let is_moving = self.any_at(&[Place::Draining, Place::CopyingOut]);
        let failure = match declined {
            _ if self.is_stopped_in_move() => Some((Mobility::Later, SILENT)),
            _ if is_moving && now - since < longest_move(bytes) => return None,
            _ if is_moving => Some((Mobility::Never, "has not finished its move, as when the driver hangs")),
            Some((_, Obstacle::Busy)) => Some((Mobility::Later, Obstacle::Busy.in_words())),
            Some((_, obstacle)) => Some((Mobility::Never, obstacle.in_words())),
            None if !self.any_at(&[Place::Card, Place::CopyingIn]) => None,
            None if now - since.max(self.changed_at) < LONGEST_ANSWER => {
                self.folder.signal();
                return None;
            }
            None => Some((Mobility::Later, SILENT)),
        };
        self.orders().leave.store(0, SeqCst);
        (self.leaving, self.changed_at) = (None, now);
        // A busy tenant wants back at once, and with its old ceiling it would pass those who wait.
        if std::mem::take(&mut self.is_evicted) && failure.is_none() {
            self.set_ceiling(Some(self.sight.on_card));
        }
        if let Some((mobility, reason)) = failure {
            self.refusal = Some((now + PAUSE_AFTER_REFUSAL, mobility, reason));
            self.report.failed_exits += 1;
            return None;
        }
        let copying = self.sight.processes.iter().map(|process| process.copied_in[0]).max()?;
        count(&mut self.report.shown.moves_out, now - since, copying);
        Some((bytes, now - since))
    }

    fn follow_return(&mut self, now: Nanos) -> Option<(u64, Nanos)> {
        let ((since, bytes), restorer) = (self.restoring?, self.orders().restorer.load(SeqCst));
        let process = self.sight.processes.iter().find(|process| process.slot + 1 == restorer);
        let (place, copying) = process.map(|process| (process.place, process.copied_in[1])).unzip();
        match place {
            Some(Place::CopyingIn) if now - since < longest_move(bytes) && !self.is_stopped_in_move() => {
                return None;
            }
            Some(Place::Host) if now - since < LONGEST_ANSWER && !self.lacks_room() => return None,
            Some(Place::Host) if now - since >= LONGEST_ANSWER => {
                self.refusal = Some((now + PAUSE_AFTER_REFUSAL, Mobility::Later, SILENT));
                self.report.failed_returns += 1;
                // Or the room would be kept for it, for as long as it is stopped.
                self.is_called_back = false;
                self.folder.withdraw_wish_to_return(restorer - 1);
            }
            _ => {}
        }
        self.orders().restorer.store(0, SeqCst);
        // It may have begun just now. It keeps its room then, but no longer the turn.
        (self.restoring, self.changed_at, self.member.arrived_at, self.member.active_at) =
            (None, now, now, now);
        (place == Some(Place::Card)).then_some(())?;
        count(&mut self.report.shown.moves_in, now - since, copying?);
        Some((bytes, now - since))
    }

    fn lacks_room(&self) -> bool {
        self.limits().ceiling().is_some_and(|ceiling| ceiling < self.sight.need)
    }

    /// A tenant that comes back within a turn's time was not idle. Twice in a row, that is its habit.
    fn learn_pause(&mut self, situation: &Situation) {
        let Some(pause) = self.left_after.take().map(|active_at| situation.now - active_at) else { return };
        self.quick_returns =
            if pause < situation.turn(self.member.need) { self.quick_returns + 1 } else { 0 };
        self.member.usual_pause = Some(pause).filter(|_| self.quick_returns >= 2);
    }

    /// Brings `member` up to date. Returns the bytes and the time of a move that has ended.
    pub fn look(&mut self, situation: &Situation) -> Option<(u64, Nanos)> {
        let (now, sight, was_waiting) = (situation.now, self.read(), self.member.is_waiting());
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
        let ended = self.follow_exit(now).or(self.follow_return(now));
        self.is_called_back &= self.any_at(&[Place::Host, Place::CopyingOut]);
        self.refusal.take_if(|(until, ..)| *until <= now);
        let (quota, is_suspendable) =
            (self.limits().quota.load(SeqCst), self.residency() == Residency::Suspendable);
        let is_silent = self.refusal.is_some_and(|(.., reason)| reason == SILENT);
        self.member = Member {
            is_suspendable,
            is_ending: now < self.hurried_until,
            quota,
            ceiling: self.limits().ceiling().unwrap_or(quota).min(quota),
            need: if is_suspendable { self.sight.need } else { quota },
            on_card: self.sight.on_card,
            wants_restore: self.next_to_restore().is_some() && self.restoring.is_none() && !is_silent,
            mobility: match self.refusal {
                _ if self.leaving.is_some() => Mobility::Leaving,
                _ if self.sight.obstacle.is_some() => Mobility::Never,
                _ if self.is_stopped_in_move() => Mobility::Later,
                refusal => refusal.map_or(Mobility::Free, |(_, mobility, _)| mobility),
            },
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
        ended
    }

    pub fn is_restoring(&self) -> bool {
        self.restoring.is_some()
    }

    pub fn is_moving(&self) -> bool {
        self.leaving.is_some() || self.restoring.is_some()
    }

    pub fn copying_out(&self) -> u64 {
        self.leaving.map_or(0, |(_, bytes)| bytes)
    }

    pub fn is_suspended(&self) -> bool {
        self.report.is_all_out && self.any_at(&[Place::Host]) && !self.is_restoring()
    }

    /// Whether the card still needs the mover for this slice's sake.
    pub fn may_be_away(&self) -> bool {
        self.member.is_suspendable || self.any_at(&[Place::CopyingOut, Place::Host, Place::CopyingIn])
    }

    pub fn set_ceiling(&self, bytes: Option<u64>) {
        if self.limits().ceiling() != bytes {
            self.limits().set_ceiling(bytes);
            self.folder.signal();
        }
    }

    /// An earmark may have passed the old ceiling meanwhile, which then stays.
    pub fn trim(&self) {
        let (old, new) = (self.member.ceiling, self.member.need.max(self.member.on_card));
        if self.member.is_suspendable && new < old {
            self.limits().set_ceiling(Some(new));
            if self.read().need > new {
                self.set_ceiling(Some(old));
            }
        }
    }

    /// `others` is what is on its way to the host already.
    pub fn order_out(&mut self, others: u64) {
        let (now, bytes) = (now(), self.member.on_card);
        if self.leaving.is_none() {
            self.orders().copying.store(others + bytes, SeqCst);
            self.orders().leave.store((now / 1000) as u32 | 1, SeqCst);
            (self.leaving, self.left_after, self.is_called_back) =
                (Some((now, bytes)), Some(self.member.active_at), false);
            self.folder.signal();
        }
    }

    /// As `order_out`, for the sake of another who needs its room.
    pub fn evict(&mut self, others: u64) {
        self.is_evicted = true;
        self.order_out(others);
    }

    pub fn order_in(&mut self) {
        let Some(&Process { slot, held, .. }) = self.next_to_restore() else { return };
        self.orders().restorer.store(slot + 1, SeqCst);
        self.restoring = Some((now(), held));
        self.folder.signal();
    }

    /// It goes first, and stays, for as long as its grace lasts. A slice of `create` outlives that.
    pub fn hurry(&mut self) {
        self.hurried_until = now() + GRACE.as_nanos() as Nanos + SECOND;
    }

    pub fn call_back(&mut self) {
        self.is_called_back = true;
    }

    pub fn refuse_for_host(&mut self) {
        self.refusal =
            Some((now() + SECOND, Mobility::Free, "cannot move out, as the host has no room for the copy"));
        self.report.failed_exits += 1;
    }

    /// An allocation fails once no room could be made for it for a while, and so do quick repeats of it.
    pub fn note_prospect(&mut self, is_hopeless: bool, now: Nanos) {
        self.hopeless_since = is_hopeless.then(|| self.hopeless_since.unwrap_or(now));
        if self.hopeless_since.is_some_and(|since| now - since > PAUSE_AFTER_REFUSAL / 2) {
            self.denied_until = now + SECOND;
        }
        let is_denied = u32::from(now < self.denied_until);
        if self.orders().is_denied.swap(is_denied, SeqCst) != is_denied {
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
        let obstacle = self
            .sight
            .obstacle
            .map(Obstacle::in_words)
            .or(self.refusal.map(|(.., reason)| reason))
            .or(no_room);
        let away = self
            .sight
            .processes
            .iter()
            .filter(|process| matches!(process.place, Place::Host | Place::CopyingIn));
        self.report.shown.memory_on_host_bytes = away.map(|process| process.held).sum();
        (self.report.shown.state, self.report.shown.obstacle) = (state.into(), obstacle.map(String::from));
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
