//! The remarks that `status` prints below its tables. `doctor` fails on each that has a fix.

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
    /// A check has a fix only if it has failed.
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

/// Names the first three outsiders, which are the largest.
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

/// Returns how much of its slices' booked memory the card lacks, because outsiders hold it.
fn shortage(card: &Card) -> Bytes {
    let booked = card.memory_booked_bytes.min(card.memory_bookable_bytes);
    let wanted = booked.saturating_add(card.memory_foreign_bytes);
    Bytes(wanted.saturating_sub(card.memory_bookable_bytes))
}

fn of_card(card: &Card, has_tenants: bool) -> Vec<Check> {
    let note = |text: String| Check::passed("cards", format!("card {} {text}", card.index));
    let trouble = |text: String, fix| Check::failed("cards", format!("card {} {text}", card.index), fix);
    let mut checks = Vec::new();
    if let Some(fault) = &card.fault {
        checks.push(trouble(format!("is out of service: {fault}"), RESET));
    }
    if let Some(reason) = &card.drained {
        checks.push(note(format!("is drained, and takes no new jobs: {reason}")));
    }
    let shortage = shortage(card);
    if has_tenants && shortage > Bytes(0) {
        let text = format!("lacks {shortage} of what its slices booked: {}", name_outsiders(&card.outsiders));
        checks.push(trouble(text, "end that program, or start it with `gpuslice run`"));
    }
    if let Some(holder) = &card.holder {
        checks.push(note(format!("is held whole by {}/{}/{}", holder.namespace, holder.pod, holder.name)));
    }
    if let Some(user) = &card.other_daemon_user {
        let text = format!("has tenants of another daemon, of user {user}");
        checks.push(trouble(text, "have root start one daemon for everyone"));
    }
    if let Some(reason) = &card.cannot_suspend {
        if card.overbooking_withheld {
            let fix = "remove the cause and restart the daemon, or set overbook to 1";
            checks.push(trouble(format!("is not overbooked: {reason}"), fix));
        } else {
            checks.push(note(format!("has no suspendable slices: {reason}")));
        }
    }
    for what in &card.unwatched {
        let text = format!("may have a fault that goes unseen: {what}");
        checks.push(trouble(text, "see whether `nvidia-smi -q` can read it"));
    }
    if let Some(sharing) = of_sharing(card) {
        checks.push(note(sharing.into()));
    }
    let unsupported = card.unsupported.join(" and no ");
    if !unsupported.is_empty() {
        checks.push(note(format!("reports no {unsupported}, so some faults would go unseen")));
    }
    if let Some(reason) = &card.no_driver_limits {
        checks.push(note(format!("has no memory limits of the driver's: {reason}")));
    }
    checks
}

/// A sentence that follows a tenant's name, and the fix if it tells of trouble.
type Finding = (String, Option<&'static str>);

fn of_slice(slice: &Slice) -> Vec<Finding> {
    let card = slice.card;
    let mut findings = Vec::new();
    let mut note = |text| findings.push((text, None));
    if slice.refusals > 0 {
        note(format!("has been refused memory on card {card}; refusals: {}", slice.refusals));
    }
    let unseen = Bytes(slice.memory_unseen_bytes);
    if unseen >= Bytes::mib(1) {
        note(format!("holds {unseen} on card {card} that only the audit saw"));
    }
    if slice.memory_estimated {
        note(format!(
            "is charged estimates on card {card}, as NVML gives it no figure; drivers up to 560 give none in containers"
        ));
    }
    let mut trouble = |text| findings.push((text, Some(END_TENANT)));
    if slice.over_quota {
        trouble(format!("is over its quota on card {card}"));
    }
    if let Some(percent) = slice.core_ungated_percent {
        trouble(format!("computes outside its limits on card {card}, for about {percent}% of its time"));
    }
    if let Some(seconds) = slice.persistent_seconds {
        trouble(format!(
            "has run a kernel on card {card} for {seconds} s past its turn; it cannot be interrupted"
        ));
    }
    if let Some(reason) = &slice.unchecked {
        trouble(format!("is not audited on card {card}: {reason}"));
    }
    findings
}

fn of_suspension(suspension: &Suspension) -> Option<Finding> {
    Some(match (&*suspension.state, &suspension.obstacle) {
        ("lost", _) => ("has a process that the driver could not bring back".into(), Some("start it again")),
        ("resident", obstacle) => (format!("counts as resident, as it {}", obstacle.as_ref()?), None),
        (_, obstacle) => (obstacle.clone()?, None),
    })
}

fn of_tenant(tenant: &Tenant) -> impl Iterator<Item = Check> {
    let mut findings: Vec<Finding> = Vec::new();
    for pid in &tenant.bypassing_pids {
        findings.push((format!("uses a card without its limits, in process {pid}"), Some(END_TENANT)));
    }
    if tenant.memory_stray_bytes > 0 {
        let stray = Bytes(tenant.memory_stray_bytes);
        findings.push((format!("holds {stray} on cards where it has no slice"), Some(END_TENANT)));
    }
    if tenant.record_lost {
        findings.push((LOST_RECORD.into(), Some("check the state folder's disk")));
    }
    for pid in &tenant.ended_pids {
        findings.push((format!("had process {pid} ended for breaking its limits"), None));
    }
    if tenant.without_shim {
        findings.push(("runs without the shim, by an operator's choice".into(), None));
    }
    if let Some(left) = tenant.expires_in_seconds {
        findings.push((format!("is reserved for another {}", in_words(left)), None));
    }
    if let Some(finding) = tenant.suspension.as_ref().and_then(of_suspension) {
        findings.push(finding);
    }
    findings.extend(tenant.slices.iter().flat_map(of_slice));
    findings.into_iter().map(|(text, fix)| Check {
        part: "tenants".into(),
        finding: format!("{} {text}", tenant.name),
        fix: fix.map(String::from),
    })
}

impl StatusResponse {
    pub fn remarks(&self) -> impl Iterator<Item = Check> {
        let mut checks = Vec::new();
        for card in &self.cards {
            let has_tenants = self.slices().any(|(_, slice)| slice.card == card.index);
            checks.extend(of_card(card, has_tenants));
        }
        checks.extend(self.left_out.iter().map(LeftOut::remark));
        checks.extend(self.tenants.iter().flat_map(of_tenant));
        if let Some(problem) = &self.settings_problem {
            checks.push(Check::failed("settings", problem, "correct the file, and send the daemon SIGHUP"));
        }
        if let Some(problem) = &self.history_problem {
            let fix = "mend that before the daemon ends; it keeps the use until then";
            checks.push(Check::failed("history", problem, fix));
        }
        if let Some(problem) = &self.directory_problem {
            let fix = "see whether `id USER` works; the last known limits hold meanwhile";
            checks.push(Check::failed("users", problem, fix));
        }
        checks.into_iter()
    }
}
