//! Stands between a command and whoever started us, so that neither notices: the terminal,
//! signals and the exit status all pass through.

use std::ffi::OsStr;
use std::io;
use std::mem::zeroed;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{c_int, pid_t, sigset_t};
use vramcap_core::report::Exit;

/// Left to their defaults, so that the shell sees the job stop and go on.
const JOB_CONTROL: [c_int; 4] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT];

/// Rust's runtime ignores SIGPIPE before `main`, and gives children the default whatever we had.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        SIGPIPE_WAS_IGNORED.store(is_ignored(libc::SIGPIPE), Relaxed);
    }
    note
};

pub(super) fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeroes are a valid sigaction, and a null action only reads the present one.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Runs `command` to its end, and with `wait_for_all` to the end of its descendants too.
pub fn supervise(mut command: Command, wait_for_all: bool) -> io::Result<Exit> {
    let signals = HeldSignals::hold();
    if wait_for_all {
        adopt_orphans();
    }
    let child = signals.spawn(&mut command)?;
    let mut exit = None;
    loop {
        let children_left = reap(|pid, status| {
            if pid == child {
                exit = exit_of(status);
            }
        });
        if let Some(exit) = exit.filter(|_| !(wait_for_all && children_left)) {
            return Ok(exit);
        }
        if let Some(signal) = signals.next_to_pass_on() {
            for pid in if exit.is_none() {
                vec![child]
            } else {
                children()
            } {
                // SAFETY: kill takes no pointers, and an unreaped child's pid is still its own.
                unsafe { libc::kill(pid, signal) };
            }
        }
    }
}

pub(super) fn adopt_orphans() {
    // SAFETY: this prctl takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
}

pub(super) fn exit_of(status: ExitStatus) -> Option<Exit> {
    let signal = status.signal().map(Exit::Signal);
    status.code().map(Exit::Code).or(signal)
}

/// Collects the children that have ended, and says whether any are left.
pub(super) fn reap(mut ended: impl FnMut(pid_t, ExitStatus)) -> bool {
    loop {
        let mut status = 0;
        // SAFETY: `status` is valid for writing.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            pid @ 1.. => ended(pid, ExitStatus::from_raw(status)),
            none => return none == 0,
        }
    }
}

/// Our children, with the orphans that have become so.
pub(super) fn children() -> Vec<pid_t> {
    let own = std::process::id().to_string();
    // The /proc of another PID namespace would name the wrong processes.
    if std::fs::read_link("/proc/self").ok() != Some(own.as_str().into()) {
        return Vec::new();
    }
    let is_ours = |pid: &pid_t| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.lines().any(|line| {
            line.strip_prefix("PPid:")
                .is_some_and(|parent| parent.trim() == own)
        })
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(is_ours)
        .collect()
}

/// How signals were set up when we started.
#[derive(Clone, Copy)]
struct Inherited {
    mask: sigset_t,
    on_child: libc::sighandler_t,
}

impl Inherited {
    fn restore(&self) {
        // SAFETY: both values came from the kernel, and the mask is valid for reading.
        unsafe {
            libc::signal(libc::SIGCHLD, self.on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &self.mask, null_mut());
        }
    }
}

/// Signals wait for us to take them, for as long as this lives.
pub(super) struct HeldSignals {
    held: sigset_t,
    inherited: Inherited,
}

impl HeldSignals {
    pub(super) fn hold() -> Self {
        // SAFETY: zeroes are a valid sigset_t, and every pointer is to a local.
        unsafe {
            let (mut held, mut mask) = (zeroed(), zeroed());
            libc::sigfillset(&mut held);
            for signal in JOB_CONTROL {
                libc::sigdelset(&mut held, signal);
            }
            libc::sigprocmask(libc::SIG_BLOCK, &held, &mut mask);
            // An ignored SIGCHLD would throw the exit status away.
            let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Self {
                held,
                inherited: Inherited { mask, on_child },
            }
        }
    }

    /// Starts `command` with signals as we found them.
    pub(super) fn spawn(&self, command: &mut Command) -> io::Result<pid_t> {
        let inherited = self.inherited;
        // SAFETY: the closure makes only async-signal-safe system calls.
        unsafe {
            command.pre_exec(move || {
                inherited.restore();
                if SIGPIPE_WAS_IGNORED.load(Relaxed) {
                    libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                }
                // The one signal that cannot be passed on.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        Ok(command.spawn()?.id() as pid_t)
    }

    pub(super) fn next_within(&self, time: Duration) -> Option<c_int> {
        let time = libc::timespec {
            tv_sec: time.as_secs() as i64,
            tv_nsec: time.subsec_nanos().into(),
        };
        // SAFETY: the set and the timeout are valid for reading, and the details may be null.
        Some(unsafe { libc::sigtimedwait(&self.held, null_mut(), &time) }).filter(|got| *got > 0)
    }

    /// Waits for a signal. What the terminal sends has reached the command already, except a
    /// hangup, which goes to the session's leader alone.
    fn next_to_pass_on(&self) -> Option<c_int> {
        // SAFETY: zeroes are a valid siginfo_t, and both pointers are valid for the call.
        let (signal, info) = unsafe {
            let mut info = zeroed();
            (libc::sigwaitinfo(&self.held, &mut info), info)
        };
        let from_terminal = info.si_code == libc::SI_KERNEL
            && [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH].contains(&signal);
        (signal > 0 && signal != libc::SIGCHLD && !from_terminal).then_some(signal)
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        // One that arrived as the command ended was meant for it, and must not cost the report.
        while self.next_within(Duration::ZERO).is_some() {}
        self.inherited.restore();
    }
}

/// Says why, and gives the status that a shell would.
pub fn could_not_start(program: &OsStr, error: &io::Error) -> ExitCode {
    crate::say(format_args!("cannot run {program:?}: {error}"));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
        127
    } else {
        126
    })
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
