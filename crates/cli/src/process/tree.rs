//! Our children and their descendants, and what the kernel says of a process.
//!
//! A child belongs to the thread that started it, and an orphan to the main thread. So the job is
//! the main thread's children, and a helper that another thread starts and reaps is no part of it.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use libc::{__WNOTHREAD, WNOHANG, c_int, pid_t};
use procfs::FromRead;
use procfs::process::{MMapPath, MemoryMaps, Process, Stat, Status};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use vramcap_report::Exit;

/// A negative `pid` is a process group. An unreaped child's pid is still its own.
pub(super) fn send(pid: pid_t, signal: c_int) {
    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(pid, signal) };
}

pub fn own_pid() -> pid_t {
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

/// `procfs` refuses a file that is not UTF-8, and a process's name and paths may be any bytes.
fn read<T: FromRead>(pid: pid_t, file: &str) -> Option<T> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

pub fn stat(pid: pid_t) -> Option<Stat> {
    read(pid, "stat")
}

/// By a signal or by a debugger.
pub(super) fn is_stopped(pid: pid_t) -> bool {
    stat(pid).is_some_and(|it| matches!(it.state, 'T' | 't'))
}

/// Whether it has been sent SIGKILL. One that holds a GPU can take a while to die of it.
pub(super) fn is_killed(pid: pid_t) -> bool {
    read(pid, "status").is_some_and(|it: Status| it.shdpnd & 1 << (libc::SIGKILL - 1) != 0)
}

pub fn name(pid: pid_t) -> Option<String> {
    Some(stat(pid)?.comm)
}

/// The PID that it knows itself by, and has in a ledger. Where `/proc` does not say, as under gVisor,
/// that is taken to be the one that we know it by.
pub fn innermost_pid(pid: pid_t) -> Option<u32> {
    let by_status = read::<Status>(pid, "status").and_then(|it| it.nspid?.pop());
    Some(by_status.or_else(|| Some(stat(pid)?.pid))? as u32)
}

/// Empty for a process that we may not look into.
pub fn mapped_files(pid: pid_t) -> Vec<PathBuf> {
    let maps = read::<MemoryMaps>(pid, "maps").into_iter().flatten();
    maps.filter_map(|it| match it.pathname {
        MMapPath::Path(path) => Some(path),
        _ => None,
    })
    .collect()
}

/// Its parent comes first.
pub fn ancestors(pid: pid_t) -> impl Iterator<Item = pid_t> {
    let parent_of = |pid: &pid_t| Some(stat(*pid)?.ppid);
    std::iter::successors(parent_of(&pid), parent_of)
}

pub fn is_descendant(pid: pid_t) -> bool {
    ancestors(pid).any(|it| it == own_pid())
}

pub(super) fn adopt_orphans() {
    // SAFETY: this prctl takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
}

pub(super) fn exit_of(status: ExitStatus) -> Option<Exit> {
    let signal = status.signal().map(Exit::Signal);
    status.code().map(Exit::Code).or(signal)
}

/// Reports this thread's children that have ended or stopped, and says whether any are left.
pub(super) fn reap(mut changed: impl FnMut(pid_t, ExitStatus)) -> bool {
    loop {
        let mut status = 0;
        // SAFETY: `status` is valid for writing.
        match unsafe { libc::waitpid(-1, &mut status, WNOHANG | libc::WUNTRACED | __WNOTHREAD) } {
            pid @ 1.. => changed(pid, ExitStatus::from_raw(status)),
            none => return none == 0,
        }
    }
}

fn is_child_of_this_thread(pid: pid_t) -> bool {
    let only_ask = libc::WEXITED | WNOHANG | libc::WNOWAIT | __WNOTHREAD;
    // SAFETY: zeroes are a valid siginfo_t, and the pointer is to a temporary.
    unsafe { libc::waitid(libc::P_PID, pid as u32, &mut std::mem::zeroed(), only_ask) == 0 }
}

/// Whether /proc shows our PID namespace. That of another would name the wrong processes.
pub fn can_list() -> bool {
    Process::myself().is_ok_and(|it| it.pid == own_pid())
}

pub fn every_pid() -> impl Iterator<Item = pid_t> {
    let all = procfs::process::all_processes().ok().filter(|_| can_list());
    all.into_iter().flatten().flatten().map(|it| it.pid)
}

/// This thread's children, with the orphans that have become so.
pub(super) fn children() -> Vec<pid_t> {
    every_pid()
        .filter(|it| is_child_of_this_thread(*it))
        .collect()
}

/// This thread's children but `outsiders`, and all theirs. Parents come before their children.
pub(super) fn descendants(outsiders: &[pid_t]) -> Vec<pid_t> {
    let with_parent = |pid| Some((pid, stat(pid)?.ppid));
    let mut rest: Vec<_> = every_pid().filter_map(with_parent).collect();
    rest.retain(|(pid, parent)| {
        *parent != own_pid() || (is_child_of_this_thread(*pid) && !outsiders.contains(pid))
    });
    walk_down(vec![own_pid()], |parent| {
        let children = rest.extract_if(.., |(_, its)| *its == parent);
        children.map(|(pid, _)| pid).collect()
    })
    .split_off(1)
}

/// The main thread's descendants, for any thread to ask often: this reads only their part of /proc.
/// It can miss a process while another ends, and gives none where the kernel has no such lists.
pub fn glance_at_descendants() -> Option<Vec<pid_t>> {
    let own = Process::myself().ok().filter(|it| it.pid == own_pid())?;
    let children = own.task_main_thread().ok()?.children().ok()?;
    let as_pid = |pid| pid as pid_t;
    let first = children.into_iter().map(as_pid).collect();
    Some(walk_down(first, |parent| {
        let threads = Process::new(parent).and_then(|it| it.tasks());
        let lists = threads.into_iter().flatten().flatten();
        let children = lists.flat_map(|it| it.children().unwrap_or_default());
        children.map(as_pid).collect()
    }))
}

fn walk_down(mut found: Vec<pid_t>, mut children: impl FnMut(pid_t) -> Vec<pid_t>) -> Vec<pid_t> {
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(children(parent));
        next += 1;
    }
    found
}

/// Signals a process if it is still our descendant. A grandchild's PID can be given to a stranger at
/// any moment, so it is pinned before that is checked. A kernel before 5.3 cannot pin one, and
/// leaves the moment between the check and the signal open.
pub(super) fn send_to_descendant(pid: pid_t, number: c_int) {
    if is_child_of_this_thread(pid) {
        return send(pid, number);
    }
    let pinned = Pid::from_raw(pid).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
    if is_descendant(pid) {
        let both = pinned.zip(Signal::from_named_raw(number));
        match both.map(|(pinned, signal)| pidfd_send_signal(pinned, signal)) {
            Some(Ok(()) | Err(Errno::SRCH)) => {}
            _ => send(pid, number),
        }
    }
}
