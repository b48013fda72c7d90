//! Locks on single bytes of a file. Each belongs to one opening of it, not to a process.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};

use super::{KeptFile, LARGEST_PAGE, Mapping};

fn write_lock(start: u64, length: u64) -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: start as _,
        l_len: length as _,
        l_pid: 0,
    }
}

/// Locks one byte until the last descriptor and mapping of this opening of the file are gone.
pub fn try_lock_byte(file: &File, byte: u64) -> io::Result<()> {
    Ok(fcntl(file, FcntlArg::F_OFD_SETLK(&write_lock(byte, 1))).map(drop)?)
}

/// Whether another opening holds a lock in the range. In doubt, it does. A length of 0 has no end.
pub fn is_locked(file: &File, start: u64, length: u64) -> bool {
    let mut lock = write_lock(start, length);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_err() || lock.l_type != libc::F_UNLCK as i16
}

/// Locks the whole file, if nobody else holds any of it.
pub fn try_lock_all(file: &File) -> io::Result<()> {
    Ok(fcntl(file, FcntlArg::F_OFD_SETLK(&write_lock(0, 0))).map(drop)?)
}

/// Whether somebody who can write the file holds a lock in the range. Any reader could take a read
/// lock, and only a write lock stands in the way of another of those.
pub fn is_write_locked(file: &File, start: u64, length: u64) -> bool {
    let mut lock = write_lock(start, length);
    lock.l_type = libc::F_RDLCK as _;
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && lock.l_type == libc::F_WRLCK as i16
}

/// A lock that is held through a mapping. So it survives a closed descriptor, ends at `exec` or
/// death, and is not inherited by a forked child.
pub struct HeldByte {
    _mapping: Mapping<AtomicU64>,
    /// On overlayfs, a container's usual root, a mapping holds only the file underneath, and the lock
    /// would end with its descriptor. So there that stays open, and a forked child does prolong it.
    _file: Option<KeptFile>,
}

impl HeldByte {
    pub fn lock(file: File, byte: u64) -> io::Result<Self> {
        // At death Linux lets go of mapped files from the highest address down. Below the driver's
        // mappings, the lock outlasts them, and our bytes are not handed on while the card has them.
        static NEXT_HINT: AtomicUsize = AtomicUsize::new(0x6800_0000_0000);
        let hint = NonZeroUsize::new(NEXT_HINT.fetch_add(LARGEST_PAGE, Relaxed));
        let mapping = Mapping::<AtomicU64>::shared(&file, hint)?;
        mapping.hide_from_children()?;
        try_lock_byte(&file, byte)?;
        let is_overlaid =
            fstatfs(&file).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
        Ok(Self {
            _mapping: mapping,
            _file: is_overlaid.then(|| KeptFile::new(file)).transpose()?,
        })
    }
}
