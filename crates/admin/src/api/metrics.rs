//! The status as Prometheus reads it. Series come and go with what they describe.

use crate::api::{Card, Container, Slice, StatusResponse, Tenant, User, Workload};
use gpuslice_timeshare::Policy;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use std::collections::BTreeMap;

pub const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;
const MIB: f64 = (1 << 20) as f64;

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
struct Page {
    gauges: BTreeMap<&'static str, GaugeVec>,
    counters: BTreeMap<&'static str, CounterVec>,
}

fn parts(labels: &Labels) -> (Vec<&str>, Vec<&str>) {
    labels.iter().map(|(name, value)| (*name, value.as_str())).unzip()
}

impl Page {
    /// Values with the same labels add up.
    fn gauge(&mut self, name: &'static str, help: &str, labels: &Labels, value: impl Into<Option<f64>>) {
        let Some(value) = value.into() else { return };
        let (names, values) = parts(labels);
        let new = || GaugeVec::new(Opts::new(name, help), &names).expect("the names are constants");
        self.gauges.entry(name).or_insert_with(new).with_label_values(&values).add(value);
    }

    fn counter(&mut self, name: &'static str, help: &str, labels: &Labels, value: f64) {
        let (names, values) = parts(labels);
        let new = || CounterVec::new(Opts::new(name, help), &names).expect("the names are constants");
        self.counters.entry(name).or_insert_with(new).with_label_values(&values).inc_by(value);
    }

