//! What the process started with, which the program may have changed by the time that it uses CUDA.

use std::ffi::OsString;
use std::os::fd::RawFd;

use once_cell::race::OnceBox;

struct Startup {
    variables: Vec<(OsString, OsString)>,
    stderr: Option<(u64, u64)>,
}

static STARTUP: OnceBox<Startup> = OnceBox::new();

pub fn note() {
    let is_ours = |(name, _): &(OsString, OsString)| {
        name.as_encoded_bytes().starts_with(b"VRAMCAP_")
            || name == "HOME"
            || name == "XDG_CONFIG_HOME"
    };
    let _ = STARTUP.set(Box::new(Startup {
        variables: std::env::vars_os().filter(is_ours).collect(),
        stderr: status(libc::STDERR_FILENO).as_ref().map(inode),
    }));
}

/// Those that settings come from.
pub fn variables() -> &'static [(OsString, OsString)] {
    STARTUP.get().map_or(&[], |startup| &startup.variables)
}

pub fn status(descriptor: RawFd) -> Option<libc::stat> {
    // SAFETY: zeroes are a valid `stat`, and it is valid for writing.
    unsafe {
        let mut file = std::mem::zeroed();
        (libc::fstat(descriptor, &mut file) == 0).then_some(file)
    }
}

fn inode(file: &libc::stat) -> (u64, u64) {
    (file.st_dev, file.st_ino)
}

/// Whether descriptor 2 is still meant for messages. A program that closes it gets that number for
/// its next file or socket. One that redirects it does so to a terminal, a pipe, or its stdout.
pub fn has_stderr() -> bool {
    let Some(now) = status(libc::STDERR_FILENO) else {
        return false;
    };
    let is_redirected = || {
        let is_stream = [libc::S_IFIFO, libc::S_IFCHR].contains(&(now.st_mode & libc::S_IFMT));
        let is_stdout = status(libc::STDOUT_FILENO).as_ref().map(inode) == Some(inode(&now));
        // SAFETY: this fcntl takes no pointer.
        let is_inheritable = unsafe { libc::fcntl(libc::STDERR_FILENO, libc::F_GETFD) } == 0;
        is_inheritable && (is_stream || is_stdout)
    };
    STARTUP
        .get()
        .is_none_or(|startup| startup.stderr == Some(inode(&now)) || is_redirected())
}
