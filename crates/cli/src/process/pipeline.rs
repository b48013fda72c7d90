//! Which processes read what others print, as in a shell's pipeline.

use libc::{STDERR_FILENO, STDIN_FILENO, STDOUT_FILENO, c_int, pid_t};
use procfs::process::{FDTarget, Process};

/// The inode of the pipe that a process has as this descriptor.
fn pipe_of(pid: pid_t, descriptor: c_int) -> Option<u64> {
    match Process::new(pid).ok()?.fd_from_fd(descriptor).ok()?.target {
        FDTarget::Pipe(inode) => Some(inode),
        _ => None,
    }
}

/// Those of `all` that read the output of `writers`, or that of another such reader. No writer is among
/// them.
pub fn behind(writers: &[pid_t], all: &[pid_t]) -> Vec<pid_t> {
    let others = all.iter().filter(|it| !writers.contains(it));
    let mut inputs: Vec<_> = others.map(|it| (*it, pipe_of(*it, STDIN_FILENO))).collect();
    let (mut unfollowed, mut readers) = (writers.to_vec(), Vec::new());
    while let Some(writer) = unfollowed.pop() {
        let outputs = [STDOUT_FILENO, STDERR_FILENO].map(|it| pipe_of(writer, it));
        for (reader, _) in inputs.extract_if(.., |(_, it)| it.is_some() && outputs.contains(it)) {
            unfollowed.push(reader);
            readers.push(reader);
        }
    }
    readers
}
