//! Lets one more user read a file. Its owner could change it, and its group may have others in it.

use rustix::fs::{XattrFlags, setxattr};
use std::{io, path::Path};

/// From the kernel's `posix_acl.h` and `posix_acl_xattr.h`.
const VERSION: u32 = 2;
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const GROUP: u16 = 0x04;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;
const READ: u16 = 4;
const WRITE: u16 = 2;

/// Nobody else but the file's owner then has any right to it.
pub fn let_read(path: &Path, uid: u32) -> io::Result<()> {
    let mut list = VERSION.to_le_bytes().to_vec();
    for (kind, rights) in [(OWNER, READ | WRITE), (USER, READ), (GROUP, 0), (MASK, READ), (OTHERS, 0)] {
        let id = if kind == USER { uid } else { u32::MAX };
        list.extend(kind.to_le_bytes());
        list.extend(rights.to_le_bytes());
        list.extend(id.to_le_bytes());
    }
    Ok(setxattr(path, "system.posix_acl_access", &list, XattrFlags::empty())?)
}
