//! The ways in which programs use a card.

use crate::simulation::{Command, Random};
use gpuslice_abi::{MICROS, MILLIS, Nanos};
use gpuslice_timeshare::launcher::Shape;
use std::rc::Rc;

/// Numbers name streams and flags.
#[derive(Clone, Copy)]
pub enum Step {
    Launch { on: usize, shape: Shape, command: Command },
    Synchronise(usize),
    Event(usize),
    HostCopy(usize, Nanos),
    Host(Nanos),
    SetFromHost(u64),
    RequestBegins,
    RequestEnds,
}

/// Gives the steps of a numbered round.
pub type Program = Rc<dyn Fn(u64, &mut Random) -> Vec<Step>>;

pub const SYNC: Step = Step::Synchronise(0);

pub fn launch(on: usize, code: usize, command: Command) -> Step {
    Step::Launch { on, shape: Shape::of(code), command }
}

/// A kernel whose arguments show how long it takes.
pub fn kernel_on(on: usize, time: Nanos) -> Step {
    Step::Launch { on, shape: Shape::of(0).sized(time), command: Command::Work(time) }
}

pub fn kernels(count: usize, time: Nanos) -> Vec<Step> {
    vec![kernel_on(0, time); count]
}

pub fn repeating<const PARTS: usize>(parts: [Vec<Step>; PARTS]) -> Program {
    let steps = parts.concat();
    Rc::new(move |_, _| steps.clone())
}

/// Keeps the card full of kernels of `time`, and waits for them every 40 ms or four kernels.
pub fn burner(time: Nanos) -> Program {
    repeating([kernels((40 * MILLIS / time).clamp(4, 2000) as usize, time), vec![SYNC]])
}

pub fn long() -> Program {
    repeating([kernels(50, 20 * MILLIS), vec![SYNC]])
}

pub fn mid() -> Program {
    burner(200 * MICROS)
}

pub fn tiny() -> Program {
    burner(5 * MICROS)
}

pub fn mixed() -> Program {
    repeating([kernels(300, 5 * MICROS), kernels(4, 20 * MILLIS), vec![SYNC]])
}

/// Prepares its next batch while the card works.
pub fn step() -> Program {
    repeating([kernels(200, 200 * MICROS), vec![Step::Host(25 * MILLIS), SYNC]])
}

/// Needs a quarter of the card.
pub fn eager() -> Program {
    repeating([kernels(10, 5 * MICROS), vec![Step::Host(150 * MICROS)]])
}

/// Needs a third of the card.
pub fn token() -> Program {
    repeating([vec![Step::Host(4 * MILLIS)], kernels(20, 100 * MICROS), vec![SYNC]])
}

/// A framework that makes `launches` of many kernels, up to `longest`, with `host` time before every third.
fn framework(launches: u64, longest: Nanos, host: Nanos) -> Program {
    let time = move |number: u64| 2 * MICROS + longest * (number * 7 % 20).pow(3) / 19u64.pow(3);
    let pause = move |number: u64| {
        number.is_multiple_of(3).then_some(Step::Host(host / 2 + host * (number * 5 % 11) / 10))
    };
    repeating([
        (0..launches)
            .flat_map(|number| pause(number).into_iter().chain([kernel_on(0, time(number))]))
            .collect(),
        vec![SYNC],
    ])
}

/// Needs 7% of the card.
pub fn small_model() -> Program {
    framework(60, 12 * MICROS, 210 * MICROS)
}

/// Needs 15%.
pub fn medium_model() -> Program {
    framework(150, 25 * MICROS, 170 * MICROS)
}

/// Needs 73%.
pub fn trainer() -> Program {
    framework(1500, 240 * MICROS, 258 * MICROS)
}

/// Needs 73% too, but in stretches: now the host holds it up, and now the card.
pub fn uneven_trainer() -> Program {
    let stretch = |count, time: Nanos, host: Nanos| {
        vec![[kernels(2, time * MICROS), vec![Step::Host(host * MICROS)]].concat(); count].concat()
    };
    let load = vec![Step::Host(10 * MILLIS)];
    let (forward, backward) = (stretch(200, 75, 190), stretch(250, 125, 190));
    repeating([load, forward, stretch(80, 3, 120), backward, stretch(200, 3, 110), vec![SYNC]])
}

/// Requests of `work`, about 20 ms apart.
pub fn server(work: Nanos) -> Program {
    Rc::new(move |_, random| {
        let pause = Step::Host(10 * MILLIS + random.below(20 * MILLIS));
        [vec![pause, Step::RequestBegins], kernels(10, work / 10), vec![SYNC, Step::RequestEnds]].concat()
    })
}

pub fn idle() -> Program {
    after(Nanos::MAX / 2, mid())
}

pub fn after(rest: Nanos, program: Program) -> Program {
    Rc::new(move |round, random| if round == 0 { vec![Step::Host(rest)] } else { program(round, random) })
}
