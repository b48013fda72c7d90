//! The thin wrapper over libc: clocks, mappings and byte locks.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub fn user_id() -> u32 {
    // SAFETY: geteuid has no preconditions.
    unsafe { libc::geteuid() }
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
    let (mut buffer, mut found) = (vec![0; 1 << 16], null_mut());
    // SAFETY: zeroes are a valid `passwd`, the length is the buffer's, and a record that was found
    // has a C string for a name, within the buffer.
    unsafe {
        let mut record = std::mem::zeroed();
        libc::getpwuid_r(
            id,
            &mut record,
            buffer.as_mut_ptr(),
            buffer.len(),
            &mut found,
        );
        found.as_ref().map_or_else(
            || id.to_string(),
            |found| {
                std::ffi::CStr::from_ptr(found.pw_name)
                    .to_string_lossy()
                    .into()
            },
        )
    }
}

pub fn is_secure_exec() -> bool {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The size past which a write to a file would kill the process with SIGXFSZ.
pub fn file_size_limit() -> u64 {
    let mut limit = libc::rlimit {
        rlim_cur: u64::MAX,
        rlim_max: u64::MAX,
    };
    // SAFETY: `limit` is valid for writing.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

/// Microseconds on the clock that all processes share.
pub fn now_us() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC)
}

/// The same, up to a timer tick behind, at a fraction of the cost.
pub fn coarse_now_us() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC_COARSE)
}

fn read_clock(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

pub(crate) fn check(result: libc::c_int) -> io::Result<()> {
    if result == -1 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

/// Backs `range` with real pages, so that a full file system is an error now and not a SIGBUS later.
pub(crate) fn allocate(file: &File, range: Range<usize>) -> io::Result<()> {
    loop {
        // SAFETY: fallocate touches no memory of ours.
        let result =
            unsafe { libc::fallocate(file.as_raw_fd(), 0, range.start as _, range.len() as _) };
        match check(result) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => return Ok(()),
            result => return result,
        }
    }
}

/// `file` on a descriptor above 2, where a program with a closed stderr cannot write into it.
pub(crate) fn above_stdio(file: File) -> io::Result<File> {
    if file.as_raw_fd() > 2 {
        Ok(file)
    } else {
        file.try_clone()
    }
}

/// A descriptor that stays open inside a program, which may close it and use its number again.
pub(crate) struct KeptFile {
    file: ManuallyDrop<File>,
    inode: (u64, u64),
}

impl KeptFile {
    pub(crate) fn new(file: File) -> io::Result<Self> {
        let found = file.metadata()?;
        let (file, inode) = (ManuallyDrop::new(file), (found.dev(), found.ino()));
        Ok(Self { file, inode })
    }

    /// None if the descriptor is no longer ours.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&File) -> T) -> Option<T> {
        let found = self.file.metadata().ok()?;
        ((found.dev(), found.ino()) == self.inode).then(|| work(&self.file))
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        if self.with(|_| ()).is_some() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// A length of 0 reaches to the end of any file.
fn byte_lock(
    file: &File,
    command: libc::c_int,
    start: u64,
    length: u64,
) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: start as _,
        l_len: length as _,
        l_pid: 0,
    };
    // SAFETY: the lock commands take a pointer to a `flock`, which this is.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) })?;
    Ok(lock)
}

/// Locks one byte until the last descriptor and mapping of this opening of the file are gone.
pub(crate) fn try_lock_byte(file: &File, byte: u64) -> io::Result<()> {
    byte_lock(file, libc::F_OFD_SETLK, byte, 1).map(drop)
}

/// Whether another opening holds a lock in the range. In doubt, it does.
pub(crate) fn is_locked(file: &File, start: u64, length: u64) -> bool {
    byte_lock(file, libc::F_OFD_GETLK, start, length)
        .map_or(true, |lock| lock.l_type != libc::F_UNLCK as libc::c_short)
}

/// A type that can live in memory which other processes write.
///
/// # Safety
/// It consists of atomics alone, so any bytes are a valid value.
pub(crate) unsafe trait Shareable: Sync {}

/// A `T` in mapped memory.
pub(crate) struct Mapping<T: Shareable>(NonNull<T>);

// SAFETY: the mapping is owned, and gives only shared references to a type that is `Sync`.
unsafe impl<T: Shareable> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Mapping<T> {}

impl<T: Shareable> Mapping<T> {
    pub(crate) fn private() -> io::Result<Self> {
        Self::new(
            0,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
            -1,
        )
    }

    /// Before the first use, the caller has checked that `file` is as long as a `T`.
    pub(crate) fn shared(file: &File) -> io::Result<Self> {
        Self::new(0, libc::MAP_SHARED, file.as_raw_fd())
    }

    fn new(hint: u64, flags: libc::c_int, descriptor: libc::c_int) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at the hint only if that is free, disturbs nothing.
        let address =
            unsafe { libc::mmap(hint as _, size_of::<T>(), access, flags, descriptor, 0) };
        let address = NonNull::new(address).filter(|_| address != libc::MAP_FAILED);
        address
            .map(|address| Self(address.cast()))
            .ok_or_else(io::Error::last_os_error)
    }
}

impl<T: Shareable> Deref for Mapping<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping lives as long as `self`, and any bytes are valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Shareable> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: no reference from `deref` outlives `self`.
        unsafe { libc::munmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}

// SAFETY: it is an atomic.
unsafe impl Shareable for AtomicU64 {}

/// A lock on one byte of a file, held through a mapping. So it survives a closed descriptor, ends
/// at `exec` or death, and is not inherited by a forked child.
pub(crate) struct HeldByte {
    _mapping: Mapping<AtomicU64>,
}

impl HeldByte {
    pub(crate) fn lock(file: File, byte: u64) -> io::Result<Self> {
        // At death Linux lets go of mapped files from the highest address down. Below the driver's
        // mappings, the lock outlasts them, and our bytes are not handed on while the card has them.
        static NEXT_HINT: AtomicU64 = AtomicU64::new(0x6800_0000_0000);
        let hint = NEXT_HINT.fetch_add(4096, Relaxed);
        let mapping = Mapping::<AtomicU64>::new(hint, libc::MAP_SHARED, file.as_raw_fd())?;
        // SAFETY: the range is the mapping's own.
        check(unsafe { libc::madvise(mapping.0.as_ptr().cast(), 1, libc::MADV_DONTFORK) })?;
        try_lock_byte(&file, byte)?;
        Ok(Self { _mapping: mapping })
    }
}
