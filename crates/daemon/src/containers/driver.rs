//! The node's driver files.

use super::edits::{DeviceNode, Edits, Mount, VISIBLE_DEVICES};
use super::rooted::resolve;
use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

/// The GPU Operator's, GKE's, CCE's two, Talos's, and the host's own.
const ROOTS: [&str; 6] = [
    "run/nvidia/driver",
    "home/kubernetes/bin/nvidia",
    "usr/local/nvidia",
    "opt/cloud/cce/nvidia",
    "usr/local/glibc",
    "",
];
/// Within the driver's root. Talos has its programs outside it.
const PROGRAM_FOLDERS: [&str; 3] = ["usr/bin", "bin", "/usr/local/bin"];
const NVML_PREFIX: &str = "libnvidia-ml.so.";
/// What computing, monitoring, video and graphics need, each with the number in its soname. A device plugin
/// cannot see which of these an image asks for, so it gets all.
const LIBRARIES: [(&str, Option<u32>); 31] = [
    ("EGL_nvidia", Some(0)),
    ("GLESv1_CM_nvidia", Some(1)),
    ("GLESv2_nvidia", Some(2)),
    ("GLX_nvidia", Some(0)),
    ("cuda", Some(1)),
    ("cudadebugger", Some(1)),
    ("nvcuvid", Some(1)),
    ("nvidia-allocator", Some(1)),
    ("nvidia-cfg", Some(1)),
    ("nvidia-compiler", None),
    ("nvidia-eglcore", None),
    ("nvidia-encode", Some(1)),
    ("nvidia-fbc", Some(1)),
    ("nvidia-glcore", None),
    ("nvidia-glsi", None),
    ("nvidia-glvkspirv", None),
    ("nvidia-gpucomp", None),
    ("nvidia-ml", Some(1)),
    ("nvidia-ngx", Some(1)),
    ("nvidia-nscq", Some(2)),
    ("nvidia-nvvm", Some(4)),
    ("nvidia-opencl", Some(1)),
    ("nvidia-opticalflow", Some(1)),
    ("nvidia-pkcs11", None),
    ("nvidia-pkcs11-openssl3", None),
    ("nvidia-ptxjitcompiler", Some(1)),
    ("nvidia-rtcore", None),
    ("nvidia-sandboxutils", Some(1)),
    ("nvidia-tileiras", None),
    ("nvidia-tls", None),
    ("nvoptix", Some(1)),
];
/// These do not carry the driver's version.
const OTHER_LIBRARIES: [&str; 3] = ["libnvidia-nvvm70.so.4", "libnvidia-api.so.1", "libnvidia-egl-gbm.so.1"];
const PROGRAMS: [&str; 4] =
    ["nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"];
/// By which the loaders of Vulkan, EGL, OpenCL and OptiX find the driver: the folder in a container, and the path in it.
const SETTINGS: [(&str, &str); 5] = [
    ("/etc", "vulkan/icd.d/nvidia_icd.json"),
    ("/etc", "vulkan/implicit_layer.d/nvidia_layers.json"),
    ("/usr/share", "glvnd/egl_vendor.d/10_nvidia.json"),
    ("/etc", "OpenCL/vendors/nvidia.icd"),
    ("/usr/share", "nvidia/nvoptix.bin"),
];
const SHARED_DEVICES: [&str; 4] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"];

/// Paths are the host's, except the two of NVML.
#[derive(Debug, Clone)]
pub struct Driver {
    /// It names the driver's place and version, so a container's mounts are good while it stays the same.
    pub nvml: PathBuf,
    /// The same with its links followed, to be loaded.
    pub nvml_file: PathBuf,
    pub mounts: Vec<Mount>,
    /// None where the cards are simulated.
    devices: Option<DeviceFolder>,
}

#[derive(Debug, Clone)]
struct DeviceFolder {
    on_host: PathBuf,
    here: PathBuf,
}

/// In the folders that Debian's and Red Hat's loaders search, so that no variable or cache is needed.
fn beside_libraries(name: &str, file: &Path, read_only: bool) -> [Mount; 2] {
    [format!("/usr/lib/{ARCH}-linux-gnu/{name}"), format!("/usr/lib64/{name}")]
        .map(|path| Mount::new(path, file, read_only))
}

/// An old driver's files may be left over, so the soname's link, or else the highest, decides.
fn version_in(host: &Path, folder: &Path) -> Option<String> {
    let here = resolve(host, folder)?;
    let version_of = |name: &std::ffi::OsStr| {
        name.to_str()?.strip_prefix(NVML_PREFIX).filter(|rest| rest.contains('.')).map(String::from)
    };
    let is_there =
        |version: &String| resolve(host, &folder.join(format!("{NVML_PREFIX}{version}"))).is_some();
    let linked =
        resolve(host, &folder.join("libnvidia-ml.so.1")).and_then(|target| version_of(target.file_name()?));
    linked.filter(is_there).or_else(|| {
        fs::read_dir(here)
            .ok()?
            .flatten()
            .filter_map(|entry| version_of(&entry.file_name()))
            .filter(is_there)
            .max()
    })
}

