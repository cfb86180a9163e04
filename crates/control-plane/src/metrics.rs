//! One replica's metrics for Prometheus. Only the leader's extender is called.

use prometheus::{Histogram, HistogramOpts, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};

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
    let metric = made.expect("the names are constants");
    registry.register(Box::new(metric.clone())).expect("the names are constants");
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        let gauge = |name, help| registered(&registry, IntGauge::new(name, help));
        let outcomes = |name, help| {
            let counters = registered(&registry, IntCounterVec::new(Opts::new(name, help), &["result"]));
            // Each result gets its counter now, so that it is listed before it first happens.
            for result in Outcomes::NAMES {
                counters.with_label_values(&[result]).reset();
            }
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
                "Pods that this replica was asked to place, and that have no node yet",
            ),
            registry,
        }
    }
}

impl Metrics {
    pub fn page(&self, booked_pods: usize, waiting_pods: usize) -> String {
        self.booked_pods.set(booked_pods as i64);
        self.waiting_pods.set(waiting_pods as i64);
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
