//! Sees a command and its descendants to their end, and says how they ended.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};

use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGTERM, pid_t};
use vramcap_report::Exit;

use super::descriptors;
use super::relay::{Relay, Relayed};
use super::signals::{HeldSignals, asks_to_end};
use super::tree::{self, adopt_orphans, children, exit_of, reap, send_to_descendant};
use crate::preload::preloadable;

const SUCCESS: Exit = Exit::Code(0);
const TICK: Duration = Duration::from_millis(250);
/// A process that is stuck in the driver cannot be killed, and is given up on after this.
const LONGEST_KILL: Duration = Duration::from_secs(5);

/// Whether to wait for descendants once the command has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    No,
    /// For the sake of a report or a gate, which must not make the job harder to end.
    UntilSignalled,
    /// The descendants are the job, and get to shut down in their own time.
    Yes,
}

pub struct Manner {
    pub wait: Wait,
    /// Between SIGTERM and SIGKILL.
    pub grace: Duration,
    pub kills_orphans: bool,
    /// Whether the command may be started again, and so will need our descriptors again.
    pub may_restart: bool,
}

/// Whoever knows the job's GPU memory.
pub trait Overseer {
    /// Threads that are made here get none of the command's signals.
    fn started(&mut self, command: u32);
    /// Called several times a second. Says whether the job must end now.
    fn tick(&mut self) -> bool;
    /// Those of `pids` that hold GPU memory, each with a description.
    fn holders(&self, pids: &[u32]) -> Vec<(u32, String)>;
    /// The command has ended, and left these holders behind.
    fn orphaned(&self, holders: &[(u32, String)]);
}

pub struct Ending {
    pub exit: Exit,
    /// Whether it was the overseer that ended the job.
    pub has_stepped_aside: bool,
}

pub fn supervise(
    mut command: Command,
    manner: &Manner,
    overseer: &mut impl Overseer,
) -> io::Result<Ending> {
    let (strangers, relay) = (children(), Relay::start(&command));
    preloadable::hide_from_musl(&mut command)?;
    descriptors::keep_closed_streams_closed(&mut command);
    adopt_orphans();
    let signals = HeldSignals::hold_all_but(&[]);
    let command = signals.spawn(&mut command)?;
    overseer.started(command as u32);
    if !manner.may_restart {
        // The verdict is still to be said.
        descriptors::release_all_but(libc::STDERR_FILENO);
    }
    let (exit, crash, killed, asked_to_end) = <_>::default();
    let supervisor = Supervisor {
        manner,
        overseer,
        signals,
        relay,
        strangers,
        command,
        exit,
        crash,
        killed,
        asked_to_end,
    };
    Ok(supervisor.see_to_the_end())
}

struct Supervisor<'a, O> {
    manner: &'a Manner,
    overseer: &'a mut O,
    signals: HeldSignals,
    relay: Relay,
    /// Children that we had before the command.
    strangers: Vec<pid_t>,
    command: pid_t,
    exit: Option<Exit>,
    /// How the first descendant that outlived the command failed.
    crash: Option<Exit>,
    /// Descendants that the command killed on its way out. They have not outlived it.
    killed: Vec<pid_t>,
    asked_to_end: Option<Relayed>,
}

