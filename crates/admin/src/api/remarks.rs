//! What `status` says below its tables. `doctor` fails on each that has a fix.

use crate::api::{Card, LeftOut, Outsider, Slice, StatusResponse, Suspension, Tenant, in_words};
use gpuslice_allocation::Bytes;
use serde::{Deserialize, Serialize};
use std::fmt;

pub const IN_MIG_MODE: &str = "it is in MIG mode";
pub const RELEASED: &str = "it has been released, so that it can be reset or divided anew";
pub const NO_OWN_MEMORY: &str =
    "NVML gives no size for its memory, as on a GB10, and gpuslice does not support that";
const RESET: &str = "see `dmesg | grep Xid`; if it stays out, end its programs and reset it, or reboot";
const LOST_RECORD: &str = "has lost its name and priority with a damaged record; it keeps its slices";
const END_TENANT: &str = "end the tenant, or see \"The audit\" in the manual's page on isolation";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Check {
    pub part: String,
    pub finding: String,
    /// None where all is well.
    pub fix: Option<String>,
}

impl Check {
    pub fn passed(part: &str, finding: impl ToString) -> Self {
        Self { part: part.into(), finding: finding.to_string(), fix: None }
    }

    pub fn failed(part: &str, finding: impl ToString, fix: impl ToString) -> Self {
        Self { fix: Some(fix.to_string()), ..Self::passed(part, finding) }
    }
}

impl fmt::Display for Outsider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pid, user, command, memory_bytes } = self;
        write!(f, "process {pid} ({command}, of user {user}) holds {}", Bytes(*memory_bytes).whole_mib())
    }
}

/// The largest few.
pub fn name_outsiders(outsiders: &[Outsider]) -> String {
    let named: Vec<_> = outsiders.iter().take(3).map(Outsider::to_string).collect();
    match named[..] {
        [] => "the daemon cannot see which".into(),
        _ => format!("outside gpuslice, {}", named.join(", and ")).replace(char::is_control, "?"),
    }
}

impl LeftOut {
    pub fn is_by_choice(&self) -> bool {
        [IN_MIG_MODE, RELEASED].contains(&&*self.reason)
    }

    fn remark(&self) -> Check {
        let finding = format!("card {} is left alone: {}", self.index, self.reason);
        match self.reason.as_str() {
            IN_MIG_MODE => Check::passed("cards", format!("{finding}, and has no instances")),
            RELEASED => Check::passed("cards", finding),
            NO_OWN_MEMORY => Check::failed("cards", finding, "use it without gpuslice"),
            _ => Check::failed("cards", finding, RESET),
        }
    }
}

fn of_sharing(card: &Card) -> Option<&'static str> {
    Some(match (&*card.compute_mode, card.mps_runs_all) {
        ("prohibited", _) => "takes no tenant, as its compute mode is prohibited",
        ("exclusive", None) if card.policy != "parallel" => {
            "takes one tenant, as its compute mode is exclusive and no MPS runs on it"
        }
        (_, Some(true)) => {
            "runs MPS, so its tenants take no turns, and a share is a part of its multiprocessors"
        }
        (_, Some(false)) => "runs MPS, but its tenants take turns, as not all are clients of one server",
        (_, None) => return None,
    })
}

/// What is worth knowing of a card, and is no trouble.
fn notes_on(card: &Card) -> impl Iterator<Item = Check> {
    let unsupported = card.unsupported.join(" and no ");
    let notes = [
        of_sharing(card).map(String::from),
        (!unsupported.is_empty())
            .then(|| format!("reports no {unsupported}, so some faults would go unseen")),
        card.no_driver_limits
            .as_ref()
            .map(|reason| format!("has no memory limits of the driver's: {reason}")),
    ];
    notes.into_iter().flatten().map(|note| Check::passed("cards", format!("card {} {note}", card.index)))
}

fn of_card(card: &Card, has_tenants: bool) -> impl Iterator<Item = Check> {
    let trouble = |text: String, fix| Check::failed("cards", format!("card {} {text}", card.index), fix);
    let wanted =
        card.memory_booked_bytes.min(card.memory_bookable_bytes).saturating_add(card.memory_foreign_bytes);
    let is_short = has_tenants && card.memory_foreign_bytes > 0;
    let shortage =
        wanted.checked_sub(card.memory_bookable_bytes).filter(|&bytes| bytes > 0 && is_short).map(|bytes| {
            let text = format!(
                "lacks {} of what its slices booked: {}",
                Bytes(bytes),
                name_outsiders(&card.outsiders)
            );
            trouble(text, "end that program, or start it with `gpuslice run`")
        });
    let holder = card.holder.as_ref().map(|of| {
        Check::passed(
            "cards",
            format!("card {} is held whole by {}/{}/{}", card.index, of.namespace, of.pod, of.name),
        )
    });
    let unwatched = card.unwatched.iter().map(move |what| {
        trouble(
            format!("may have a fault that goes unseen: {what}"),
            "see whether `nvidia-smi -q` can read it",
        )
    });
    let fault = card.fault.as_ref().map(|fault| trouble(format!("is out of service: {fault}"), RESET));
    let other_daemon = card.other_daemon_user.as_ref().map(|user| {
        trouble(
            format!("has tenants of another daemon, of user {user}"),
            "have root start one daemon for everyone",
        )
    });
    let cannot_suspend = card.cannot_suspend.as_ref().map(|reason| match card.overbooking_withheld {
        true => trouble(
            format!("is not overbooked: {reason}"),
            "remove the cause and restart the daemon, or set overbook to 1",
        ),
        false => Check::passed("cards", format!("card {} has no suspendable slices: {reason}", card.index)),
    });
    let drained = card.drained.as_ref().map(|reason| {
        Check::passed("cards", format!("card {} is drained, and takes no new jobs: {reason}", card.index))
    });
    [fault, drained, shortage, holder, other_daemon, cannot_suspend]
        .into_iter()
        .flatten()
        .chain(unwatched)
        .chain(notes_on(card))
}

