//! Who is alive, by kernel locks rather than pids.
//!
//! A process locks the byte of the state file whose offset is its ticket. The lock belongs to an
//! open file description that only a `MADV_DONTFORK` mapping keeps, so closing descriptors does not
//! drop it, children do not inherit it, and it ends with `exec` or death.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

static FORKS_BEGUN: AtomicU64 = AtomicU64::new(0);
static FORKS_ENDED: AtomicU64 = AtomicU64::new(0);

extern "C" fn fork_begins() {
    FORKS_BEGUN.fetch_add(1, SeqCst);
}

extern "C" fn fork_ends() {
    FORKS_ENDED.fetch_add(1, SeqCst);
}

/// The state file, by name: a descriptor that we kept could be closed by the program.
pub(crate) struct LockFile {
    pub path: PathBuf,
    pub inode: u64,
}

impl LockFile {
    pub fn open(&self) -> io::Result<File> {
        let file = File::options().read(true).write(true).open(&self.path)?;
        if file.metadata()?.ino() != self.inode {
            return Err(io::Error::other("its state file was replaced"));
        }
        Ok(file)
    }

    /// Draws a ticket and locks it for the life of this process.
    pub fn hold(&self, tickets: &AtomicU64) -> io::Result<u64> {
        // SAFETY: the handlers only count, and this library is never unloaded.
        unsafe { libc::pthread_atfork(Some(fork_begins), Some(fork_ends), None) };
        loop {
            let forks = FORKS_ENDED.load(SeqCst);
            let ticket = tickets.fetch_add(1, SeqCst) + 1;
            let file = self.open()?;
            lock_call(&file, libc::F_OFD_SETLK, ticket)?;
            let (null, fd) = (std::ptr::null_mut(), file.as_raw_fd());
            // SAFETY: a new mapping, at an address of the kernel's choice.
            let keeper = unsafe { libc::mmap(null, 1, libc::PROT_NONE, libc::MAP_SHARED, fd, 0) };
            // SAFETY: the advice concerns only the mapping just made.
            let hide = || unsafe { libc::madvise(keeper, 1, libc::MADV_DONTFORK) };
            if keeper == libc::MAP_FAILED || hide() != 0 {
                return Err(io::Error::last_os_error());
            }
            drop(file);
            if FORKS_BEGUN.load(SeqCst) <= forks {
                return Ok(ticket);
            }
            // A child forked meanwhile shares this lock, and would keep our memory after our death.
            // SAFETY: nothing refers to the mapping.
            unsafe { libc::munmap(keeper, 1) };
        }
    }
}

/// Whether the owner of `ticket` is known to be gone.
pub(crate) fn is_dead(file: &File, ticket: u64) -> bool {
    lock_call(file, libc::F_OFD_GETLK, ticket).is_ok_and(|kind| kind == libc::F_UNLCK)
}

fn lock_call(file: &File, command: i32, ticket: u64) -> io::Result<i32> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: ticket as i64,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both lock commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
