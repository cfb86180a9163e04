//! The name by which CUDA and NVML know a card.

use core::fmt;

/// How the UUID of a MIG instance starts.
pub const INSTANCE_PREFIX: &str = "MIG-";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CardId {
    pub uuid: [u8; 16],
    pub is_instance: bool,
}

impl fmt::Display for CardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_instance { INSTANCE_PREFIX } else { "GPU-" })?;
        for (position, byte) in self.uuid.iter().enumerate() {
            let dash = if [4, 6, 8, 10].contains(&position) { "-" } else { "" };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

/// Returns whether an entry of `CUDA_VISIBLE_DEVICES` is the start of that UUID.
pub fn abbreviates(entry: &str, uuid: &str) -> bool {
    (entry.starts_with("GPU-") || entry.starts_with(INSTANCE_PREFIX)) && uuid.starts_with(entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uuids_are_written_as_nvml_writes_them() {
        let text =
            |is_instance| CardId { uuid: core::array::from_fn(|index| index as u8), is_instance }.to_string();
        assert_eq!(text(false), "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f");
        assert_eq!(text(true), "MIG-00010203-0405-0607-0809-0a0b0c0d0e0f");
    }
}
