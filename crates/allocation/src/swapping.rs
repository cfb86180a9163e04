//! Decides who has a card's memory now, where its suspendable slices want more than it has.
//!
//! Each slice has a *ceiling*, and the ceilings fit on the card. A slice that needs more waits. It gets
//! what is spare, then what others have and do not use, and only then is somebody moved out.
//! Amounts are in bytes, and times in nanoseconds.

const SECOND: u64 = 1_000_000_000;
/// A turn lasts this many times as long as the moves that end it.
const TURN_TO_MOVES: u64 = 10;
/// Slices that made a call within this time count as equally active. Of those, the first to arrive leaves first.
const IDLE_TIE: u64 = SECOND / 20;

/// The time for one move, by the speeds that others report.
pub fn expected_move(bytes: u64) -> u64 {
    SECOND / 5 + bytes / 3
}

/// A slice's ability to move to the host now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mobility {
    #[default]
    Free,
    Leaving,
    /// The slice has just declined to move, for a reason that passes by itself.
    Later,
    Never,
}

/// One slice of the card.
#[derive(Debug, Clone, Copy, Default)]
pub struct Member {
    pub is_suspendable: bool,
    /// The tenant has been told to end, and has only seconds to save its work.
    pub is_ending: bool,
    pub quota: u64,
    pub ceiling: u64,
    /// The least ceiling that lets the slice go on. For a resident slice, that is its quota.
    pub need: u64,
    pub on_card: u64,
    /// One of its processes is on the host, and wants to come back.
    pub wants_restore: bool,
    pub mobility: Mobility,
    pub waiting_since: u64,
    pub arrived_at: u64,
    /// The time at which the slice last got room for which it had waited, or else zero. Its turn starts anew then.
    pub served_at: u64,
    pub active_at: u64,
    /// The length of the slice's pause, if it has twice been moved out as idle and has come straight back.
    pub usual_pause: Option<u64>,
}

#[derive(Debug, Clone, Copy)]
pub struct Situation {
    pub now: u64,
    pub bookable: u64,
    /// The card's free memory, as NVML shows it.
    pub free: u64,
    pub host_free: u64,
    pub is_restoring: bool,
    /// Nothing has moved or ended lately, so what NVML does not show as free will not come by itself.
    pub is_settled: bool,
    /// The time that moves have taken on this card, divided by `expected_move`.
    pub pace: f64,
}

/// Members are given by their position.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    Raise {
        member: usize,
        ceiling: u64,
    },
    /// Lower each suspendable slice's ceiling to its need.
    Trim,
    Evict(usize),
    Restore(usize),
    /// Nothing can be done now. For the `hopeless` members, no room can be made at all.
    Wait {
        hopeless: Vec<usize>,
    },
}

impl Situation {
    /// Returns the time to move so many bytes out and in again.
    pub fn round_trip(&self, bytes: u64) -> u64 {
        (2.0 * expected_move(bytes) as f64 * self.pace) as u64
    }

    pub fn turn(&self, bytes: u64) -> u64 {
        TURN_TO_MOVES * self.round_trip(bytes)
    }
}

impl Member {
    fn lacks(&self) -> u64 {
        self.need.saturating_sub(self.ceiling)
    }

    pub fn is_waiting(&self) -> bool {
        self.lacks() > 0 || self.wants_restore
    }

    /// Starts a new turn for a member whose ceiling is raised after a wait for room. A wait that is shorter than
    /// any move was only for the daemon, and does not count.
    pub fn note_raise(&mut self, situation: &Situation) {
        if situation.now.saturating_sub(self.waiting_since) >= situation.round_trip(0) / 2 {
            self.served_at = situation.now;
            self.active_at = situation.now;
        }
    }

    fn turn_began_at(&self) -> u64 {
        self.arrived_at.max(self.served_at)
    }

    /// The lower place goes first. A member that grows during its turn is ahead, or it could
    /// lose each turn for lack of one more block.
    fn place_in_line(&self, situation: &Situation) -> (bool, u64) {
        let is_in_turn = self.waiting_since < self.turn_began_at() + situation.turn(self.need);
        match self.on_card > 0 && self.served_at > 0 && is_in_turn {
            true => (false, self.arrived_at),
            false => (true, self.waiting_since),
        }
    }

