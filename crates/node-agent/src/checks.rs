//! The checks that `gpuslice doctor` makes on a node of a cluster.

use crate::agent::Agent;
use crate::cluster::platform::label_against_other_plugin;
use crate::containers::handover::Way;
use crate::containers::runtime::{cdi_remedy, runtime_of};
use crate::kubelet::client::Kubelet;
use crate::options::Options;
use gpuslice_admin::{Check, Home};
use gpuslice_daemon::checks::{check_cards, check_device_nodes, check_shim, check_space};
use gpuslice_daemon::containers::rooted::resolve;
use gpuslice_kubernetes::{State, names::GPUS};
use std::path::Path;

const TOOLKIT_FOLDERS: [&str; 3] = ["usr/bin", "usr/local/bin", "usr/local/nvidia/toolkit"];
const CDI_FOLDERS: [&str; 2] = ["etc/cdi", "run/cdi"];

/// Whether the host has a CDI spec for NVIDIA's cards. Folders and files that cannot be read count as
/// missing.
fn has_cdi_spec(host: &Path) -> bool {
    CDI_FOLDERS.iter().map(Path::new).any(|folder| {
        let Some(Ok(entries)) = resolve(host, folder).map(std::fs::read_dir) else { return false };
        let files = entries.flatten().filter_map(|entry| resolve(host, &folder.join(entry.file_name())));
        files.filter_map(|file| std::fs::read_to_string(file).ok()).any(|spec| spec.contains(GPUS))
    })
}

fn has_toolkit(host: &Path) -> bool {
    TOOLKIT_FOLDERS
        .iter()
        .any(|folder| resolve(host, &Path::new(folder).join("nvidia-container-runtime")).is_some())
}

async fn check_runtime(runtime: &str, way: Way, for_claims: bool, host: &Path) -> Check {
    let failed = |finding: &str, fix: &str| {
        Check::failed("runtime", format!("{runtime} {finding}"), format!("{fix}, or set handover to mounts"))
    };
    // A runtime that cannot be asked is not known to lack CDI.
    let remedy = cdi_remedy(runtime, host).await.unwrap_or(None);
    match (way, remedy) {
        (_, Some(remedy)) if for_claims => {
            Check::failed("runtime", format!("{runtime} has no CDI, so claims are refused"), remedy)
        }
        (Way::Cdi, Some(remedy)) => failed("has no CDI", remedy),
        (Way::Cdi, _) if !has_cdi_spec(host) => failed(
            "has no CDI spec for the cards",
            "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
        ),
        (Way::Toolkit, _) if !has_toolkit(host) => {
            failed("lacks NVIDIA's container toolkit", "install it as the default runtime")
        }
        _ => Check::passed("runtime", runtime),
    }
}

pub async fn check_node(agent: &Agent, options: &Options, home: &Home) -> Vec<Check> {
    let mut checks = check_cards(&agent.node().status().await);
    let view = agent.reconciler().view();
    let node = &view.settings.node;
    let pool = view.settings.pool.clone().unwrap_or_default();
    if let Some(folder) = agent.driver().device_folder() {
        let minors = view.inventory.cards.iter().map(|card| card.minor);
        checks.push(check_device_nodes(folder, minors, false));
    }
    checks.extend([check_space(home), check_shim(home)]);
    checks.push(match runtime_of(node) {
        Some(runtime) => {
            check_runtime(runtime, options.handover, pool.state() == State::Claims, &options.host_root).await
        }
        None => Check::failed("API server", "it has not answered the agent", "see the agent's log"),
    });
    let fix = "check that the kubelet runs, and that node.kubeletFolder is its --root-dir";
    checks.push(match Kubelet::at(&options.kubelet).admitted_pods().await {
        Err(cause) => Check::failed("kubelet", format!("it does not answer: {cause}"), fix),
        Ok(_) if !agent.reconciler().offers().are_registered() => {
            Check::failed("kubelet", "it has not taken the plugin's registration", fix)
        }
        Ok(_) => Check::passed("kubelet", "it answers"),
    });
    let other = format!("another offers {GPUS}");
    checks.push(match view.has_other_plugin {
        true if pool.virtualization => Check::failed(
            "other plugins",
            other,
            format!("give the node the label {}", label_against_other_plugin(node)),
        ),
        true => Check::passed("other plugins", other),
        false => Check::passed("other plugins", "none"),
    });
    checks
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[tokio::test]
    async fn each_way_needs_its_own_of_the_runtime() {
        let host = tempfile::tempdir().unwrap();
        let passes = async || {
            let mut passed = Vec::new();
            for (version, way) in
                [("1.6.9", Way::Mounts), ("1.6.9", Way::Cdi), ("1.10.0", Way::Cdi), ("2.0.1", Way::Toolkit)]
            {
                passed.push(
                    check_runtime(&format!("containerd://{version}"), way, false, host.path())
                        .await
                        .fix
                        .is_none(),
                );
            }
            passed
        };
        assert_eq!(passes().await, [true, false, false, false]);
        for (folder, name) in [("run/cdi", "nvidia.yaml"), ("usr/bin", "nvidia-container-runtime")] {
            fs::create_dir_all(host.path().join(folder)).unwrap();
            fs::write(host.path().join(folder).join(name), "kind: nvidia.com/gpu").unwrap();
        }
        assert_eq!(passes().await, [true, false, true, true]);
    }
}