impl Driver {
    /// Triton looks for the driver in the loader's cache, which mounts do not change.
    pub const VARIABLE: (&str, &str) = ("TRITON_LIBCUDA_PATH", "/usr/lib64");

    /// `host` is where the host's root is mounted here.
    pub fn find(host: &Path) -> Option<Self> {
        Self::find_from(host, None)
    }

    /// `first` is a folder of the host's that may hold NVML, and goes before the usual ones.
    pub fn find_from(host: &Path, first: Option<&Path>) -> Option<Self> {
        let multiarch = format!("usr/lib/{ARCH}-linux-gnu");
        // The last is Bottlerocket's.
        let folders = [
            "lib64",
            &multiarch,
            &format!("{multiarch}/nvidia/current"),
            "usr/lib64",
            "usr/lib",
            "usr/lib/nvidia/tesla",
        ];
        let usual = ROOTS.iter().flat_map(|root| {
            folders.iter().map(move |folder| (Path::new(root), Path::new(root).join(folder)))
        });
        let first = first.map(|folder| folder.strip_prefix("/").unwrap_or(folder));
        let places = first
            .map(|folder| (folder.parent().unwrap_or(folder), folder.to_path_buf()))
            .into_iter()
            .chain(usual);
        let (root, folder, version) = places
            .into_iter()
            .find_map(|(root, folder)| version_in(host, &folder).map(|version| (root, folder, version)))?;
        let on_host = |path: PathBuf| resolve(host, &path).map(|_| Path::new("/").join(path));
        let mut mounts = Vec::new();
        for (stem, soname) in LIBRARIES {
            let Some(file) = on_host(folder.join(format!("lib{stem}.so.{version}"))) else { continue };
            // Some programs ask for libcuda without a version.
            let endings = [
                Some(format!(".{version}")),
                soname.map(|number| format!(".{number}")),
                (stem == "cuda").then(String::new),
            ];
            mounts.extend(
                endings
                    .iter()
                    .flatten()
                    .flat_map(|ending| beside_libraries(&format!("lib{stem}.so{ending}"), &file, true)),
            );
        }
        let nvml = folder.join(format!("{NVML_PREFIX}{version}"));
        for name in OTHER_LIBRARIES {
            mounts.extend(
                on_host(folder.join(name)).iter().flat_map(|file| beside_libraries(name, file, true)),
            );
        }
        let mut mount_first = |sources: &[&str], target: &str, name: &str| {
            let file = sources.iter().find_map(|source| on_host(root.join(source).join(name)));
            mounts.extend(file.map(|file| Mount::new(format!("{target}/{name}"), &file, true)));
        };
        PROGRAMS.iter().for_each(|name| mount_first(&PROGRAM_FOLDERS, "/usr/bin", name));
        SETTINGS.iter().for_each(|(target, name)| mount_first(&["etc", "usr/share", ""], target, name));
        let devices =
            if on_host(root.join("dev/nvidiactl")).is_some() { root.join("dev") } else { "dev".into() };
        let devices = DeviceFolder {
            here: resolve(host, &devices).unwrap_or(host.join(&devices)),
            on_host: Path::new("/").join(devices),
        };
        Some(Self {
            nvml: host.join(&nvml),
            nvml_file: resolve(host, &nvml)?,
            mounts,
            devices: Some(devices),
        })
    }

    pub fn simulated(folder: &Path) -> Self {
        let files =
            ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1", gpuslice_sim::BOARD_FILE];
        let mounts =
            files.iter().flat_map(|name| beside_libraries(name, &folder.join(name), name.starts_with("lib")));
        Self { nvml: PathBuf::new(), nvml_file: PathBuf::new(), mounts: mounts.collect(), devices: None }
    }

    /// An image's `ld.so.cache` may list its own `libcuda`, which fails with error 803 on any newer driver.
    /// With that folder hidden behind an `empty` one, the loader goes on to the node's.
    pub fn compat_mask(empty: &Path) -> Mount {
        Mount::new("/usr/local/cuda/compat", empty, true)
    }

    /// What gives a container this driver, and the cards that have these nodes in `/dev`.
    pub fn edits(&self, device_nodes: BTreeSet<String>) -> Edits {
        let names = device_nodes.into_iter().chain(self.shared_devices().map(String::from));
        let node = |name: String| DeviceNode {
            path: format!("/dev/{name}"),
            host_path: self.device(&name).display().to_string(),
        };
        let env = [(VISIBLE_DEVICES, "void"), Self::VARIABLE].map(|(name, value)| format!("{name}={value}"));
        Edits { env: env.into(), device_nodes: names.map(node).collect(), mounts: self.mounts.clone() }
    }

