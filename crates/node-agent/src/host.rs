//! The agent's changes to the host, outside its own mounts.

use anyhow::{Context, Result, ensure};
use gpuslice_daemon::containers::edits::HOST_ROOT;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use std::os::unix::{fs::PermissionsExt, process::CommandExt};
use std::{fs, path::Path, path::PathBuf, process::Command};

const UVM_NODES: [&str; 2] = ["nvidia-uvm", "nvidia-uvm-tools"];
const CONTAINER_FILE: &str = "system_u:object_r:container_file_t:s0";

/// The path by which the agent reaches a path of the host.
pub fn path(on_host: &Path) -> PathBuf {
    Path::new(HOST_ROOT).join(on_host.strip_prefix("/").unwrap_or(on_host))
}

fn load_uvm_module() -> Result<()> {
    let mut modprobe = Command::new("/sbin/modprobe");
    // SAFETY: the child only makes two system calls.
    unsafe { modprobe.pre_exec(|| std::os::unix::fs::chroot(HOST_ROOT).and(std::env::set_current_dir("/"))) };
    let output = modprobe.arg("nvidia-uvm").output().context("cannot run the node's modprobe")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn uvm_major(devices: &str) -> Option<u64> {
    devices.lines().find_map(|line| line.trim().strip_suffix(" nvidia-uvm")?.parse().ok())
}

fn make_uvm_nodes(folder: &Path, major: u64) -> Result<()> {
    for (minor, name) in (0..).zip(UVM_NODES) {
        let node = folder.join(name);
        if node.exists() {
            continue;
        }
        mknod(&node, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor))?;
        fs::set_permissions(&node, fs::Permissions::from_mode(0o666))?;
    }
    Ok(())
}

/// Makes the device nodes of `nvidia-uvm`, of which `node` is the first. The first CUDA program on a host
/// would make them, but in a container it cannot.
pub fn ensure_uvm(node: &Path) -> Result<()> {
    let node = path(node);
    if node.exists() {
        return Ok(());
    }
    let major = || uvm_major(&fs::read_to_string("/proc/devices").ok()?);
    if major().is_none() {
        load_uvm_module()?;
    }
    make_uvm_nodes(
        node.parent().context("it has no folder")?,
        major().context("the module nvidia-uvm is not loaded")?,
    )
}

fn label(path: &Path) -> Result<()> {
    rustix::fs::lsetxattr(
        path,
        "security.selinux",
        CONTAINER_FILE.as_bytes(),
        rustix::fs::XattrFlags::empty(),
    )?;
    if fs::symlink_metadata(path)?.is_dir() {
        for entry in fs::read_dir(path)? {
            label(&entry?.path())?;
        }
    }
    Ok(())
}

/// Labels the folder for SELinux, under which a container may open only files with this label. New files take
/// their folder's label.
pub fn label_for_containers(folder: &Path) -> Result<()> {
    if path("/sys/fs/selinux/enforce".as_ref()).exists() { label(folder) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::MetadataExt;

    #[test]
    #[ignore = "needs root"]
    fn the_uvm_nodes_get_the_modules_number_and_are_open_to_all() {
        let folder = tempfile::tempdir().unwrap();
        let devices = "195 nvidia\n509 nvidia-uvm\n510 nvidia-nvswitch\n";
        make_uvm_nodes(folder.path(), uvm_major(devices).unwrap()).unwrap();
        let made = UVM_NODES
            .map(|name| fs::metadata(folder.path().join(name)).unwrap())
            .map(|node| (node.rdev(), node.mode()));
        assert_eq!(made, [0, 1].map(|minor| (makedev(509, minor), 0o20666)));
    }

    #[test]
    #[ignore = "needs root"]
    fn the_label_reaches_every_file_and_follows_no_link() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        fs::create_dir_all(at("state/lib")).unwrap();
        ["state/lib/shim", "outside"].iter().for_each(|name| fs::write(at(name), "").unwrap());
        std::os::unix::fs::symlink(at("outside"), at("state/link")).unwrap();
        label(&at("state")).unwrap();
        let has_label = |name| {
            let mut value = [0; 64];
            let length = rustix::fs::getxattr(at(name), "security.selinux", &mut value).unwrap_or(0);
            value[..length].starts_with(CONTAINER_FILE.as_bytes())
        };
        assert_eq!(["state/lib/shim", "outside"].map(has_label), [true, false]);
    }
}
