//! Sums up the use of Kubernetes workloads: in memory for the metrics, and by the hour in `history.db`.

use super::spans::HOUR;
use gpuslice_admin::api::{Container, Workload, WorkloadKey};
use rusqlite::{Connection, params};
use std::collections::BTreeMap;

/// Prometheus has so many milliseconds to read the last figures of a workload that has left.
const AFTERLIFE: u64 = 15 * 60 * 1000;

pub const SCHEMA: &str = "
    CREATE TABLE workloads (
        start INTEGER, namespace TEXT, name TEXT, container TEXT, model TEXT, whole INTEGER,
        occupied REAL, booked REAL, used REAL, booked_bytes REAL, used_bytes REAL,
        quota INTEGER, peak INTEGER, refused INTEGER,
        PRIMARY KEY (start, namespace, name, container, model, whole)) WITHOUT ROWID;";

pub const ADD_SUMS: &str = "
    occupied = occupied + excluded.occupied, booked = booked + excluded.booked, used = used + excluded.used,
    booked_bytes = booked_bytes + excluded.booked_bytes, used_bytes = used_bytes + excluded.used_bytes,
    quota = max(quota, excluded.quota), peak = max(peak, excluded.peak), refused = max(refused, excluded.refused)";

/// Returns a workload with no use yet. `name` is empty for a pod that an older release started.
pub fn blank(container: &Container, name: &str, model: &str) -> Workload {
    Workload {
        namespace: container.namespace.clone(),
        name: if name.is_empty() { format!("pod/{}", container.pod) } else { name.into() },
        // A claim goes by `CLAIM/REQUEST`, and each pod's claim has another name.
        container: container.name.rsplit('/').next().unwrap_or_default().into(),
        model: model.into(),
        ..Workload::default()
    }
}

/// Each workload's total, with the time of its last use.
#[derive(Default)]
pub struct Totals(BTreeMap<WorkloadKey, (Workload, u64)>);

impl Totals {
    pub fn add(&mut self, more: &Workload, now: u64) {
        if let Some((total, used_at)) = self.0.get_mut(&more.key()) {
            total.add(more);
            *used_at = now;
        } else {
            self.0.insert(more.key(), (more.clone(), now));
        }
    }

    pub fn forget_old(&mut self, now: u64) {
        self.0.retain(|_, (_, used_at)| now < *used_at + AFTERLIFE);
    }

    pub fn list(&self) -> Vec<Workload> {
        self.0.values().map(|(total, _)| total.clone()).collect()
    }
}

/// Use that is not written yet, by the start of its hour.
#[derive(Default)]
pub struct Unwritten(BTreeMap<(i64, WorkloadKey), Workload>);

impl Unwritten {
    /// `time` is in seconds since 1970.
    pub fn add(&mut self, time: i64, more: Workload) {
        let hour = time / HOUR * HOUR;
        self.0.entry((hour, more.key())).and_modify(|sum| sum.add(&more)).or_insert(more);
    }

    pub fn extend(&mut self, more: Self) {
        for ((start, _), workload) in more.0 {
            self.add(start, workload);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn write(&self, change: &Connection) -> rusqlite::Result<()> {
        let mut insert = change.prepare(&format!(
            "INSERT INTO workloads VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET {ADD_SUMS}"
        ))?;
        for ((start, (namespace, name, container, model, whole)), sum) in &self.0 {
            insert.execute(params![
                start,
                namespace,
                name,
                container,
                model,
                whole,
                sum.occupied_card_seconds,
                sum.booked_card_seconds,
                sum.used_card_seconds,
                sum.booked_byte_seconds,
                sum.used_byte_seconds,
                sum.memory_quota_bytes as i64,
                sum.memory_peak_bytes as i64,
                sum.refused
            ])?;
        }
        Ok(())
    }
}

/// The sums of the hours that the period touches.
pub fn read(database: &Connection, since: i64, until: i64) -> rusqlite::Result<Vec<Workload>> {
    let mut select = database.prepare(
        "SELECT namespace, name, container, model, whole, total(occupied), total(booked), total(used),
                total(booked_bytes), total(used_bytes), max(quota), max(peak), max(refused)
         FROM workloads WHERE start >= ? AND start < ? GROUP BY namespace, name, container, model, whole",
    )?;
    let rows = select.query_map([since / HOUR * HOUR, until], |row| {
        Ok(Workload {
            namespace: row.get(0)?,
            name: row.get(1)?,
            container: row.get(2)?,
            model: row.get(3)?,
            whole: row.get(4)?,
            occupied_card_seconds: row.get(5)?,
            booked_card_seconds: row.get(6)?,
            used_card_seconds: row.get(7)?,
            booked_byte_seconds: row.get(8)?,
            used_byte_seconds: row.get(9)?,
            memory_quota_bytes: row.get::<_, i64>(10)? as u64,
            memory_peak_bytes: row.get::<_, i64>(11)? as u64,
            refused: row.get(12)?,
        })
    })?;
    rows.collect()
}