fn of_slice(slice: &Slice) -> impl Iterator<Item = (String, Option<&'static str>)> {
    let (card, unseen, refusals) = (slice.card, Bytes(slice.memory_unseen_bytes), slice.refusals);
    let notes = [
        (refusals > 0).then(|| format!("has been refused memory on card {card}; refusals: {refusals}")),
        (unseen >= Bytes::mib(1)).then(|| format!("holds {unseen} on card {card} that only the audit saw")),
        slice.memory_estimated.then(|| {
            format!("is charged estimates on card {card}, as NVML gives it no figure; drivers up to 560 give none in containers")
        }),
    ];
    let troubles = [
        slice.over_quota.then(|| format!("is over its quota on card {card}")),
        slice.core_ungated_percent.map(|percent| {
            format!("computes outside its limits on card {card}, for about {percent}% of its time")
        }),
        slice.persistent_seconds.map(|seconds| {
            format!("has run a kernel on card {card} for {seconds} s past its turn; it cannot be interrupted")
        }),
        slice.unchecked.as_ref().map(|reason| format!("is not audited on card {card}: {reason}")),
    ];
    let troubles = troubles.into_iter().flatten().map(|text| (text, Some(END_TENANT)));
    notes.into_iter().flatten().map(|text| (text, None)).chain(troubles)
}

fn of_suspension(suspension: &Suspension) -> Option<(String, Option<&'static str>)> {
    Some(match (&*suspension.state, &suspension.obstacle) {
        ("lost", _) => ("has a process that the driver could not bring back".into(), Some("start it again")),
        ("resident", obstacle) => (format!("counts as resident, as it {}", obstacle.as_ref()?), None),
        (_, obstacle) => (obstacle.clone()?, None),
    })
}

fn of_tenant(tenant: &Tenant) -> impl Iterator<Item = Check> {
    let bypassing =
        tenant.bypassing_pids.iter().map(|pid| format!("uses a card without its limits, in process {pid}"));
    let stray = Some(Bytes(tenant.memory_stray_bytes)).filter(|bytes| bytes.0 > 0);
    let troubles =
        bypassing.chain(stray.map(|bytes| format!("holds {bytes} on cards where it has no slice")));
    troubles
        .map(|text| (text, Some(END_TENANT)))
        .chain(tenant.record_lost.then(|| (LOST_RECORD.into(), Some("check the state folder's disk"))))
        .chain(
            tenant
                .ended_pids
                .iter()
                .map(|pid| (format!("had process {pid} ended for breaking its limits"), None)),
        )
        .chain(tenant.without_shim.then(|| ("runs without the shim, by an operator's choice".into(), None)))
        .chain(
            tenant
                .expires_in_seconds
                .map(|left| (format!("is reserved for another {}", in_words(left)), None)),
        )
        .chain(tenant.suspension.as_ref().and_then(of_suspension))
        .chain(tenant.slices.iter().flat_map(of_slice))
        .map(|(text, fix)| Check {
            fix: fix.map(String::from),
            ..Check::passed("tenants", format!("{} {text}", tenant.name))
        })
}

impl StatusResponse {
    pub fn remarks(&self) -> impl Iterator<Item = Check> {
        let cards = self
            .cards
            .iter()
            .flat_map(|card| of_card(card, self.slices().any(|(_, slice)| slice.card == card.index)));
        cards
            .chain(self.left_out.iter().map(LeftOut::remark))
            .chain(self.tenants.iter().flat_map(of_tenant))
            .chain(self.settings_problem.iter().map(|problem| {
                Check::failed("settings", problem, "correct the file, and send the daemon SIGHUP")
            }))
            .chain(self.history_problem.iter().map(|problem| {
                Check::failed(
                    "history",
                    problem,
                    "mend that before the daemon ends; it keeps the use until then",
                )
            }))
            .chain(self.directory_problem.iter().map(|problem| {
                Check::failed(
                    "users",
                    problem,
                    "see whether `id USER` works; the last known limits hold meanwhile",
                )
            }))
    }
}
