//! Records an event with advice on each pod that the webhook has missed.

use crate::state::ControlPlane;
use crate::webhook::{lookups::Lookups, missed};
use gpuslice_kubernetes::{State, events, events::Report};
use std::time::Duration;

pub const PERIOD: Duration = Duration::from_secs(2);

/// Never returns. Every replica records these events, since pods are missed just when there may be no leader.
pub async fn serve(plane: &ControlPlane, period: Duration) {
    loop {
        tokio::time::sleep(period).await;
        let pools = plane.pools.lock().clone().unwrap_or_default();
        if !plane.is_ready() || !pools.any_offers(State::Slices) || !plane.suspects.has_new() {
            continue;
        }
        let hami = plane.cache.lock().has_hami();
        // After an outage, the next round asks again.
        let Ok(neighbours) = Lookups::new(plane.client.clone()).neighbours(hami).await else { continue };
        for pod in plane.suspects.take_new().iter().filter(|pod| missed::was_missed(pod, neighbours, &pools))
        {
            let about = events::about(pod);
            let report = Report {
                about,
                is_warning: true,
                reason: "GPUWebhookMissed",
                message: missed::ADVICE.into(),
            };
            events::record(plane.client.clone(), report).await;
        }
    }
}
