//! Facts about a driver's version that both the shim and the daemon need.

/// Drivers 535.43 to 535.86 give 32 bytes to each entry of NVML's third list of processes, where others give 24.
pub fn has_wide_process_entries(version: &str) -> bool {
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    let major = numbers.next().flatten();
    let minor = numbers.next().flatten();
    major == Some(535) && matches!(minor, Some(43..=86))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_first_releases_of_535_have_wide_entries() {
        let versions = ["535.43.02", "535.86.10", "535.98", "535.104.05", "550.54.15", "530.41.03", ""];
        assert_eq!(
            versions.map(super::has_wide_process_entries),
            [true, true, false, false, false, false, false]
        );
    }
}