impl<O: Overseer> Supervisor<'_, O> {
    fn see_to_the_end(mut self) -> Ending {
        let ended = |exit| Ending {
            exit,
            has_stepped_aside: false,
        };
        let exit = loop {
            match self.exit {
                Some(exit) => break exit,
                None if self.overseer.tick() => return self.step_aside(),
                None => self.follow(TICK),
            }
        };
        // A SIGHUP or a SIGINT that the command took in its stride was no end.
        self.asked_to_end
            .take_if(|it| exit == SUCCESS && it.signal.number() != SIGTERM);
        let is_cut_short = self.asked_to_end.is_some() || matches!(exit, Exit::Signal(_));
        if self.manner.wait != Wait::No {
            self.pass_the_end_on();
        }
        self.deal_with_orphans();
        if self.manner.wait == Wait::No || is_cut_short {
            return ended(exit);
        }
        while self.has_descendants() {
            if self.overseer.tick() {
                return self.step_aside();
            }
            self.follow(TICK);
            if let Some(asked) = self
                .asked_to_end
                .as_ref()
                .filter(|_| self.manner.wait != Wait::Yes)
            {
                self.crash = Some(Exit::Signal(asked.signal.number()));
                self.pass_the_end_on();
                break;
            }
        }
        ended(self.crash.filter(|_| exit == SUCCESS).unwrap_or(exit))
    }

    /// Waits for at most `time`, and deals with the signal or the children that ended the wait.
    fn follow(&mut self, time: Duration) {
        if let Some(relayed) = self
            .signals
            .next_within(time)
            .and_then(|it| self.relay.examine(it))
        {
            let is_the_end =
                asks_to_end(relayed.signal.number()) && relayed.signal.sender() != self.command;
            match self.exit {
                None => relayed.pass_to_command(self.command),
                // All descendants are about to get it.
                Some(_) if is_the_end && self.manner.wait == Wait::UntilSignalled => {}
                Some(_) => {
                    let helpers = self.helpers();
                    relayed
                        .pass_to_orphans(children().into_iter().filter(|it| !helpers.contains(it)));
                }
            }
            if is_the_end {
                self.asked_to_end = Some(relayed);
            }
        }
        self.reap();
    }

    /// Says whether any children are left.
    fn reap(&mut self) -> bool {
        let (helpers, mut crash, mut stopped_by) = (self.helpers(), None, None);
        let was_running = self.exit.is_none();
        let is_any_left = reap(|pid, status| match exit_of(status) {
            exit if pid == self.command && self.exit.is_none() => {
                (self.exit, stopped_by) = (exit, status.stopped_signal());
            }
            Some(_) if helpers.contains(&pid) => self.strangers.retain(|it| *it != pid),
            Some(Exit::Signal(SIGKILL)) if was_running || self.killed.contains(&pid) => {}
            exit => crash = crash.or(exit.filter(is_a_crash)),
        });
        if was_running && self.exit.is_some() && self.manner.wait != Wait::No {
            self.killed = tree::descendants(&helpers);
            self.killed.retain(|it| tree::is_killed(*it));
        }
        self.crash = self.crash.or(crash.filter(|_| self.exit.is_some()));
        stopped_by.inspect(|signal| self.relay.command_stopped(self.command, *signal));
        is_any_left
    }

    fn helpers(&self) -> Vec<pid_t> {
        self.relay
            .witnesses()
            .chain(self.strangers.iter().copied())
            .collect()
    }

    fn descendants(&self) -> Vec<u32> {
        tree::descendants(&self.helpers())
            .into_iter()
            .map(|it| it as u32)
            .collect()
    }

    fn has_descendants(&mut self) -> bool {
        let helpers = self.helpers();
        children().iter().any(|it| !helpers.contains(it)) || {
            // /proc may not show them all. The kernel knows, but would count the witnesses.
            self.relay = Relay::default();
            self.reap() && self.strangers.is_empty()
        }
    }

    /// Gives the signal that ended the job to what is left of it.
    fn pass_the_end_on(&self) {
        let Some(asked) = &self.asked_to_end else {
            return;
        };
        let left = tree::descendants(&self.helpers()).into_iter();
        left.filter(|it| asked.has_missed(*it))
            .for_each(|it| send_to_descendant(it, asked.signal.number()));
    }

    fn deal_with_orphans(&mut self) {
        let holders = self.overseer.holders(&self.descendants());
        if !holders.is_empty() {
            self.overseer.orphaned(&holders);
        }
        if self.manner.kills_orphans {
            let mut left: Vec<u32> = holders.into_iter().map(|(pid, _)| pid).collect();
            self.end(|descendants| {
                left.retain(|it| descendants.contains(it));
                left.clone()
            });
        }
    }

    fn step_aside(mut self) -> Ending {
        self.asked_to_end = None;
        self.end(|descendants| descendants);
        match self.asked_to_end {
            Some(asked) => Ending {
                exit: Exit::Signal(asked.signal.number()),
                has_stepped_aside: false,
            },
            None => Ending {
                exit: self.exit.unwrap_or(Exit::Signal(SIGKILL)),
                has_stepped_aside: true,
            },
        }
    }

    /// Ends the descendants that `which` picks: by SIGTERM, and after the grace by SIGKILL.
    fn end(&mut self, mut which: impl FnMut(Vec<u32>) -> Vec<u32>) {
        let (started, crash) = (Instant::now(), self.crash);
        let mut signals: &[_] = &[SIGTERM, SIGCONT];
        loop {
            let left = which(self.descendants());
            if left.is_empty() || started.elapsed() > self.manner.grace.saturating_add(LONGEST_KILL)
            {
                break;
            }
            for (pid, signal) in left
                .iter()
                .flat_map(|pid| signals.iter().map(move |it| (pid, it)))
            {
                send_to_descendant(*pid as pid_t, *signal);
            }
            self.overseer.tick();
            self.follow(TICK / 5);
            signals = if started.elapsed() < self.manner.grace {
                &[]
            } else {
                &[SIGKILL]
            };
        }
        self.crash = crash;
    }
}

/// As for systemd, an end that was asked for is no crash. A shell reports one as 128 plus the signal.
fn is_a_crash(exit: &Exit) -> bool {
    let is_asked_for = |signal| [Exit::Signal(signal), Exit::Code(128 + signal)].contains(exit);
    *exit != SUCCESS
        && ![SIGHUP, SIGINT, SIGTERM, SIGPIPE]
            .into_iter()
            .any(is_asked_for)
}
