//! The node's driver files.

use super::edits::{DeviceNode, Edits, Mount, VISIBLE_DEVICES};
use super::rooted::resolve;
use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

/// The driver may be installed under these roots: the GPU Operator's, GKE's, CCE's two, Talos's, and the host's own.
const ROOTS: [&str; 6] = [
    "run/nvidia/driver",
    "home/kubernetes/bin/nvidia",
    "usr/local/nvidia",
    "opt/cloud/cce/nvidia",
    "usr/local/glibc",
    "",
];
/// The driver's programs are in these folders of its root. Talos has them outside it, hence the absolute path.
const PROGRAM_FOLDERS: [&str; 3] = ["usr/bin", "bin", "/usr/local/bin"];
const NVML_PREFIX: &str = "libnvidia-ml.so.";
/// The libraries for computing, monitoring, video and graphics, each with the number in its soname. A device plugin
/// cannot see which of these an image asks for, so each container gets all.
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
/// These libraries do not have the driver's version in their names.
const OTHER_LIBRARIES: [&str; 3] = ["libnvidia-nvvm70.so.4", "libnvidia-api.so.1", "libnvidia-egl-gbm.so.1"];
const PROGRAMS: [&str; 4] =
    ["nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"];
/// The loaders of Vulkan, EGL, OpenCL and OptiX find the driver by these files.
/// Each is given as a folder in a container, and the path in that folder.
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
    /// This path names the driver's place and version, so a container's mounts are good while it stays the same.
    pub nvml: PathBuf,
    /// The same path with its links followed, so that it can be loaded.
    pub nvml_file: PathBuf,
    pub mounts: Vec<Mount>,
    /// Simulated cards have no such folder.
    devices: Option<DeviceFolder>,
}

#[derive(Debug, Clone)]
struct DeviceFolder {
    on_host: PathBuf,
    here: PathBuf,
}

/// Mounts a file in the folders that Debian's and Red Hat's loaders search, so that no variable or cache is needed.
fn beside_libraries(name: &str, file: &Path, read_only: bool) -> [Mount; 2] {
    [format!("/usr/lib/{ARCH}-linux-gnu/{name}"), format!("/usr/lib64/{name}")]
        .map(|path| Mount::new(path, file, read_only))
}

/// The version of the driver whose NVML is in this folder. An old driver's files may be left over, so the soname's link
/// decides, or else the highest version.
fn version_in(host: &Path, folder: &Path) -> Option<String> {
    let here = resolve(host, folder)?;
    let version_of = |name: &std::ffi::OsStr| {
        name.to_str()?.strip_prefix(NVML_PREFIX).filter(|rest| rest.contains('.')).map(String::from)
    };
    let is_there =
        |version: &String| resolve(host, &folder.join(format!("{NVML_PREFIX}{version}"))).is_some();
    let linked =
        resolve(host, &folder.join("libnvidia-ml.so.1")).and_then(|target| version_of(target.file_name()?));
    if let Some(version) = linked.filter(is_there) {
        return Some(version);
    }
    let entries = fs::read_dir(here).ok()?.flatten();
    entries.filter_map(|entry| version_of(&entry.file_name())).filter(is_there).max()
}

/// Where a driver is installed.
/// `root` and `libraries` are relative to the host's root, which is mounted here at `host`.
struct Installation<'a> {
    host: &'a Path,
    root: &'a Path,
    libraries: PathBuf,
    version: String,
}

impl<'a> Installation<'a> {
    /// Takes the first folder that has NVML, trying `first` before the usual ones.
    fn find(host: &'a Path, first: Option<&'a Path>) -> Option<Self> {
        let mut places = Vec::new();
        if let Some(folder) = first {
            let folder = folder.strip_prefix("/").unwrap_or(folder);
            let root = folder.parent().unwrap_or(folder);
            places.push((root, folder.to_path_buf()));
        }
        let multiarch = format!("usr/lib/{ARCH}-linux-gnu");
        // The last folder is Bottlerocket's.
        let folders = [
            "lib64",
            &multiarch,
            &format!("{multiarch}/nvidia/current"),
            "usr/lib64",
            "usr/lib",
            "usr/lib/nvidia/tesla",
        ];
        for root in ROOTS.map(Path::new) {
            places.extend(folders.map(|folder| (root, root.join(folder))));
        }
        places.into_iter().find_map(|(root, libraries)| {
            let version = version_in(host, &libraries)?;
            Some(Self { host, root, libraries, version })
        })
    }

    /// Returns the path as the host spells it, or None if nothing is there.
    fn on_host(&self, path: PathBuf) -> Option<PathBuf> {
        resolve(self.host, &path)?;
        Some(Path::new("/").join(path))
    }

    fn library_mounts(&self) -> Vec<Mount> {
        let mut mounts = Vec::new();
        for (stem, soname) in LIBRARIES {
            let full_name = format!("lib{stem}.so.{}", self.version);
            let Some(file) = self.on_host(self.libraries.join(&full_name)) else { continue };
            mounts.extend(beside_libraries(&full_name, &file, true));
            if let Some(number) = soname {
                mounts.extend(beside_libraries(&format!("lib{stem}.so.{number}"), &file, true));
            }
            // Some programs ask for libcuda without a version.
            if stem == "cuda" {
                mounts.extend(beside_libraries("libcuda.so", &file, true));
            }
        }
        for name in OTHER_LIBRARIES {
            if let Some(file) = self.on_host(self.libraries.join(name)) {
                mounts.extend(beside_libraries(name, &file, true));
            }
        }
        mounts
    }

    /// Mounts the file `name` in the container's folder `target`, from the first of the `sources` that has it.
    fn mount_from(&self, sources: &[&str], target: &str, name: &str) -> Option<Mount> {
        let file = sources.iter().find_map(|source| self.on_host(self.root.join(source).join(name)))?;
        Some(Mount::new(format!("{target}/{name}"), &file, true))
    }

    fn mounts(&self) -> Vec<Mount> {
        let programs = PROGRAMS.iter().filter_map(|name| self.mount_from(&PROGRAM_FOLDERS, "/usr/bin", name));
        let settings = SETTINGS
            .iter()
            .filter_map(|(target, name)| self.mount_from(&["etc", "usr/share", ""], target, name));
        self.library_mounts().into_iter().chain(programs).chain(settings).collect()
    }

    fn device_folder(&self) -> DeviceFolder {
        let has_own_devices = self.on_host(self.root.join("dev/nvidiactl")).is_some();
        let folder = if has_own_devices { self.root.join("dev") } else { "dev".into() };
        DeviceFolder {
            here: resolve(self.host, &folder).unwrap_or(self.host.join(&folder)),
            on_host: Path::new("/").join(folder),
        }
    }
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
        let found = Installation::find(host, first)?;
        let nvml = found.libraries.join(format!("{NVML_PREFIX}{}", found.version));
        Some(Self {
            mounts: found.mounts(),
            devices: Some(found.device_folder()),
            nvml: host.join(&nvml),
            nvml_file: resolve(host, &nvml)?,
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

    /// The edits that give a container this driver, and the cards that have these nodes in `/dev`.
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

    /// The folder of the driver's device nodes, as it is mounted here.
    pub fn device_folder(&self) -> Option<&Path> {
        Some(&self.devices.as_ref()?.here)
    }

    pub fn device(&self, name: &str) -> PathBuf {
        self.devices.as_ref().map_or(gpuslice_sim::DEVICE_STAND_IN.into(), |folder| folder.on_host.join(name))
    }

    /// The device nodes that all cards share, as far as the machine has them now.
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
