//! Reads the daemon's advice on how to ask for more memory.

use alloc::{format, string::String};
use gpuslice_abi::SIZE_MARK;

/// `file` is as `gpuslice_abi::ADVICE_FILE` describes it.
pub fn for_need(file: &str, needed_mib: u64) -> Option<String> {
    let (most, advice) = file.split_once('\n')?;
    let most_mib = most.parse().unwrap_or(u64::MAX);
    if needed_mib > most_mib {
        return Some(format!("this job can have at most {most_mib} MiB of a card"));
    }
    let gib = needed_mib.div_ceil(1024);
    let size =
        if gib.saturating_mul(1024) <= most_mib { format!("{gib}Gi") } else { format!("{most_mib}Mi") };
    Some(advice.replace(SIZE_MARK, &size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_size_is_advised_that_would_be_refused() {
        let advised =
            [3000, 3100, 3501].map(|needed| for_need("3500\nask for {size}", needed).unwrap_or_default());
        assert_eq!(
            advised,
            ["ask for 3Gi", "ask for 3500Mi", "this job can have at most 3500 MiB of a card"]
        );
    }
}
