//! Cards and tenants as the admin API shows them.

use super::{coordinator::Node, hardware::Hardware, watch::Watch};
use crate::audit::{memory::TenantAudit, outsiders::Foreign, outsiders::describe};
use crate::containers::cdi::qualified;
use crate::gpu::cards::DriverCard;
use crate::gpu::reading::Reading;
use crate::os::sync::wall_clock;
use crate::state::clock;
use crate::suspension::proofs::may_suspend;
use crate::tenants::{record::SliceRecord, tenant::Tenant};
use gpuslice_abi::{Slot, Usage};
use gpuslice_admin::api;
use gpuslice_allocation::{CardLoad, Occupancy, Share};
use procfs::process::Process;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// So many of each user's waiting jobs get the exact check, which can tell a zombie from a running process.
const MOST_CHECKED: usize = 20;
/// An older reading is of a card that hangs, and is not shown.
const OLDEST_READING: Duration = Duration::from_secs(5);

fn seconds(nanos: u64) -> f64 {
    (nanos / 1_000_000) as f64 / 1e3
}

fn describe_card(node: &Node, card: &DriverCard, load: CardLoad, foreign: &Foreign) -> api::Card {
    let Hardware { cards, health, policies, proofs, limit_proofs, drains, .. } = &node.hardware;
    let (reading, age) = cards.probe(card).reading();
    let fault = health.fault(card);
    let silent = Reading { unwatched: vec!["NVML is slow to answer".into()], ..Reading::default() };
    let reading = if age < OLDEST_READING { reading } else { silent };
    let other_daemon_uid = if let Occupancy::OtherDaemon { uid } = load.occupancy { Some(uid) } else { None };
    // All that is on a card that a pod holds whole is that pod's.
    let holder = node.holder_without_tenant(&card.uuid);
    let foreign_bytes = if holder.is_some() { 0 } else { foreign.memory.0 };
    let topology = cards.topology.latest();
    let links = topology.links_of(&card.uuid, &cards.names());
    let sharing = node.hardware.sharing_of(card);
    api::Card {
        index: card.index,
        numa_node: topology.numa_node(&card.uuid),
        links: links.into_iter().map(|(index, link)| (index, link.to_string())).collect(),
        uuid: card.uuid.clone(),
        name: card.name.clone(),
        memory_total_bytes: card.total.0,
        memory_bookable_bytes: load.bookable.0,
        memory_booked_bytes: load.booked.memory.0,
        memory_suspendable_bytes: load.booked.suspendable.0,
        overbook: load.overbook.map(f64::from),
        memory_foreign_bytes: foreign_bytes,
        core_booked_percent: load.booked.core,
        slices: load.booked.slices,
        max_slices: load.most_slices(),
        exclusive: matches!(load.occupancy, Occupancy::Whole | Occupancy::OtherPlugin),
        other_daemon_uid,
        other_daemon_user: other_daemon_uid.map(|uid| node.directory.name(uid)),
        drained: drains.reason(card).cloned(),
        fault: fault.map(String::from),
        unwatched: reading.unwatched.into_iter().filter(|_| fault.is_none()).collect(),
        outsiders: describe(foreign.processes.iter().filter(|_| foreign_bytes > 0), &node.directory),
        xids: health.xids(card),
        memory_used_bytes: reading.used_bytes,
        core_used_percent: reading.busy_percent,
        temperature_celsius: reading.celsius,
        power_watts: reading.milliwatts.map(|milliwatts| f64::from(milliwatts) / 1e3),
        policy: policies.of(&card.uuid).to_string(),
        holder,
        cannot_suspend: proofs.failure(&card.uuid).cloned(),
        overbooking_withheld: proofs.wants_overbooking()
            && load.overbook.is_none()
            && may_suspend(card, sharing, load.access),
        compute_mode: sharing.mode.to_string(),
        mps_runs_all: sharing.mps_runs_all,
        parent: card.parent(),
        has_driver_limits: limit_proofs.holds_on(&card.uuid),
        no_driver_limits: limit_proofs.trials.failure(&card.uuid).cloned(),
        unsupported: reading.unsupported.into_iter().map(String::from).collect(),
    }
}

fn describe_processes(tenant: &Tenant, slice: usize, usage: &Usage) -> Vec<api::SliceProcess> {
    let describe = |slot: &Slot| {
        let pid = slot.pid.load(Relaxed);
        let memory_bytes = slot.slices[slice].memory.held();
        // The tenant writes the pid, so it must not lead to somebody else's process.
        let is_member = tenant.members.all().any(|member| member.pid == pid as i32);
        let stat =
            if is_member { Process::new(pid as i32).and_then(|process| process.stat()).ok() } else { None };
        let command = stat.map(|stat| stat.comm).unwrap_or_default();
        (pid != 0 && memory_bytes > 0).then_some(api::SliceProcess { pid, command, memory_bytes })
    };
    usage.taken_slots().filter_map(describe).collect()
}

const CARD_GONE: &str = "that card has gone, or has been divided anew";

