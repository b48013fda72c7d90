//! Members that run with the library of another build, which has the same state format. A path that
//! `env` printed outlasts an upgrade, and so does a process.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use libc::pid_t;
use vramcap_core::store::StateDir;

use crate::cards::cuda::is_driver;
use crate::preload::embedded::embedded;
use crate::preload::libraries;
use crate::process::tree;

/// A sentence for each such library that a member of a group in `state_dir` has loaded.
pub fn other_versions(state_dir: &Path) -> Vec<String> {
    let state_dir = StateDir::new(state_dir);
    let state_dir = fs::canonicalize(state_dir.path()).unwrap_or(state_dir.path().into());
    let mut users = BTreeMap::<String, Vec<pid_t>>::new();
    for pid in tree::every_pid() {
        let files = tree::mapped_files(pid);
        let mut names = files.iter().map(|it| it.to_string_lossy());
        if files.iter().any(|it| it.starts_with(&state_dir))
            && files.iter().any(|it| is_driver(it))
            && let Some(library) = names.find(|it| it.contains(libraries::PRELOAD_NAME))
        {
            users.entry(library.into()).or_default().push(pid);
        }
    }
    let describe = |(library, pids): (String, Vec<pid_t>)| {
        let differs = |pid: &pid_t| is_another_version(*pid, &library) == Some(true);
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
fn is_another_version(pid: pid_t, library: &str) -> Option<bool> {
    // The kernel's mark on a file that was replaced. An upgrade does that, and so do two commands
    // that write out the same library at once.
    if library.ends_with(" (deleted)") {
        return Some(!library.contains(embedded().version_folder));
    }
    differs_from(embedded().preload, pid, library)
}

fn differs_from(ours: &[u8], pid: pid_t, library: &str) -> Option<bool> {
    // Through its root, since it may be in a container.
    let contents = fs::read(format!("/proc/{pid}/root{library}")).ok()?;
    Some(contents != ours)
}

#[cfg(test)]
mod tests {
    use std::process::{self, Command};

    use super::differs_from;

    #[test]
    fn nothing_is_said_of_a_process_that_has_ended() {
        let mut child = Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        assert_eq!(
            differs_from(b"ours", process::id() as i32, "/bin/sh"),
            Some(true)
        );
        assert_eq!(differs_from(b"ours", child.id() as i32, "/bin/sh"), None);
    }
}
