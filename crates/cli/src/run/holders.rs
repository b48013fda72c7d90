//! What `run` knows of a job's GPU memory while it supervises the job's processes.

use vramcap_core::ledger::Member;
use vramcap_core::settings::LogLevel;
use vramcap_core::units::Human;

use super::lookout::Looking;
use crate::job::Job;
use crate::process::{Manner, Overseer, Wait, tree};
use crate::queue::QueuedJob;
use crate::stderr::say;

pub struct Oversight<'a, F> {
    pub job: &'a Job,
    pub manner: &'a Manner,
    pub queued: Option<QueuedJob<'a>>,
    /// Starts the threads that go with the job, which must wait until its signals are held.
    pub start_threads: Option<F>,
    pub looking: Option<Looking>,
}

impl<F: FnOnce() -> Looking> Overseer for Oversight<'_, F> {
    fn started(&mut self, command: u32) {
        self.queued.iter_mut().for_each(|it| it.started(command));
        if let Some(start_threads) = self.start_threads.take() {
            self.looking = Some(start_threads());
        }
    }

    fn tick(&mut self) -> bool {
        self.queued.as_mut().is_some_and(QueuedJob::tick)
    }

    fn holders(&self, pids: &[u32]) -> Vec<(u32, String)> {
        let ledger = self.job.ledger();
        ledger.members().sweep();
        let cards = ledger.cards().all();
        let held = |member: Member| {
            cards
                .iter()
                .map(|it| member.by_kind(it.id).sum())
                .sum::<u64>()
        };
        let describe = |pid: &u32| {
            let own_pid =
                tree::innermost_pid(*pid).filter(|_| tree::has_mapped(*pid, "/libcuda.so"))?;
            let holding = match ledger.members().iter().find(|it| it.pid() == own_pid) {
                Some(member) => (held(member) > 0).then(|| {
                    format!(
                        "{} (pid {pid}), with {}",
                        member.label(),
                        Human(held(member))
                    )
                })?,
                None => self
                    .looking
                    .as_ref()?
                    .is_stray(*pid)
                    .then(|| tree::name(*pid))?
                    .map(|name| format!("{name} (pid {pid})"))?,
            };
            Some((*pid, holding))
        };
        pids.iter().filter_map(describe).collect()
    }

    fn orphaned(&self, holders: &[(u32, String)]) {
        let next = match self.manner.wait {
            _ if self.job.settings.log < LogLevel::Warn => return,
            Wait::Yes => return,
            _ if self.manner.kills_orphans => "ending them",
            _ => "--kill-orphans would end them",
        };
        let each: Vec<&str> = holders
            .iter()
            .map(|(_, holding)| holding.as_str())
            .collect();
        say(format_args!(
            "the command has ended, and its descendants still hold GPU memory: {}; {next}",
            each.join("; ")
        ));
    }
}
