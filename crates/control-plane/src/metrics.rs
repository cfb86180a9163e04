//! What Prometheus reads of one replica. Only the leader's extender is called.

use crate::state::Shared;
use axum::{Router, extract::State, routing::get};
use prometheus::{
    Histogram, HistogramOpts, IntCounterVec, IntGauge, Opts, Registry, TEXT_FORMAT, TextEncoder,
};
use std::sync::Arc;

pub struct Metrics {
    registry: Registry,
    pub filter_seconds: Histogram,
    pub binds: Outcomes,
    pub admissions: Outcomes,
    booked_pods: IntGauge,
    waiting_pods: IntGauge,
}

pub struct Outcomes(IntCounterVec);

impl Outcomes {
    const NAMES: [&str; 2] = ["refused", "granted"];

    pub fn count(&self, is_granted: bool) {
        self.0.with_label_values(&[Self::NAMES[usize::from(is_granted)]]).inc();
    }
}

fn registered<T: prometheus::core::Collector + Clone + 'static>(
    registry: &Registry,
    made: prometheus::Result<T>,
) -> T {
    let checked = made.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric));
    checked.expect("the names are constants")
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        let gauge = |name, help| registered(&registry, IntGauge::new(name, help));
        let outcomes = |name, help| {
            let counters = registered(&registry, IntCounterVec::new(Opts::new(name, help), &["result"]));
            Outcomes::NAMES.iter().for_each(|result| counters.with_label_values(&[result]).reset());
            Outcomes(counters)
        };
        let filter =
            HistogramOpts::new("gpuslice_extender_filter_seconds", "The time to filter the nodes for a pod")
                .buckets(vec![0.0005, 0.001, 0.002, 0.005, 0.01, 0.03, 0.1, 1.0]);
        Self {
            filter_seconds: registered(&registry, Histogram::with_opts(filter)),
            binds: outcomes("gpuslice_extender_binds_total", "Binds of pods to cards"),
            admissions: outcomes(
                "gpuslice_webhook_admissions_total",
                "Objects that the webhook was asked about",
            ),
            booked_pods: gauge("gpuslice_extender_booked_pods", "Pods that have cards"),
            waiting_pods: gauge(
                "gpuslice_extender_waiting_pods",
                "Pods that this replica has filtered, and that have no node yet",
            ),
            registry,
        }
    }
}

async fn page(State(shared): State<Arc<Shared>>) -> ([(&'static str, &'static str); 1], String) {
    let metrics = &shared.metrics;
    metrics.booked_pods.set(shared.cache.lock().pod_count() as i64);
    metrics.waiting_pods.set(shared.candidates.lock().len() as i64);
    (
        [("content-type", TEXT_FORMAT)],
        TextEncoder::new().encode_to_string(&metrics.registry.gather()).unwrap_or_default(),
    )
}

pub fn routes() -> Router<Arc<Shared>> {
    Router::new().route("/metrics", get(page))
}
