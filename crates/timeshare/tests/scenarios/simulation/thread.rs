//! A program's thread, which calls the launcher where the shim would.

use super::Random;
use super::driver::{Command, LAUNCH_CALL, SPIN};
use super::process::{Process, stream};
use crate::programs::{Program, Step};
use gpuslice_abi::Nanos;
use gpuslice_timeshare::launcher::{Break, Launch, Shape};
use std::collections::VecDeque;

pub struct Thread {
    /// The process of its tenant through which it launches now, and the first of them.
    pub process: usize,
    pub first_process: usize,
    pub program: Program,
    /// Added to the numbers of its streams, so that each thread has its own.
    pub first_stream: usize,
    pub steps: VecDeque<Step>,
    pub rounds: u64,
    /// Its own, so that its program is the same with gpuslice and without.
    random: Random,
    /// The launch or event that waits at the gate.
    pub held: Option<Launch>,
    pub request_began: Nanos,
    pub latencies: Vec<Nanos>,
    /// Its own timed events, since it last read them.
    pub events: Vec<usize>,
}

pub enum Pause {
    /// It keeps its core.
    Spin(Nanos),
    Sleep(Nanos),
}

impl Thread {
    pub fn new(process: usize, program: Program, first_stream: usize) -> Self {
        Self {
            process,
            first_process: process,
            program,
            first_stream,
            steps: VecDeque::new(),
            rounds: 0,
            random: Random((process << 32 | first_stream) as u64),
            held: None,
            request_began: 0,
            latencies: Vec::new(),
            events: Vec::new(),
        }
    }

    fn hold(&mut self, launch: Launch, nap: Nanos) -> Pause {
        self.held = Some(launch);
        Pause::Sleep(nap)
    }

    pub fn step(&mut self, process: &Process, is_held: bool) -> Pause {
        if self.steps.is_empty() {
            self.steps = (self.program)(self.rounds, &mut self.random).into();
            self.rounds += 1;
        }
        let is_paced = is_held && (self.held.is_some() || process.folder.limits.is_paced(process.slice));
        let launcher = Some(process.launcher()).filter(|_| is_paced);
        let interrupt = |on, reason| {
            launcher.iter().for_each(|launcher| launcher.interrupt(stream(self.first_stream + on), reason))
        };
        let enqueue = |on, command| {
            let mut driver = process.driver.borrow_mut();
            driver.enqueue(process.client, self.first_stream + on, command);
            driver.call(LAUNCH_CALL);
        };
        let now = process.driver.borrow().now;
        let mut pause = Pause::Spin(0);
        match self.steps[0] {
            Step::Launch { on, shape, command } => {
                let own = stream(self.first_stream + on);
                let mut launch = self.held.take().unwrap_or(Launch::new(own, shape));
                let ticket = match launcher.as_ref().map(|launcher| launcher.admit(&mut launch)).transpose() {
                    Ok(ticket) => ticket,
                    Err(nap) => return self.hold(launch, nap),
                };
                enqueue(on, command.of_tenant(process.tenant));
                launcher
                    .iter()
                    .zip(ticket)
                    .for_each(|(launcher, ticket)| launcher.launched(own, ticket, true));
            }
            Step::RacingLaunches(time) => {
                let launcher = process.launcher();
                let admit = |on| {
                    let mut launch = Launch::new(stream(self.first_stream + on), Shape::of(0).sized(time));
                    (on, launcher.admit(&mut launch).unwrap())
                };
                for (on, ticket) in [0, 1].map(admit).into_iter().rev() {
                    enqueue(on, Command::Work(time));
                    launcher.launched(stream(self.first_stream + on), ticket, true);
                    process.driver.borrow_mut().call(SPIN);
                }
            }
            Step::Synchronise(on) => {
                interrupt(on, Break::Synchronisation);
                if let Some(left) = process.driver.borrow().left(process.client, self.first_stream + on) {
                    return Pause::Spin(left.max(SPIN / 4));
                }
            }
            Step::TimedEvent(on) => {
                interrupt(on, Break::Event);
                let own = stream(self.first_stream + on);
                let mut event = self.held.take().unwrap_or(Launch::new(own, Shape::of(0)));
                if let Some(Err(nap)) = launcher.as_ref().map(|launcher| launcher.admit_event(&mut event)) {
                    return self.hold(event, nap);
                }
                self.events.push(process.driver.borrow_mut().record(process.client, own.handle, None, true));
            }
            Step::ReadEvents => {
                let driver = process.driver.borrow();
                let times: Vec<_> =
                    self.events.drain(..).map(|event| driver.reached_at(event).unwrap()).collect();
                self.latencies.extend(times.chunks(2).map(|pair| pair[1] - pair[0]));
                process.charges.borrow_mut().stop_timing();
            }
            Step::UseCard(number) => self.process = self.first_process + number,
            Step::HostCopy(on, time) => {
                interrupt(on, Break::Dependency);
                enqueue(on, Command::Delay(time));
            }
            Step::Host(time) => pause = Pause::Sleep(time),
            Step::SetFromHost(flag) => process.driver.borrow_mut().set_from_host((process.tenant, flag)),
            Step::RequestBegins => self.request_began = now,
            Step::RequestEnds => self.latencies.push(now - self.request_began),
        }
        self.steps.pop_front();
        pause
    }
}

impl Command {
    fn of_tenant(mut self, tenant: usize) -> Self {
        if let Self::Spin { flag, .. } | Self::Set(flag) = &mut self {
            flag.0 = tenant;
        }
        self
    }
}
