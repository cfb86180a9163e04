//! `CUDA_VISIBLE_DEVICES` inside a tenant: numbers count its own cards, and no others can be named.

use alloc::{format, string::String, vec::Vec};

pub fn uuid_text(uuid: [u8; 16]) -> String {
    let n = u128::from_be_bytes(uuid);
    let (a, b, c, d) = (n >> 96, n >> 80 & 0xffff, n >> 64 & 0xffff, n >> 48 & 0xffff);
    format!("GPU-{a:08x}-{b:04x}-{c:04x}-{d:04x}-{:012x}", n & 0xffff_ffff_ffff)
}

/// The list to show the driver. As in the driver, it ends at the first entry that names no card.
pub fn translate(asked: Option<&str>, cards: &[String]) -> String {
    let Some(asked) = asked else { return cards.join(",") };
    let card = |entry: &str| match entry.parse::<usize>() {
        Ok(number) => cards.get(number),
        Err(_) => cards.iter().find(|uuid| entry.starts_with("GPU-") && uuid.starts_with(entry)),
    };
    asked.split(',').map(str::trim).map_while(card).map(String::as_str).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uuids_are_written_as_nvml_writes_them() {
        let uuid = core::array::from_fn(|index| index as u8);
        assert_eq!(uuid_text(uuid), "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f");
    }

    #[test]
    fn only_the_tenants_cards_can_be_named() {
        let cards = ["GPU-aa11".into(), "GPU-bb22".into()];
        for (asked, shown) in [
            (None, "GPU-aa11,GPU-bb22"),
            (Some("1, 0"), "GPU-bb22,GPU-aa11"),
            (Some("0,2,1"), "GPU-aa11"),
            (Some("GPU-bb"), "GPU-bb22"),
            (Some("GPU-cc33"), ""),
            (Some("-1"), ""),
            (Some(""), ""),
        ] {
            assert_eq!(translate(asked, &cards), shown, "{asked:?}");
        }
    }
}
