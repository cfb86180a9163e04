//! Streams and events over the simulator's timeline. Every call takes the host its time.

use gpuslice_abi::{MICROS, MILLIS, Nanos};
use gpuslice_sim::Timeline;
use std::collections::{BTreeMap, VecDeque};

pub const LAUNCH_CALL: Nanos = 4200;
pub const EVENT_CALL: Nanos = 1400;
pub const SPIN: Nanos = 20 * MICROS;
/// As XLA's delay kernel does.
pub const SPIN_LIMIT: Nanos = 100 * MILLIS;

/// A tenant, and the number of its flag.
pub type Flag = (usize, u64);

#[derive(Clone, Copy)]
pub enum Command {
    Work(Nanos),
    /// Uses the card until the flag is set, or until `limit` has passed.
    Spin {
        flag: Flag,
        limit: Nanos,
    },
    Set(Flag),
    /// Holds up the stream without using the card.
    Delay(Nanos),
    /// An event, and whether it is timed.
    Signal(usize, bool),
    /// Holds up the stream until a timed event of its hardware queue has been reached.
    Await(usize),
}

/// A process on a card.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Client {
    pub card: usize,
    pub process: usize,
}

#[derive(Default)]
struct Stream {
    held: VecDeque<Command>,
    head_since: Option<Nanos>,
    tail: Nanos,
    queue: usize,
}

#[derive(Default)]
pub struct Driver {
    pub now: Nanos,
    pub cards: Vec<Box<Timeline>>,
    /// For each process.
    pub hardware_queues: usize,
    pub timeouts: u32,
    streams: BTreeMap<(Client, usize), Stream>,
    stream_counts: BTreeMap<Client, usize>,
    /// The last timed event in each hardware queue.
    last_timed: BTreeMap<(Client, usize), usize>,
    holding: Vec<(Client, usize)>,
    events: Vec<(Client, Option<Nanos>, Option<Nanos>)>,
    pending: Vec<usize>,
    flags: BTreeMap<Flag, Option<(Client, Nanos)>>,
    /// Per process: the work that has been served, and the ends and lengths of what has not.
    work: BTreeMap<Client, (Nanos, VecDeque<(Nanos, Nanos)>)>,
}

impl Driver {
    pub fn pass_until(&mut self, time: Nanos) {
        while self.now < time {
            let step = if self.holding.is_empty() { MILLIS } else { SPIN / 4 };
            self.now = time.min(self.now + step);
            self.cards.iter_mut().for_each(|card| card.advance(self.now));
            for stream in std::mem::take(&mut self.holding) {
                self.issue(stream);
            }
            // The timeline remembers only so far back.
            self.pending.retain(|&event| {
                let (client, position, reached_at) = &mut self.events[event];
                *reached_at = position
                    .and_then(|position| self.cards[client.card].reached_at(client.process, position));
                reached_at.is_none()
            });
        }
    }

    pub fn call(&mut self, cost: Nanos) {
        self.pass_until(self.now + cost);
    }

    fn stream(&mut self, client: Client, stream: usize) -> &mut Stream {
        self.streams.entry((client, stream)).or_insert_with(|| {
            let count = self.stream_counts.entry(client).or_default();
            *count += 1;
            Stream { queue: *count % self.hardware_queues, ..Stream::default() }
        })
    }

    pub fn enqueue(&mut self, client: Client, stream: usize, command: Command) {
        let queue = self.stream(client, stream).queue;
        let holder = self.last_timed.get(&(client, queue)).copied();
        let holder = holder.filter(|&event| self.reached_at(event).is_none());
        let passes = matches!(command, Command::Signal(_, false) | Command::Delay(_));
        let held = &mut self.stream(client, stream).held;
        let was_free = held.is_empty();
        held.extend(holder.filter(|_| !passes).map(Command::Await));
        held.push_back(command);
        if was_free {
            self.issue((client, stream));
        }
    }

