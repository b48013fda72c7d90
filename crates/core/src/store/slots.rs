//! Members' slots: taking one, listing them, and freeing those of the dead.
//!
//! A member is alive while the kernel holds the lock on its ticket's byte. The kernel searches a
//! file's locks one by one, so asking after every member in one file takes quadratic time. Past the
//! first few dozen slots, a member therefore also locks its byte in a shard: an empty file that it
//! shares with few others. A lock in a shard proves that the member lives. A missing one proves
//! nothing, since the shard may have been deleted, so the ledger's own file is asked then.

use std::fs::File;

use super::file::{self, LedgerFile, shard_folder};
use super::layout::{MAX_MEMBERS, MEMBER_BLOCKS};
use super::{Result, Store, StoreError, Word, record};
use crate::os::{self, HeldByte};

/// In a slot's owner word, below the ticket: the member's records have been written.
const READY: u64 = 1;
const SLOTS_PER_SHARD: usize = 32;
/// Spaces out sweeps that only freshen a figure, so that they stay cheap in a large group.
const SWEEP_PAUSE_PER_MEMBER_US: u64 = 25;

record! {
    struct Slots in SLOTS {
        /// How many processes have ever joined.
        joined: Word,
        /// No slot from this index on has ever been used.
        used: Word,
        /// When anybody last swept the dead away.
        swept_us: Word,
        /// For each slot, its member's ticket above the `READY` bit; 0 while it is free.
        owners: [Word; MAX_MEMBERS],
    }
}

/// The slot that this process has taken.
pub struct Seat {
    pub index: usize,
    _lock_in_shard: Option<HeldByte>,
}

fn shard(ledger: &LedgerFile, number: usize, create: bool) -> Option<File> {
    let folder = (number > 0).then(|| shard_folder(&ledger.path))?;
    if create {
        let _ = os::make_private_folder(&folder);
    }
    file::open(&folder.join(number.to_string()), create).ok()
}

impl Store {
    /// Those of the slots that have ever been in use.
    fn owners(&self) -> &[Word] {
        let slots: &Slots = self.only();
        &slots.owners[..MAX_MEMBERS.min(slots.used.get() as usize)]
    }

    /// How many slots have ever been in use at once.
    pub(crate) fn slots_used(&self) -> usize {
        self.owners().len()
    }

    pub(crate) fn ever_joined(&self) -> u64 {
        self.only::<Slots>().joined.get()
    }

    /// That of the slot's member; none if it has no member.
    pub(crate) fn ticket_in(&self, slot: usize) -> Option<u64> {
        let owner = self.owners().get(slot)?.get();
        (owner & READY != 0).then_some(owner >> 1)
    }

    /// The slots of those not yet known to be dead.
    pub(crate) fn slots(&self) -> impl Iterator<Item = usize> + Clone {
        let owners = self.owners().iter().enumerate();
        owners.filter_map(|(index, owner)| (owner.get() & READY != 0).then_some(index))
    }

    /// `introduce` writes the records of the slot with this index, before others can see it. A
    /// shared ledger must have been entered.
    pub(crate) fn take_seat(&self, introduce: impl FnOnce(usize)) -> Result<Seat> {
        let ticket = self.file.as_deref().and_then(LedgerFile::ticket);
        let (ticket, slots) = (ticket.unwrap_or(1), self.only::<Slots>());
        self.sweep_if_due();
        let index = self.find_slot(ticket << 1).or_else(|_| {
            self.sweep();
            self.find_slot(ticket << 1)
        })?;
        Word::set_each(self.words(MEMBER_BLOCKS.bytes(index)), &[]);
        introduce(index);
        slots.owners[index].add(READY);
        slots.joined.add(1);
        let shard = |file| shard(file, index / SLOTS_PER_SHARD, true);
        let shard = self.file.as_deref().and_then(shard);
        Ok(Seat {
            index,
            _lock_in_shard: shard.and_then(|file| HeldByte::lock(file, ticket).ok()),
        })
    }

    fn find_slot(&self, new_owner: u64) -> Result<usize> {
        let slots: &Slots = self.only();
        for (index, owner) in slots.owners.iter().enumerate() {
            if index >= self.slots_used() {
                self.allocate(MEMBER_BLOCKS, index)?;
                slots.used.raise(index as u64 + 1);
            }
            if owner.get() == 0 && owner.compare_and_swap(0, new_owner) {
                return Ok(index);
            }
        }
        Err(StoreError::TooManyMembers)
    }

    /// Frees the slots of the dead, and with them their bytes.
    pub(crate) fn sweep(&self) {
        let Some(file) = &self.file else { return };
        let is_other = |owner: u64| owner != 0 && Some(owner >> 1) != file.ticket();
        if !self.owners().iter().any(|it| is_other(it.get())) {
            return;
        }
        self.only::<Slots>().swept_us.set(os::now_us());
        file.with(|opened| {
            for (number, owners) in self.owners().chunks(SLOTS_PER_SHARD).enumerate() {
                let shard = shard(file, number, false);
                for word in owners {
                    let owner = word.get();
                    let is_locked = |file: &File| os::is_locked(file, owner >> 1, 1);
                    if is_other(owner) && !shard.iter().chain([opened]).any(is_locked) {
                        word.compare_and_swap(owner, 0);
                    }
                }
            }
        });
    }

    /// Sweeps, unless somebody did so a moment ago.
    pub(crate) fn sweep_if_due(&self) {
        self.sweep_unless_within(self.slots_used() as u64 * SWEEP_PAUSE_PER_MEMBER_US);
    }

    pub(crate) fn sweep_unless_within(&self, pause_us: u64) {
        if os::now_us().abs_diff(self.only::<Slots>().swept_us.get()) >= pause_us {
            self.sweep();
        }
    }
}
