//! Which of NVML's processes is this one. In a container the list may have the host's PIDs, or two
//! processes with one PID, so the entry is told by how it changes.

use std::collections::BTreeMap;

use crate::units::MIB;

/// An entry that stands still while our blocks change by this much is not ours.
const UNMISSABLE: u64 = 32 * MIB;

/// What each PID holds; none where NVML does not say, or says two different things.
#[derive(Clone, Default)]
pub struct Processes(BTreeMap<u32, Option<u64>>);

impl FromIterator<(u32, u64)> for Processes {
    fn from_iter<I: IntoIterator<Item = (u32, u64)>>(entries: I) -> Self {
        let mut processes = BTreeMap::new();
        for (pid, bytes) in entries {
            let bytes = Some(bytes).filter(|bytes| *bytes != u64::MAX);
            processes
                .entry(pid)
                .or_insert(bytes)
                .take_if(|known| Some(*known) != bytes);
        }
        Self(processes)
    }
}

impl Processes {
    pub fn has(&self, pid: u32) -> bool {
        self.0.contains_key(&pid)
    }

    /// Whether there are processes, and no figure for any of them.
    pub fn is_sizeless(&self) -> bool {
        !self.0.is_empty() && self.0.values().all(Option::is_none)
    }

    /// Whether a process of `earlier` has gone since.
    pub fn has_lost_any_of(&self, earlier: &Self) -> bool {
        earlier.0.keys().any(|pid| !self.has(*pid))
    }

    pub fn held_by(&self, pid: u32) -> Option<u64> {
        *self.0.get(&pid)?
    }
}

#[derive(Default)]
pub struct OwnEntry {
    pid: Option<u32>,
    /// Whether that is the PID which we know ourselves by.
    is_own_pid: bool,
    /// The last entry that changed exactly as our blocks did.
    follower: Option<u32>,
    /// Our blocks and the list, at the last quiet moment.
    last: Option<(u64, Processes)>,
}

impl OwnEntry {
    pub fn is_known(&self) -> bool {
        self.pid.is_some()
    }

    /// Whether more readings could not make us surer of it.
    pub fn is_certain(&self) -> bool {
        self.is_own_pid || (self.is_known() && self.pid == self.follower)
    }

    /// The PID that we are listed under, and whether it is the one that we know ourselves by.
    pub fn pid(&self) -> Option<(u32, bool)> {
        Some((self.pid?, self.is_own_pid))
    }

    pub fn assume(&mut self, own_pid: u32) {
        (self.pid, self.is_own_pid) = (Some(own_pid), true);
    }

    /// Our first context has made us appear, between two readings of the list.
    pub fn appeared(&mut self, before: &Processes, after: &Processes, own_pid: u32) {
        let is_new = |pid: &u32| !before.0.contains_key(pid);
        let new: Vec<u32> = after.0.keys().copied().filter(is_new).collect();
        match new[..] {
            _ if new.contains(&own_pid) => self.assume(own_pid),
            [only] => self.pid = Some(only),
            _ => {}
        }
    }

    /// Learns from a reading that was taken while we held `blocks` and did nothing.
    pub fn observe(&mut self, now: &Processes, blocks: u64) {
        if self.is_own_pid {
            return;
        }
        if let Some((earlier, before)) = self.last.take().filter(|(earlier, _)| *earlier != blocks)
        {
            let change = |pid: u32| Some(now.held_by(pid)?.wrapping_sub(before.held_by(pid)?));
            let is_unmissable = blocks.abs_diff(earlier) >= UNMISSABLE;
            self.pid
                .take_if(|pid| is_unmissable && change(*pid) == Some(0));
            let follows = |pid: &u32| change(*pid) == Some(blocks.wrapping_sub(earlier));
            if let (None, [only]) = (
                self.pid,
                &now.0.keys().copied().filter(follows).collect::<Vec<_>>()[..],
            ) {
                self.pid = Some(*only);
            }
            self.follower = self.pid.filter(follows).or(self.follower);
        }
        self.pid.take_if(|pid| {
            now.held_by(*pid)
                .is_none_or(|held| held + UNMISSABLE < blocks)
        });
        self.last = Some((blocks, now.clone()));
    }

    /// Some drivers list 0 for a process that they cannot see into.
    pub fn figure(&self, now: &Processes) -> Option<u64> {
        now.held_by(self.pid?).filter(|bytes| *bytes > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(entries: &[(u32, u64)]) -> Processes {
        entries.iter().map(|(pid, mib)| (*pid, mib * MIB)).collect()
    }

    #[test]
    fn the_entry_that_follows_our_blocks_is_ours() {
        let (mut entry, both) = (OwnEntry::default(), list(&[(70, 300), (80, 300)]));
        entry.appeared(&list(&[]), &both, 1);
        entry.observe(&both, 0);
        assert_eq!(entry.figure(&both), None);
        let later = list(&[(70, 900), (80, 364)]);
        entry.observe(&later, 64 * MIB);
        assert_eq!(entry.figure(&later), Some(364 * MIB));
    }

    #[test]
    fn an_entry_that_does_not_is_given_up() {
        let (mut entry, server) = (OwnEntry::default(), list(&[(70, 300)]));
        entry.appeared(&list(&[]), &server, 1);
        entry.observe(&server, 0);
        assert!(entry.is_known());
        entry.observe(&server, 64 * MIB);
        assert!(!entry.is_known());
    }

    #[test]
    fn a_pid_that_is_listed_twice_counts_only_where_both_agree() {
        let mut entry = OwnEntry::default();
        entry.assume(1);
        assert_eq!(entry.figure(&list(&[(1, 5), (1, 5)])), Some(5 * MIB));
        assert_eq!(entry.figure(&list(&[(1, 5), (1, 9), (1, 5)])), None);
    }
}
