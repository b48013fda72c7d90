//! Our children, and what the kernel says of a process.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use libc::{c_int, pid_t};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use vramcap_report::Exit;

/// A negative `pid` is a process group. An unreaped child's pid is still its own.
pub(super) fn send(pid: pid_t, signal: c_int) {
    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(pid, signal) };
}

pub(super) fn own_pid() -> pid_t {
    std::process::id() as pid_t
}

/// None if it is outside our PID namespace.
pub(super) fn parent() -> Option<pid_t> {
    Some(std::os::unix::process::parent_id() as pid_t).filter(|pid| *pid > 0)
}

pub(super) fn process_group(pid: pid_t) -> pid_t {
    // SAFETY: getpgid takes no pointers.
    unsafe { libc::getpgid(pid) }
}

/// By a signal or by a debugger.
pub(super) fn is_stopped(pid: pid_t) -> bool {
    status_field(pid, "State:").is_some_and(|state| state.starts_with(['T', 't']))
}

/// Whether it has been sent SIGKILL. One that holds a GPU can take a while to die of it.
pub(super) fn is_killed(pid: pid_t) -> bool {
    let pending = status_field(pid, "ShdPnd:").and_then(|it| u64::from_str_radix(&it, 16).ok());
    pending.is_some_and(|it| it & 1 << (libc::SIGKILL - 1) != 0)
}

fn status_field(pid: pid_t, name: &str) -> Option<String> {
    // The process's name comes first, and may be any bytes.
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim().into())
}

pub fn name(pid: u32) -> Option<String> {
    status_field(pid as pid_t, "Name:")
}

/// The PID that it knows itself by.
pub fn innermost_pid(pid: u32) -> Option<u32> {
    let each = status_field(pid as pid_t, "NSpid:")?;
    each.split_whitespace().next_back()?.parse().ok()
}

fn parent_of(pid: pid_t) -> Option<pid_t> {
    status_field(pid, "PPid:")?.parse().ok()
}

pub fn is_descendant(pid: u32) -> bool {
    std::iter::successors(parent_of(pid as pid_t), |it| parent_of(*it)).any(|it| it == own_pid())
}

/// Empty for a process that we may not look into.
pub fn maps(pid: u32) -> String {
    let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).into()
}

pub fn has_mapped(pid: u32, file: &str) -> bool {
    maps(pid).contains(file)
}

pub(super) fn adopt_orphans() {
    // SAFETY: this prctl takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
}

pub(super) fn exit_of(status: ExitStatus) -> Option<Exit> {
    let signal = status.signal().map(Exit::Signal);
    status.code().map(Exit::Code).or(signal)
}

/// Reports the children that have ended or stopped, and says whether any are left.
pub(super) fn reap(mut changed: impl FnMut(pid_t, ExitStatus)) -> bool {
    loop {
        let mut status = 0;
        // SAFETY: `status` is valid for writing.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::WUNTRACED) } {
            pid @ 1.. => changed(pid, ExitStatus::from_raw(status)),
            none => return none == 0,
        }
    }
}

/// Whether /proc shows our PID namespace. That of another would name the wrong processes.
pub fn can_list() -> bool {
    std::fs::read_link("/proc/self").ok() == Some(std::process::id().to_string().into())
}

pub fn every_pid() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").ok().filter(|_| can_list());
    let entries = entries.into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Each process, and its parent.
fn all() -> Vec<(pid_t, pid_t)> {
    let pids = every_pid().map(|pid| pid as pid_t);
    pids.filter_map(|pid| Some((pid, parent_of(pid)?)))
        .collect()
}

/// Our children, with the orphans that have become so.
pub(super) fn children() -> Vec<pid_t> {
    let ours = all().into_iter().filter(|(_, parent)| *parent == own_pid());
    ours.map(|(pid, _)| pid).collect()
}

/// Parents come before their children. `strangers` and theirs are left out.
pub(super) fn descendants(strangers: &[pid_t]) -> Vec<pid_t> {
    let (mut rest, mut found, mut next) = (all(), vec![own_pid()], 0);
    while let Some(&parent) = found.get(next) {
        let children = rest.extract_if(.., |(pid, its)| *its == parent && !strangers.contains(pid));
        found.extend(children.map(|(pid, _)| pid));
        next += 1;
    }
    found.split_off(1)
}

/// Signals a process if it is still our descendant. A grandchild's PID can be given to a stranger at
/// any moment, so it is pinned before that is checked.
pub(super) fn send_to_descendant(pid: pid_t, number: c_int) {
    if parent_of(pid) == Some(own_pid()) {
        return send(pid, number);
    }
    let pinned = Pid::from_raw(pid).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
    if let Some((pinned, signal)) = pinned.zip(Signal::from_named_raw(number))
        && is_descendant(pid as u32)
    {
        let _ = pidfd_send_signal(pinned, signal);
    }
}

/// Whether it has ended, though its parent may not have heard.
pub fn has_ended(pid: u32) -> bool {
    status_field(pid as pid_t, "State:").is_none_or(|state| state.starts_with('Z'))
}
