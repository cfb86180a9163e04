//! The devices, mounts and variables that a container is given. The answer to Allocate is fixed for the pod's
//! life, and is made before its container is known for certain. So it names links in a folder of its own,
//! which are set before each start.

use super::nested;
use crate::api::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use anyhow::{Result, ensure};
use gpuslice_abi::USAGE_FILE;
use gpuslice_daemon::containers::driver::Driver;
use gpuslice_daemon::containers::edits::{self, PRELOAD_LIST, VISIBLE_DEVICES};
use gpuslice_daemon::{CardInfo, TenantFiles};
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

const TOKEN: &str = "gpuslice.io/token";
const NAMED_CARDS: &str = "gpuslice.io/promised-cards";
const NAMED_DRIVER: &str = "gpuslice.io/promised-driver";
const NESTS: &str = "gpuslice.io/nests";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Way {
    /// Each file as a mount, which needs nothing of the runtime
    Mounts,
    /// NVIDIA's container toolkit, as the node's default runtime
    Toolkit,
    /// The CDI specs that NVIDIA's toolkit writes
    Cdi,
}

/// Our answer to Allocate, as the kubelet's checkpoint gives it back.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer {
    /// The name of the answer's folder.
    pub token: String,
    /// The UUIDs of the cards that the answer names. With None, the container has a device node for every
    /// card, and only those of its own cards lead anywhere.
    pub cards: Option<Vec<String>>,
    /// The NVML file of the driver that the answer mounts, if it mounts one.
    driver: Option<String>,
    /// Whether the container may run containers of its own.
    pub nests: bool,
}

impl Answer {
    pub fn of(response: &ContainerAllocateResponse) -> Option<Self> {
        let token = uuid::Uuid::parse_str(response.annotations.get(TOKEN)?).ok()?.simple().to_string();
        Some(Self {
            token,
            driver: response.annotations.get(NAMED_DRIVER).cloned(),
            nests: response.annotations.contains_key(NESTS),
            cards: response
                .annotations
                .get(NAMED_CARDS)
                .map(|list| list.split(',').map(String::from).collect()),
        })
    }
}

/// The facts that are known about the container that an answer is for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Recipient {
    pub may_be_slice: bool,
    pub may_be_privileged: bool,
    /// Whether the container wants its image's own `cuda-compat` libraries.
    pub keeps_compat: bool,
}

pub struct Handover {
    pub way: Way,
    pub driver: Driver,
    /// The folder that holds the answers' folders.
    pub parent: PathBuf,
}

/// The names of the cards' device nodes, each once: the instances of one card share that card's node.
fn device_nodes<'a>(cards: impl IntoIterator<Item = &'a CardInfo>) -> BTreeSet<String> {
    cards.into_iter().flat_map(|card| card.device_nodes.clone()).collect()
}

/// The name of a device node's link in an answer's folder.
fn link_name(device_node: &str) -> &str {
    device_node.rsplit('/').next().unwrap_or(device_node)
}

fn slice_mounts(folder: &Path) -> [edits::Mount; 4] {
    edits::Mount::of_slice(&folder.join("preload"), &folder.join("shim"), &folder.join("tenant"))
}

impl Handover {
    /// The device nodes of the `named` cards, or else of all `cards`, followed by those that all cards share.
    /// A card's node comes through a link in `folder`, so that it can still be taken away before a start.
    fn devices(
        &self,
        folder: &Path,
        named: Option<&[String]>,
        may_be_privileged: bool,
        cards: &[CardInfo],
    ) -> Vec<DeviceSpec> {
        let spec = |name: &str, on_host: &Path| DeviceSpec {
            container_path: format!("/dev/{name}"),
            host_path: on_host.display().to_string(),
            permissions: "rw".into(),
        };
        // CRI-O refuses a privileged container a device that has another path on the host.
        let is_direct = may_be_privileged && named.is_some();
        let reachable = cards.iter().filter(|card| named.is_none_or(|uuids| uuids.contains(&card.uuid)));
        let mut devices = Vec::new();
        for name in device_nodes(reachable) {
            let on_host = if is_direct { self.driver.device(&name) } else { folder.join(link_name(&name)) };
            devices.push(spec(&name, &on_host));
        }
        for name in self.driver.shared_devices() {
            devices.push(spec(name, &self.driver.device(name)));
        }
        devices
    }

