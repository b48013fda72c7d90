//! Which of a job's processes use the GPU.

use libc::pid_t;
use vramcap_core::ledger::{Ledger, Member};
use vramcap_core::units::Human;

use super::lookout::Lookout;
use crate::cards::cuda::is_loaded_in;
use crate::process::tree;

pub struct Holders<'a> {
    pub ledger: &'a Ledger,
    pub lookout: &'a Lookout,
}

impl<'a> Holders<'a> {
    /// In another PID namespace, a process that has not loaded the driver may have a member's number.
    fn member(&self, pid: pid_t) -> Option<Member<'a>> {
        let own_pid = tree::innermost_pid(pid)?;
        let found = self.ledger.members().iter().find(|it| it.pid() == own_pid);
        found.filter(|_| is_loaded_in(pid))
    }

    pub fn uses_the_gpu(&self, pid: pid_t) -> bool {
        self.member(pid).is_some_and(|it| it.has_context()) || self.lookout.is_stray(pid)
    }

    /// None unless it holds GPU memory.
    pub fn describe(&self, pid: pid_t) -> Option<String> {
        let Some(member) = self.member(pid) else {
            let name =
                tree::name(pid).filter(|_| self.lookout.is_stray(pid) && is_loaded_in(pid))?;
            return Some(format!("{name} (pid {pid})"));
        };
        let cards = self.ledger.cards().all();
        let held: u64 = cards.iter().map(|it| member.by_kind(it.id).sum()).sum();
        (held > 0).then(|| format!("{} (pid {pid}), with {}", member.label(), Human(held)))
    }

    /// None unless a member has forked it, and it has not called `exec` since. It then has that
    /// member's files of the driver open, which can keep the member's memory alive.
    pub fn describe_fork(&self, pid: pid_t) -> Option<String> {
        let has_a_ledger = || {
            tree::mapped_files(pid)
                .iter()
                .any(|it| it.to_string_lossy().contains(".ledger"))
        };
        let is_a_fork = self.member(pid).is_none() && is_loaded_in(pid) && has_a_ledger();
        let name = tree::name(pid).filter(|_| is_a_fork)?;
        Some(format!("{name} (pid {pid})"))
    }
}