    pub fn is_simulated(&self) -> bool {
        self.devices.is_none()
    }

    /// As it is mounted here.
    pub fn device_folder(&self) -> Option<&Path> {
        Some(&self.devices.as_ref()?.here)
    }

    pub fn device(&self, name: &str) -> PathBuf {
        self.devices.as_ref().map_or(gpuslice_sim::DEVICE_STAND_IN.into(), |folder| folder.on_host.join(name))
    }

    /// Those that all cards share, as far as the node has them now.
    pub fn shared_devices(&self) -> impl Iterator<Item = &'static str> {
        SHARED_DEVICES
            .into_iter()
            .filter(|name| self.devices.as_ref().is_none_or(|folder| folder.here.join(name).exists()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn absolute_links_are_followed_inside_the_hosts_root() {
        let host = tempfile::tempdir().unwrap();
        let at = |path: &str| host.path().join(path);
        ["opt/570/lib64", "usr/local", "store"]
            .iter()
            .for_each(|folder| fs::create_dir_all(at(folder)).unwrap());
        std::os::unix::fs::symlink("/opt/570", at("usr/local/nvidia")).unwrap();
        for name in ["libnvidia-ml.so.570.1", "libcuda.so.570.1"] {
            fs::write(at("store").join(name), "").unwrap();
            std::os::unix::fs::symlink(format!("/store/{name}"), at("opt/570/lib64").join(name)).unwrap();
        }
        let driver = Driver::find(host.path()).unwrap();
        assert_eq!((driver.nvml_file, driver.mounts.len()), (at("store/libnvidia-ml.so.570.1"), 10));
    }

    #[test]
    fn the_driver_is_found_where_each_platform_puts_it() {
        let debian = format!("usr/lib/{ARCH}-linux-gnu");
        for (folder, smi, devices) in [
            (&*debian, "usr/bin", "dev"),
            ("usr/lib64", "usr/bin", "dev"),
            ("home/kubernetes/bin/nvidia/lib64", "home/kubernetes/bin/nvidia/bin", "dev"),
            ("usr/local/glibc/usr/lib", "usr/local/bin", "dev"),
            ("usr/lib/nvidia/tesla", "usr/bin", "dev"),
            ("opt/named/lib", "opt/named/bin", "dev"),
            ("usr/local/nvidia/lib64", "usr/local/nvidia/bin", "dev"),
            ("opt/cloud/cce/nvidia/lib64", "opt/cloud/cce/nvidia/bin", "dev"),
            (&format!("run/nvidia/driver/{debian}"), "run/nvidia/driver/usr/bin", "run/nvidia/driver/dev"),
        ] {
            let host = tempfile::tempdir().unwrap();
            assert!(Driver::find(host.path()).is_none());
            let libraries = [
                "libnvidia-ml.so.535.54.03",
                "libnvidia-ml.so.570.1",
                "libcuda.so.535.54.03",
                "libGLX_nvidia.so.535.54.03",
            ];
            for (folder, name) in libraries.map(|name| (folder, name)).into_iter().chain([
                (smi, "nvidia-smi"),
                (devices, "nvidiactl"),
                (folder, "libnvidia-nvvm70.so.4"),
            ]) {
                fs::create_dir_all(host.path().join(folder)).unwrap();
                fs::write(host.path().join(folder).join(name), "").unwrap();
            }
            std::os::unix::fs::symlink(libraries[0], host.path().join(folder).join("libnvidia-ml.so.1"))
                .unwrap();
            let driver = Driver::find_from(host.path(), Some("/opt/named/lib".as_ref())).unwrap();
            let source = |path: &str| {
                driver
                    .mounts
                    .iter()
                    .find(|mount| mount.container_path == path)
                    .map(|mount| mount.host_path.clone())
            };
            assert_eq!(source("/usr/lib64/libcuda.so.1"), Some(format!("/{folder}/libcuda.so.535.54.03")));
            assert_eq!(source("/usr/bin/nvidia-smi"), Some(format!("/{smi}/nvidia-smi")));
            assert_eq!((driver.mounts.len(), driver.shared_devices().count()), (17, 1));
            assert!(
                ["libGLX_nvidia.so.0", "libnvidia-nvvm70.so.4"]
                    .iter()
                    .all(|name| source(&format!("/usr/lib64/{name}")).is_some())
            );
            assert_eq!(driver.device("nvidia3"), Path::new(&format!("/{devices}/nvidia3")));
        }
    }
}
