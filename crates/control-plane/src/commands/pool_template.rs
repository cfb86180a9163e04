//! `gpuslice pool template`. The autoscaler tries a pending pod against a made-up node, which must have its resources.

use anyhow::{Context, Result};
use gpuslice_allocation::{Bytes, CardCount, Factor, Memory, SLICES_PER_CARD};
use gpuslice_kubernetes::{Cloud, NodeReport, Pools, names::*};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

#[derive(Debug, clap::Args)]
pub struct Template {
    /// A pool of gpuslice, or of the cloud
    #[arg(value_parser = plain_name)]
    name: String,
    /// By default, that of the pool's nodes
    #[arg(long, ignore_case = true)]
    cloud: Option<Cloud>,
    /// Cards in a node. By default, as many as the pool's nodes have
    #[arg(long, value_name = "COUNT", requires = "card_memory")]
    cards: Option<CardCount>,
    /// What a card offers, as `status` shows it. By default, what the pool's cards do
    #[arg(long, value_name = "AMOUNT", requires = "cards", value_parser = amount)]
    card_memory: Option<Bytes>,
}

/// The name goes into a printed command, so it may have no character that a shell would read.
fn plain_name(text: &str) -> Result<String, &'static str> {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_plain { Ok(text.into()) } else { Err("give letters, digits, '-', '_' or '.'") }
}

fn amount(text: &str) -> Result<Bytes, &'static str> {
    if let Ok(Memory::Amount(bytes)) = text.parse() {
        Ok(bytes)
    } else {
        Err("give an amount such as 14866Mi")
    }
}

fn resources(
    cards: &[Bytes],
    most_slices: u32,
    overbook: Factor,
    speaks_volcano: bool,
) -> Vec<(&'static str, u64)> {
    let count = cards.len() as u64;
    let slices = count * u64::from(most_slices);
    let mib = cards.iter().map(|card| card.0 >> 20).sum();
    let blocks = cards.iter().map(|card| (overbook.capacity(*card).0 >> 20) / BLOCK_MIB).sum();
    let mut resources = vec![(BLOCKS, blocks), (CORES, 100 * count), (SLICES, slices)];
    if speaks_volcano {
        resources.extend([(VGPU_COUNT, slices), (VGPU_MEMORY, mib), (VGPU_CORES, 100 * count)]);
    }
    resources
}

fn command(cloud: Cloud, pool: &str, resources: &[(&str, u64)]) -> String {
    let each = |write: fn(&str, u64) -> String, between: &str| {
        Vec::from_iter(resources.iter().map(|&(name, amount)| write(name, amount))).join(between)
    };
    match cloud {
        Cloud::Gke => format!(
            "# This replaces the pool's labels, so add those that it has.\n\
             gcloud container node-pools update {pool} --cluster CLUSTER \\\n  --node-labels={}",
            each(|name, amount| format!("clusterautoscaler-nodetemplate-resources.{name}={amount}"), ",")
        ),
        Cloud::Eks => format!(
            "# GROUP is the Auto Scaling group of the node group {pool}.\naws autoscaling create-or-update-tags --tags \\\n  {}",
            each(
                |name, amount| format!(
                    "ResourceId=GROUP,ResourceType=auto-scaling-group,Key=k8s.io/cluster-autoscaler/node-template/resources/{name},Value={amount},PropagateAtLaunch=false"
                ),
                " \\\n  "
            )
        ),
        Cloud::Aks => format!(
            "# This replaces the pool's tags, so add those that it has.\n\
             az aks nodepool update --resource-group GROUP --cluster-name CLUSTER --name {pool} --tags \\\n  {}",
            each(
                |name, amount| format!(
                    "k8s.io_cluster-autoscaler_node-template_resources_{}={amount}",
                    name.replace('/', "_")
                ),
                " \\\n  "
            )
        ),
        // A tag's key may have no dot there, so its value names the resource.
        Cloud::Oke => format!(
            "# ID is the OCID of the node pool {pool}. This replaces its tags, so add those that it has.\n\
             oci ce node-pool update --node-pool-id ID --freeform-tags '{{\n  {}\n}}'",
            each(
                |name, amount| format!(
                    r#""cluster-autoscaler/node-template/resources/{}": "{name}={amount}""#,
                    name.replace(['.', '/'], "_")
                ),
                ",\n  "
            )
        ),
        Cloud::Cce => format!(
            "# Huawei Cloud's published autoscaler cannot be told of other resources, and goes by a running node.\n\
             # So give the pool {pool} a minimum of one node, which will offer:\n#   {}",
            each(|name, amount| format!("{name}: {amount}"), "\n#   ")
        ),
        Cloud::Karpenter => format!(
            "# Apply this, and switch on Karpenter's feature gate NodeOverlay. It is for a NodePool whose nodes all have the same cards.\n\
             apiVersion: karpenter.sh/v1alpha1\nkind: NodeOverlay\nmetadata:\n  name: gpuslice-{pool}\nspec:\n  \
             requirements:\n    - {{key: karpenter.sh/nodepool, operator: In, values: [\"{pool}\"]}}\n  capacity:\n    {}",
            each(|name, amount| format!("{name}: {amount}"), "\n    ")
        ),
    }
}

impl Template {
    fn given_cards(&self) -> Option<Vec<Bytes>> {
        Some(vec![self.card_memory?; self.cards?.get() as usize])
    }

    /// Returns None unless the options give both the cloud and the cards.
    pub fn without_cluster(&self) -> Option<String> {
        let cloud = self.cloud?;
        let resources = resources(&self.given_cards()?, SLICES_PER_CARD, Factor::ONE, false);
        let command = command(cloud, &self.name, &resources);
        Some(format!("# No gpuslice was found in a cluster, so this is for the chart's defaults.\n{command}"))
    }

    pub fn in_cluster(&self, pools: &Pools, nodes: &[Node]) -> Result<String> {
        let mut reports = nodes.iter().filter_map(|node| Some((node, NodeReport::of(&node.metadata)?)));
        let member = reports.find(|(_, report)| report.pool == self.name && !report.cards.is_empty());
        let cards = self.given_cards().or_else(|| {
            let (_, report) = member.as_ref()?;
            Some(report.cards().iter().map(|card| card.load.bookable).collect())
        });
        let cards = cards.with_context(|| {
            format!("pool {} has no node to go by; give --cards and --card-memory", self.name)
        })?;
        let of_member = member.as_ref().and_then(|(node, _)| Cloud::of(node.labels()));
        let of_cluster = of_member.or_else(|| nodes.iter().find_map(|node| Cloud::of(node.labels())));
        let cloud = self.cloud.or(of_cluster.map(|(cloud, _)| cloud));
        let cloud = cloud.context("the nodes' labels name no cloud; give --cloud")?;
        let pool = pools.list.iter().find(|pool| pool.name == self.name).cloned().unwrap_or_default();
        let most_slices = pool.slices_per_card.unwrap_or(SLICES_PER_CARD);
        let resources = resources(&cards, most_slices, pool.overbook.unwrap_or_default(), pools.volcano);
        Ok(command(cloud, of_member.map_or(&self.name, |(_, pool)| pool), &resources))
    }
}
