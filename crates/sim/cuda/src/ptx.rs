//! Skims PTX for what takes memory, and for the sizes of arguments.

/// Names and sizes from declarations such as `.global .align 8 .b8 table[1024];`.
pub fn byte_arrays<'a>(ptx: &'a str, space: &'a str) -> impl Iterator<Item = (&'a str, u64)> {
    ptx.split(';').filter(move |statement| statement.contains(space)).filter_map(|statement| {
        let (_, declaration) = statement.rsplit_once(".b8 ")?;
        let (name, rest) = declaration.split_once('[')?;
        let size = rest.split(']').next()?.parse().ok()?;
        Some((name, size))
    })
}

pub fn globals(ptx: &str) -> impl Iterator<Item = (&str, u64)> {
    byte_arrays(ptx, ".global .align").chain(byte_arrays(ptx, ".const .align"))
}

/// Reads the sizes from a list such as `name(.param .u32 rounds, .param .u64 total)`.
pub fn argument_sizes(entry: &str) -> Vec<u64> {
    let bytes = |argument: &str| {
        let bits =
            argument.split_whitespace().next()?.trim_start_matches(|letter: char| !letter.is_ascii_digit());
        Some(bits.parse::<u64>().ok()? / 8)
    };
    let list = entry.split(')').next().unwrap_or_default();
    list.split(".param").skip(1).map_while(bytes).collect()
}
