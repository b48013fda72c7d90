//! Descendants that still hold GPU memory when the command has ended.

use libc::pid_t;
use vramcap_core::ledger::Ledger;
use vramcap_core::units::Human;

use super::lookout::Lookout;
use crate::cards::cuda::is_loaded_in;
use crate::process::tree;

/// Those of `pids` that hold GPU memory, each with a description.
pub fn holders(pids: &[pid_t], ledger: &Ledger, lookout: &Lookout) -> Vec<(pid_t, String)> {
    ledger.members().sweep();
    let cards = ledger.cards().all();
    let describe = |pid: pid_t| {
        let own_pid = tree::innermost_pid(pid).filter(|_| is_loaded_in(pid))?;
        let Some(member) = ledger.members().iter().find(|it| it.pid() == own_pid) else {
            let name = tree::name(pid).filter(|_| lookout.is_stray(pid))?;
            return Some(format!("{name} (pid {pid})"));
        };
        let held: u64 = cards.iter().map(|it| member.by_kind(it.id).sum()).sum();
        (held > 0).then(|| format!("{} (pid {pid}), with {}", member.label(), Human(held)))
    };
    let described = pids.iter().map(|&pid| Some((pid, describe(pid)?)));
    described.flatten().collect()
}
