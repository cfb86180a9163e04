//! The trials of each scenario, with their targets.

use super::goals::Goal::{self, *};
use super::loads::Load;
use super::notebooks::{NEIGHBOUR_CORE, NOTEBOOKS};
use super::plan::{Plan, Scenario};
use crate::workers::Shape::{self, *};
use crate::workers::server::LONG_REQUEST;
use gpuslice_timeshare::Policy;

#[derive(Debug, Clone, Copy)]
pub struct Tenant {
    pub load: Load,
    pub core: Option<u32>,
    pub high_priority: bool,
    /// The percentage that the tenant should get, where that is known.
    pub due: Option<f64>,
}

#[derive(Debug, Clone)]
pub enum Setup {
    /// The tenants run together for so many times the planned seconds.
    Together(Vec<Tenant>, u32),
    Greedy,
    Notebooks,
    LaunchCost {
        core: u32,
    },
}

#[derive(Debug, Clone)]
pub struct Trial {
    pub title: String,
    pub policy: Policy,
    pub setup: Setup,
    pub is_host_busy: bool,
    pub goals: Vec<Goal>,
}

impl Trial {
    /// One tenant that fills the bare card is the yardstick itself.
    pub fn needs_bare_run(&self) -> bool {
        match &self.setup {
            Setup::Together(tenants, _) => {
                tenants.len() > 1 || matches!(self.goals[..], [OfDriver(_) | MedianOfDriver(_)])
            }
            setup => matches!(setup, Setup::Greedy),
        }
    }

    /// Estimates how long the trial takes, with the start of its tenants.
    pub fn seconds(&self, plan: &Plan) -> u64 {
        let stretch = if let Setup::Together(_, stretch) = self.setup { stretch.into() } else { 1 };
        let runs = 1 + u64::from(self.needs_bare_run()) + u64::from(plan.extras.compare.is_some());
        (plan.seconds * stretch + 2) * runs
    }
}

fn at(load: Load, core: u32) -> Tenant {
    Tenant { load, core: Some(core), high_priority: false, due: Some(core.into()) }
}

fn shape(shape: Shape, core: u32) -> Tenant {
    at(Load::Shape(shape), core)
}

fn named(title: String, policy: Policy, tenants: &[Tenant], goals: &[Goal]) -> Trial {
    // A few of the longest kernels and requests must end within the trial.
    let stretch_for = |tenant: &Tenant| match tenant.load {
        Load::Shape(Huge) => 6,
        Load::Server { request_millis: LONG_REQUEST.. } => 3,
        _ => 1,
    };
    let stretch = tenants.iter().map(stretch_for).max().unwrap_or(1);
    Trial {
        title,
        policy,
        setup: Setup::Together(tenants.into(), stretch),
        is_host_busy: false,
        goals: goals.into(),
    }
}

fn trial(tenants: &[Tenant], goals: &[Goal]) -> Trial {
    let names: Vec<_> =
        tenants.iter().map(|tenant| format!("{} at {}", tenant.load, tenant.core.unwrap_or(0))).collect();
    let title = if let [name] = &names[..] { format!("{name}, alone") } else { names.join(" beside ") };
    named(title, Policy::Hybrid, tenants, goals)
}

/// xGPU's three tenants, which book 5, 5 and 10.
fn example(policy: Policy, third: Load, due: [f64; 3], goals: &[Goal]) -> Trial {
    let booked = [shape(Mid, 5), shape(Mid, 5), at(third, 10)];
    let tenants: Vec<_> =
        booked.iter().zip(due).map(|(tenant, due)| Tenant { due: Some(due), ..*tenant }).collect();
    named(format!("{policy}, with 5, 5 and 10 booked"), policy, &tenants, goals)
}

fn serving(request_millis: u32, high_priority: bool, core: u32, goals: &[Goal]) -> Trial {
    let server = Tenant { high_priority, due: None, ..at(Load::Server { request_millis }, core) };
    let burner = Tenant { core: None, due: None, ..shape(Mid, 0) };
    let priority = if high_priority { "high" } else { "normal" };
    let title = format!("{} at {core}, {priority} priority, beside three mid", server.load);
    named(title, Policy::Hybrid, &[server, burner, burner, burner], goals)
}

