//! What `gpuslice doctor` looks at on a node of a cluster.

use crate::agent::Agent;
use crate::handover::Way;
use crate::publish::rival_label;
use gpuslice_daemon::checks::{Check, check_cards, check_device_nodes, check_shim, check_space};
use gpuslice_kubernetes::{State, names::GPUS};
use std::path::Path;

const TOOLKIT_FOLDERS: [&str; 3] = ["usr/bin", "usr/local/bin", "usr/local/nvidia/toolkit"];
const CDI_FOLDERS: [&str; 2] = ["etc/cdi", "run/cdi"];

/// `runtime` is as a node reports it, such as `containerd://1.7.2`.
fn lacks_cdi(runtime: &str) -> bool {
    let minor =
        runtime.strip_prefix("containerd://1.").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
    minor.is_some_and(|minor| minor < 7)
}

fn check_runtime(runtime: &str, way: Way, host: &Path) -> Check {
    let has_spec = || {
        let files = CDI_FOLDERS.iter().flat_map(|folder| host.join(folder).read_dir()).flatten().flatten();
        files.filter_map(|file| std::fs::read_to_string(file.path()).ok()).any(|spec| spec.contains(GPUS))
    };
    let failed = |finding: &str, fix: &str| {
        Check::failed("runtime", format!("{runtime} {finding}"), format!("{fix}, or set handover to mounts"))
    };
    match way {
        Way::Cdi if lacks_cdi(runtime) => failed("has no CDI", "upgrade it to 1.7"),
        Way::Cdi if !has_spec() => failed(
            "has no CDI spec for the cards",
            "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
        ),
        Way::Toolkit
            if !TOOLKIT_FOLDERS
                .iter()
                .any(|folder| host.join(folder).join("nvidia-container-runtime").exists()) =>
        {
            failed("lacks NVIDIA's container toolkit", "install it as the default runtime")
        }
        _ => Check::passed("runtime", runtime),
    }
}

impl Agent {
    pub async fn checks(&self) -> Vec<Check> {
        let (mut checks, node) =
            (check_cards(&self.door.status().await), self.world.node().unwrap_or_default());
        let for_claims = self
            .world
            .setting()
            .and_then(|setting| setting.pool)
            .is_some_and(|pool| pool.state() == State::Claims);
        let (has_rival, minors) = {
            let ledger = self.ledger.lock().await;
            (
                ledger.has_rival(),
                ledger.books.inventory.cards.iter().map(|card| card.minor).collect::<Vec<_>>(),
            )
        };
        let devices = self.driver.as_ref().and_then(|driver| driver.device_folder());
        checks.extend(devices.map(|folder| check_device_nodes(folder, minors.into_iter(), false)));
        checks.extend([check_space(&self.home), check_shim(&self.home)]);
        let runtime = node
            .status
            .as_ref()
            .and_then(|status| Some(&*status.node_info.as_ref()?.container_runtime_version));
        checks.push(match runtime {
            Some(runtime) if for_claims && lacks_cdi(runtime) => Check::failed(
                "runtime",
                format!("{runtime} has no CDI, so claims would get no card"),
                "upgrade it to 1.7, and set enable_cdi",
            ),
            Some(runtime) => check_runtime(runtime, self.options.handover, &self.options.host_root),
            None => Check::failed("API server", "it has not answered the agent", "see the agent's log"),
        });
        let fix = "check that the kubelet runs, and that node.kubeletFolder is its --root-dir";
        checks.push(match self.kubelet.admitted_pods().await {
            Err(cause) => Check::failed("kubelet", format!("it does not answer: {cause}"), fix),
            Ok(_) if !self.is_registered() => {
                Check::failed("kubelet", "it has not taken the plugin's registration", fix)
            }
            Ok(_) => Check::passed("kubelet", "it answers"),
        });
        let is_enabled =
            self.world.setting().and_then(|setting| setting.pool).is_some_and(|pool| pool.virtualization);
        let rival = format!("another offers {GPUS}");
        checks.push(match has_rival {
            true if is_enabled => Check::failed(
                "other plugins",
                rival,
                format!("give the node the label {}", rival_label(&node)),
            ),
            true => Check::passed("other plugins", rival),
            false => Check::passed("other plugins", "none"),
        });
        checks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn each_way_needs_its_own_of_the_runtime() {
        let host = tempfile::tempdir().unwrap();
        let passes = || {
            [("1.6.9", Way::Mounts), ("1.6.9", Way::Cdi), ("1.10.0", Way::Cdi), ("2.0.1", Way::Toolkit)].map(
                |(version, way)| {
                    check_runtime(&format!("containerd://{version}"), way, host.path()).fix.is_none()
                },
            )
        };
        assert_eq!(passes(), [true, false, false, false]);
        for (folder, name) in [("run/cdi", "nvidia.yaml"), ("usr/bin", "nvidia-container-runtime")] {
            fs::create_dir_all(host.path().join(folder)).unwrap();
            fs::write(host.path().join(folder).join(name), "kind: nvidia.com/gpu").unwrap();
        }
        assert_eq!(passes(), [true, false, true, true]);
    }
}
