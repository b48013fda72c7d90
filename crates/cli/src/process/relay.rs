//! Passes signals and stops between the command and whoever started us, so that neither notices.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;

use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, c_int, pid_t};

use super::signals::{self, Signal};
use super::tree::{is_stopped, own_pid, parent, process_group, send};
use super::witness::Witness;

const STOPS: [c_int; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];

/// A signal that is the job's to get.
pub struct Relayed {
    signal: Signal,
    was_to_the_group: bool,
}

impl Relayed {
    pub fn number(&self) -> c_int {
        self.signal.number()
    }

    pub fn sender(&self) -> pid_t {
        self.signal.sender()
    }

    pub fn asks_to_end(&self) -> bool {
        signals::asks_to_end(self.number())
    }

    /// Whether it has still to be sent to that process.
    pub(super) fn has_missed(&self, pid: pid_t) -> bool {
        !self.was_to_the_group || process_group(pid) != process_group(own_pid())
    }

    pub(super) fn pass_to_command(&self, command: pid_t) {
        if self.was_to_the_group {
            if has_left_the_job(command) {
                send(-command, self.signal.number());
            }
        } else if self.signal.sender() != command {
            self.signal.send_to(command);
        } else if let Some(parent) = parent() {
            // The command meant its parent, as a server does to say that it is ready.
            self.signal.send_to(parent);
        }
    }

    /// `orphans` are our own children.
    pub(super) fn pass_to_orphans(&self, orphans: Vec<pid_t>) {
        orphans
            .into_iter()
            .filter(|pid| self.has_missed(*pid))
            .for_each(|pid| self.signal.send_to(pid));
        // There is no longer a command to stop with.
        if STOPS.contains(&self.signal.number()) {
            signals::stop_by(self.signal.number());
        }
    }
}

/// With no witnesses, as where /proc is missing, a signal to the process group may arrive twice.
#[derive(Default)]
pub(super) struct Relay {
    inside: Option<Witness>,
    outside: Option<Witness>,
}

impl Relay {
    pub(super) fn start(command: &Command) -> Self {
        // `pkill` signals in the order of PIDs. With the outside witness started first, its signal is
        // there by the time that the inside one has its own, and is not taken for one to the group.
        let [outside, inside] = [false, true].map(|it| Witness::start(command, it).ok());
        Self { inside, outside }
    }

    pub(super) fn witnesses(&self) -> impl Iterator<Item = pid_t> {
        self.inside.iter().chain(&self.outside).map(Witness::pid)
    }

    /// None for a signal that concerns only us.
    pub(super) fn examine(&self, signal: Signal) -> Option<Relayed> {
        if signal.number() == SIGCHLD || self.witnesses().any(|it| it == signal.sender()) {
            return None;
        }
        let was_to_the_group = self.was_sent_to_the_group(&signal);
        (!is_undone(signal.number())).then_some(Relayed {
            signal,
            was_to_the_group,
        })
    }

    fn was_sent_to_the_group(&self, signal: &Signal) -> bool {
        let Some((inside, outside)) = self.inside.as_ref().zip(self.outside.as_ref()) else {
            return signal.is_from_the_keyboard();
        };
        let saw = inside.saw(signal);
        // A repeat that came meanwhile may have merged with the first signal in the witness. Asked
        // about later, the witness would deny it, and the command would get it once too often.
        if saw && signal.number() < libc::SIGRTMIN() {
            while let Some(repeat) = Signal::take(signal.number(), Duration::ZERO) {
                inside.saw(&repeat);
            }
        }
        (saw && !outside.saw(signal)) || signal.is_from_the_keyboard()
    }

    /// The shell waits for us, so it takes the terminal back only if we stop too.
    pub(super) fn command_stopped(&self, command: pid_t, signal: c_int) {
        if [SIGTTIN, SIGTTOU].contains(&signal) && hand_over_the_terminal(command) {
            return;
        }
        // Stopping would cancel a SIGCONT that is still to be passed on.
        if let Some(resume) = Signal::take(SIGCONT, Duration::ZERO) {
            self.examine(resume)
                .inspect(|it| it.pass_to_command(command));
            if !is_stopped(command) {
                return;
            }
        }
        match &self.inside {
            Some(witness) => witness.watching(command, || signals::stop_by(signal)),
            None => signals::stop_by(signal),
        }
    }
}

/// Whether the command has made a process group of its own, as `timeout` does, where without us it
/// would have stayed the leader of the job's.
fn has_left_the_job(command: pid_t) -> bool {
    process_group(own_pid()) == own_pid() && process_group(command) == command
}

fn hand_over_the_terminal(command: pid_t) -> bool {
    let handed = has_left_the_job(command)
        && File::open("/dev/tty").is_ok_and(|terminal| {
            let terminal = terminal.as_raw_fd();
            // SAFETY: neither call takes a pointer.
            unsafe {
                libc::tcgetpgrp(terminal) == own_pid() && libc::tcsetpgrp(terminal, command) == 0
            }
        });
    if handed {
        send(-command, SIGCONT);
    }
    handed
}

/// A stop and a SIGCONT cancel each other while pending, so the witness may have lost the earlier.
fn is_undone(signal: c_int) -> bool {
    match signal {
        SIGCONT => STOPS.into_iter().any(signals::is_pending),
        _ => STOPS.contains(&signal) && signals::is_pending(SIGCONT),
    }
}