/// A tenant that needs less than its share is due only what it needs.
fn modest(shape: Shape, core: u32) -> Tenant {
    Tenant { due: None, ..at(Load::Shape(shape), core) }
}

fn alike(count: usize, tenant: Tenant, goals: &[Goal]) -> Trial {
    let title = format!("{count} of {} at {}", tenant.load, tenant.core.unwrap_or(0));
    named(title, Policy::Hybrid, &vec![tenant; count], goals)
}

fn sharing() -> Vec<Trial> {
    vec![
        alike(4, modest(Sparse, 25), &[OfDriver(97.0)]),
        alike(4, modest(Eager, 25), &[OfDriver(90.0)]),
        alike(3, modest(Token, 33), &[OfDriver(95.0)]),
        alike(2, shape(Step, 50), &[OfDriver(100.0)]),
        alike(2, shape(Mid, 50), &[OfDriver(100.0)]),
        trial(&[modest(Sparse, 50), shape(Long, 50)], &[FirstOfDriver(90.0), Within(2.0)]),
        trial(&[modest(Sparse, 25)], &[OfDriver(97.0)]),
    ]
}

fn parallel() -> Vec<Trial> {
    let trials = [
        alike(4, modest(Eager, 25), &[OfDriver(100.0)]),
        alike(4, modest(Token, 25), &[OfDriver(100.0)]),
        alike(2, modest(Mid, 50), &[OfDriver(100.0)]),
    ];
    trials.map(|trial| Trial { policy: Policy::Parallel, ..trial }).into()
}

fn bursts() -> Vec<Trial> {
    let server = |request_millis| Tenant { due: None, ..at(Load::Server { request_millis }, 25) };
    let unbooked = Tenant { core: None, due: Some(100.0), ..shape(Mid, 0) };
    let idle_owner = Tenant { due: None, ..at(Load::Idle, 100) };
    vec![
        trial(&[server(50)], &[MedianOfDriver(1.05)]),
        trial(&[server(200)], &[MedianOfDriver(1.05)]),
        alike(4, server(50), &[MedianOfDriver(1.1)]),
        trial(&[shape(Mid, 70), server(200)], &[FirstWithin(2.0), EverySecond(5.0)]),
        named(
            "mid with no share beside an idle slice of 100".into(),
            Policy::Hybrid,
            &[unbooked, idle_owner],
            &[FirstWithin(2.0)],
        ),
    ]
}

fn on_busy_host() -> Vec<Trial> {
    let trials = [
        trial(&[shape(Long, 10), shape(Mid, 30), shape(Graph, 60)], &[Within(2.0)]),
        alike(2, shape(Mid, 50), &[Within(2.0), OfDriver(100.0)]),
        alike(4, modest(Sparse, 25), &[OfDriver(90.0)]),
    ];
    trials.map(|trial| Trial { is_host_busy: true, ..trial }).into()
}

fn accuracy(burner: Load) -> Vec<Trial> {
    let mut trials = vec![trial(&[shape(Mid, 25)], &[Within(1.0), EverySecond(3.0)])];
    trials.extend([Long, Tiny, Graph, Mixed].map(|alone| trial(&[shape(alone, 25)], &[Within(1.0)])));
    trials.extend([
        trial(&[shape(Eager, 10)], &[Within(1.5)]),
        trial(&[shape(Step, 90)], &[Within(2.0)]),
        trial(&[shape(Step, 70), shape(Long, 30)], &[Within(2.0)]),
        trial(&[shape(Mid, 30), shape(Streams, 70)], &[Within(1.5), EverySecond(3.0)]),
        trial(&[shape(Long, 10), shape(Mid, 30), shape(Graph, 60)], &[Within(1.5)]),
        trial(&[shape(Long, 70), shape(Mid, 30)], &[Within(1.5), Sum(97.0)]),
        trial(&[shape(Long, 30), shape(Tiny, 70)], &[Sum(97.0)]),
        trial(&[at(burner, 20), at(burner, 80)], &[Within(1.5), NoFaults]),
    ]);
    trials
}

