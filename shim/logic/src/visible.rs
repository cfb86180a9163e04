//! `CUDA_VISIBLE_DEVICES` inside a tenant: numbers count its own cards, and no others can be named.

use alloc::{format, string::String, vec::Vec};

fn card_named<'a>(entry: &str, cards: &'a [String]) -> Option<&'a str> {
    let card = match entry.parse::<usize>() {
        Ok(number) => cards.get(number),
        Err(_) => cards.iter().find(|uuid| gpuslice_abi::abbreviates(entry, uuid)),
    };
    card.map(String::as_str)
}

/// The list to show the driver. As in the driver, it ends at the first entry that names no card.
pub fn translate(asked: Option<&str>, cards: &[String]) -> String {
    let Some(asked) = asked else { return cards.join(",") };
    asked.split(',').map_while(|entry| card_named(entry.trim(), cards)).collect::<Vec<_>>().join(",")
}

/// Returns a warning if the list names a card that is not the slice's. An empty list, or `-1`, is meant to hide all.
pub fn complaint(asked: &str, cards: &[String]) -> Option<String> {
    let stranger = asked.split(',').map(str::trim).find(|entry| card_named(entry, cards).is_none())?;
    if stranger.parse::<usize>().is_err() && !stranger.starts_with("GPU-") && !stranger.starts_with("MIG-") {
        return None;
    }
    let own = match cards.len().checked_sub(1)? {
        0 => "one card, numbered 0".into(),
        last => format!("{} cards, numbered 0 to {last}", last + 1),
    };
    let effect = match translate(Some(asked), cards).is_empty() {
        true => "this process gets no GPU",
        false => "the list ends before it",
    };
    Some(format!(
        "CUDA_VISIBLE_DEVICES names card {}, but this slice has {own}, so {effect}",
        stranger.escape_debug()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_strange_card_is_named_and_a_wish_for_none_is_not() {
        let cards = ["GPU-aa11".into()];
        let told = |asked| complaint(asked, &cards).unwrap_or_default();
        assert!(
            told("1")
                .ends_with("card 1, but this slice has one card, numbered 0, so this process gets no GPU")
        );
        assert!(told("0, 1").ends_with("the list ends before it"));
        assert!(told("GPU-\x1b[2J").contains("GPU-\\u{1b}[2J"));
        assert_eq!(["0", "", "-1", "0,", "NoDevFiles", "GPU-aa"].map(told), [""; 6]);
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
