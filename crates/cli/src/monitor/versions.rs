//! Members that run with another version's library. A path that `env` printed outlasts an upgrade,
//! and so does a process.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use vramcap_core::store::StateDir;

use crate::preload::embedded::embedded;
use crate::preload::libraries;
use crate::process::tree;

/// A sentence for each such library that a member of a group in `state_dir` has loaded.
pub fn other_versions(state_dir: &Path) -> Vec<String> {
    let state_dir = StateDir::new(state_dir);
    let state_dir = fs::canonicalize(state_dir.path()).unwrap_or(state_dir.path().into());
    let mut users = BTreeMap::<String, Vec<u32>>::new();
    for pid in tree::every_pid() {
        let maps = tree::maps(pid);
        let files = || maps.lines().filter_map(|it| Some(&it[it.find('/')?..]));
        if files().any(|it| Path::new(it).starts_with(&state_dir))
            && files().any(|it| it.contains("/libcuda.so"))
            && let Some(library) = files().find(|it| it.contains(libraries::PRELOAD_NAME))
        {
            users.entry(library.into()).or_default().push(pid);
        }
    }
    let describe = |(library, pids): (String, Vec<u32>)| {
        let differs = |pid: &u32| is_another_version(*pid, &library) == Some(true);
        let pid = pids.iter().copied().find(differs)?;
        let name = tree::name(pid)?;
        let others = match pids.len() - 1 {
            0 => "runs".into(),
            count => format!("and {count} more run"),
        };
        Some(format!(
            "{name} (pid {pid}) {others} with {library:?}, which is older or newer than this \
             vramcap; restart it, after writing anew what `vramcap env` printed for it"
        ))
    };
    users.into_iter().filter_map(describe).collect()
}

/// None if it cannot be told, as when the process has just ended.
fn is_another_version(pid: u32, library: &str) -> Option<bool> {
    // The kernel's mark on a file that was replaced. An upgrade does that, and so do two commands
    // that write out the same library at once.
    if library.ends_with(" (deleted)") {
        return Some(!library.contains(embedded().version_folder));
    }
    // Through its root, since it may be in a container.
    let contents = fs::read(format!("/proc/{pid}/root{library}")).ok()?;
    Some(contents != embedded().preload)
}

#[cfg(test)]
mod tests {
    use std::process::{self, Command};

    use super::is_another_version;

    #[test]
    fn nothing_is_said_of_a_process_that_has_ended() {
        let mut child = Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        assert_eq!(is_another_version(process::id(), "/bin/sh"), Some(true));
        assert_eq!(is_another_version(child.id(), "/bin/sh"), None);
    }
}
