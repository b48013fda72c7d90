//! Gives the command our descriptors as we found them, and keeps no pipe open behind its back.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Before `main`, Rust's runtime opens /dev/null as any standard stream that is closed.
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_CLOSED: extern "C" fn() = {
    extern "C" fn note() {
        for (descriptor, was_closed) in (0..).zip(&WAS_CLOSED) {
            was_closed.store(!is_inherited(descriptor), Relaxed);
        }
    }
    note
};

/// Those that we open ourselves are all close-on-exec.
fn is_inherited(descriptor: RawFd) -> bool {
    // SAFETY: this fcntl takes no pointers.
    unsafe { libc::fcntl(descriptor, libc::F_GETFD) == 0 }
}

pub(super) fn keep_closed_streams_closed(command: &mut Command) {
    // SAFETY: close is async-signal-safe, and the child has no other use for these.
    unsafe {
        command.pre_exec(|| {
            for (descriptor, was_closed) in (0..).zip(&WAS_CLOSED) {
                if was_closed.load(Relaxed) {
                    libc::close(descriptor);
                }
            }
            Ok(())
        })
    };
}

/// Lets go of the inherited pipes and sockets but `kept`, so that the other end sees the command
/// close them. Files stay open, since closing one would drop a POSIX lock that came with it.
pub fn release_all_but(kept: RawFd) {
    let Ok(null) = File::options().read(true).write(true).open("/dev/null") else {
        return;
    };
    let entries = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let channels = entries.filter(|entry| {
        let kind = fs::metadata(entry.path()).map(|found| found.file_type());
        kind.is_ok_and(|kind| kind.is_fifo() || kind.is_socket())
    });
    for descriptor in channels.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if descriptor != kept && is_inherited(descriptor) {
            // SAFETY: nothing in this process owns the descriptor, and it stays open.
            unsafe { libc::dup2(null.as_raw_fd(), descriptor) };
        }
    }
}