    /// Returns the memory that the member keeps from others once its ceiling is trimmed.
    fn floor(&self) -> u64 {
        self.need.min(self.ceiling).max(self.on_card)
    }

    fn promised(&self) -> u64 {
        self.ceiling.max(self.on_card)
    }

    fn slack(&self) -> u64 {
        self.ceiling.saturating_sub(self.floor())
    }

    /// Returns whether this member may be moved out now for `waiter`. `room` is what can be given out with no move.
    fn may_go_for(&self, waiter: &Self, room: i64, situation: &Situation) -> bool {
        let turn = situation.turn(self.need.max(waiter.need));
        let patience =
            self.usual_pause.map_or(situation.round_trip(self.need) / 10, |pause| turn.min(2 * pause));
        let since = |time: u64| situation.now.saturating_sub(time);
        let is_idle = self.lacks() == 0 && since(self.active_at) >= patience;
        let is_urgent = !waiter.is_suspendable || waiter.is_ending;
        // A member that waits for room itself gains nothing from the rest of its turn.
        let is_stuck = self.lacks() as i64 > room.max(0);
        let is_due = is_urgent || is_stuck || is_idle || since(self.turn_began_at()) >= turn;
        let is_coming_back = self.wants_restore && self.lacks() == 0;
        self.on_card > 0 && !self.is_ending && !is_coming_back && is_due
    }
}

fn total<'a>(members: impl IntoIterator<Item = &'a Member>, of: impl Fn(&Member) -> u64) -> i64 {
    members.into_iter().map(|member| of(member) as i64).sum()
}

/// The outlook for the first member in line that does not fit.
enum Prospect {
    Evict(usize),
    /// Moves under way will do, with so much to spare.
    Soon(i64),
    /// Turns have to end first. So much would then be to spare.
    AfterTurns(i64),
    /// There would be room if members that have just declined to move did so.
    Unclear,
    Hopeless,
}

/// Returns the sum of the floors of the members at these positions.
fn floors(members: &[Member], positions: impl IntoIterator<Item = usize>) -> i64 {
    total(positions.into_iter().map(|at| &members[at]), Member::floor)
}

/// Returns the first of the candidates to move out, or None if those that fit in `host_room` cannot end the shortage.
fn first_victim(
    members: &[Member],
    mut candidates: Vec<usize>,
    shortage: i64,
    mut host_room: u64,
    now: u64,
) -> Option<usize> {
    let lately = now.saturating_sub(IDLE_TIE);
    candidates.sort_by_key(|&at| (members[at].active_at.min(lately), members[at].arrived_at));
    let mut chosen = Vec::new();
    let mut freed = 0;
    for at in candidates {
        if freed < shortage && members[at].on_card <= host_room {
            host_room -= members[at].on_card;
            freed += members[at].floor() as i64;
            chosen.push(at);
        }
    }
    if freed < shortage {
        return None;
    }
    // A small member need not go if a later, larger one has to anyway.
    let mut excess = freed - shortage;
    for at in chosen {
        let floor = members[at].floor() as i64;
        if floor > excess {
            return Some(at);
        }
        excess -= floor;
    }
    None
}

fn prospect(members: &[Member], first: usize, shortage: i64, situation: &Situation) -> Prospect {
    let waiter = &members[first];
    let room = waiter.lacks() as i64 - shortage;
    let others = |mobility| {
        (0..members.len())
            .filter(move |&at| at != first && members[at].is_suspendable && members[at].mobility == mobility)
    };
    let shortage = shortage - floors(members, others(Mobility::Leaving));
    if shortage <= 0 {
        return Prospect::Soon(-shortage);
    }
    // Growth must leave the host room for one more copy, or nobody could ever be swapped back in.
    let largest = members.iter().filter(|member| member.is_suspendable).map(|member| member.on_card).max();
    let kept = if waiter.wants_restore || !waiter.is_suspendable { 0 } else { largest.unwrap_or(0) };
    let host_room = situation.host_free.saturating_sub(kept);
    let choose = |candidates| first_victim(members, candidates, shortage, host_room, situation.now);
    let free = || others(Mobility::Free);
    let due = free().filter(|&at| members[at].may_go_for(waiter, room, situation));
    if let Some(victim) = choose(due.collect()) {
        Prospect::Evict(victim)
    } else if choose(free().collect()).is_some() {
        let older =
            free().filter(|&at| members[at].on_card > 0 && members[at].arrived_at <= waiter.waiting_since);
        Prospect::AfterTurns(floors(members, older) - shortage)
    } else if choose(free().chain(others(Mobility::Later)).collect()).is_some() {
        Prospect::Unclear
    } else {
        Prospect::Hopeless
    }
}