    /// Makes the answer to Allocate. `named` has the UUIDs of the container's cards, where they are known.
    pub fn answer(
        &self,
        named: Option<Vec<String>>,
        Recipient { may_be_slice, may_be_privileged, keeps_compat }: Recipient,
        cards: &[CardInfo],
    ) -> ContainerAllocateResponse {
        let token = uuid::Uuid::new_v4().simple().to_string();
        let folder = self.parent.join(&token);
        let nests = may_be_privileged;
        let mut response = ContainerAllocateResponse::default();
        let way = match self.way {
            _ if self.driver.is_simulated() || nests => Way::Mounts,
            Way::Cdi if named.is_none() => Way::Mounts,
            way => way,
        };
        let visible = match (way, &named) {
            (Way::Toolkit, Some(uuids)) => uuids.join(","),
            (Way::Toolkit, None) => "none".into(),
            _ => "void".into(),
        };
        response.envs.insert(VISIBLE_DEVICES.into(), visible);
        // A privileged container has every device node, and a static program has no shim to hide other cards.
        if may_be_privileged
            && !may_be_slice
            && let Some(uuids) = &named
        {
            response.envs.insert("CUDA_VISIBLE_DEVICES".into(), uuids.join(","));
        }
        if way == Way::Cdi {
            let names: Vec<String> =
                named.iter().flatten().map(|uuid| format!("nvidia.com/gpu={uuid}")).collect();
            // Kubelets before 1.29 pass on only the annotation.
            response.annotations.insert(format!("cdi.k8s.io/gpuslice_{token}"), names.join(","));
            response.cdi_devices = names.into_iter().map(|name| CdiDevice { name }).collect();
        } else {
            response.devices = self.devices(&folder, named.as_deref(), may_be_privileged, cards);
        }
        let mut mounts = Vec::new();
        if way == Way::Mounts {
            mounts.clone_from(&self.driver.mounts);
            if !keeps_compat {
                mounts.push(Driver::compat_mask(&folder.join("empty")));
            }
            response.envs.insert(Driver::VARIABLE.0.into(), Driver::VARIABLE.1.into());
            response.annotations.insert(NAMED_DRIVER.into(), self.driver.nvml.display().to_string());
        }
        if may_be_slice || nests {
            mounts.extend(slice_mounts(&folder));
        }
        if nests {
            mounts.extend(nested::mounts(&folder.join("nested")));
            response.annotations.insert(NESTS.into(), "true".into());
        }
        let mount = |mount: edits::Mount| Mount {
            read_only: mount.is_read_only(),
            container_path: mount.container_path,
            host_path: mount.host_path,
        };
        response.mounts = mounts.into_iter().map(mount).collect();
        if let Some(uuids) = named {
            response.annotations.insert(NAMED_CARDS.into(), uuids.join(","));
        }
        response.annotations.insert(TOKEN.into(), token.clone());
        response
    }

    /// Points the answer's links at the `granted` cards and at the tenant's files. Without a `tenant`, the
    /// container has its cards whole, and the shim's mounts lead to empty files.
    pub fn link(
        &self,
        answer: &Answer,
        granted: &[String],
        tenant: Option<&TenantFiles>,
        cards: &[CardInfo],
    ) -> Result<()> {
        // With another driver, the runtime would make a folder in the place of each mounted file that is
        // gone.
        let is_same = |file: &String| Path::new(file) == self.driver.nvml;
        ensure!(
            answer.driver.as_ref().is_none_or(is_same),
            "the node's driver has changed since the pod came; delete the pod"
        );
        let folder = self.parent.join(&answer.token);
        // Each link is replaced in one step, since the same ids may start another container while the runtime
        // follows this one's links.
        let link = |target: &Path, name: &str| {
            let draft = folder.join("draft");
            // A draft is there only after a failed attempt. If it cannot be removed, the next line fails.
            let _ = fs::remove_file(&draft);
            symlink(edits::for_runtime(target), &draft)?;
            fs::rename(&draft, folder.join(name))
        };
        let shim = tenant.and_then(|tenant| tenant.shim.as_ref());
        let blank = folder.join("blank");
        let preload = folder.join(if shim.is_some() { "shim-list" } else { "no-list" });
        fs::create_dir_all(&blank)?;
        fs::create_dir_all(folder.join("empty"))?;
        fs::write(blank.join(USAGE_FILE), "")?;
        if !preload.exists() {
            let list = shim.map_or("", |_| PRELOAD_LIST);
            gpuslice_daemon::write_atomically(&preload, list.as_bytes(), 0o644)?;
        }
        fs::set_permissions(&self.parent, fs::Permissions::from_mode(0o700))?;
        link(&preload, "preload")?;
        link(shim.unwrap_or(&preload), "shim")?;
        link(tenant.map_or(&blank, |tenant| &tenant.folder), "tenant")?;
        let own = device_nodes(cards.iter().filter(|card| granted.contains(&card.uuid)));
        for name in device_nodes(cards) {
            let target = if own.contains(&name) { self.driver.device(&name) } else { "/dev/null".into() };
            link(&target, link_name(&name))?;
        }
        if answer.nests {
            let mut edits = self.driver.edits(own);
            edits.mounts.extend(slice_mounts(&folder));
            nested::install(&folder.join("nested"), &edits)?;
        }
        Ok(())
    }

