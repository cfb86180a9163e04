//! Gives cards and a slice to a program that uses CUDA outside any slice, while `gpuslice auto` is on.

use super::jobs::reaches_mps;
use super::{coordinator::Node, jobs};
use crate::books::limits::with_defaults;
use crate::books::ranks::{Cards, Job, job_of, named_in};
use crate::books::requests::{self, Caller};
use crate::error::Error;
use crate::os::launches::{Launch, Started};
use crate::os::stderr::{Message, tell};
use crate::state::clock;
use crate::tenants::{members::Tie, record::Record, tenant::Tenant};
use gpuslice_admin::{Application, Tenure, api};
use gpuslice_allocation::{Access, Bytes, CardCount};

pub struct Applicant {
    pub caller: Caller,
    pub process: Started,
    pub arguments: Vec<String>,
    /// The process's `CUDA_VISIBLE_DEVICES`.
    pub visible: Option<String>,
}

/// Cards are given by UUID.
pub enum Enrolment {
    /// The program names no card that gpuslice slices, so it is left to the driver.
    Aside,
    /// The cards that the program is shown, and the size of its future slice. Without cards, it must book first.
    Cards {
        uuids: Vec<String>,
        slice: Bytes,
    },
    Slice {
        folder: String,
        uuids: Vec<String>,
    },
    Queued(api::Queued),
}

impl Applicant {
    /// The UUIDs of the cards that the program names. None where the program is to be left to the driver.
    fn named_cards(&self, node: &Node) -> Result<Option<Vec<String>>, Error> {
        let Some(list) = &self.visible else { return Ok(Some(Vec::new())) };
        let named =
            Vec::from_iter(named_in(list, node.books.table().offers()).iter().map(|card| card.uuid.clone()));
        // The driver may read a number out of an entry such as `0x`, so such a list is refused and not let through.
        let first = list.split(',').next().unwrap_or_default().trim();
        let is_unclear = first.starts_with(|first: char| first.is_ascii_digit() || first == '+')
            && first.parse::<u32>().is_err();
        match named.is_empty() {
            true if is_unclear => Err(Error::NoCandidates(list.clone())),
            true => Ok(None),
            false => Ok(Some(named)),
        }
    }

    fn application(&self, node: &Node, cards: usize) -> Application {
        Application {
            cards: (cards as u32).clamp(1, CardCount::MAX).try_into().unwrap_or(CardCount::ONE),
            memory_limit: Some(node.books.users().auto_memory_limit(self.caller.uid)),
            wait: true,
            reaches_mps: reaches_mps(node, self.caller),
            ..Application::for_command(&self.arguments)
        }
    }

    /// A worker shares its parent's slice, or it could wait for room that only the parent's end would free.
    fn ancestors_tenant<'a>(&self, node: &'a Node, is_fit: impl Fn(&&Tenant) -> bool) -> Option<&'a Tenant> {
        let tenant_of =
            |ancestor| node.tenants.iter().filter(&is_fit).find(|tenant| tenant.members.contains(ancestor));
        self.process.id.lineage().find_map(tenant_of)
    }
}

/// Decides which cards a program is shown when it starts CUDA. It books nothing.
pub fn look(node: &mut Node, applicant: &Applicant) -> Result<Enrolment, Error> {
    let uid = applicant.caller.uid;
    node.reap();
    node.refresh_users(Some(uid));
    node.refresh_cards();
    let Some(mut uuids) = applicant.named_cards(node)? else { return Ok(Enrolment::Aside) };
    let application = applicant.application(node, uuids.len());
    let has_its_cards = |tenant: &&Tenant| uuids.iter().all(|uuid| tenant.record().slice_on(uuid).is_some());
    let has_ancestors_tenant = applicant.ancestors_tenant(node, has_its_cards).is_some();
    // Ranks that name no cards must all be shown the same ones.
    let is_rank_without_cards = uuids.is_empty() && applicant.process.rank.is_some();
    if has_ancestors_tenant || is_rank_without_cards {
        return Ok(Enrolment::Cards { uuids: Vec::new(), slice: Bytes(0) });
    }
    let offers = node.books.table().offers();
    if uuids.is_empty() {
        let candidate = requests::candidate(
            &node.books,
            &application,
            Tenure::Process,
            uid,
            applicant.caller,
            clock::steady(),
        );
        // A request that can never fit gets no card here, and is refused when the program books.
        if let Ok((candidate, _)) = candidate {
            let chosen = node.choices.choose(applicant.process.id, &candidate, &node.books);
            if let Some(card) = offers.iter().find(|card| Some(card.load.index) == chosen) {
                uuids.push(card.uuid.clone());
            }
        }
    }
    // MPS must be told the slice's share before CUDA starts.
    if offers.iter().any(|card| uuids.contains(&card.uuid) && card.load.access == Access::Parallel) {
        return Ok(Enrolment::Cards { uuids: Vec::new(), slice: Bytes(0) });
    }
    let sizes = offers.iter().filter(|card| uuids.contains(&card.uuid)).map(|card| card.load.bookable);
    let smallest = sizes.min().unwrap_or_default();
    let slice = with_defaults(&application, uid, node.books.users(), smallest).memory.on_card(smallest);
    Ok(Enrolment::Cards { uuids, slice })
}

/// All of a job's ranks make the same request.
fn request_prefix(job: &Job) -> String {
    format!("auto {} {} ", job.leader.pid, job.leader.started)
}