/// The room that members further back may take, while the first in line waits.
#[derive(Clone, Copy)]
struct Leftover {
    bytes: i64,
    /// The time since which the first has waited, if turns have to end for it.
    waiting_since: Option<u64>,
}

impl Leftover {
    fn lets_pass(self, member: &Member) -> bool {
        // A member that has its turn may grow during it.
        let has_turn =
            |since: u64| member.on_card > 0 && (member.arrived_at <= since || member.served_at > 0);
        member.lacks() as i64 <= self.bytes.max(0) || self.waiting_since.is_some_and(has_turn)
    }
}

/// Returns the next thing to do. Ask again once it is done.
pub fn next_step(members: &[Member], situation: &Situation) -> Step {
    let unbooked = situation.bookable as i64 - total(members, Member::promised);
    let untaken = total(members, |member| member.promised() - member.on_card);
    let spare = unbooked.min(situation.free as i64 - untaken);
    let slack = total(members, Member::slack);
    let mut line: Vec<usize> = (0..members.len()).filter(|&at| members[at].is_waiting()).collect();
    line.sort_by_key(|&at| {
        (members[at].is_suspendable, !members[at].is_ending, members[at].place_in_line(situation))
    });
    let mut leftover: Option<Leftover> = None;
    let mut hopeless = Vec::new();
    for &at in &line {
        let member = &members[at];
        let lacks = member.lacks() as i64;
        let may_pass = leftover.is_none_or(|leftover| leftover.lets_pass(member));
        if may_pass && lacks <= spare && lacks > 0 {
            let extra = if line.len() == 1 { (spare - lacks) as u64 / 2 } else { 0 };
            return Step::Raise { member: at, ceiling: (member.need + extra).min(member.quota) };
        } else if lacks == 0 && spare >= 0 {
            if !situation.is_restoring && member.mobility != Mobility::Leaving {
                return Step::Restore(at);
            }
        } else if may_pass && slack > 0 && lacks <= spare + slack {
            return Step::Trim;
        } else if leftover.is_none() && member.mobility != Mobility::Leaving {
            let available = if situation.is_settled { spare } else { unbooked };
            let shortage = lacks - slack - available;
            match prospect(members, at, shortage, situation) {
                Prospect::Evict(victim) => return Step::Evict(victim),
                Prospect::Soon(bytes) => leftover = Some(Leftover { bytes, waiting_since: None }),
                Prospect::AfterTurns(bytes) => {
                    leftover = Some(Leftover { bytes, waiting_since: Some(member.waiting_since) });
                }
                Prospect::Unclear => {}
                // An outsider has the memory. The driver refuses the allocation then, as on any card.
                Prospect::Hopeless if lacks > 0 && lacks <= unbooked && !member.wants_restore => {
                    return Step::Raise { member: at, ceiling: member.need };
                }
                Prospect::Hopeless if slack > 0 => return Step::Trim,
                Prospect::Hopeless if !member.is_suspendable && unbooked > 0 => {
                    return Step::Raise { member: at, ceiling: member.ceiling + unbooked as u64 };
                }
                Prospect::Hopeless => hopeless.push(at),
            }
        }
    }
    // If nobody waits and all quotas fit on the card, each ceiling goes up to its quota.
    let all_fit = line.is_empty() && total(members, |member| member.quota) <= situation.bookable as i64;
    let is_short = |member: &Member| (1..=unbooked).contains(&(member.quota as i64 - member.ceiling as i64));
    if all_fit && let Some(member) = members.iter().position(is_short) {
        return Step::Raise { member, ceiling: members[member].quota };
    }
    Step::Wait { hopeless }
}
