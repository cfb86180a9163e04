//! Finds where the kernel has a PCI device. Kubernetes defines its standard attributes of a device by this.

use std::{fs, path::Path};

pub const DEVICES_FOLDER: &str = "/sys/bus/pci/devices";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BusPlace {
    /// The root complex, such as `pci0000:16`.
    pub root: Option<String>,
    pub numa_node: Option<u32>,
}

/// `bus_id` is as NVML writes it: in capitals, and with eight digits for the domain.
pub fn bus_place(devices_folder: &Path, bus_id: &str) -> Option<BusPlace> {
    let (domain, rest) = bus_id.split_once(':')?;
    let domain = u32::from_str_radix(domain, 16).ok()?;
    let device = devices_folder.join(format!("{domain:04x}:{}", rest.to_lowercase()));
    let target = fs::read_link(&device).ok()?;
    let mut folders = target.iter().filter_map(|name| name.to_str());
    let root = folders.find(|name| name.starts_with("pci") && name.contains(':')).map(String::from);
    // The kernel writes -1 for none.
    let numa_node =
        fs::read_to_string(device.join("numa_node")).ok().and_then(|text| text.trim().parse().ok());
    Some(BusPlace { root, numa_node })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_found_by_nvmls_spelling_of_its_address() {
        let sys = tempfile::tempdir().unwrap();
        let devices = sys.path().join("bus/pci/devices");
        fs::create_dir_all(&devices).unwrap();
        let target = "../../../devices/pci0000:16/0000:16:02.0/0000:1b:00.0";
        fs::create_dir_all(devices.join(target)).unwrap();
        std::os::unix::fs::symlink(target, devices.join("0000:1b:00.0")).unwrap();
        for (text, numa_node) in [("1\n", Some(1)), ("-1\n", None)] {
            fs::write(devices.join(target).join("numa_node"), text).unwrap();
            let expected = BusPlace { root: Some("pci0000:16".into()), numa_node };
            assert_eq!(bus_place(&devices, "00000000:1B:00.0"), Some(expected));
        }
        assert_eq!(bus_place(&devices, "00000000:1C:00.0"), None);
    }
}