    fn text(self) -> prometheus::Result<String> {
        let registry = Registry::new();
        for gauge in self.gauges.into_values() {
            registry.register(Box::new(gauge))?;
        }
        for counter in self.counters.into_values() {
            registry.register(Box::new(counter))?;
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

fn flag(is_set: bool) -> f64 {
    u8::from(is_set).into()
}

fn ratio(percent: impl Into<f64>) -> f64 {
    percent.into() / 100.0
}

fn owner(container: Option<&Container>) -> Labels {
    let Container { namespace, pod, name, .. } = container.cloned().unwrap_or_default();
    vec![("namespace", namespace), ("pod", pod), ("container", name)]
}

#[rustfmt::skip]
impl Page {
    fn card(&mut self, card: &Card, has_shares: bool) {
        let labels = &vec![("gpu_index", card.index.to_string())];
        let with = |more: &[(&'static str, String)]| [labels, more].concat();
        let about = [("uuid", card.uuid.clone()), ("model", card.name.clone()), ("policy", card.policy.clone())];
        let used = card.memory_used_bytes.map(|bytes| bytes as f64);
        let limits_time = card.policy.parse().is_ok_and(|policy: Policy| policy != Policy::Native && (has_shares || !policy.heeds_shares()));
        let mode = if card.slices == 0 || card.holder.is_some() { 2.0 } else { flag(limits_time) };
        self.gauge("xgpu_device_health", "0 if the card is in service, 1 if it is out of service", labels, flag(card.fault.is_some()));
        self.gauge("gpu_schedule_policy", "0 if only memory is limited on the card, 1 if memory and time are, 2 if it has no slice", labels, mode);
        self.gauge("gpuslice_card_info", "Always 1. The labels describe the card", &with(&about), 1.0);
        self.gauge("gpuslice_card_unwatched", "Health checks of the card that NVML cannot answer", labels, card.unwatched.len() as f64);
        self.gauge("gpuslice_card_slices", "Slices booked on the card", labels, f64::from(card.slices));
        self.gauge("gpuslice_card_memory_bookable_bytes", "Memory that the card offers to slices", labels, card.memory_bookable_bytes as f64);
        self.gauge("gpuslice_card_memory_booked_bytes", "The sum of the quotas", labels, card.memory_booked_bytes as f64);
        self.gauge("gpuslice_card_memory_suspendable_bytes", "The sum of the suspendable slices' quotas", labels, card.memory_suspendable_bytes as f64);
        self.gauge("gpuslice_card_overbook_factor", "With 2, suspendable slices may book twice the card's memory", labels, card.overbook.unwrap_or(1.0));
        self.gauge("gpuslice_card_memory_foreign_bytes", "Memory held by programs outside gpuslice", labels, card.memory_foreign_bytes as f64);
        self.gauge("gpuslice_card_memory_used_bytes", "Memory held by all programs", labels, used);
        self.gauge("gpuslice_card_time_booked_ratio", "The sum of the shares", labels, ratio(card.core_booked_percent));
        self.gauge("gpuslice_card_time_used_ratio", "The card's utilisation, as NVML gives it", labels, card.core_used_percent.map(ratio));
        self.gauge("gpuslice_card_temperature_celsius", "The chip's temperature", labels, card.temperature_celsius.map(f64::from));
        self.gauge("gpuslice_card_power_watts", "The power that the card draws", labels, card.power_watts);
        for (xid, count) in &card.xids {
            self.counter("gpuslice_card_xids_total", "Errors that the driver reported", &with(&[("xid", xid.to_string())]), *count as f64);
        }
        if let Some(holder) = &card.holder {
            let memory = (card.memory_bookable_bytes as f64, used);
            self.pod(holder, card.index, memory, (100.0, card.core_used_percent.map(f64::from)));
        }
    }

    /// `memory` and `core` each hold what is booked, and what is used.
    fn pod(&mut self, container: &Container, card: u32, memory: (f64, Option<f64>), core: (f64, Option<f64>)) {
        let labels = &[owner(Some(container)), vec![("gpu_index", card.to_string())]].concat();
        self.gauge("gpu_pod_memory_total", "The quota, in bytes", labels, memory.0);
        self.gauge("gpu_pod_memory_used", "Memory held, in bytes", labels, memory.1);
        self.gauge("gpu_pod_core_percentage_total", "The share, in percent of a card", labels, core.0);
        self.gauge("gpu_pod_core_percentage_used", "Time used, in percent of a card", labels, core.1);
    }

    fn tenant(&mut self, tenant: &Tenant) {
        let labels = &vec![("tenant", tenant.name.clone()), ("user", tenant.user.clone())];
        self.gauge("gpuslice_tenant_info", "Always 1. The labels describe the tenant", &[labels, &[("command", tenant.command.clone())][..]].concat(), 1.0);
        self.gauge("gpuslice_tenant_age_seconds", "Time since the tenant was admitted", labels, tenant.age_seconds as f64);
        self.gauge("gpuslice_tenant_idle_seconds", "Time since the tenant last ran a kernel", labels, tenant.idle_seconds as f64);
    }

    fn user(&mut self, user: &User) {
        let labels = &vec![("user", user.name.clone())];
        self.gauge("gpuslice_user_waiting_jobs", "The user's jobs in the queue", labels, f64::from(user.waiting));
        self.counter("gpuslice_user_card_booked_seconds_total", "Card time booked", labels, user.booked_card_seconds);
        self.counter("gpuslice_user_card_used_seconds_total", "Card time used", labels, user.used_card_seconds);
        self.counter("gpuslice_user_memory_booked_byte_seconds_total", "Bytes booked, times the seconds", labels, user.booked_byte_seconds);
        self.counter("gpuslice_user_memory_used_byte_seconds_total", "Bytes held, times the seconds", labels, user.used_byte_seconds);
    }

    fn workload(&mut self, workload: &Workload) {
        let (namespace, name, container, model, whole) = workload.key();
        let labels = &vec![("namespace", namespace), ("workload", name), ("container", container), ("model", model), ("whole", whole.to_string())];
        self.counter("gpuslice_workload_card_occupied_seconds_total", "Card-seconds, counted by the largest of the workload's parts of a card's memory, time and slices", labels, workload.occupied_card_seconds);
        self.counter("gpuslice_workload_card_booked_seconds_total", "Card time booked", labels, workload.booked_card_seconds);
        self.counter("gpuslice_workload_card_used_seconds_total", "Card time used", labels, workload.used_card_seconds);
        self.counter("gpuslice_workload_memory_booked_byte_seconds_total", "Bytes booked, times the seconds", labels, workload.booked_byte_seconds);
        self.counter("gpuslice_workload_memory_used_byte_seconds_total", "Bytes held, times the seconds", labels, workload.used_byte_seconds);
        self.gauge("gpuslice_workload_memory_quota_bytes", "The largest quota of any one slice", labels, workload.memory_quota_bytes as f64);
        self.gauge("gpuslice_workload_memory_peak_bytes", "The most that any one slice has held", labels, workload.memory_peak_bytes as f64);
    }

    fn slice(&mut self, tenant: &Tenant, slice: &Slice, core_used: Option<f64>) {
        let own = [("tenant", tenant.name.clone()), ("gpu_index", slice.card.to_string()), ("xgpu_index", slice.number.to_string())];
        let labels = &[owner(tenant.container.as_ref()), own.into()].concat();
        let quota = slice.memory_quota_bytes as f64;
        let used = slice.memory_used_bytes as f64;
        let share = f64::from(slice.core_percent.unwrap_or(0));
        self.gauge("xgpu_memory_total", "The quota, in MiB", labels, quota / MIB);
        self.gauge("xgpu_memory_used", "Memory held, in MiB", labels, used / MIB);
        self.gauge("xgpu_core_percentage_total", "The share, in percent of a card", labels, share);
        self.gauge("xgpu_core_percentage_used", "Time used, in percent of a card", labels, core_used);
        self.gauge("gpuslice_slice_memory_quota_bytes", "The quota", labels, quota);
        self.gauge("gpuslice_slice_memory_used_bytes", "Memory held", labels, used);
        self.gauge("gpuslice_slice_memory_peak_bytes", "The most that the slice has held, however briefly", labels, slice.memory_peak_bytes as f64);
        self.gauge("gpuslice_slice_memory_unseen_bytes", "Memory held that the shim missed, and only the audit saw", labels, slice.memory_unseen_bytes as f64);
        self.gauge("gpuslice_slice_over_quota", "1 while the slice holds more than its quota", labels, flag(slice.over_quota));
        self.gauge("gpuslice_slice_bypassing_processes", "The tenant's processes that use a card without the shim", labels, tenant.bypassing_pids.len() as f64);
        self.gauge("gpuslice_slice_time_granted_ratio", "The part of the card's time that the policy gives the slice", labels, ratio(slice.core_granted_percent));
        self.gauge("gpuslice_slice_time_used_ratio", "The part of the card's time that the slice used in the last second", labels, core_used.map(ratio));
        self.counter("gpuslice_slice_refused_allocations_total", "Allocations refused because of the quota", labels, slice.refusals as f64);
        self.counter("gpuslice_slice_busy_seconds_total", "Time that the slice's kernels took on the card", labels, slice.busy_seconds);
        self.counter("gpuslice_slice_throttled_seconds_total", "Time in which the slice wanted the card, but was held back", labels, slice.throttled_seconds);
        self.counter("gpuslice_slice_idle_seconds_total", "Time with nothing to run", labels, slice.idle_seconds);
        if let Some(suspension) = &tenant.suspension {
            self.gauge("gpuslice_slice_suspended", "1 while the slice has memory on the host", labels, flag(suspension.memory_on_host_bytes > 0));
            self.gauge("gpuslice_slice_memory_on_host_bytes", "The part of the slice's memory that is on the host", labels, suspension.memory_on_host_bytes as f64);
            self.counter("gpuslice_slice_room_wait_seconds_total", "Time spent waiting for free memory on the card", labels, suspension.waited_seconds);
            for (direction, moves) in [("out", suspension.moves_out), ("in", suspension.moves_in)] {
                let labels = &[labels, &[("direction", direction.into())][..]].concat();
                let moves = moves.unwrap_or_default();
                self.counter("gpuslice_slice_moves_total", "Moves to the host, and back", labels, moves.count as f64);
                self.counter("gpuslice_slice_move_seconds_total", "Time spent on moves to the host, and back", labels, moves.seconds);
            }
        }
        if let Some(container) = &tenant.container {
            self.pod(container, slice.card, (quota, Some(used)), (share, core_used));
        }
    }
}

pub fn page(status: &StatusResponse) -> String {
    let mut page = Page::default();
    let about = vec![
        ("version", status.version.clone()),
        ("driver", status.driver_version.clone()),
        ("simulated", status.simulated.to_string()),
    ];
    page.gauge("gpuslice_info", "Always 1. The labels describe the daemon", &about, 1.0);
    for card in &status.cards {
        page.card(card, card.core_booked_percent > 0);
    }
    for card in status.left_out.iter().filter(|card| !card.is_by_choice()) {
        let labels = vec![("gpu_index", card.index.to_string())];
        page.gauge(
            "xgpu_device_health",
            "0 if the card is in service, 1 if it is out of service",
            &labels,
            1.0,
        );
    }
    for (tenant, slice) in status.slices() {
        page.slice(tenant, slice, status.core_used_by(slice));
    }
    for tenant in &status.tenants {
        page.tenant(tenant);
    }
    for user in &status.users {
        page.user(user);
    }
    for workload in &status.workloads {
        page.workload(workload);
    }
    page.text().expect("the names are distinct")
}

/// Returns the series that a Kubernetes node adds to the page, and serves also while it has no daemon.
pub fn node_page(waits_for_card: bool) -> String {
    let mut page = Page::default();
    page.gauge(
        "gpuslice_node_waiting",
        "1 on a pool's node that has no usable card",
        &Labels::new(),
        flag(waits_for_card),
    );
    page.text().expect("the names are distinct")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_inside_its_label() {
        let container = Some(Container { pod: "a\"} 9\nevil{x=\"\\".into(), ..Default::default() });
        let tenant = Tenant { container, slices: vec![Slice::default()], ..Default::default() };
        let text = page(&StatusResponse { tenants: vec![tenant], ..Default::default() });
        assert!(text.contains(r#"pod="a\"} 9\nevil{x=\"\\""#) && !text.contains("\nevil"), "{text}");
    }
}
