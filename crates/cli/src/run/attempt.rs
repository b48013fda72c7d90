//! One start of the command: its processes, and the signals that they are sent.

use std::time::Duration;

use libc::{SIGCONT, SIGKILL, SIGTERM, c_int, pid_t};
use vramcap_core::settings::LogLevel;
use vramcap_report::Exit;

use super::holders::Holders;
use super::lookout::Lookout;
use super::state::{Manner, Wait};
use crate::container::Containers;
use crate::job::Job;
use crate::process::{Relayed, Supervisor, tree};
use crate::stderr::say;

pub struct Attempt<'a> {
    job: &'a Job,
    supervisor: Supervisor,
    /// With these, the job is the command and they. Its other descendants are the tool's own.
    containers: Option<Containers>,
    pub lookout: Lookout,
    /// The last signal that asked the job to end.
    told: Option<Relayed>,
    has_given_exit: bool,
    /// Those that `name_orphans` found, for as long as they are the ones to be ended.
    orphans: Option<Vec<pid_t>>,
    /// Those that are yet to get SIGTERM.
    spared: Vec<pid_t>,
}

impl<'a> Attempt<'a> {
    pub fn new(job: &'a Job, supervisor: Supervisor, lookout: Lookout) -> Self {
        Self {
            job,
            supervisor,
            containers: job.launch().and_then(|it| it.containers()),
            lookout,
            told: None,
            has_given_exit: false,
            orphans: None,
            spared: Vec::new(),
        }
    }

    pub fn command(&self) -> pid_t {
        self.supervisor.command()
    }

    /// Waits for at most `time`, or for a child to change. Gives a signal that asks the job to end,
    /// and passes any other on.
    pub fn next_signal(&mut self, time: Duration) -> Option<c_int> {
        let signal = self.supervisor.next_signal(time)?;
        // What the command sends us is meant for our parent.
        if !signal.asks_to_end() || signal.sender() == self.command() {
            self.pass(&signal);
            return None;
        }
        Some(self.told.insert(signal).number())
    }

    fn pass(&self, signal: &Relayed) {
        match self.containers.as_ref().filter(|_| self.has_given_exit) {
            Some(containers) if signal.asks_to_end() => containers.send(signal.number()),
            Some(_) => {}
            None => self.supervisor.pass_on(signal),
        }
    }

    pub fn pass_on(&self) {
        self.told.iter().for_each(|it| self.pass(it));
    }

    pub fn pass_to_all(&self) {
        match &self.containers {
            Some(_) => self.pass_on(),
            None => self
                .told
                .iter()
                .for_each(|it| self.supervisor.pass_to_all(it)),
        }
    }

    /// Takes note of the processes that have ended. Gives the command's exit, once.
    pub fn reap(&mut self) -> Option<Exit> {
        self.supervisor.reap();
        self.terminate_the_spared();
        if self
            .containers
            .as_ref()
            .is_some_and(Containers::take_none_to_stop)
        {
            self.supervisor.send(&self.left(), SIGTERM);
        }
        let exit = self.supervisor.exit()?;
        (!std::mem::replace(&mut self.has_given_exit, true)).then_some(exit)
    }

    /// Once nothing is left of the job: how the first descendant to outlive the command failed.
    pub fn end_of_all(&mut self) -> Option<Option<Exit>> {
        if let Some(containers) = &mut self.containers {
            return containers.end();
        }
        (self.orphans, self.supervisor.counts_crashes) = (None, true);
        (!self.supervisor.has_orphans()).then(|| self.supervisor.crash())
    }

    /// Whether all that was being ended has ended.
    pub fn is_none_left(&mut self) -> bool {
        self.left().is_empty() && self.containers.as_mut().is_none_or(|it| it.end().is_some())
    }

    /// The processes that are being ended, and are still there.
    fn left(&self) -> Vec<pid_t> {
        if self.containers.is_some() {
            return Vec::from_iter(self.supervisor.exit().is_none().then(|| self.command()));
        }
        let mut left = self.supervisor.descendants();
        left.retain(|pid| self.orphans.as_ref().is_none_or(|it| it.contains(pid)));
        left
    }

    fn holders(&self) -> Holders<'_> {
        let ledger = self.job.ledger();
        ledger.members().sweep();
        Holders {
            ledger,
            lookout: &self.lookout,
        }
    }

    pub fn name_orphans(&mut self, manner: &Manner) {
        if self.containers.is_some() {
            return;
        }
        let (holders, descendants) = (self.holders(), self.supervisor.descendants());
        let described = |describe: &dyn Fn(pid_t) -> Option<String>| -> (Vec<_>, Vec<_>) {
            descendants
                .iter()
                .filter_map(|it| Some((*it, describe(*it)?)))
                .unzip()
        };
        let (holding, names) = described(&|it| holders.describe(it));
        let (forks, names_of_forks) =
            described(&|it| holders.describe_fork(it).filter(|_| manner.kills_orphans));
        let is_aloud = manner.wait != Wait::Yes && self.job.settings.log >= LogLevel::Warn;
        if is_aloud && !holding.is_empty() {
            let next = match manner.kills_orphans {
                true => "ending them",
                false => "--kill-orphans would end them",
            };
            say(format_args!(
                "the command has ended, and its descendants still hold GPU memory: {}; {next}",
                names.join("; ")
            ));
        }
        if is_aloud && !forks.is_empty() {
            say(format_args!(
                "ending the forked children of processes that used CUDA, which can keep their memory \
                 alive: {}",
                names_of_forks.join("; ")
            ));
        }
        self.orphans = manner.kills_orphans.then(|| [holding, forks].concat());
    }

    /// Begins to end the orphans that were named, or else the whole job.
    pub fn terminate(&mut self, is_whole_job: bool, grace: Duration) {
        if let Some(containers) = &self.containers {
            return containers.stop(grace);
        }
        self.orphans.take_if(|_| is_whole_job);
        self.supervisor.counts_crashes = false;
        self.spared = self.left();
        self.terminate_the_spared();
    }

    /// A training loop needs its data loaders until it has saved. So the descendants of a process
    /// that uses the GPU get SIGTERM only once that one has ended.
    fn terminate_the_spared(&mut self) {
        if self.spared.is_empty() {
            return;
        }
        let (holders, left) = (self.holders(), self.left());
        let users: Vec<pid_t> = left
            .iter()
            .copied()
            .filter(|it| holders.uses_the_gpu(*it))
            .collect();
        let is_needed = |pid: &pid_t| tree::ancestors(*pid).any(|it| users.contains(&it));
        let (spared, due): (Vec<pid_t>, Vec<pid_t>) = self
            .spared
            .iter()
            .copied()
            .filter(|it| left.contains(it))
            .partition(is_needed);
        self.supervisor.send(&due, SIGTERM);
        // A stopped process acts on SIGTERM only once it is continued.
        self.supervisor.send(&due, SIGCONT);
        self.spared = spared;
    }

    pub fn kill(&self) {
        // The tool kills a container by itself, and its command then ends with it.
        if !self
            .containers
            .as_ref()
            .is_some_and(Containers::is_stopping)
        {
            self.supervisor.send(&self.left(), SIGKILL);
        }
    }

    /// A sentence for each descendant that escaped the cap.
    pub fn finish(self) -> Vec<String> {
        self.lookout.finish()
    }
}
