//! One start of the command: its processes, and the signals that they are sent.

mod in_a_tree;
mod in_containers;
mod processes;

use std::time::Duration;

use libc::{c_int, pid_t};
use vramcap_report::Exit;

use super::lookout::Lookout;
use super::state::Manner;
use crate::job::Job;
use crate::process::{Relayed, Supervisor};
use in_a_tree::InATree;
use in_containers::InContainers;
use processes::Processes;

pub struct Attempt<'a> {
    processes: Box<dyn Processes + 'a>,
    pub lookout: Lookout,
    /// The last signal that asked the job to end.
    told: Option<Relayed>,
    has_given_exit: bool,
}

impl<'a> Attempt<'a> {
    pub fn new(job: &'a Job, supervisor: Supervisor, lookout: Lookout) -> Self {
        Self {
            processes: match job.launch().and_then(|it| it.containers()) {
                Some(containers) => Box::new(InContainers::new(supervisor, containers)),
                None => Box::new(InATree::new(job, supervisor)),
            },
            lookout,
            told: None,
            has_given_exit: false,
        }
    }

    pub fn command(&self) -> pid_t {
        self.processes.supervisor().command()
    }

    /// Waits for at most `time`, or for a child to change. Gives a signal that asks the job to end,
    /// and passes any other on.
    pub fn next_signal(&mut self, time: Duration) -> Option<c_int> {
        let signal = self.processes.supervisor().next_signal(time)?;
        // What the command sends us is meant for our parent.
        if !signal.asks_to_end() || signal.sender() == self.command() {
            self.processes.pass_on(&signal);
            return None;
        }
        Some(self.told.insert(signal).number())
    }

    pub fn pass_on(&self) {
        self.told.iter().for_each(|it| self.processes.pass_on(it));
    }

    pub fn pass_to_all(&self) {
        self.told
            .iter()
            .for_each(|it| self.processes.pass_to_all(it));
    }

    /// Takes note of the processes that have ended. Gives the command's exit, once.
    pub fn reap(&mut self) -> Option<Exit> {
        self.processes.reap(&self.lookout);
        let exit = self.processes.supervisor().exit()?;
        (!std::mem::replace(&mut self.has_given_exit, true)).then_some(exit)
    }

    pub fn end_of_all(&mut self) -> Option<Option<Exit>> {
        self.processes.end_of_all()
    }

    pub fn is_none_left(&mut self) -> bool {
        self.processes.is_none_left()
    }

    pub fn name_orphans(&mut self, manner: &Manner) {
        self.processes.name_orphans(manner, &self.lookout);
    }

    pub fn terminate(&mut self, is_whole_job: bool, grace: Duration) {
        self.processes.terminate(is_whole_job, grace, &self.lookout);
    }

    pub fn kill(&self) {
        self.processes.kill();
    }

    /// A sentence for each descendant that escaped the cap.
    pub fn finish(self) -> Vec<String> {
        self.lookout.finish()
    }
}
