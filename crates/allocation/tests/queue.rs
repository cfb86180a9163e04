//! The queue in virtual time.

use gpuslice_allocation::{Strategy, *};
use proptest::{prelude::*, test_runner::RngSeed};

const CARD: Bytes = Bytes::mib(1000);

#[derive(Debug, Clone, Copy)]
struct Job {
    uid: u32,
    mib: u64,
    cards: u32,
    arrival: u64,
    length: u64,
}

/// Users from 10 up share one limit. The others each have their own.
struct Held<F>(Limits, F);

fn holder(uid: u32) -> Holder {
    if uid < 10 { Holder::User(uid) } else { Holder::Group("team".into()) }
}

impl<F: Fn(u32) -> Amount> UserLimits for Held<F> {
    fn check(&self, uid: u32, more: Amount) -> Result<(), Excess> {
        let held = (0..12)
            .filter(|other| holder(*other) == holder(uid))
            .fold(Amount::default(), |sum, other| sum.plus(self.1(other)));
        self.0.check(held, held.plus(more)).map_err(|words| Excess { holder: holder(uid), words })
    }

    fn allows_later(&self, _: u32, more: Amount) -> bool {
        self.0.check(Amount::default(), more).is_ok()
    }

    fn card_limit(&self, _: u32) -> Option<gpuslice_allocation::CardLimit> {
        None
    }

    fn covers(&self, limited: &Holder, uid: u32) -> bool {
        *limited == holder(uid)
    }
}

/// When each job starts. It checks at each step that no card is overbooked, and no user over `limit`.
fn play(card_count: u32, jobs: &[Job], limit: Limits) -> Vec<u64> {
    let (mut starts, mut running, mut shares) =
        (vec![None; jobs.len()], Vec::<(usize, Occupant)>::new(), FairShare::default());
    for now in 0..100_000 {
        running.retain(|(job, occupant)| occupant.started_at + jobs[*job].length > now);
        loop {
            let mut cards = Vec::from_iter((0..card_count).map(|index| CardLoad::empty(index, CARD)));
            running.iter().for_each(|(_, occupant)| {
                cards[occupant.card as usize].add(Occupancy::Open, occupant.amount)
            });
            assert!(cards.iter().all(|card| card.booked.memory <= CARD));
            let held = |uid| {
                running
                    .iter()
                    .filter(|(job, _)| jobs[*job].uid == uid)
                    .fold(Amount::default(), |sum, (_, own)| sum.plus(own.amount))
            };
            assert!((0..4).all(|uid| limit.check(Amount::default(), held(uid)).is_ok()));
            let mut waiting = Vec::from_iter(
                (0..jobs.len()).filter(|&job| starts[job].is_none() && jobs[job].arrival <= now),
            );
            let rank = |job: &usize| {
                shares.rank(jobs[*job].uid, 1.0, weight(held(jobs[*job].uid), CARD), now as f64, now as f64)
            };
            waiting.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
            let occupants = Vec::from_iter(running.iter().map(|(_, occupant)| *occupant));
            let mut scheduler = Scheduler::new(&cards, &occupants, Strategy::Spread, Held(limit, held));
            let next = waiting.into_iter().find_map(|number| {
                let Job { uid, mib, cards, arrival, .. } = jobs[number];
                let request = Request {
                    suspendable: false,
                    memory: Memory::Amount(Bytes::mib(mib)),
                    core: None,
                    cards: cards.try_into().unwrap(),
                };
                match &*scheduler.judge(&Candidate { uid, request, eligible: u64::MAX, queued_at: arrival }) {
                    Verdict::Start(grants) => Some((number, grants.clone())),
                    _ => None,
                }
            });
            let Some((job, grants)) = next else { break };
            starts[job] = Some(now);
            running.extend(grants.iter().map(|grant| {
                (
                    job,
                    Occupant { card: grant.card, amount: Amount::slice(grant.memory, None), started_at: now },
                )
            }));
        }
        running.iter().for_each(|(job, occupant)| {
            shares.charge(jobs[*job].uid, weight(occupant.amount, CARD), now as f64)
        });
        if let Some(starts) = starts.iter().copied().collect() {
            return starts;
        }
    }
    panic!("a job never starts: {starts:?}");
}

fn job(uid: u32, mib: u64, arrival: u64, length: u64) -> Job {
    Job { uid, mib, cards: 1, arrival, length }
}

#[test]
fn small_jobs_fill_the_gap_and_do_not_starve_a_large_one() {
    for cards in [1, 2] {
        let mut jobs = vec![Job { cards, ..job(0, 600, 0, 50) }, Job { cards, ..job(1, 1000, 1, 10) }];
        jobs.extend((0..200).map(|number| job(2, 100, 2 + number, 7)));
        let starts = play(cards, &jobs, Limits::default());
        assert_eq!(starts[2], 2, "the gap is used");
        assert!((50..=57).contains(&starts[1]), "{}", starts[1]);
    }
}

#[test]
fn users_get_equal_parts_whatever_their_jobs_sizes_and_order() {
    let sizes = [(100, 30), (250, 11), (500, 20), (330, 7)];
    let jobs: Vec<Job> =
        (0..4).flat_map(|uid| [job(uid, sizes[uid as usize].0, 0, sizes[uid as usize].1); 400]).collect();
    let starts = play(4, &jobs, Limits::default());
    let all_wait_until = starts.chunks(400).map(|own| *own.iter().max().unwrap()).min().unwrap();
    let got = |uid: usize| -> u64 {
        let own = starts[uid * 400..][..400].iter();
        own.map(|start| all_wait_until.saturating_sub(*start).min(sizes[uid].1) * sizes[uid].0).sum()
    };
    let parts = [0, 1, 2, 3].map(got);
    assert!(*parts.iter().max().unwrap() as f64 <= *parts.iter().min().unwrap() as f64 * 1.1, "{parts:?}");
}

#[test]
fn a_users_small_jobs_do_not_keep_their_large_one_at_the_limit() {
    let mut jobs = vec![job(0, 200, 0, 10), job(0, 500, 1, 10)];
    jobs.extend((0..50).map(|number| job(0, 200, 2 + number, 10)));
    assert_eq!(play(1, &jobs, Limits { memory: Some(Bytes::mib(500)), ..Limits::default() })[1], 10);
}

#[test]
fn a_colleagues_small_jobs_do_not_keep_a_large_one_at_their_groups_limit() {
    let mut jobs = vec![job(10, 200, 0, 10), job(11, 500, 1, 10)];
    jobs.extend((0..50).map(|number| job(10, 200, 2 + number, 10)));
    assert_eq!(play(1, &jobs, Limits { memory: Some(Bytes::mib(500)), ..Limits::default() })[1], 10);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn every_job_starts_and_no_card_or_limit_is_exceeded(jobs in prop::collection::vec((0..4u32, 1..=1000u64, 1..=2u32, 0..60u64, 1..20u64), 1..60)) {
        let jobs = Vec::from_iter(jobs.into_iter().map(|(uid, mib, cards, arrival, length)| Job { uid, mib, cards, arrival, length }));
        let starts = play(3, &jobs, Limits { memory: Some(Bytes::mib(2000)), core: None, slices: Some(3) });
        prop_assert!(jobs.iter().zip(starts).all(|(job, start)| start >= job.arrival));
    }
}
