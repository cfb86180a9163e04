//! Answers the tenants that ring for a larger quota.

use super::handle::NodeHandle;
use crate::node::coordinator::Node;
use crate::node::growth::{self, PodsWish, Wish};
use crate::tenants::rings::Rings;
use gpuslice_admin::api::Container;
use std::path::PathBuf;

/// A refusal stands only after a new look at the cards and the tenants.
async fn answer_thoroughly(node: &NodeHandle, tenant: PathBuf) {
    let answer = move |node: &mut Node| {
        node.reap();
        node.drop_ended_jobs(1, true);
        if let Some(wish) = Wish::of(node, &tenant)
            && let Err(cause) = wish.grant(node)
        {
            wish.refuse(node, &cause);
        }
    };
    node.call_to_book(answer).await;
}

/// Those that cannot grow at once are passed on, so that they hold up nobody.
pub async fn serve(node: &NodeHandle) {
    let doubtful = Rings::default();
    let at_once = async {
        loop {
            let (tenant, of_pods, doubtful) =
                (node.rings().next().await, node.pods_rings().clone(), doubtful.clone());
            let answer = move |node: &mut Node| {
                if growth::is_a_pods(node, &tenant) {
                    of_pods.add(&tenant);
                } else if node.is_proving_cards()
                    || Wish::of(node, &tenant).is_some_and(|wish| wish.grant(node).is_err())
                {
                    doubtful.add(&tenant);
                }
            };
            node.call(answer).await;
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
