//! Members' slots: taking one, and adding up over all of them.

use std::io;
use std::sync::atomic::AtomicBool;

use super::layout::{Holding, MAX_MEMBERS, Slot, State};
use super::{ByKind, CardId, Ledger, NameId};
use crate::label::Label;
use crate::os::HeldByte;

const READY: u64 = 1;

/// This process's place in a ledger.
pub struct Member {
    pub(super) ledger: Ledger,
    pub(super) index: usize,
    pub(super) recounting: AtomicBool,
    _lock_in_shard: Option<HeldByte>,
}

impl Member {
    /// Takes a slot. A group's ledger must come from [`crate::group::join`].
    pub fn new(ledger: Ledger, process_name: &str) -> io::Result<Self> {
        let ticket = ledger.file.as_ref().map_or(Some(1), |file| file.ticket());
        let owner = ticket.ok_or_else(|| io::Error::other("the group was not joined"))? << 1;
        ledger.sweep();
        let index = ledger.claim_slot(owner)?;
        let slot = &ledger.state.slots[index];
        slot.pid.set(std::process::id().into());
        slot.name.set(ledger.intern(process_name).0.into());
        for holding in &slot.holdings {
            let Holding {
                held,
                kinds,
                arriving,
                spilled,
                contexts,
                contexts_starting,
            } = holding;
            let words = [held, arriving, spilled, contexts, contexts_starting];
            words.into_iter().chain(kinds).for_each(|word| word.set(0));
        }
        slot.libraries
            .as_flattened()
            .iter()
            .for_each(|word| word.set(0));
        slot.owner.add(READY);
        ledger.state.joined.add(1);
        Ok(Self {
            _lock_in_shard: ledger
                .file
                .as_ref()
                .and_then(|file| file.lock_in_shard(index)),
            ledger,
            index,
            recounting: AtomicBool::new(false),
        })
    }

    pub fn set_label(&self, label: &Label) {
        self.slot().label.set(label.as_str());
        self.slot().labelled.set(self.slot().owner.get());
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(super) fn slot(&self) -> &Slot {
        &self.ledger.state.slots[self.index]
    }

    pub(super) fn name(&self) -> NameId {
        NameId(self.slot().name.get() as u16)
    }
}

/// A living member, as a reader sees it.
pub struct MemberView<'a> {
    ledger: &'a Ledger,
    slot: &'a Slot,
}

impl MemberView<'_> {
    /// In the member's own PID namespace.
    pub fn pid(&self) -> u32 {
        self.slot.pid.get() as u32
    }

    pub fn name(&self) -> String {
        self.ledger.name_or_unknown(self.slot.name.get())
    }

    pub fn label(&self) -> String {
        if self.slot.labelled.get() == self.slot.owner.get() {
            self.slot.label.get()
        } else {
            self.name()
        }
    }

    pub fn by_kind(&self, card: CardId) -> ByKind {
        ByKind::load(&self.slot.holdings[card.index()].kinds)
    }

    pub fn spilled(&self, card: CardId) -> u64 {
        self.slot.holdings[card.index()].spilled.get()
    }
}

impl Ledger {
    fn claim_slot(&self, owner: u64) -> io::Result<usize> {
        for (index, slot) in self.state.slots.iter().enumerate() {
            if index as u64 >= self.state.slots_used.get() {
                self.allocate(State::slot_bytes(index))?;
                self.state.slots_used.raise(index as u64 + 1);
            }
            if slot.owner.get() == 0 && slot.owner.swap(0, owner) {
                return Ok(index);
            }
        }
        Err(io::Error::other(format!(
            "it is full: a group holds at most {MAX_MEMBERS} members"
        )))
    }

    /// The slots of those not yet known to be dead.
    pub(super) fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.state.slots[..self.slots_used()]
            .iter()
            .filter(|slot| slot.owner.get() & READY != 0)
    }

    /// One figure of an account, over all members.
    pub(super) fn sum(&self, account: usize, figure: impl Fn(&Holding) -> u64) -> u64 {
        self.slots()
            .map(|slot| figure(&slot.holdings[account]))
            .fold(0, u64::saturating_add)
    }

    /// The members as of the last [`Self::sweep`].
    pub fn members(&self) -> impl Iterator<Item = MemberView<'_>> {
        self.slots().map(|slot| MemberView { ledger: self, slot })
    }
}
