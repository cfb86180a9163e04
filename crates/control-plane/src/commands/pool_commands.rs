//! `gpuslice pool`.

use crate::commands::installation::Installation;
use crate::commands::pool_template::Template;
use crate::commands::trial_pod;
use crate::scheduler::suitability::is_ready;
use anyhow::{Context, Result, bail, ensure};
use comfy_table::{Table, presets::NOTHING};
use gpuslice_kubernetes::{Cloud, NodeReport, Pool, Pools, State, names::POOLS};
use gpuslice_timeshare::Policy;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::api::Patch;
use kube::{Api, ResourceExt};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// How long the nodes get to report a change, and then the webhook to answer.
const PATIENCE: Duration = Duration::from_secs(15);
const POLL_PERIOD: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Show the pools, and what their nodes offer
    List {
        #[arg(long, help = "Print JSON, for programs")]
        json: bool,
    },
    /// Have a pool's nodes offer slices
    Enable {
        /// A pool of the chart's values, or of the cloud
        name: String,
        /// Choose the nodes by labels, in place of the cloud's pool
        #[arg(long, short = 'l', value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
        selector: Vec<(String, String)>,
        /// See `gpuslice policy`
        #[arg(long, value_name = "NAME")]
        policy: Option<Policy>,
        /// From 1 to 20
        #[arg(long, value_name = "COUNT")]
        slices_per_card: Option<u32>,
        /// Let suspendable slices book this many times a card's memory, from 1 to 20
        #[arg(long, value_name = "FACTOR")]
        overbook: Option<gpuslice_allocation::Factor>,
        /// The driver that the nodes should have, such as 570 or 570.86.15
        #[arg(long, value_name = "VERSION")]
        driver_version: Option<String>,
        /// Offer the slices to DRA claims, in place of resources. `--dra=false` goes back
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, ignore_case = true, value_name = "true|false")]
        dra: Option<bool>,
    },
    /// Stop new slices on a pool's nodes. Running ones finish
    Disable { name: String },
    /// Have a pool's nodes offer nothing, as before they were enabled. Running slices finish
    Remove { name: String },
    /// Print what the cluster autoscaler or Karpenter needs to know to grow a pool from no nodes
    Template(Template),
}

#[derive(Debug, clap::Args)]
pub struct PoolCommand {
    #[command(subcommand)]
    action: Action,
    /// Where the chart is installed. By default it is looked for
    #[arg(long, short, global = true)]
    namespace: Option<String>,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write a label as KEY=VALUE")?;
    let is_plain = |part: &str| part.trim().chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let is_valid = !name.trim().is_empty() && is_plain(name) && is_plain(value);
    if !is_valid {
        return Err("write a label as KEY=VALUE; for other selectors, use the chart's values");
    }
    Ok((name.trim().into(), value.trim().into()))
}

/// The pool's nodes, each with its report if that is for this pool.
fn members<'a>(pools: &Pools, name: &str, nodes: &'a [Node]) -> Vec<(&'a Node, Option<NodeReport>)> {
    let own = nodes.iter().filter(|node| pools.of_node(node.labels()).is_some_and(|pool| pool.name == name));
    own.map(|node| (node, NodeReport::of(&node.metadata).filter(|report| report.pool == name))).collect()
}

fn why_without_nodes(pool: &Pool, pools: &Pools, nodes: &[Node]) -> String {
    let matching = nodes.iter().find(|node| pool.has(node.labels()));
    match matching.and_then(|node| pools.of_node(node.labels())) {
        Some(first) => format!("its nodes belong to pool {}, which comes first", first.name),
        None => "no node matches it now; compare with `kubectl get nodes --show-labels`".into(),
    }
}

fn describe(pools: &Pools, shown: &[&Pool], nodes: &[Node]) -> Result<String> {
    let mut table = Table::new();
    let mut pool_notes = String::new();
    let mut nodes_by_note = BTreeMap::<String, Vec<String>>::new();
    table.load_style(NOTHING).set_header([
        "POOL",
        "VIRTUALIZATION",
        "POLICY",
        "SLICES/CARD",
        "OVERBOOK",
        "DRIVER",
        "NODES READY",
        "CARDS",
    ]);
    for pool in shown {
        let members = members(pools, &pool.name, nodes);
        let rules = pool.rules()?;
        let ready = members
            .iter()
            .filter_map(|(node, report)| report.as_ref().filter(|_| is_ready(node)))
            .filter(|report| report.state == pool.state() && !report.paused);
        let virtualization = match pool.state() {
            State::Claims => "on, for claims",
            State::Slices => "on",
            _ => "off",
        };
        table.add_row([
            pool.name.clone(),
            virtualization.into(),
            rules.policy.to_string(),
            rules.most_slices.to_string(),
            pool.overbook.unwrap_or_default().to_string(),
            pools.driver_of(pool).unwrap_or("any").into(),
            format!("{} of {}", ready.clone().count(), members.len()),
            ready.map(|report| report.cards.len()).sum::<usize>().to_string(),
        ]);
        if members.is_empty() {
            pool_notes += &format!("\n ! pool {}: {}", pool.name, why_without_nodes(pool, pools, nodes));
        }
        if pools.overrides_chart(pool) {
            pool_notes += &format!(
                "\n ! pool {}: a command has changed it, and holds until its entry in the chart's values changes",
                pool.name
            );
        }
        for (node, report) in members {
            let notes = match report {
                _ if !is_ready(node) => vec!["the node is not ready".into()],
                Some(report) => report.notes,
                None => vec!["no word yet; is the gpuslice-node pod running there?".into()],
            };
            for note in notes {
                nodes_by_note.entry(note).or_default().push(node.name_any());
            }
        }
    }
    let line = |(note, nodes): (&String, &Vec<String>)| {
        let more = if nodes.len() > 1 { format!(" and {} more", nodes.len() - 1) } else { String::new() };
        format!("\n ! {}{more}: {}", nodes[0], note.replace(char::is_control, "?"))
    };
    let node_notes: String = nodes_by_note.iter().map(line).collect();
    Ok(table.trim_fmt() + &pool_notes + &node_notes)
}

