//! A job's life under `run`: it waits for room, runs, and ends or steps aside.

use std::io;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use libc::{SIGKILL, SIGTERM, pid_t};
use vramcap_core::settings::LogLevel;
use vramcap_report::Exit;

use super::lookout::Lookout;
use super::orphans;
use crate::cards::Reader;
use crate::job::Job;
use crate::process::{Relayed, Role, Supervisor, descriptors};
use crate::queue::QueuedJob;
use crate::stderr::say;

const SUCCESS: Exit = Exit::Code(0);
const TICK: Duration = Duration::from_millis(250);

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
    /// Whether a command that has stepped aside is started again.
    pub may_restart: bool,
}

/// How a job came to its end.
pub enum Outcome {
    /// With a sentence for each descendant that escaped the cap.
    Ended(Exit, Vec<String>),
    SteppedAside(Exit),
    NoRoom,
    CannotStart(io::Error),
}

pub struct Life<'a> {
    pub job: &'a Job,
    pub manner: Manner,
    pub reader: Arc<Reader>,
    pub queued: Option<QueuedJob<'a>>,
}

impl Life<'_> {
    /// Waits for room and runs the command, and does both again each time that it has stepped aside.
    /// `on_start` is called at the first start; threads that it makes get none of the job's signals.
    pub fn see_through(
        mut self,
        command: impl Fn() -> Command,
        on_start: impl FnOnce(),
    ) -> Result<Outcome> {
        let (mut on_start, mut strays) = (Some(on_start), Vec::new());
        loop {
            let mut command = command();
            if let Some(queued) = &mut self.queued {
                if !queued.wait()? {
                    return Ok(Outcome::NoRoom);
                }
                command.envs(queued.variables());
            }
            let supervisor = match Supervisor::start(command, Role::StandIn) {
                Ok(supervisor) => supervisor,
                Err(error) => return Ok(Outcome::CannotStart(error)),
            };
            if let Some(queued) = &mut self.queued {
                queued.started(supervisor.command());
            }
            on_start.take().into_iter().for_each(|it| it());
            if !self.manner.may_restart {
                // The verdict is still to be said.
                descriptors::release_all_but(libc::STDERR_FILENO);
            }
            let picked = self.queued.as_ref().and_then(QueuedJob::picked);
            let lookout = Lookout::start(self.job, self.reader.clone(), picked);
            let attempt = Attempt {
                life: &mut self,
                supervisor,
                lookout: &lookout,
                asked_to_end: None,
            };
            let ending = attempt.see_to_the_end();
            strays.extend(lookout.finish());
            match (ending, &mut self.queued) {
                (Ending::Final(exit), _) => return Ok(Outcome::Ended(exit, strays)),
                (Ending::Aside(_), Some(queued)) if self.manner.may_restart => {
                    queued.stepped_aside()
                }
                (Ending::Aside(exit), _) => return Ok(Outcome::SteppedAside(exit)),
            }
        }
    }
}

enum Ending {
    Final(Exit),
    /// The queue had us end the job.
    Aside(Exit),
}

/// One start of the command. Signals are held throughout, so nothing here waits for the driver.
struct Attempt<'s, 'a> {
    life: &'s mut Life<'a>,
    supervisor: Supervisor,
    lookout: &'s Lookout,
    asked_to_end: Option<Relayed>,
}

impl Attempt<'_, '_> {
    fn see_to_the_end(mut self) -> Ending {
        let wait = self.life.manner.wait;
        let exit = loop {
            match self.supervisor.exit() {
                Some(exit) => break exit,
                None if self.must_step_aside() => return self.step_aside(),
                None => self.follow(TICK),
            }
        };
        // A command that succeeds after a SIGHUP or a SIGINT has handled it, and was not ended by it.
        self.asked_to_end
            .take_if(|it| exit == SUCCESS && it.number() != SIGTERM);
        let is_cut_short = self.asked_to_end.is_some() || matches!(exit, Exit::Signal(_));
        if let Some(signal) = self.asked_to_end.as_ref().filter(|_| wait != Wait::No) {
            self.supervisor.pass_to_all(signal);
        }
        self.deal_with_orphans();
        if wait == Wait::No || is_cut_short {
            return Ending::Final(exit);
        }
        let later_failure = loop {
            if !self.supervisor.has_orphans() {
                break self.supervisor.crash();
            } else if self.must_step_aside() {
                return self.step_aside();
            }
            self.follow(TICK);
            if let Some(signal) = self.asked_to_end.as_ref().filter(|_| wait != Wait::Yes) {
                self.supervisor.pass_to_all(signal);
                break Some(Exit::Signal(signal.number()));
            }
        };
        Ending::Final(later_failure.filter(|_| exit == SUCCESS).unwrap_or(exit))
    }

    /// Also tells the queue that this `run` is alive, so it is due several times a second.
    fn must_step_aside(&mut self) -> bool {
        self.life.queued.as_mut().is_some_and(QueuedJob::tick)
    }

    /// Waits for at most `time`, and deals with the signal or the children that ended the wait.
    fn follow(&mut self, time: Duration) {
        if let Some(signal) = self.supervisor.next_signal(time) {
            // What the command sends us is meant for our parent.
            let is_the_end = signal.asks_to_end() && signal.sender() != self.supervisor.command();
            let will_go_to_all = is_the_end
                && self.supervisor.exit().is_some()
                && self.life.manner.wait == Wait::UntilSignalled;
            if !will_go_to_all {
                self.supervisor.pass_on(&signal);
            }
            if is_the_end {
                self.asked_to_end = Some(signal);
            }
        }
        self.supervisor.reap();
    }

    fn deal_with_orphans(&mut self) {
        let Life { job, manner, .. } = &*self.life;
        let holders = orphans::holders(&self.supervisor.descendants(), job.ledger(), self.lookout);
        let (pids, descriptions): (Vec<pid_t>, Vec<String>) = holders.into_iter().unzip();
        if !pids.is_empty() && manner.wait != Wait::Yes && job.settings.log >= LogLevel::Warn {
            let next = match manner.kills_orphans {
                true => "ending them",
                false => "--kill-orphans would end them",
            };
            say(format_args!(
                "the command has ended, and its descendants still hold GPU memory: {}; {next}",
                descriptions.join("; ")
            ));
        }
        if manner.kills_orphans {
            let mut left = pids;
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
            Some(signal) => Ending::Final(Exit::Signal(signal.number())),
            None => Ending::Aside(self.supervisor.exit().unwrap_or(Exit::Signal(SIGKILL))),
        }
    }

    /// Ends the descendants that `which` picks: by SIGTERM, and after the grace by SIGKILL.
    fn end(&mut self, mut which: impl FnMut(Vec<pid_t>) -> Vec<pid_t>) {
        let grace = Some(self.life.manner.grace);
        loop {
            let left = which(self.supervisor.descendants());
            if !self.supervisor.keep_ending(&left, grace) {
                return;
            }
            self.must_step_aside();
            self.follow(TICK / 5);
        }
    }
}
