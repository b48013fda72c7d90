//! The command's exit statuses.

use std::ffi::OsStr;
use std::io;
use std::process::ExitCode;

use vramcap_report::Exit;

use crate::stderr::say;

/// A command succeeded, and used more GPU memory than a gate allows.
pub const PEAK_TOO_HIGH: i32 = 3;
/// `EX_TEMPFAIL`: the job may have room later.
pub const NO_ROOM: u8 = 75;
/// Our own failures, kept apart from a wrapped command's as `env` and `timeout` do.
pub const OWN_FAILURE: u8 = 125;

/// Says why, and gives the status that a shell would.
pub fn could_not_start(program: &OsStr, error: &io::Error) -> u8 {
    say(format_args!("cannot run {program:?}: {error}"));
    if error.kind() == io::ErrorKind::NotFound {
        127
    } else {
        126
    }
}

/// Ends as the command did. A signal is raised on ourselves, which returns only in PID 1.
pub fn end_as(exit: Exit) -> ExitCode {
    match exit {
        Exit::Code(code) => ExitCode::from(code as u8),
        Exit::Signal(signal) => {
            // SAFETY: none of these calls takes a pointer.
            unsafe {
                // Our core would replace the command's.
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            ExitCode::from(128 + signal as u8)
        }
    }
}
