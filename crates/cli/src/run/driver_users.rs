//! Which of a job's processes have loaded the driver. This is read from /proc, and wakes no GPU.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use libc::pid_t;
use procfs::process::Process;

use crate::cards::cuda::is_loaded_in;
use crate::cards::visibility::VISIBLE_DEVICES;
use crate::container;
use crate::process::tree;

/// Who has loaded the driver. Each gives the lookout more cards to watch than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DriverUsers {
    Nobody,
    /// Their ledgers say which cards they use.
    Members,
    /// A process that is no member, and may be using any card that the job can see.
    Outsider,
    /// One that has no `CUDA_VISIBLE_DEVICES`, as after `env -i`, and so sees every card.
    OutsiderOnAnyCard,
}

/// What each process that is no member was found to be, and the size of its address space then.
/// Its map is long, and is read again only when that size changes, as loading a library makes it.
#[derive(Default)]
pub struct Census {
    known: BTreeMap<pid_t, (u64, DriverUsers)>,
    /// A sentence for each that was found to start a container, and has yet to be named.
    pub containers: Vec<(pid_t, String)>,
}

impl Census {
    /// `members` are the PIDs in the job's group. Those of other jobs are taken out.
    pub fn take(&mut self, members: &mut Vec<u32>) -> DriverUsers {
        let Some(pids) = tree::glance_at_descendants() else {
            return DriverUsers::Outsider;
        };
        let (earlier, mut found) = (std::mem::take(&mut self.known), DriverUsers::Nobody);
        let in_group = std::mem::take(members);
        for pid in pids {
            let own_pid = tree::innermost_pid(pid).unwrap_or(pid as u32);
            if in_group.contains(&own_pid) {
                members.push(own_pid);
                found = found.max(DriverUsers::Members);
            } else if let Some(size) = tree::stat(pid).map(|it| it.vsize) {
                let known = earlier.get(&pid).filter(|it| it.0 == size);
                if known.is_none() {
                    self.containers
                        .extend(container_of(pid).map(|it| (pid, it)));
                }
                let user = known.map_or_else(|| examine(pid), |it| it.1);
                self.known.insert(pid, (size, user));
                found = found.max(user);
            }
        }
        found
    }
}

fn container_of(pid: pid_t) -> Option<String> {
    let words = Process::new(pid).and_then(|it| it.cmdline()).ok()?;
    container::started_uncapped(&Vec::from_iter(words.into_iter().map(Into::into)))
}

fn examine(pid: pid_t) -> DriverUsers {
    if !is_loaded_in(pid) {
        return DriverUsers::Nobody;
    }
    match Process::new(pid).and_then(|it| it.environ()) {
        // A process that is ending has no variables left to read.
        Ok(all) if !all.contains_key(OsStr::new(VISIBLE_DEVICES)) && is_loaded_in(pid) => {
            DriverUsers::OutsiderOnAnyCard
        }
        _ => DriverUsers::Outsider,
    }
}
