//! Paths in another root, such as the host's file system mounted in a container.

use std::fs;
use std::path::{Component, Path, PathBuf};

/// The kernel follows at most this many links in one path.
const MOST_LINKS: u32 = 40;

/// Follows `path` as if `root` were `/`. Returns a path below `root`, or None where nothing is there.
pub fn resolve(root: &Path, path: &Path) -> Option<PathBuf> {
    let mut done = PathBuf::new();
    let mut rest = path.to_path_buf();
    let mut links = 0;
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Some(root.join(done)) };
        let mut after = parts.as_path().to_path_buf();
        match part {
            Component::RootDir => done.clear(),
            Component::ParentDir => {
                // At the root there is nothing to pop, so `..` stays inside it.
                done.pop();
            }
            Component::Normal(name) => {
                let here = root.join(&done).join(name);
                if fs::symlink_metadata(&here).ok()?.is_symlink() {
                    links += 1;
                    if links > MOST_LINKS {
                        return None;
                    }
                    after = fs::read_link(here).ok()?.join(after);
                } else {
                    done.push(name);
                }
            }
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn no_link_leads_out_of_the_root() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("opt/driver")).unwrap();
        for (name, target) in
            [("absolute", "/opt"), ("above", "../../../opt"), ("outside", "/etc"), ("loop", "/loop")]
        {
            symlink(target, root.path().join(name)).unwrap();
        }
        let inside = Some(root.path().join("opt/driver"));
        assert_eq!(
            ["absolute/driver", "/above/./driver", "outside", "loop"]
                .map(|path| resolve(root.path(), path.as_ref())),
            [inside.clone(), inside, None, None]
        );
    }
}
