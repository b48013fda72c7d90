//! What the core needs of Linux: users, clocks, mappings, locks and descriptors.

mod descriptors;
mod host;
pub mod host_memory;
mod locks;
mod mapping;

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown, lchown};
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::kill;
use nix::time::ClockId;
use nix::unistd::{Pid, User, geteuid};

pub(crate) use descriptors::{KeptFile, above_stdio, allocate, receive_files, send_files};
pub use host::{HOST_FILE, HOSTS_SHARED_MEMORY, Host, JOB_FOLDER};
pub(crate) use locks::{HeldByte, is_locked, is_write_locked, try_lock_all, try_lock_byte};
pub(crate) use mapping::{Mapping, Shareable};

/// Pages are 4 KiB on x86-64, and 4, 16 or 64 KiB on aarch64.
pub const LARGEST_PAGE: usize = 64 << 10;

pub const SHARED_MEMORY: &str = "/dev/shm";
/// The owner that a file seems to have, in a user namespace that has no number for its real one.
pub(crate) const UNMAPPED_USER: u32 = 65534;

pub fn page_size() -> usize {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

pub fn user_id() -> u32 {
    geteuid().as_raw()
}

/// Whose budget this process is under: its user as seen from outside this user namespace, so that
/// `unshare -r` makes nobody root. In a container, it is whoever put the cap on that.
pub fn outer_user_id() -> u32 {
    if let Some(host) = Host::get() {
        return host.user;
    }
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let outside = |line: &str| {
        let mut numbers = line.split_whitespace().map(|it| it.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let offset = user_id().checked_sub(inside).filter(|it| *it < count)?;
        outside.checked_add(offset)
    };
    map.lines().find_map(outside).unwrap_or_else(user_id)
}

pub(crate) fn is_in_a_user_namespace() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map");
    map.is_ok_and(|it| !it.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// Who owns the files that this process keeps its state in.
pub fn state_owner() -> u32 {
    Host::user_acted_for().unwrap_or_else(user_id)
}

/// Whether files of this owner are those of [`outer_user_id`].
pub(crate) fn is_outer_user(owner: u32) -> bool {
    owner == state_owner() || (owner != UNMAPPED_USER && Host::user_here() == Some(owner))
}

/// Gives a new file to the [`state_owner`], who could not open one of the container's root.
pub(crate) fn give_to_state_owner(file: &File) -> std::io::Result<()> {
    match state_owner() {
        owner if owner == user_id() => Ok(()),
        owner => fchown(file, Some(owner), None),
    }
}

/// The machine's `/dev/shm`, as far as this process can reach it.
pub fn shared_memory() -> &'static Path {
    match Host::get() {
        Some(host) if host.is_shared => HOSTS_SHARED_MEMORY.as_ref(),
        _ => SHARED_MEMORY.as_ref(),
    }
}

/// The user's name, or else the number. It may load libraries.
pub fn user_name(id: u32) -> String {
    let found = match Host::get() {
        Some(host) => host
            .users
            .iter()
            .find(|it| *it.1 == id)
            .map(|it| it.0.clone()),
        None => User::from_uid(id.into()).ok().flatten().map(|it| it.name),
    };
    found.unwrap_or_else(|| id.to_string())
}

/// By name or by number. It may load libraries.
pub fn find_user(name: &str) -> Option<u32> {
    let found = match Host::get() {
        Some(host) => host.users.get(name).copied(),
        None => User::from_name(name)
            .ok()
            .flatten()
            .map(|it| it.uid.as_raw()),
    };
    found.or(name.parse().ok())
}

/// Tells this process's PID namespace from others; 0 where `/proc` does not say.
pub fn pid_namespace() -> u64 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino())
}

/// Whether a process has ended, though its parent may not have heard. In doubt, it has not.
pub fn has_ended(pid: u32) -> bool {
    let is_a_zombie = || {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        // The state follows the name, which is in brackets and may hold any bytes.
        let after_name = stat.rsplit(|it| *it == b')').next();
        after_name.is_some_and(|it| it.starts_with(b" Z"))
    };
    kill(Pid::from_raw(pid.cast_signed()), None) == Err(Errno::ESRCH) || is_a_zombie()
}

pub fn is_secure_exec() -> bool {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The size past which a write to a file would kill the process with SIGXFSZ.
pub fn file_size_limit() -> u64 {
    getrlimit(Resource::RLIMIT_FSIZE).map_or(u64::MAX, |(soft, _)| soft)
}

pub(crate) fn make_private_folder(path: &Path) -> std::io::Result<()> {
    std::fs::DirBuilder::new().mode(0o700).create(path)?;
    match state_owner() {
        owner if owner == user_id() => Ok(()),
        owner => lchown(path, Some(owner), None),
    }
}

/// Microseconds on the clock that all processes share.
pub fn now_us() -> u64 {
    let now = ClockId::CLOCK_MONOTONIC.now();
    now.map_or(0, |now| Duration::from(now).as_micros() as u64)
}

pub fn unix_ms() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.as_millis() as u64
}

/// Hex digits that no other process will come up with, even in another PID namespace.
pub fn unique_suffix() -> String {
    format!("{:016x}", unique_number())
}

pub fn unique_number() -> u64 {
    RandomState::new().hash_one((now_us(), std::process::id()))
}