    /// Removes the folders of the answers whose token `is_kept` does not accept.
    pub fn forget(&self, is_kept: impl Fn(&str) -> bool) {
        // The parent is missing until the first container starts.
        let Ok(entries) = fs::read_dir(&self.parent) else { return };
        for entry in entries.flatten() {
            if !is_kept(&entry.file_name().to_string_lossy()) {
                // A folder that cannot be removed now is tried again by the next pass.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instance_comes_with_its_cards_node_and_without_its_siblings() {
        let host = tempfile::tempdir().unwrap();
        fs::create_dir(host.path().join("lib64")).unwrap();
        fs::write(host.path().join("lib64/libnvidia-ml.so.570.1"), "").unwrap();
        let instance = |number: u32| CardInfo {
            uuid: format!("MIG-{number}"),
            name: String::new(),
            minor: 0,
            device_nodes: vec!["nvidia0".into(), format!("nvidia-caps/nvidia-cap{number}")],
            total: Default::default(),
            index: number,
        };
        let cards = [instance(1), instance(2)];
        let driver = Driver::find(host.path()).unwrap();
        let handover = Handover { way: Way::Mounts, driver, parent: host.path().join("containers") };
        let answer = handover.answer(None, Recipient::default(), &cards);
        handover.link(&Answer::of(&answer).unwrap(), &["MIG-1".into()], None, &cards).unwrap();
        let target = |device: &DeviceSpec| fs::read_link(&device.host_path).unwrap();
        let expected = ["/dev/nvidia-caps/nvidia-cap1", "/dev/null", "/dev/nvidia0"].map(PathBuf::from);
        assert_eq!(Vec::from_iter(answer.devices.iter().map(target)), expected);
    }

    #[test]
    fn each_way_names_only_the_containers_own_cards() {
        let host = tempfile::tempdir().unwrap();
        fs::create_dir(host.path().join("lib64")).unwrap();
        fs::write(host.path().join("lib64/libnvidia-ml.so.570.1"), "").unwrap();
        let card = |minor| CardInfo {
            uuid: format!("GPU-{minor}"),
            name: String::new(),
            minor,
            device_nodes: vec![format!("nvidia{minor}")],
            total: Default::default(),
            index: minor,
        };
        let cards = [card(4), card(2)];
        let own = || Some(vec!["GPU-2".to_string()]);
        for (way, named, visible, devices, driver_mounts, cdi) in [
            (Way::Mounts, own(), "void", "/dev/nvidia2", true, None),
            (Way::Toolkit, own(), "GPU-2", "/dev/nvidia2", false, None),
            (Way::Cdi, own(), "void", "", false, Some("nvidia.com/gpu=GPU-2")),
            (Way::Toolkit, None, "none", "/dev/nvidia2/dev/nvidia4", false, None),
            (Way::Cdi, None, "void", "/dev/nvidia2/dev/nvidia4", true, None),
        ] {
            let handover = Handover {
                way,
                driver: Driver::find(host.path()).unwrap(),
                parent: host.path().join("containers"),
            };
            let answer = handover.answer(named.clone(), Recipient::default(), &cards);
            assert_eq!(answer.envs[VISIBLE_DEVICES], visible);
            assert_eq!(
                answer.devices.iter().map(|device| &*device.container_path).collect::<String>(),
                devices
            );
            assert_eq!(
                (!answer.mounts.is_empty(), answer.cdi_devices.first().map(|device| &*device.name)),
                (driver_mounts, cdi)
            );
            let stored = Answer::of(&answer).unwrap();
            assert_eq!(stored.cards, named);
            handover.link(&stored, &own().unwrap(), None, &cards).unwrap();
            for device in answer.devices {
                let expected =
                    if device.container_path == "/dev/nvidia2" { "/dev/nvidia2" } else { "/dev/null" };
                assert_eq!(fs::read_link(device.host_path).unwrap(), Path::new(expected));
            }
            let privileged =
                handover.answer(own(), Recipient { may_be_privileged: true, ..Recipient::default() }, &cards);
            assert!(privileged.devices.iter().all(|device| device.host_path == device.container_path));
            let upgraded = Handover { driver: Driver::simulated(host.path()), ..handover };
            assert_eq!(upgraded.link(&stored, &own().unwrap(), None, &cards).is_err(), driver_mounts);
        }
    }
}
