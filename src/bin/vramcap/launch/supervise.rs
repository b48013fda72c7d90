//! Stands between a command and whoever started us, so that neither notices: the terminal,
//! signals, stops, descriptors and the exit status all pass through.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, c_int, pid_t};
use vramcap_core::report::Exit;

use super::processes::{
    adopt_orphans, children, exit_of, is_stopped, own_pid, parent, process_group, reap, send,
};
use super::signals::{self, HeldSignals, Signal};
use super::witness::Witness;
use super::{descriptors, preloadable};

const STOPS: [c_int; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];
const LONGEST_NAP: Duration = Duration::from_secs(3600);

/// Runs `command` to its end, and with `wait_for_all` to the end of its descendants too.
///
/// `started` runs once it has started. Threads that are made there get none of its signals.
pub fn supervise(
    mut command: Command,
    wait_for_all: bool,
    started: impl FnOnce(),
) -> io::Result<Exit> {
    // Without one, as where /proc is missing, a signal to the process group may arrive twice.
    let witness = Witness::start(&command).ok();
    preloadable::hide_from_musl(&mut command)?;
    descriptors::keep_closed_streams_closed(&mut command);
    if wait_for_all {
        adopt_orphans();
    }
    let signals = HeldSignals::hold_all_but(&[]);
    let mut supervisor = Supervisor {
        command: signals.spawn(&mut command)?,
        exit: None,
        witness,
    };
    started();
    // The verdict is still to be said.
    descriptors::release_all_but(libc::STDERR_FILENO);
    loop {
        supervisor.follow_children();
        if let Some(exit) = supervisor.exit
            && !(wait_for_all && supervisor.has_orphans())
        {
            return Ok(exit);
        }
        if let Some(signal) = signals.next_within(LONGEST_NAP) {
            supervisor.pass_on(&signal);
        }
    }
}

struct Supervisor {
    command: pid_t,
    exit: Option<Exit>,
    witness: Option<Witness>,
}

impl Supervisor {
    fn follow_children(&mut self) {
        let mut stopped_by = None;
        reap(|pid, status| {
            if pid == self.command {
                (self.exit, stopped_by) = (exit_of(status), status.stopped_signal());
            }
        });
        match stopped_by {
            Some(SIGTTIN | SIGTTOU) if self.hand_over_the_terminal() => {}
            Some(signal) => self.stop_with_the_command(signal),
            None => {}
        }
    }

    /// The shell waits for us, so it takes the terminal back only if we stop too.
    fn stop_with_the_command(&self, signal: c_int) {
        // Stopping would cancel a SIGCONT that is still to be passed on.
        if let Some(resume) = Signal::take(SIGCONT, Duration::ZERO) {
            self.pass_on(&resume);
            if !is_stopped(self.command) {
                return;
            }
        }
        match &self.witness {
            Some(witness) => witness.watching(self.command, || signals::stop_by(signal)),
            None => signals::stop_by(signal),
        }
    }

    fn is_witness(&self, pid: pid_t) -> bool {
        self.witness.as_ref().map(Witness::pid) == Some(pid)
    }

    fn orphans(&self) -> impl Iterator<Item = pid_t> {
        children().into_iter().filter(|pid| !self.is_witness(*pid))
    }

    fn has_orphans(&mut self) -> bool {
        self.orphans().next().is_some() || {
            // /proc may not show them all. The kernel knows, but would count the witness.
            self.witness = None;
            reap(|_, _| ())
        }
    }

    /// Whether the command has made a process group of its own, as `timeout` does, where without us
    /// it would have stayed the leader of the job's.
    fn command_has_left_the_job(&self) -> bool {
        process_group(own_pid()) == own_pid() && process_group(self.command) == self.command
    }

    fn hand_over_the_terminal(&self) -> bool {
        let handed = self.command_has_left_the_job()
            && File::open("/dev/tty").is_ok_and(|terminal| {
                let terminal = terminal.as_raw_fd();
                // SAFETY: neither call takes a pointer.
                unsafe {
                    libc::tcgetpgrp(terminal) == own_pid()
                        && libc::tcsetpgrp(terminal, self.command) == 0
                }
            });
        if handed {
            send(-self.command, SIGCONT);
        }
        handed
    }

    fn pass_on(&self, signal: &Signal) {
        let number = signal.number();
        if number == SIGCHLD || self.is_witness(signal.sender()) {
            return;
        }
        let to_the_group = self.was_sent_to_the_group(signal);
        if is_undone(number) {
            return;
        }
        if self.exit.is_some() {
            let has_it = |pid| to_the_group && process_group(pid) == process_group(own_pid());
            self.orphans()
                .filter(|pid| !has_it(*pid))
                .for_each(|pid| signal.send_to(pid));
            // There is no longer a command to stop with.
            if STOPS.contains(&number) {
                signals::stop_by(number);
            }
        } else if to_the_group {
            if self.command_has_left_the_job() {
                send(-self.command, number);
            }
        } else if signal.sender() != self.command {
            signal.send_to(self.command);
        } else if let Some(parent) = parent() {
            // The command meant its parent, as a server does to say that it is ready.
            signal.send_to(parent);
        }
    }

    fn was_sent_to_the_group(&self, signal: &Signal) -> bool {
        let Some(witness) = &self.witness else {
            return signal.is_from_the_keyboard();
        };
        let saw = witness.saw(signal);
        // A second one that came meanwhile may have merged with the first there, and not here.
        if saw && signal.number() < libc::SIGRTMIN() {
            while let Some(repeat) = Signal::take(signal.number(), Duration::ZERO) {
                witness.saw(&repeat);
            }
        }
        saw || signal.is_from_the_keyboard()
    }
}

/// A stop and a SIGCONT cancel each other while pending, so the witness may have lost the earlier.
fn is_undone(signal: c_int) -> bool {
    match signal {
        SIGCONT => STOPS.into_iter().any(signals::is_pending),
        _ => STOPS.contains(&signal) && signals::is_pending(SIGCONT),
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
