//! What the core needs of Linux: users, clocks, mappings, locks and descriptors.

mod descriptors;
pub mod host_memory;
mod locks;
mod mapping;

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::kill;
use nix::time::ClockId;
use nix::unistd::{Pid, User, geteuid};

pub(crate) use descriptors::{KeptFile, above_stdio, allocate, receive_files, send_files};
pub(crate) use locks::{HeldByte, is_locked, is_write_locked, try_lock_all, try_lock_byte};
pub(crate) use mapping::{Mapping, Shareable};

/// Pages are 4 KiB on x86-64, and 4, 16 or 64 KiB on aarch64.
pub const LARGEST_PAGE: usize = 64 << 10;

pub fn page_size() -> usize {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

pub fn user_id() -> u32 {
    geteuid().as_raw()
}

/// The same as seen from outside this user namespace, so that `unshare -r` makes nobody root.
pub fn outer_user_id() -> u32 {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let outside = |line: &str| {
        let mut numbers = line.split_whitespace().map(|it| it.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let offset = user_id().checked_sub(inside).filter(|it| *it < count)?;
        outside.checked_add(offset)
    };
    map.lines().find_map(outside).unwrap_or_else(user_id)
}

/// The user's name, or else the number. It may load libraries.
pub fn user_name(id: u32) -> String {
    let found = User::from_uid(id.into()).ok().flatten();
    found.map_or_else(|| id.to_string(), |user| user.name)
}

/// By name or by number. It may load libraries.
pub fn find_user(name: &str) -> Option<u32> {
    let found = User::from_name(name).ok().flatten();
    found.map(|user| user.uid.as_raw()).or(name.parse().ok())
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
    std::fs::DirBuilder::new().mode(0o700).create(path)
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