fn application_for(node: &Node, applicant: &Applicant, job: &Job, shown: Option<&str>) -> Application {
    let (count, candidates) = match &job.cards {
        Cards::Any(count) => (*count, None),
        Cards::These(indices) => {
            (indices.len(), Some(Vec::from_iter(indices.iter().map(u32::to_string)).join(",")))
        }
    };
    // A job that waits keeps its place, whichever of its ranks have come or gone since.
    let mut waiting = node.books.queue().of_user(applicant.caller.uid).map(|waiter| &waiter.record);
    let cards = candidates.as_deref().or(shown).unwrap_or_default();
    let is_of_peer = |record: &Record| {
        job.peers.contains(&record.first_process)
            && record.request_id.as_ref().is_some_and(|id| id.ends_with(&format!(" {cards}")))
    };
    let earlier = waiting.find(|record| record.first_process == applicant.process.id || is_of_peer(record));
    let new = format!("{}{}", request_prefix(job), cards);
    Application {
        request_id: earlier.and_then(|record| record.request_id.clone()).or(Some(new)),
        chosen_card: shown.map(String::from),
        candidates,
        ..applicant.application(node, count)
    }
}

/// Adds to a refusal a command that would work, since the user has typed no request that they could correct.
fn with_command(node: &Node, applicant: &Applicant, cause: Error, cards: usize) -> Error {
    let words = match &cause {
        Error::WaitsForItself(tenant) => {
            format!("its own job holds what it would wait for, in tenant {tenant}")
        }
        Error::NeverFits(words) => {
            format!("its job needs {cards} card(s), but {}", words.split("; ").next().unwrap_or(words))
        }
        _ => return cause,
    };
    let Applicant { caller, .. } = *applicant;
    let fits = |count: &usize| {
        let application = applicant.application(node, *count);
        requests::candidate(&node.books, &application, Tenure::Process, caller.uid, caller, 0).is_ok()
    };
    let advice = (1..=cards).rev().find(fits).map(|count| {
        format!(
            "; start the whole job with `gpuslice run --wait --cards {count} -- COMMAND`, and have it use no more cards. \
             If its processes are separate jobs, start each with `gpuslice run --wait`"
        )
    });
    Error::NeverFits(words + &advice.unwrap_or_default())
}

/// Narrows the job to a rank's own cards, for a rank that came after the others had booked.
fn as_latecomer(job: Job, applicant: &Applicant, node: &Node) -> Job {
    let Some(list) = &applicant.visible else { return job };
    let own = named_in(list, node.books.table().offers()).iter().map(|card| card.load.index).collect();
    Job { leader: applicant.process.id, cards: Cards::These(own), ..job }
}

/// Gives a program its slice, or a place in the queue. `shown` are the cards that `look` has given it.
pub fn take(
    node: &mut Node,
    applicant: &Applicant,
    shown: Option<&str>,
    launch: Option<&Launch>,
) -> Result<Enrolment, Error> {
    let process = applicant.process.id;
    node.choices.forget(process);
    let Some(named) = applicant.named_cards(node)? else { return Ok(Enrolment::Aside) };
    let job = job_of(&applicant.process, applicant.visible.as_deref(), launch, node.books.table().offers());
    let job = node.choices.settle(process, job);
    let own = match shown {
        Some(list) => list.split(',').map(String::from).collect(),
        None => named,
    };
    let least = if let Cards::Any(count) = job.cards { count } else { 1 };
    let is_fit = |tenant: &&Tenant| {
        tenant.record().slices.len() >= least
            && own.iter().all(|uuid| tenant.record().slice_on(uuid).is_some())
    };
    let is_its_jobs = |record: &Record| {
        let has_its_id = record.request_id.as_ref().is_some_and(|id| id.starts_with(&request_prefix(&job)));
        record.uid == applicant.caller.uid && (has_its_id || job.peers.contains(&record.first_process))
    };
    let of_job = node.tenants.iter().filter(|tenant| is_its_jobs(tenant.record()));
    let shared = applicant.ancestors_tenant(node, is_fit).or_else(|| of_job.clone().find(is_fit));
    let has_begun = of_job.count() > 0;
    let own_or = |all: Vec<String>| if own.is_empty() { all } else { own.clone() };
    if let Some(path) = shared.map(|tenant| tenant.path().to_owned())
        && let Some(tenant) = node.tenants.at(&path)
    {
        tenant.members.add(process, Tie::Certain);
        let all = tenant.record().slices.iter().map(|slice| slice.card_uuid.clone()).collect();
        return Ok(Enrolment::Slice { folder: path.display().to_string(), uuids: own_or(all) });
    }
    let job = if has_begun { as_latecomer(job, applicant, node) } else { job };
    let application = application_for(node, applicant, &job, shown);
    // Each of the job's peers may need a card of its own.
    let for_peers = job.peers.len().min(node.books.table().offers().len());
    let wanted = for_peers.max(application.cards.get() as usize);
    let admitted = jobs::admit(node, &application, applicant.caller, Tenure::Process, &job.peers, false);
    let admitted =
        admitted.map_err(|cause| with_command(node, applicant, cause, wanted))?.ok_or(Error::Closing)?;
    if let Some(mut queued) = admitted.queued {
        if shown.is_some() && applicant.visible.is_none() {
            queued.reason += "; it keeps the card that it was shown when it started CUDA";
        }
        return Ok(Enrolment::Queued(queued));
    }
    tell(Vec::from_iter(admitted.notice.map(|line| Message { recipients: vec![process], line })));
    Ok(Enrolment::Slice { folder: admitted.folder, uuids: own_or(admitted.card_uuids) })
}