fn overhead() -> Vec<Trial> {
    let launches = |title: &str, core, goal| Trial {
        title: title.into(),
        policy: Policy::Hybrid,
        setup: Setup::LaunchCost { core },
        is_host_busy: false,
        goals: vec![goal],
    };
    vec![
        trial(&[shape(Tiny, 100)], &[Sum(99.0)]),
        trial(&[shape(Mid, 99)], &[Within(1.0)]),
        launches("a launch, not paced", 100, LaunchNanos(100.0)),
        launches("a launch, paced", 99, LaunchPercent(5.0)),
    ]
}

impl Scenario {
    pub fn trials(self, plan: &Plan, simulated: bool) -> Vec<Trial> {
        let mid = Load::Shape(Mid);
        let alone = |load| trial(&[at(load, 100)], &[Sum(99.0)]);
        let pair = |small, large| trial(&[at(small, 25), at(large, 75)], &[Within(2.0)]);
        match self {
            Self::Sharing => sharing(),
            Self::Parallel => parallel(),
            Self::Bursts => bursts(),
            Self::Busy => on_busy_host(),
            Self::Accuracy => {
                accuracy(if plan.extras.gpu_burn.is_some() { Load::GpuBurn } else { Load::Burner })
            }
            Self::Policies => vec![
                example(Policy::Weighted, mid, [25.0, 25.0, 50.0], &[Within(2.0), EverySecond(3.0)]),
                example(Policy::Preemptive, mid, [100.0 / 3.0; 3], &[Within(2.0)]),
                example(Policy::Average, mid, [5.0; 3], &[Within(2.0)]),
            ],
            Self::Twenty => {
                let goals = [Within(1.0), EverySecond(3.0), Sum(97.0), OfDriver(100.0)];
                vec![named("twenty of mid at 5".into(), Policy::Hybrid, &[shape(Mid, 5); 20], &goals)]
            }
            Self::Neighbour => {
                // The simulator copies with the host's processor, which is no measure of a card.
                let shapes =
                    [Long, Mixed, Huge, Streams, Callbacks].into_iter().chain((!simulated).then_some(Copies));
                let noisy = shapes.map(Load::Shape).chain([Load::Processes]);
                noisy
                    .map(|noisy| trial(&[shape(Mid, 50), at(noisy, 25)], &[FirstWithin(2.0), NoneAbove(2.0)]))
                    .collect()
            }
            Self::Lending => {
                vec![example(
                    Policy::Elastic,
                    Load::Late,
                    [25.0, 25.0, 50.0],
                    &[Lent(2.0), BackWithin(50.0), Within(2.0)],
                )]
            }
            Self::Priority => vec![
                serving(1, true, 20, &[P99Added(1.5), Fill(90.0)]),
                serving(10, true, 50, &[P99Ratio(1.2), Fill(90.0)]),
                serving(1, false, 20, &[P99Added(5.0)]),
            ],
            Self::Memory => {
                let title = "a program asks for the whole card".into();
                vec![Trial {
                    title,
                    policy: Policy::Hybrid,
                    setup: Setup::Greedy,
                    is_host_busy: false,
                    goals: vec![WithinQuota, NeighbourSurvives],
                }]
            }
            Self::Suspension => vec![Trial {
                title: format!("{NOTEBOOKS} notebooks where three fit"),
                policy: Policy::Hybrid,
                setup: Setup::Notebooks,
                is_host_busy: false,
                goals: vec![AllWake, WakeAdded(20.0), NeighbourKeeps(NEIGHBOUR_CORE.into(), 2.0)],
            }],
            Self::Overhead => overhead(),
            Self::Models => {
                let [train, decode] = ["train", "decode"].map(Load::Model);
                vec![alone(train), alone(decode), pair(train, decode), pair(decode, train)]
            }
            Self::Command => {
                let command = Load::Command;
                vec![alone(command), trial(&[at(command, 25)], &[Within(2.0)]), pair(command, command)]
            }
        }
    }
}