    fn issue(&mut self, key @ (client, _): (Client, usize)) {
        let stream = self.streams.get_mut(&key).unwrap();
        while let Some(&command) = stream.held.front() {
            let is_set = |flag| {
                self.flags
                    .get(flag)
                    .is_some_and(|by| by.is_none_or(|(by, at)| self.cards[by.card].served(by.process) >= at))
            };
            let is_set = matches!(&command, Command::Spin { flag, .. } if is_set(flag));
            let card = &mut self.cards[client.card];
            let left = stream.tail.saturating_sub(card.served(client.process));
            let mut waited = || self.now - *stream.head_since.get_or_insert(self.now);
            match command {
                Command::Work(time) => {
                    let (added, end) = card.submit_kernel(client.process, stream.tail, time);
                    stream.tail = end;
                    self.work.entry(client).or_default().1.push_back((added.end, added.end - added.start));
                }
                Command::Set(flag) => {
                    stream.tail = card.submit(client.process, 2 * MICROS);
                    self.flags.insert(flag, Some((client, stream.tail)));
                }
                Command::Signal(event, true) => {
                    stream.tail = card.submit_stamp(client.process, stream.tail);
                    self.events[event].1 = Some(stream.tail);
                }
                Command::Signal(event, false) => self.events[event].1 = Some(stream.tail),
                Command::Await(event) => match self.events[event].1 {
                    Some(position) => stream.tail = stream.tail.max(position),
                    None => return self.holding.push(key),
                },
                Command::Spin { .. } if is_set => {}
                Command::Spin { .. } if left > SPIN / 2 => return self.holding.push(key),
                Command::Spin { limit, .. } if waited() >= limit => self.timeouts += 1,
                Command::Spin { .. } => {
                    stream.tail = card.submit(client.process, SPIN);
                    return self.holding.push(key);
                }
                Command::Delay(time) if left > 0 || waited() < time => return self.holding.push(key),
                Command::Delay(_) => {}
            }
            (_, stream.head_since) = (stream.held.pop_front(), None);
        }
    }

    pub fn set_from_host(&mut self, flag: Flag) {
        self.flags.insert(flag, None);
    }

    /// At least how long a stream's work will take, if it has any.
    pub fn left(&self, client: Client, stream: usize) -> Option<Nanos> {
        let stream = self.streams.get(&(client, stream))?;
        let left = stream.tail.saturating_sub(self.cards[client.card].served(client.process));
        (left > 0 || !stream.held.is_empty()).then_some(left)
    }

    pub fn record(&mut self, client: Client, stream: usize, spare: Option<usize>, is_timed: bool) -> usize {
        let event = spare.unwrap_or(self.events.len());
        self.events.resize(self.events.len().max(event + 1), (client, None, None));
        self.last_timed.retain(|_, last| *last != event);
        self.events[event] = (client, None, None);
        let behaviour = self.cards[client.card].behaviour;
        let holds_queue = is_timed && behaviour.event_holds_queue != 0;
        let queue = self.stream(client, stream).queue;
        if holds_queue {
            let own = self.streams.range((client, 0)..=(client, usize::MAX));
            let last_tail = own.filter(|(_, other)| other.queue == queue).map(|(_, other)| other.tail).max();
            self.stream(client, stream).tail = last_tail.unwrap();
        }
        let is_empty = self.left(client, stream).is_none();
        if is_empty && (!is_timed || behaviour.idle_event_waits == 0) {
            self.events[event] = (client, Some(0), Some(self.now));
        } else {
            if is_empty && behaviour.idle_event > 0 {
                self.enqueue(client, stream, Command::Delay(behaviour.idle_event));
            }
            self.pending.push(event);
            self.enqueue(client, stream, Command::Signal(event, is_timed));
        }
        if holds_queue {
            self.last_timed.insert((client, queue), event);
        }
        self.call(EVENT_CALL);
        event
    }

    pub fn reached_at(&self, event: usize) -> Option<Nanos> {
        self.events[event].2
    }

    /// The useful work that the card has done for a process, which leaves out events and spinning.
    pub fn done(&mut self, client: Client) -> Nanos {
        let (served, (done, queued)) =
            (self.cards[client.card].served(client.process), self.work.entry(client).or_default());
        while let Some((_, time)) = queued.pop_front_if(|(end, _)| *end <= served) {
            *done += time;
        }
        *done + queued.front().map_or(0, |(end, time)| time.saturating_sub(end - served))
    }
}
