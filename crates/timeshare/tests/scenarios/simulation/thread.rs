//! A program's thread, which calls the launcher where the shim would.

use super::Random;
use super::driver::{Command, LAUNCH_CALL, SPIN};
use super::process::{Process, stream};
use crate::programs::{Program, Step};
use gpuslice_abi::Nanos;
use gpuslice_timeshare::launcher::{Break, Wait};
use std::collections::VecDeque;

pub struct Thread {
    pub process: usize,
    pub program: Program,
    /// Added to the numbers of its streams, so that each thread has its own.
    pub first_stream: usize,
    pub steps: VecDeque<Step>,
    pub rounds: u64,
    pub wait: Wait,
    pub is_at_gate: bool,
    pub request_began: Nanos,
    pub latencies: Vec<Nanos>,
}

pub enum Pause {
    /// It keeps its core.
    Spin(Nanos),
    Sleep(Nanos),
}

impl Thread {
    pub fn step(&mut self, process: &Process, is_held: bool, random: &mut Random) -> Pause {
        if self.steps.is_empty() {
            self.steps = (self.program)(self.rounds, random).into();
            self.rounds += 1;
        }
        let is_paced = is_held && (self.is_at_gate || process.folder.limits.is_paced(process.slice));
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
                let ticket =
                    launcher.as_ref().map(|launcher| launcher.admit(own, shape, &mut self.wait)).transpose();
                self.is_at_gate = ticket.is_err();
                let ticket = match ticket {
                    Ok(ticket) => ticket,
                    Err(nap) => return Pause::Sleep(nap),
                };
                enqueue(on, command.of_tenant(process.tenant));
                launcher
                    .iter()
                    .zip(ticket)
                    .for_each(|(launcher, ticket)| launcher.launched(own, ticket, true));
            }
            Step::Synchronise(on) => {
                interrupt(on, Break::Synchronisation);
                if let Some(left) = process.driver.borrow().left(process.client, self.first_stream + on) {
                    return Pause::Spin(left.max(SPIN / 4));
                }
            }
            Step::Event(on) => interrupt(on, Break::Event),
            Step::HostCopy(on, time) => {
                interrupt(on, Break::Obstacle);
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
