//! The machine outside, for a process in a container that vramcap was carried into.
//!
//! It is told in a mounted file. Unlike variables, a file outlasts `env -i` and `sudo`, and passes
//! through no container tool's quoting.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use serde::{Deserialize, Serialize};

use super::{UNMAPPED_USER, user_id};

pub const HOST_FILE: &str = "/vramcap/host.json";
/// Where a container has the host's `/dev/shm`.
pub const HOSTS_SHARED_MEMORY: &str = "/vramcap/shm";
/// Where a container of a `run` has that one's folder, with the handover's socket and the relay.
pub const JOB_FOLDER: &str = "/vramcap/job";
/// `CAP_CHOWN`, `CAP_DAC_OVERRIDE` and `CAP_FOWNER`.
const RIGHTS_OVER_FILES: u64 = 0b1011;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Host {
    /// Whose container it is, by their number on the host.
    pub user: u32,
    /// That user, and those whom the policy names. An image has other users, or none.
    pub users: BTreeMap<String, u32>,
    /// Whether the host's `/dev/shm` is mounted.
    pub is_shared: bool,
    /// Whether `run` makes up for the lack of that, with its handover and its relay.
    pub is_relayed: bool,
    /// Whether the host's `/etc/vramcap` is mounted.
    pub has_policy: bool,
    /// The settings, for the variables that the container does not set.
    pub variables: BTreeMap<String, String>,
}

/// The file, with what could be learnt beside it.
struct Found {
    host: Host,
    /// The file is that user's, so its owner is their number here.
    user_here: u32,
    root_has_rights: bool,
}

fn read() -> io::Result<Option<Found>> {
    let file = match File::open(HOST_FILE) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let status = fs::read("/proc/self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let rights = status.lines().find_map(|it| it.strip_prefix("CapEff:"));
    let rights = rights.and_then(|it| u64::from_str_radix(it.trim(), 16).ok());
    Ok(Some(Found {
        user_here: file.metadata()?.uid(),
        root_has_rights: rights.is_some_and(|it| it & RIGHTS_OVER_FILES == RIGHTS_OVER_FILES),
        host: serde_json::from_reader(BufReader::new(file))?,
    }))
}

/// Threads that race each read the file. A `OnceLock` would hang a child that was forked meanwhile.
fn found() -> Result<Option<&'static Found>, &'static io::Error> {
    static FOUND: AtomicPtr<io::Result<Option<Found>>> = AtomicPtr::new(std::ptr::null_mut());
    if FOUND.load(Acquire).is_null() {
        FOUND.store(Box::into_raw(Box::new(read())), Release);
    }
    // SAFETY: it is not null any more, and what it has ever pointed to is never changed or freed.
    let found = unsafe { &*FOUND.load(Acquire) };
    found.as_ref().map(Option::as_ref)
}

impl Host {
    /// None outside such a container.
    pub fn get() -> Option<&'static Self> {
        Self::checked().ok()?
    }

    pub(crate) fn checked() -> Result<Option<&'static Self>, &'static io::Error> {
        Ok(found()?.map(|it| &it.host))
    }

    /// The owner that the user's files have in the container.
    pub(crate) fn user_here() -> Option<u32> {
        Some(found().ok()??.user_here)
    }

    /// The same, if this process may use that user's files: it is that user, or the container's root.
    pub(super) fn user_acted_for() -> Option<u32> {
        let (found, own) = (found().ok()??, user_id());
        let may_act = |user: &u32| *user == own || (own == 0 && found.root_has_rights);
        Some(found.user_here).filter(|it| *it != UNMAPPED_USER && may_act(it))
    }

    /// False in a container from before there was a policy, which does not have the host's file.
    pub fn is_policy_in_sight() -> bool {
        Self::get().is_none_or(|it| it.has_policy)
    }

    pub(crate) fn is_relayed() -> bool {
        Self::get().is_some_and(|it| it.is_relayed)
    }

    /// Whether this process belongs in the host's groups, and cannot open them: they are not mounted,
    /// or it is another user, as under `USER 1000`.
    pub fn is_out_of_reach() -> bool {
        let is_shared = Self::get().is_some_and(|it| it.is_shared);
        Self::is_relayed() || (is_shared && Self::user_acted_for().is_none())
    }
}
