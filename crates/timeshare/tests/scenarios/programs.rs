//! The ways in which programs use a card.

use crate::simulation::{Command, Random};
use gpuslice_abi::{MICROS, MILLIS, Nanos};
use gpuslice_timeshare::launcher::Shape;
use std::rc::Rc;

/// Numbers name streams and flags.
#[derive(Clone, Copy)]
pub enum Step {
    Launch {
        on: usize,
        shape: Shape,
        command: Command,
    },
    /// A kernel of this length on streams 0 and 1. The thread that is admitted first reaches the driver second.
    RacingLaunches(Nanos),
    Synchronise(usize),
    /// Starts or ends a timing of the program's own.
    TimedEvent(usize),
    ReadEvents,
    /// Later steps go to this card of the tenant's.
    UseCard(usize),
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

/// The same in steps of uneven length, so that several of them do not fall into step.
pub fn uneven_token() -> Program {
    Rc::new(|_, random| {
        let pause = Step::Host(3 * MILLIS + random.below(2 * MILLIS));
        [vec![pause], kernels(15 + random.below(11) as usize, 100 * MICROS), vec![SYNC]].concat()
    })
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

/// Requests of `work` in kernels of 200 us, which need a tenth of the card.
pub fn requests(work: Nanos) -> Program {
    Rc::new(move |_, random| {
        let pause = Step::Host(6 * work + random.below(6 * work));
        let request = kernels((work / (200 * MICROS)) as usize, 200 * MICROS);
        [vec![pause, Step::RequestBegins], request, vec![SYNC, Step::RequestEnds]].concat()
    })
}

/// Times `work` in four kernels again and again, after a `fill` if there is one, as Triton's autotuner does.
pub fn tuner(work: Nanos, fill: Option<Nanos>) -> Program {
    let fill = Vec::from_iter(fill.map(|time| kernel_on(0, time)));
    let run = [fill, vec![Step::TimedEvent(0)], kernels(4, work / 4), vec![Step::TimedEvent(0)]].concat();
    let runs = (100 * MILLIS / work).max(1) as usize;
    repeating([run.repeat(runs), vec![SYNC, Step::Host(20 * MICROS), Step::ReadEvents]])
}

/// One kernel in ten takes `long` instead of 5 us, and nothing in the launch shows which.
pub fn data_dependent(long: Nanos) -> Program {
    Rc::new(move |_, random| {
        let mut step = |_| {
            let time = if random.below(10) == 0 { long } else { 5 * MICROS };
            [launch(0, 1, Command::Work(time)), Step::Host(100 * MICROS)]
        };
        (0..100).flat_map(&mut step).chain([SYNC]).collect()
    })
}

pub fn idle() -> Program {
    after(Nanos::MAX / 2, mid())
}

pub fn after(rest: Nanos, program: Program) -> Program {
    Rc::new(move |round, random| if round == 0 { vec![Step::Host(rest)] } else { program(round, random) })
}
