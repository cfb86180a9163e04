//! Answers the tenants that ring for a larger quota.

use super::handle::{NodeHandle, await_limits};
use crate::node::coordinator::Node;
use crate::node::growth::{self, PodsWish, Wish};
use crate::tenants::rings::Rings;
use gpuslice_admin::api::Container;
use std::path::PathBuf;

/// Reads the tenant's wish, and raises the driver's limit to allow it. Returns None if the tenant needs no more.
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

/// Returns false if the slice cannot grow at once, so that the wish is still open.
async fn answer_at_once(node: &NodeHandle, tenant: PathBuf) -> bool {
    let Some(wish) = prepare(node, tenant).await else { return true };
    let grant = move |node: &mut Node| {
        if node.is_proving_cards() {
            return false;
        }
        // The cause of a refusal is dropped, since `answer_thoroughly` tries again and gives its own.
        wish.grant(node).is_ok()
    };
    node.call(grant).await
}

/// Answers wishes as they come. One that cannot be granted at once goes to a second loop, so that it holds up nobody.
pub async fn serve(node: &NodeHandle) {
    let doubtful = Rings::default();
    let at_once = async {
        loop {
            let tenant = node.rings().next().await;
            let path = tenant.clone();
            let is_a_pods = node.call(move |node| growth::is_a_pods(node, &path)).await;
            if is_a_pods {
                node.pods_rings().add(&tenant);
                continue;
            }
            let is_answered = answer_at_once(node, tenant.clone()).await;
            if !is_answered {
                doubtful.add(&tenant);
            }
        }
    };
    let thoroughly = async {
        loop {
            let tenant = doubtful.next().await;
            answer_thoroughly(node, tenant).await;
        }
    };
    tokio::join!(at_once, thoroughly);
}

impl NodeHandle {
    pub async fn next_wish(&self) -> PodsWish {
        loop {
            let tenant = self.pods_rings().next().await;
            let wish = self.call_to_book(move |node| Wish::of(node, &tenant)?.for_agent(node)).await;
            if let Some(wish) = wish {
                return wish;
            }
        }
    }

    /// Each container and claim that has grown, with its blocks.
    pub async fn growth_of_pods(&self) -> Vec<(Container, u64)> {
        self.call(|node| growth::of_pods(node)).await
    }

    /// Grants or refuses a pod's wish.
    /// The shim prints a refusal's cause after the word "as", so it must read on from there.
    pub async fn answer_wish(&self, PodsWish { wish, .. }: PodsWish, verdict: Result<(), String>) {
        let answer = move |node: &mut Node| {
            if let Err(cause) = verdict.clone().and_then(|()| wish.grant(node)) {
                wish.refuse(node, &cause);
            }
        };
        self.call_to_book(answer).await;
    }
}
