//! A ledger's members, and what each one holds.

use std::sync::atomic::AtomicU64;

use super::protocol::Share;
use super::{CardId, Ledger};
use crate::os;
use crate::rule::Path;
use crate::store::layout::MAX_CARDS;
use crate::store::{Kinds, LabelText, Record, Result, Seat, Word, record};
use crate::units::{ByKind, Kind, Label, MAX_DEPTH};

/// The column after the cards' is of spilled bytes.
pub const HOST: usize = MAX_CARDS;

record! {
    struct Everybody in MEMBERS {
        /// Nonzero once a member has had a context.
        has_had_context: Word,
        /// When a member last got its first context, counted from the ledger's start.
        newest_worker_ms: Word,
    }
}

record! {
    /// A cache of the members' sum in one column, on a cache line of its own.
    struct Total in TOTALS {
        held: Word,
    }
}

record! {
    /// Only the member itself writes this.
    struct Stored in MEMBER {
        pid: Word,
        name: Word,
        label: LabelText,
        path: [Word; MAX_DEPTH],
        has_context: Word,
        /// The PID that NVML lists the member under; 0 while that is not known.
        listed_pid: Word,
        /// The PID namespace, where that PID is the member's own; 0 where it is the host's.
        listed_in: Word,
        holdings: [Holding; MAX_CARDS + 1],
    }
}

record! {
    /// What one member holds on one card.
    pub struct Holding {
        /// Everything charged, claims included. The truth that admission rests on.
        pub(super) held: Word,
        /// The part of `held` that the driver has granted and not been asked to take back.
        kinds: Kinds,
        /// Counts the changes to `kinds`.
        changes: Word,
        /// The part of `held` that the driver's free figure may not show yet.
        pub(super) arriving: Word,
        spilled: Word,
        pub(super) contexts_starting: Word,
    }
}

impl Holding {
    pub fn held(&self) -> u64 {
        self.held.get()
    }

    pub(super) fn changes(&self) -> u64 {
        self.changes.get()
    }

    pub fn shift_on_record(&self, kind: Kind, by: i64) {
        self.changes.add(1);
        self.kinds.shift(kind, by);
    }

    pub fn shift_arriving(&self, by: i64) {
        self.arriving.shift(by);
    }

    pub fn shift_spilled(&self, by: i64) {
        self.spilled.shift(by);
    }

    pub fn shift_contexts_starting(&self, by: i64) {
        self.contexts_starting.shift(by);
    }
}

pub struct Members<'a>(pub(super) &'a Ledger);

impl<'a> Members<'a> {
    /// As of the last sweep.
    pub fn iter(&self) -> impl Iterator<Item = Member<'a>> + Clone + use<'a> {
        let ledger = self.0;
        ledger
            .store
            .slots()
            .map(move |slot| Member { ledger, slot })
    }

    pub(crate) fn at(&self, slot: usize) -> Member<'a> {
        let ledger = self.0;
        Member { ledger, slot }
    }

    /// Makes this process a member.
    pub(super) fn join(&self, program: &str, label: &Label, path: Path) -> Result<Seat> {
        self.0.store.take_seat(|slot| {
            let stored = self.at(slot).stored();
            stored.pid.set(std::process::id().into());
            stored.name.set(self.0.names().intern(program).0.into());
            stored.label.set(label.as_str());
            Word::set_each(&stored.path, &path);
        })
    }

    pub(crate) fn sum(&self, figure: impl Fn(Member) -> u64) -> u64 {
        self.iter().map(figure).fold(0, u64::saturating_add)
    }

    /// Forgets the dead, and with them their bytes.
    pub fn sweep(&self) {
        self.0.store.sweep();
    }

    /// The same, unless somebody did so a moment ago.
    pub fn sweep_if_due(&self) {
        self.0.store.sweep_if_due();
    }

    /// Whether some have had a context, and none of those is left.
    pub fn have_all_workers_ended(&self) -> bool {
        let everybody: &Everybody = self.0.store.only();
        everybody.has_had_context.get() != 0 && !self.iter().any(|it| it.has_context())
    }

    /// When a member last got its first context, counted from the ledger's start.
    pub fn newest_worker_ms(&self) -> u64 {
        let everybody: &Everybody = self.0.store.only();
        everybody.newest_worker_ms.get()
    }

    /// How many processes have ever joined.
    pub fn ever(&self) -> u64 {
        self.0.store.ever_joined()
    }
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub(crate) ledger: &'a Ledger,
    pub(crate) slot: usize,
}

