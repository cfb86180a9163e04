//! A shared library for 32-bit x86 that has nothing in it.

const HEADER: u32 = 52;
const SEGMENT: u32 = 32;
/// Where each table begins, and where the file ends.
const DYNAMIC: u32 = HEADER + 3 * SEGMENT;
const HASH: u32 = DYNAMIC + 48;
const SYMBOLS: u32 = HASH + 16;
const NAMES: u32 = SYMBOLS + 16;
const END: u32 = NAMES + 4;
const READ_WRITE: u32 = 6;

pub fn bytes() -> Vec<u8> {
    let halves = |low: u32, high: u32| low | high << 16;
    let parts: [&[u32]; 8] = [
        // The magic number; 32 bits, little-endian, version 1.
        &[u32::from_le_bytes(*b"\x7fELF"), 0x01_01_01, 0, 0],
        // ET_DYN for EM_386, with no entry point, three segments and no sections.
        &[halves(3, 3), 1, 0, HEADER, 0, 0, halves(HEADER, SEGMENT), halves(3, 0), 0],
        // PT_LOAD, PT_DYNAMIC, and PT_GNU_STACK so that the stack does not become executable.
        &[1, 0, 0, 0, END, END, READ_WRITE, 4096],
        &[2, DYNAMIC, DYNAMIC, DYNAMIC, HASH - DYNAMIC, HASH - DYNAMIC, READ_WRITE, 4],
        &[0x6474_e551, 0, 0, 0, 0, 0, READ_WRITE, 16],
        // DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL.
        &[4, HASH, 5, NAMES, 6, SYMBOLS, 10, END - NAMES, 11, NAMES - SYMBOLS, 0, 0],
        // One empty bucket.
        &[1, 1, 0, 0],
        // The null symbol, and its name.
        &[0; 5],
    ];
    parts.concat().into_iter().flat_map(u32::to_le_bytes).collect()
}
