//! A job that is a container tool's command and its containers. The command's other descendants are
//! the tool's own, and are left alone.

use std::time::Duration;

use libc::{SIGKILL, SIGTERM, c_int};
use vramcap_report::Exit;

use super::processes::Processes;
use crate::container::Containers;
use crate::process::{Relayed, Supervisor};
use crate::run::lookout::Lookout;
use crate::run::state::Manner;

pub struct InContainers {
    supervisor: Supervisor,
    containers: Containers,
}

impl InContainers {
    pub fn new(supervisor: Supervisor, containers: Containers) -> Self {
        Self {
            supervisor,
            containers,
        }
    }

    fn signal_the_command(&self, signal: c_int) {
        if self.supervisor.exit().is_none() {
            self.supervisor.send(&[self.supervisor.command()], signal);
        }
    }
}

impl Processes for InContainers {
    fn supervisor(&self) -> &Supervisor {
        &self.supervisor
    }

    fn pass_on(&self, signal: &Relayed) {
        match self.supervisor.exit() {
            None => self.supervisor.pass_on(signal),
            Some(_) if signal.asks_to_end() => self.containers.send(signal.number()),
            Some(_) => {}
        }
    }

    fn pass_to_all(&self, signal: &Relayed) {
        self.pass_on(signal);
    }

    fn reap(&mut self, _: &Lookout) {
        self.supervisor.reap();
        if self.containers.take_none_to_stop() {
            self.signal_the_command(SIGTERM);
        }
    }

    fn end_of_all(&mut self) -> Option<Option<Exit>> {
        self.containers.end()
    }

    fn is_none_left(&mut self) -> bool {
        self.supervisor.exit().is_some() && self.containers.end().is_some()
    }

    /// A container that outlives the command was detached on purpose.
    fn name_orphans(&mut self, _: &Manner, _: &Lookout) {}

    fn terminate(&mut self, _: bool, grace: Duration, _: &Lookout) {
        self.containers.stop(grace);
    }

    fn kill(&self) {
        // The tool kills a container by itself, and its command then ends with it.
        if !self.containers.is_stopping() {
            self.signal_the_command(SIGKILL);
        }
    }
}