impl<'a> Member<'a> {
    /// The member's record of this type.
    pub(crate) fn record<T: Record>(&self) -> &'a T {
        self.ledger.store.record(self.slot)
    }

    fn stored(&self) -> &'a Stored {
        self.record()
    }

    /// In the member's own PID namespace.
    pub fn pid(&self) -> u32 {
        self.stored().pid.get() as u32
    }

    pub fn name(&self) -> String {
        self.ledger.names().or_unknown(self.name_id())
    }

    pub(crate) fn name_id(&self) -> u64 {
        self.stored().name.get()
    }

    pub fn label(&self) -> String {
        self.stored().label.get()
    }

    /// What it has on record, which leaves out its claims.
    pub fn by_kind(&self, card: CardId) -> ByKind {
        self.holding(card.index()).kinds.get()
    }

    pub fn spilled(&self, card: CardId) -> u64 {
        self.holding(card.index()).spilled.get()
    }

    /// `column` is a card's index, or the host's.
    pub(crate) fn holding(&self, column: usize) -> &'a Holding {
        &self.stored().holdings[column]
    }

    /// Its part of the column's total.
    pub(crate) fn share(&self, column: usize) -> Share<'a, AtomicU64> {
        Share {
            total: &self.ledger.store.record::<Total>(column).held.0,
            held: &self.holding(column).held.0,
        }
    }

    pub(crate) fn path(&self) -> Path {
        self.stored().path.each_ref().map(Word::get)
    }

    /// A launcher that only asks about the cards has none.
    pub fn has_context(&self) -> bool {
        self.stored().has_context.get() != 0
    }

    pub(crate) fn note_context(&self) {
        let everybody: &Everybody = self.ledger.store.only();
        if !self.has_context() {
            let now_ms = self.ledger.store.elapsed_us() / 1000;
            everybody.newest_worker_ms.raise(now_ms);
        }
        self.stored().has_context.set(1);
        everybody.has_had_context.set(1);
    }

    /// `is_own` says whether `pid` is the one that the member knows itself by.
    pub(crate) fn note_listed_pid(&self, pid: u32, is_own: bool) {
        let stored = self.stored();
        if stored.listed_pid.get() != u64::from(pid) {
            let namespace = if is_own { os::pid_namespace() } else { 0 };
            stored.listed_in.set(namespace);
            stored.listed_pid.set(pid.into());
        }
    }

    /// The PID that NVML lists it under, for a process in the PID namespace `asker`.
    pub fn listed_pid(&self, asker: u64) -> Option<u32> {
        let stored = self.stored();
        let is_comparable = [0, asker].contains(&stored.listed_in.get());
        Some(stored.listed_pid.get() as u32).filter(|pid| *pid != 0 && is_comparable)
    }

    /// Whether NVML lists it under another PID than the one that it knows itself by.
    pub fn is_listed_under_an_alias(&self) -> bool {
        self.listed_pid(0).is_some()
    }

    /// A value that changes whenever its record on the card does; none while it has a claim there.
    pub fn settled_version(&self, card: CardId) -> Option<(u64, u64)> {
        let holding = self.holding(card.index());
        let (changes, held) = (holding.changes.get(), holding.held());
        (held == self.by_kind(card).sum()).then_some((changes, held))
    }
}
