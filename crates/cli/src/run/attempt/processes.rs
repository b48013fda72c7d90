//! What can be done with a job's processes, wherever they run.

use std::time::Duration;

use vramcap_report::Exit;

use crate::process::{Relayed, Supervisor};
use crate::run::lookout::Lookout;
use crate::run::state::Manner;

pub trait Processes {
    fn supervisor(&self) -> &Supervisor;

    /// Gives a signal to the command, or after its end to what it has left.
    fn pass_on(&self, signal: &Relayed);

    fn pass_to_all(&self, signal: &Relayed);

    /// Takes note of those that have ended, and goes on with ending the others, if that has begun.
    fn reap(&mut self, lookout: &Lookout);

    /// Once nothing is left of the job: how the first process to outlive the command failed.
    fn end_of_all(&mut self) -> Option<Option<Exit>>;

    /// Whether all that was being ended has ended.
    fn is_none_left(&mut self) -> bool;

    /// Says which processes hold GPU memory after the command's end.
    fn name_orphans(&mut self, manner: &Manner, lookout: &Lookout);

    /// Begins to end the orphans that were named, or else the whole job.
    fn terminate(&mut self, is_whole_job: bool, grace: Duration, lookout: &Lookout);

    /// Kills what is being ended.
    fn kill(&self);
}