fn choices(pools: &Pools, nodes: &[Node]) -> String {
    let in_cloud = nodes.iter().filter_map(|node| Some(Cloud::of(node.labels())?.1));
    let names: BTreeSet<&str> = pools.list.iter().map(|pool| &*pool.name).chain(in_cloud).collect();
    if names.is_empty() { "none".into() } else { Vec::from_iter(names).join(", ") }
}

/// The pool as the command leaves it.
fn changed(action: Action, pools: &Pools, nodes: &[Node]) -> Result<Pool> {
    let known = |name: &str| pools.list.iter().find(|pool| pool.name == name).cloned();
    match action {
        Action::Enable { name, selector, policy, slices_per_card, driver_version, dra, overbook } => {
            let mut pool = known(&name).unwrap_or(Pool { name: name.clone(), ..Pool::default() });
            let is_real = known(&name).is_some()
                || !selector.is_empty()
                || nodes.iter().any(|node| pool.has(node.labels()));
            ensure!(
                is_real,
                "there is no pool {name:?} (known: {}); to make one, add --selector KEY=VALUE",
                choices(pools, nodes)
            );
            if !selector.is_empty() {
                pool.node_selector = selector.into_iter().collect();
                pool.match_expressions = Vec::new();
            }
            Ok(Pool {
                virtualization: true,
                overbook: overbook.or(pool.overbook),
                dra: dra.unwrap_or(pool.dra),
                policy: policy.map(|policy| policy.to_string()).or(pool.policy),
                slices_per_card: slices_per_card.or(pool.slices_per_card),
                driver_version: driver_version.or(pool.driver_version),
                ..pool
            })
        }
        Action::Disable { name } => {
            let pool = known(&name)
                .with_context(|| format!("gpuslice has no pool {name:?}; see `gpuslice pool list`"))?;
            Ok(Pool { virtualization: false, ..pool })
        }
        _ => bail!("that changes no pool"),
    }
}

/// Waits until the webhook answers, since a pod that it misses may never get a GPU. Returns false if it does not.
async fn await_webhook(pods: &Api<Pod>) -> bool {
    let began = Instant::now();
    // A refusal tells nothing, as when this user may not create pods. No pod is missed in that way either.
    while let Ok(false) = trial_pod::is_taken(pods).await {
        if began.elapsed() >= PATIENCE {
            return false;
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
    true
}

impl PoolCommand {
    /// Returns what to print.
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<String> {
        let found = Installation::find(self.namespace.as_deref()).await;
        let Installation { client, namespace, pools: map } = match (found, &self.action) {
            (Err(cause), Action::Template(template)) => return template.without_cluster().ok_or(cause),
            (found, _) => found?,
        };
        let list_nodes =
            async || anyhow::Ok(Api::<Node>::all(client.clone()).list(&Default::default()).await?.items);
        let pools = Pools::read(&map.data.clone().unwrap_or_default())?;
        let mut nodes = list_nodes().await?;
        let store = async |key: String, entry: Option<String>| {
            let patch =
                json!({"metadata": {"resourceVersion": map.resource_version()}, "data": {key: entry}});
            Api::<ConfigMap>::namespaced(client.clone(), &namespace)
                .patch(POOLS, &Default::default(), &Patch::Merge(patch))
                .await
        };
        let pool = match self.action {
            Action::Template(template) => return template.in_cluster(&pools, &nodes),
            Action::Remove { name } => {
                store(pools.key_to_remove(&name)?, None).await?;
                return Ok(format!("Pool {name} is removed. Its running slices finish."));
            }
            Action::List { json: true } => {
                let of_pool = |pool: &Pool| {
                    members(&pools, &pool.name, &nodes)
                        .into_iter()
                        .map(|(node, report)| (node.name_any(), report))
                };
                let entry =
                    |pool: &Pool| json!({"pool": pool, "nodes": of_pool(pool).collect::<BTreeMap<_, _>>()});
                return Ok(serde_json::to_string_pretty(&pools.list.iter().map(entry).collect::<Vec<_>>())?);
            }
            Action::List { .. } if pools.list.is_empty() => {
                return Ok(format!(
                    "No pools yet. `gpuslice pool enable NAME` takes the cloud's pools: {}.",
                    choices(&pools, &nodes)
                ));
            }
            Action::List { .. } => return describe(&pools, &Vec::from_iter(&pools.list), &nodes),
            action => changed(action, &pools, &nodes)?,
        };
        let (key, entry) = pools.entry_for(pool.clone())?;
        let map = store(key, Some(entry)).await?;
        let pools = Pools::read(&map.data.unwrap_or_default())?;
        let began = Instant::now();
        let has_followed = |(node, report): &(&Node, Option<NodeReport>)| {
            !is_ready(node) || report.as_ref().is_some_and(|report| report.settings == pool.fingerprint())
        };
        while began.elapsed() < PATIENCE && !members(&pools, &pool.name, &nodes).iter().all(has_followed) {
            tokio::time::sleep(POLL_PERIOD).await;
            nodes = list_nodes().await?;
        }
        let mut shown = describe(&pools, &[&pool], &nodes)?;
        if pool.state() == State::Slices && !await_webhook(&Api::namespaced(client, &namespace)).await {
            shown += "\n ! the webhook does not take a trial pod yet; run `gpuslice doctor --cluster` before you create GPU pods";
        }
        Ok(shown)
    }
}
