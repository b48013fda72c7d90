//! Finds the dead. A member is alive while the kernel holds the lock on its ticket's byte.
//!
//! The kernel searches a file's locks one by one, so asking after every member in one file takes
//! quadratic time. Past the first few dozen slots, a member therefore also locks its byte in a
//! shard: a file that it shares with few others. A lock there proves life. Only the group's own
//! file proves death.

use std::fs::{File, OpenOptions};
use std::sync::atomic::Ordering::Relaxed;

use super::Ledger;
use super::layout::MAX_MEMBERS;
use super::state_file::{self, StateFile};
use crate::os::{self, HeldByte};

const SLOTS_PER_SHARD: usize = 32;
/// Spaces out sweeps that only freshen a figure, so that polling stays cheap in a large group.
const SWEEP_PAUSE_PER_MEMBER_US: u64 = 25;

impl StateFile {
    fn shard(&self, number: usize, options: &mut OpenOptions) -> Option<File> {
        let path = (number > 0).then(|| self.shard_folder().join(number.to_string()))?;
        // A guest has no path to the group.
        path.is_absolute().then_some(())?;
        state_file::open(&path, options).ok()
    }

    pub(super) fn lock_in_shard(&self, slot: usize) -> Option<HeldByte> {
        let number = Some(slot / SLOTS_PER_SHARD).filter(|number| *number > 0)?;
        let shard = self.shard(number, OpenOptions::new().write(true).create(true))?;
        HeldByte::lock(shard, self.ticket()?).ok()
    }
}

impl Ledger {
    /// Frees the slots of the dead, and with them their bytes.
    pub fn sweep(&self) {
        let Some(file) = &self.file else { return };
        let slots = &self.state.slots[..self.slots_used()];
        let is_other = |owner: u64| owner != 0 && Some(owner >> 1) != file.ticket();
        if !slots.iter().any(|slot| is_other(slot.owner.get())) {
            return;
        }
        let _ = file.with_file(|probe| {
            for (number, slots) in slots.chunks(SLOTS_PER_SHARD).enumerate() {
                let shard = file.shard(number, &mut OpenOptions::new());
                for slot in slots {
                    let owner = slot.owner.get();
                    let is_locked = |file: &File| os::is_locked(file, owner >> 1, 1);
                    if is_other(owner) && !shard.iter().chain([probe]).any(is_locked) {
                        slot.owner.swap(owner, 0);
                    }
                }
            }
        });
        let pause = slots.len() as u64 * SWEEP_PAUSE_PER_MEMBER_US;
        self.next_sweep_us.store(os::now_us() + pause, Relaxed);
    }

    /// Sweeps, unless that was done a moment ago.
    pub fn sweep_if_due(&self) {
        if self.slots_used() > 1 && os::now_us() >= self.next_sweep_us.load(Relaxed) {
            self.sweep();
        }
    }

    pub(super) fn slots_used(&self) -> usize {
        (self.state.slots_used.get() as usize).min(MAX_MEMBERS)
    }
}
