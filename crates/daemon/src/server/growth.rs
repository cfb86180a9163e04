//! Answers the tenants that ring for a larger quota.

use super::handle::{NodeHandle, await_limits};
use crate::node::coordinator::Node;
use crate::node::growth::{self, PodsWish, Wish};
use crate::tenants::rings::Rings;
use gpuslice_admin::api::Container;
use std::path::PathBuf;

/// The tenant's wish, once the driver's limit allows it.
async fn prepare(node: &NodeHandle, tenant: PathBuf) -> Option<Wish> {
    let raise = move |node: &mut Node| {
        let wish = Wish::of(node, &tenant)?;
        let calls = wish.raise_driver_limit(node);
        Some((wish, calls))
    };
    let (wish, calls) = node.call(raise).await?;
    await_limits(calls).await;
    Some(wish)
}

/// A refusal stands only after a new look at the cards and the tenants.
async fn answer_thoroughly(node: &NodeHandle, tenant: PathBuf) {
    let Some(wish) = prepare(node, tenant).await else { return };
    let answer = move |node: &mut Node| {
        node.reap();
        node.drop_ended_jobs(1, true);
        if let Err(cause) = wish.grant(node) {
            wish.refuse(node, &cause);
        }
    };
    node.call_to_book(answer).await;
}

/// Returns false where it cannot grow at once.
async fn answer_at_once(node: &NodeHandle, tenant: PathBuf) -> bool {
    let Some(wish) = prepare(node, tenant).await else { return true };
    node.call(move |node| !node.is_proving_cards() && wish.grant(node).is_ok()).await
}

/// Those that cannot grow at once are passed on, so that they hold up nobody.
pub async fn serve(node: &NodeHandle) {
    let doubtful = Rings::default();
    let at_once = async {
        loop {
            let tenant = node.rings().next().await;
            let path = tenant.clone();
            if node.call(move |node| growth::is_a_pods(node, &path)).await {
                node.pods_rings().add(&tenant);
            } else if !answer_at_once(node, tenant.clone()).await {
                doubtful.add(&tenant);
            }
        }
    };
    let thoroughly = async {
        loop {
            answer_thoroughly(node, doubtful.next().await).await;
        }
    };
    tokio::join!(at_once, thoroughly);
}

impl NodeHandle {
    pub async fn next_wish(&self) -> PodsWish {
        loop {
            let tenant = self.pods_rings().next().await;
            if let Some(wish) = self.call_to_book(move |node| Wish::of(node, &tenant)?.for_agent(node)).await
            {
                return wish;
            }
        }
    }

    /// Each container and claim that has grown, with its blocks.
    pub async fn growth_of_pods(&self) -> Vec<(Container, u64)> {
        self.call(|node| growth::of_pods(node)).await
    }

    /// The cause of a refusal goes on from "as".
    pub async fn answer_wish(&self, PodsWish { wish, .. }: PodsWish, verdict: Result<(), String>) {
        let answer = move |node: &mut Node| {
            if let Err(cause) = verdict.clone().and_then(|()| wish.grant(node)) {
                wish.refuse(node, &cause);
            }
        };
        self.call_to_book(answer).await;
    }
}
