//! The parent of a command and of its orphans, for `run`, `fit` and `doctor` alike.
//!
//! It has no loop, and decides nothing: its owner takes a signal, says where that goes, and asks
//! what has ended. It must stay on the main thread, to which the kernel gives the orphans.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGTERM, c_int, pid_t};
use vramcap_report::Exit;

use super::relay::{Relay, Relayed};
use super::signals::HeldSignals;
use super::{descriptors, tree};

const JOB_CONTROL: [c_int; 4] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, SIGCONT];
/// A process that is stuck in the driver cannot be killed, and is given up on after this.
pub const LONGEST_KILL: Duration = Duration::from_secs(5);

/// What we are to whoever started us.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// We stand for the command: signals to us are meant for it, and we stop when it does.
    StandIn,
    /// The command is our experiment. Ctrl-Z stops us as it would any program.
    Experimenter,
}

pub struct Supervisor {
    role: Role,
    signals: HeldSignals,
    relay: Relay,
    /// Children that we had before the command, as when a shell has `exec`ed us.
    strangers: Vec<pid_t>,
    command: pid_t,
    exit: Option<Exit>,
    crash: Option<Exit>,
    /// Descendants that the command killed on its way out. They have not outlived it.
    killed: Vec<pid_t>,
    /// False while we are ending descendants ourselves.
    pub counts_crashes: bool,
}

/// From a start until the supervisor is dropped, signals wait for `next_signal`.
impl Supervisor {
    /// The error is `Interrupted` if, at the last moment, a signal that asks to end is pending in
    /// `signals`, or the command `may_start` no longer.
    pub fn stand_in_for(
        mut command: Command,
        signals: &HeldSignals,
        may_start: impl FnOnce() -> bool,
    ) -> io::Result<Self> {
        descriptors::keep_closed_streams_closed(&mut command);
        let (strangers, relay) = (tree::children(), Relay::start(&command));
        // The witnesses may have seen it, and would say that the command has had it.
        if signals.is_told_to_end() || !may_start() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        Self::start(
            command,
            Role::StandIn,
            signals.widened(),
            (strangers, relay),
        )
    }

    pub fn experiment_with(command: Command) -> io::Result<Self> {
        let signals = HeldSignals::hold_all_but(&JOB_CONTROL);
        Self::start(
            command,
            Role::Experimenter,
            signals,
            (tree::children(), Relay::default()),
        )
    }

    fn start(
        mut command: Command,
        role: Role,
        signals: HeldSignals,
        (strangers, relay): (Vec<pid_t>, Relay),
    ) -> io::Result<Self> {
        tree::adopt_orphans();
        Ok(Self {
            command: signals.spawn(&mut command)?,
            role,
            signals,
            relay,
            strangers,
            exit: None,
            crash: None,
            killed: Vec::new(),
            counts_crashes: true,
        })
    }

    pub fn command(&self) -> pid_t {
        self.command
    }

    /// How the command ended, once `reap` has found that.
    pub fn exit(&self) -> Option<Exit> {
        self.exit
    }

    /// How the first descendant that outlived the command failed, unless we ended it.
    pub fn crash(&self) -> Option<Exit> {
        self.crash
    }

    /// Waits for at most `time`. A change in a child ends the wait too, and gives nothing.
    pub fn next_signal(&self, time: Duration) -> Option<Relayed> {
        self.relay.examine(self.signals.next_within(time)?)
    }

    /// Gives a signal to the command, or after its end to its orphans, unless they have had it.
    pub fn pass_on(&self, signal: &Relayed) {
        match self.exit {
            None => signal.pass_to_command(self.command),
            Some(_) => signal.pass_to_orphans(self.orphans()),
        }
    }

    /// Gives a signal to every descendant that has not had it.
    pub fn pass_to_all(&self, signal: &Relayed) {
        for pid in self.descendants() {
            if signal.has_missed(pid) {
                tree::send_to_descendant(pid, signal.number());
            }
        }
    }

    /// Takes note of the children that have ended or stopped, and says whether any are left.
    pub fn reap(&mut self) -> bool {
        let (outsiders, mut crash, mut stopped_by) = (self.outsiders(), None, None);
        let was_running = self.exit.is_none();
        let is_any_left = tree::reap(|pid, status| match tree::exit_of(status) {
            exit if pid == self.command && self.exit.is_none() => {
                (self.exit, stopped_by) = (exit, status.stopped_signal());
            }
            Some(_) if outsiders.contains(&pid) => self.strangers.retain(|it| *it != pid),
            Some(Exit::Signal(SIGKILL)) if was_running || self.killed.contains(&pid) => {}
            exit => crash = crash.or(exit.filter(is_a_crash)),
        });
        if was_running && self.exit.is_some() {
            self.killed = self.descendants();
            self.killed.retain(|it| tree::is_killed(*it));
        }
        if self.exit.is_some() && self.counts_crashes {
            self.crash = self.crash.or(crash);
        }
        if let Some(signal) = stopped_by.filter(|_| self.role == Role::StandIn) {
            self.relay.command_stopped(self.command, signal);
        }
        is_any_left
    }

    /// The job's processes, the command among them. Parents come before their children.
    pub fn descendants(&self) -> Vec<pid_t> {
        let mut found = tree::descendants(&self.outsiders());
        // With no /proc, it is the only one that we know of.
        if self.exit.is_none() && found.is_empty() {
            found.push(self.command);
        }
        found
    }

    /// Whether anything is left of a job whose command has ended.
    pub fn has_orphans(&mut self) -> bool {
        !self.orphans().is_empty() || {
            // /proc may not show them all. The kernel knows, but would count the witnesses.
            self.relay = Relay::default();
            self.reap() && self.strangers.is_empty()
        }
    }

    /// Signals those of `pids` that are still descendants.
    pub fn send(&self, pids: &[pid_t], signal: c_int) {
        pids.iter()
            .for_each(|it| tree::send_to_descendant(*it, signal));
    }

    /// Children that are no part of the job.
    fn outsiders(&self) -> Vec<pid_t> {
        let witnesses = self.relay.witnesses();
        witnesses.chain(self.strangers.iter().copied()).collect()
    }

    fn orphans(&self) -> Vec<pid_t> {
        let (mut children, outsiders) = (tree::children(), self.outsiders());
        children.retain(|it| !outsiders.contains(it));
        children
    }
}

/// As for systemd, an end that was asked for is no crash. A shell reports one as 128 plus the signal.
pub fn is_a_crash(exit: &Exit) -> bool {
    let is_asked_for = |signal| [Exit::Signal(signal), Exit::Code(128 + signal)].contains(exit);
    *exit != Exit::Code(0)
        && ![SIGHUP, SIGINT, SIGTERM, SIGPIPE]
            .into_iter()
            .any(is_asked_for)
}
