//! The addresses of leases: abstract Unix sockets, which one process on the machine can hold at a time.

/// All of `sun_path` but its first byte, which is zero.
pub type LeaseAddress = [u8; 107];

/// A name may be longer than an address, so the address has its FNV-1a hash.
pub fn lease_address(name: &[&[u8]]) -> LeaseAddress {
    const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    let hash = name
        .iter()
        .copied()
        .flatten()
        .fold(BASIS, |hash, &byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME));
    let letters = hash.to_le_bytes().into_iter().flat_map(|byte| [b'a' + (byte >> 4), b'a' + (byte & 15)]);
    let mut address = [b'.'; _];
    let text = b"gpuslice/".iter().copied().chain(letters);
    for (to, from) in address.iter_mut().zip(text) {
        *to = from;
    }
    address
}

/// Returns the address of a state folder's lease. The folder is known by its name and its parent's device and inode,
/// since one path may mean several folders in containers.
pub fn home_lease((device, inode): (u64, u64), name: &[u8]) -> LeaseAddress {
    lease_address(&[&device.to_le_bytes(), &inode.to_le_bytes(), name])
}
