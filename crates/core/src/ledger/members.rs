//! Members' slots: taking one, and adding up over all of them.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::annex::{self, Annex};
use super::history::Holder;
use super::layout::{Holding, MAX_MEMBERS, Slot, State};
use super::{ByKind, CardId, Ledger, Place};
use crate::brief::Brief;
use crate::label::Label;
use crate::os::HeldByte;

const READY: u64 = 1;

/// The ledgers that a process is charged to. They live at least as long as this does.
pub struct Chain {
    /// Its own group, and then each one above it. Never empty.
    pub groups: Vec<Ledger>,
    /// Those of nested runs, which only watch their own process trees.
    pub trees: Vec<Ledger>,
    /// Among all of the user's processes.
    pub place: Option<Place>,
}

impl Chain {
    /// Its groups, and then the trees.
    pub fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        self.groups.iter().chain(&self.trees)
    }
}

/// A slot that this process has taken in one ledger.
pub(super) struct Seat {
    pub index: usize,
    pub recounting: AtomicBool,
    /// One more than the number of the mark that began its phase; 0 outside any.
    pub phase: AtomicU64,
    _lock_in_shard: Option<HeldByte>,
}

/// This process, with a slot in each of its ledgers.
pub struct Member {
    chain: Chain,
    seats: Vec<Seat>,
    /// Held by the thread that is changing this member's figures, and never across a system call.
    pub(super) turn: Brief<()>,
}

impl Member {
    pub fn new(chain: Chain, process_name: &str, label: &Label) -> io::Result<Self> {
        let ledgers = chain.ledgers();
        let seats = ledgers.map(|ledger| ledger.take_seat(process_name, label, |_| ()));
        let seats = seats.collect::<io::Result<_>>()?;
        let turn = Brief::default();
        Ok(Self { chain, seats, turn })
    }

    pub fn chain(&self) -> &Chain {
        &self.chain
    }

    /// That of its own group. Every name and card that a member handles is from there.
    pub fn ledger(&self) -> &Ledger {
        &self.chain.groups[0]
    }

    /// Its groups, and then the trees.
    pub fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        self.chain.ledgers()
    }

    pub(super) fn seats(&self) -> impl Iterator<Item = (&Ledger, &Seat)> {
        self.ledgers().zip(&self.seats)
    }

    pub fn is_reporting(&self) -> bool {
        self.ledgers().any(Ledger::is_reporting)
    }
}

impl Ledger {
    /// A group's ledger must have been entered. `prepare` runs before anyone can see the slot.
    pub(super) fn take_seat(
        &self,
        process_name: &str,
        label: &Label,
        prepare: impl FnOnce(&annex::Slot),
    ) -> io::Result<Seat> {
        let ticket = self.file.as_ref().map_or(Some(1), |file| file.ticket());
        let owner = ticket.ok_or_else(|| io::Error::other("the group was not joined"))? << 1;
        self.sweep();
        let index = self.claim_slot(owner)?;
        self.allocate_in_annex(Annex::slot_bytes(index))?;
        let (slot, notes) = (&self.state.slots[index], &self.annex.slots[index]);
        slot.pid.set(std::process::id().into());
        slot.name.set(self.intern(process_name).0.into());
        slot.label.set(label.as_str());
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
        let words = slot.libraries.as_flattened().iter().chain(&notes.raised);
        words.for_each(|word| word.set(0));
        prepare(notes);
        slot.labelled.set(owner + READY);
        notes.owner.set(owner + READY);
        slot.owner.add(READY);
        self.state.joined.add(1);
        Ok(Seat {
            index,
            recounting: AtomicBool::new(false),
            phase: AtomicU64::new(0),
            _lock_in_shard: self
                .file
                .as_ref()
                .and_then(|file| file.lock_in_shard(index)),
        })
    }

    /// The living members that know of the annex, each with its slot there.
    pub(super) fn annexed(&self) -> impl Iterator<Item = (MemberView<'_>, &annex::Slot)> {
        let both = self.state.slots[..self.slots_used()]
            .iter()
            .zip(&self.annex.slots);
        both.filter(|(slot, notes)| {
            let owner = slot.owner.get();
            // The label comes first, because the annex may have no page for another kind of member.
            owner & READY != 0 && slot.labelled.get() == owner && notes.owner.get() == owner
        })
        .map(|(slot, notes)| (self.view(slot), notes))
    }

    pub(super) fn view<'a>(&'a self, slot: &'a Slot) -> MemberView<'a> {
        MemberView { ledger: self, slot }
    }
}

/// A living member, as a reader sees it.
pub struct MemberView<'a> {
    ledger: &'a Ledger,
    pub(super) slot: &'a Slot,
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

    pub(super) fn as_holder(&self, bytes: u64) -> Holder {
        Holder {
            name: self.name(),
            pid: Some(self.pid()),
            label: Some(self.label()),
            bytes,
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
        self.slots().map(|slot| self.view(slot))
    }
}
