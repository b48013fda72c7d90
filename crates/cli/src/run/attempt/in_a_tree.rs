//! A job that is the command and all its descendants.

use std::time::Duration;

use libc::{SIGCONT, SIGKILL, SIGTERM, pid_t};
use vramcap_core::settings::LogLevel;
use vramcap_report::Exit;

use super::processes::Processes;
use crate::job::Job;
use crate::process::{Relayed, Supervisor, pipeline, tree};
use crate::run::holders::Holders;
use crate::run::lookout::Lookout;
use crate::run::state::{Manner, Wait};
use crate::stderr::say;

pub struct InATree<'a> {
    job: &'a Job,
    supervisor: Supervisor,
    /// Those that `name_orphans` found, for as long as they are the ones to be ended.
    orphans: Option<Vec<pid_t>>,
    /// Those that are yet to get SIGTERM.
    spared: Vec<pid_t>,
}

impl<'a> InATree<'a> {
    pub fn new(job: &'a Job, supervisor: Supervisor) -> Self {
        Self {
            job,
            supervisor,
            orphans: None,
            spared: Vec::new(),
        }
    }

    /// The processes that are being ended, and are still there.
    fn left(&self) -> Vec<pid_t> {
        let mut left = self.supervisor.descendants();
        left.retain(|pid| self.orphans.as_ref().is_none_or(|it| it.contains(pid)));
        left
    }

    fn holders<'b>(&'b self, lookout: &'b Lookout) -> Holders<'b> {
        let ledger = self.job.ledger();
        ledger.members().sweep();
        Holders { ledger, lookout }
    }

    /// Until it has saved, a training loop needs its data loaders, and the `tee` that it prints to. So
    /// the descendants and the readers of a process that uses the GPU get SIGTERM only once that one
    /// has ended.
    fn terminate_the_spared(&mut self, lookout: &Lookout) {
        if self.spared.is_empty() {
            return;
        }
        let (holders, left) = (self.holders(lookout), self.left());
        let users: Vec<pid_t> = left
            .iter()
            .copied()
            .filter(|it| holders.uses_the_gpu(*it))
            .collect();
        let readers = pipeline::behind(&users, &left);
        let is_needed = |pid: &pid_t| {
            readers.contains(pid) || tree::ancestors(*pid).any(|it| users.contains(&it))
        };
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
}

impl Processes for InATree<'_> {
    fn supervisor(&self) -> &Supervisor {
        &self.supervisor
    }

    fn pass_on(&self, signal: &Relayed) {
        self.supervisor.pass_on(signal);
    }

    fn pass_to_all(&self, signal: &Relayed) {
        self.supervisor.pass_to_all(signal);
    }

    fn reap(&mut self, lookout: &Lookout) {
        self.supervisor.reap();
        self.terminate_the_spared(lookout);
    }

    fn end_of_all(&mut self) -> Option<Option<Exit>> {
        (self.orphans, self.supervisor.counts_crashes) = (None, true);
        (!self.supervisor.has_orphans()).then(|| self.supervisor.crash())
    }

    fn is_none_left(&mut self) -> bool {
        self.left().is_empty()
    }

    fn name_orphans(&mut self, manner: &Manner, lookout: &Lookout) {
        let (holders, descendants) = (self.holders(lookout), self.supervisor.descendants());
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

    fn terminate(&mut self, is_whole_job: bool, _: Duration, lookout: &Lookout) {
        self.orphans.take_if(|_| is_whole_job);
        self.supervisor.counts_crashes = false;
        self.spared = self.left();
        self.terminate_the_spared(lookout);
    }

    fn kill(&self) {
        self.supervisor.send(&self.left(), SIGKILL);
    }
}
