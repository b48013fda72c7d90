//! Ledgers that processes have open, as `/proc` shows them.
//!
//! systemd's `RemoveIPC` deletes a user's state at logout, under living members. A deleted file
//! cannot be linked again, but it can be opened through a member's descriptor. So newcomers share
//! the old ledger, where a new one would be a second budget.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::os;

pub struct OpenLedger {
    pub pid: u32,
    /// The path that the file has, or had.
    pub path: PathBuf,
    pub is_deleted: bool,
    /// A path in /proc that opens it.
    pub link: PathBuf,
}

pub fn is_ledger(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "ledger")
}

/// A container has the host's `/dev/shm` under another name.
fn as_named_here(path: &Path) -> PathBuf {
    match path.strip_prefix(os::HOSTS_SHARED_MEMORY) {
        Ok(within) => os::shared_memory().join(within),
        Err(_) => path.into(),
    }
}

/// Those of the processes of each user that `is_wanted`.
pub fn open_ledgers(is_wanted: impl Fn(u32) -> bool) -> impl Iterator<Item = OpenLedger> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let of_process = move |process: fs::DirEntry| {
        let pid = process.file_name().to_str()?.parse().ok()?;
        process.metadata().ok().filter(|it| is_wanted(it.uid()))?;
        let describe = move |descriptor: fs::DirEntry| {
            let (link, target) = (descriptor.path(), descriptor.path().read_link().ok()?);
            let target = target.as_os_str().as_bytes();
            let former = target.strip_suffix(b" (deleted)");
            let path = Path::new(OsStr::from_bytes(former.unwrap_or(target)));
            is_ledger(path).then(|| OpenLedger {
                pid,
                path: as_named_here(path),
                is_deleted: former.is_some(),
                link,
            })
        };
        Some(entries(&process.path().join("fd")).filter_map(describe))
    };
    entries("/proc".as_ref()).filter_map(of_process).flatten()
}
