//! Lets one more user read a file, or pass through a folder, with an access control list.
//!
//! Modes are not enough: as its owner the user could change the file, and the user's group may have others in it.

use rustix::fs::{XattrFlags, setxattr};
use std::{io, path::Path};

/// These values are from the kernel's `posix_acl.h` and `posix_acl_xattr.h`.
const VERSION: u32 = 2;
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const GROUP: u16 = 0x04;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;
const READ: u16 = 4;
const WRITE: u16 = 2;
const ENTER: u16 = 1;

pub fn let_read(file: &Path, uid: u32) -> io::Result<()> {
    allow(file, READ | WRITE, uid, READ)
}

pub fn let_enter(folder: &Path, uid: u32) -> io::Result<()> {
    allow(folder, READ | WRITE | ENTER, uid, ENTER)
}

/// Afterwards, only the owner and the user `uid` have any right to the path.
fn allow(path: &Path, owner_rights: u16, uid: u32, user_rights: u16) -> io::Result<()> {
    let mut list = VERSION.to_le_bytes().to_vec();
    for (kind, rights) in
        [(OWNER, owner_rights), (USER, user_rights), (GROUP, 0), (MASK, user_rights), (OTHERS, 0)]
    {
        let id = if kind == USER { uid } else { u32::MAX };
        list.extend(kind.to_le_bytes());
        list.extend(rights.to_le_bytes());
        list.extend(id.to_le_bytes());
    }
    Ok(setxattr(path, "system.posix_acl_access", &list, XattrFlags::empty())?)
}