fn describe_slice(
    node: &Node,
    tenant: &Tenant,
    slice: usize,
    card: u32,
    usage: &Usage,
    audit: &TenantAudit,
) -> api::Slice {
    let record = tenant.record();
    let booked = &record.slices[slice];
    let folder = tenant.folder();
    let limits = &folder.limits.slices[slice];
    let gauge = &folder.gauges[slice];
    let findings = audit.findings(card);
    let observed = audit.observed.get(&card).copied().unwrap_or_default();
    let unseen = limits.correction(usage.slices[slice].found.load(Relaxed));
    let timed = |nanos: &AtomicU64| if record.without_shim { 0 } else { nanos.load(Relaxed) };
    let driver_limit = node.tenants.driver_limits().in_force(tenant.path(), &booked.card_uuid);
    let has_lost_card = node.hardware.cards.with_uuid(&booked.card_uuid).is_none();
    api::Slice {
        card,
        number: booked.number,
        refusals: usage.slices[slice].refusals.load(Relaxed),
        busy_seconds: seconds(timed(&gauge.busy) + observed.busy),
        throttled_seconds: seconds(timed(&gauge.throttled)),
        idle_seconds: seconds(timed(&gauge.idle) + observed.idle),
        core_ungated_percent: observed.ungated(),
        memory_estimated: usage.taken_slots().any(|slot| slot.estimating.load(Relaxed) >> slice & 1 == 1),
        memory_quota_bytes: booked.memory.0,
        memory_grown_bytes: booked.grown.0,
        memory_limit_bytes: booked.limit.map(|limit| limit.0),
        memory_driver_limit_bytes: driver_limit.map(|limit| limit.0),
        memory_used_bytes: usage.held(slice).saturating_add(unseen),
        memory_unseen_bytes: unseen,
        memory_peak_bytes: usage.peak(slice),
        processes: describe_processes(tenant, slice, usage),
        over_quota: findings.is_over_quota(),
        unchecked: findings.unchecked().or(has_lost_card.then_some(CARD_GONE)).map(String::from),
        core_percent: record.core.map(Share::percent),
        core_granted_percent: (gauge.rate.load(Relaxed) as f64 / 1e3).round() / 10.0,
        persistent_seconds: folder.persistent_for(slice).map(|time| time.as_secs()),
        core_used_percent: (folder.limits.is_paced(slice) && !record.without_shim)
            .then(|| f64::from(limits.recent_use.load(Relaxed)) / 10.0),
    }
}

fn describe_tenant(node: &Node, tenant: &Tenant) -> api::Tenant {
    let cards = &node.hardware.cards;
    let Watch { auditor, recorder, .. } = &node.watch;
    let suspension = node.tenants.mover().report(tenant.path()).map(|report| report.shown);
    let (age_seconds, idle_seconds) = recorder.times_of(tenant);
    let record = tenant.record();
    let unaudited = TenantAudit::default();
    let audit = auditor.of(tenant).unwrap_or(&unaudited);
    let index_of =
        |slice: &SliceRecord| cards.with_uuid(&slice.card_uuid).map_or(slice.card, |card| card.index);
    let slices = tenant.folder().live_usage(|usage| {
        let indices = record.slices.iter().map(index_of).enumerate();
        indices.map(|(slice, card)| describe_slice(node, tenant, slice, card, usage, audit)).collect()
    });
    api::Tenant {
        name: record.name.to_string(),
        uid: record.uid,
        pid: record.first_process.pid,
        priority: record.priority.to_string(),
        slices,
        memory_stray_bytes: audit.stray_memory().0,
        bypassing_pids: if record.without_shim { Vec::new() } else { auditor.bypassing(tenant) },
        container: record.kind.container().cloned(),
        without_shim: record.without_shim,
        device: record.kind.device().map(qualified),
        ended_pids: audit.ended_pids.clone(),
        record_lost: record.is_salvaged,
        command: record.command.clone(),
        time_limit_seconds: record.time_limit_seconds,
        expires_in_seconds: record.expires_at.map(|end| end.saturating_sub(wall_clock() / 1000)),
        user: node.directory.name(record.uid),
        age_seconds,
        idle_seconds,
        suspension: suspension.map(|shown| api::Suspension {
            obstacle: record.pinned_because.clone().or(shown.obstacle),
            ..shown
        }),
    }
}

fn describe_users(node: &Node) -> Vec<api::User> {
    let recorder = &node.watch.recorder;
    let queue = node.books.queue();
    let describe = |uid: u32| {
        let sums = recorder.totals().get(&uid).copied().unwrap_or_default();
        api::User {
            name: node.directory.name(uid),
            waiting: queue.of_user(uid).count() as u32,
            booked_card_seconds: sums.booked_card_seconds,
            used_card_seconds: sums.used_card_seconds,
            booked_byte_seconds: sums.booked_byte_seconds,
            used_byte_seconds: sums.used_byte_seconds,
        }
    };
    let with_use = recorder.totals().keys().copied();
    let waiting = queue.users().map(|(uid, _)| uid);
    let uids = BTreeSet::from_iter(with_use.chain(waiting));
    uids.into_iter().map(describe).collect()
}

/// Describes the node. Ended tenants and jobs are removed first, so that a script finds its last job gone.
pub fn status(node: &mut Node) -> api::StatusResponse {
    node.reap();
    node.sample();
    node.drop_ended_jobs(MOST_CHECKED, true);
    node.refresh_users(None);
    let foreign = node.refresh_cards();
    let cards = &node.hardware.cards;
    let each_card = cards.list().iter().zip(node.books.table().cards()).zip(foreign);
    let left_out =
        cards.left_out().iter().map(|(&index, reason)| api::LeftOut { index, reason: reason.clone() });
    api::StatusResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        driver_version: cards.driver_version().into(),
        simulated: node.hardware.driver.own_folder.is_some(),
        simulator: node.hardware.drivers_folder(),
        cards: each_card
            .map(|((card, booked), foreign)| describe_card(node, card, booked.load, &foreign))
            .collect(),
        tenants: node.tenants.iter().map(|tenant| describe_tenant(node, tenant)).collect(),
        left_out: left_out.collect(),
        waiting: node.books.judge(clock::steady()).describe_queue(),
        users: describe_users(node),
        workloads: node.watch.recorder.workloads(),
        settings_problem: node.watch.settings_problem.clone(),
        history_problem: node.watch.recorder.problem(),
        directory_problem: node.directory.problem(),
    }
}
