//! A member's account on one card, or for the host memory that stands in for that card's.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::layout::{HOST, Holding, library_key};
use super::protocol::{Ceilings, Counter, Share};
use super::{ByKind, CardId, Kind, Ledger, Member, NameId, Reservation};

pub struct Account<'a> {
    member: &'a Member,
    card: CardId,
    /// The card's place among a member's holdings, or the host's.
    index: usize,
    holding: &'a Holding,
    share: Share<'a, AtomicU64>,
    /// Odd while someone is waiting to see whether the record changes.
    changes: AtomicU64,
}

impl Member {
    pub fn account(&self, card: CardId) -> Account<'_> {
        self.account_at(card, card.index())
    }

    /// For what is spilled from `card`. All cards' spilled bytes share one bound.
    pub fn host_account(&self, card: CardId) -> Account<'_> {
        self.account_at(card, HOST)
    }

    fn account_at(&self, card: CardId, index: usize) -> Account<'_> {
        let holding = &self.slot().holdings[index];
        Account {
            member: self,
            card,
            index,
            holding,
            share: Share {
                total: &self.ledger.state.totals[index].0.0,
                held: &holding.held.0,
            },
            changes: AtomicU64::new(0),
        }
    }
}

impl<'a> Account<'a> {
    fn ledger(&self) -> &'a Ledger {
        &self.member.ledger
    }

    fn sum(&self, figure: impl Fn(&Holding) -> u64) -> u64 {
        self.ledger().sum(self.index, figure)
    }

    /// What all members hold, calls in flight included.
    pub fn held_by_group(&self) -> u64 {
        self.sum(|holding| holding.held.0.read())
    }

    /// What the other members hold, with their calls in flight and without.
    pub fn held_by_fellows(&self) -> (u64, u64) {
        let of_fellows = |figure: fn(&Holding) -> u64| {
            self.sum(|holding| {
                if std::ptr::eq(holding, self.holding) {
                    0
                } else {
                    figure(holding)
                }
            })
        };
        (
            of_fellows(|holding| holding.held.get()),
            of_fellows(|holding| ByKind::load(&holding.kinds).sum()),
        )
    }

    /// What this member holds, calls in flight included.
    pub fn held(&self) -> u64 {
        self.holding.held.get()
    }

    /// What this member holds, leaving out calls in flight.
    pub fn by_kind(&self) -> ByKind {
        ByKind::load(&self.holding.kinds)
    }

    /// What members have announced and the driver may not have taken yet.
    pub fn arriving(&self) -> u64 {
        self.sum(|holding| holding.arriving.0.read())
    }

    /// The most that a reservation could get now.
    pub fn room(&self, ceilings: Ceilings) -> u64 {
        let group = ceilings.group.saturating_sub(self.held_by_group());
        group.min(ceilings.own.saturating_sub(self.held()))
    }

    /// Whether use is more than `allowance` above either ceiling.
    pub fn is_above(&self, ceilings: Ceilings, allowance: u64) -> bool {
        let group = ceilings.group.saturating_add(allowance);
        self.held() > ceilings.own.saturating_add(allowance)
            || (self.share.cached_total() > group && self.held_by_group() > group)
    }

    /// Sets `bytes` aside if they fit. The dead are swept away before any refusal.
    pub fn reserve(&self, bytes: u64, ceilings: Ceilings) -> Option<Reservation<'_>> {
        self.reserve_or_count(bytes, ceilings, || self.ledger().sweep())
    }

    /// The same just after a refusal, which has swept already.
    pub fn reserve_again(&self, bytes: u64, ceilings: Ceilings) -> Option<Reservation<'_>> {
        self.reserve_or_count(bytes, ceilings, || ())
    }

    fn reserve_or_count(
        &self,
        bytes: u64,
        ceilings: Ceilings,
        sweep: impl FnOnce(),
    ) -> Option<Reservation<'_>> {
        let by_counting = || {
            sweep();
            self.recount();
            self.share
                .reserve_exactly(bytes, ceilings, || self.held_by_group())
        };
        let admitted = bytes == 0
            || self.share.reserve_quickly(bytes, ceilings)
            || (bytes <= ceilings.group.min(ceilings.own) && by_counting());
        admitted.then(|| Reservation::of(self, bytes))
    }

    /// Charges `bytes` that the driver has already taken.
    pub fn force(&self, bytes: u64) -> Reservation<'_> {
        let mut reservation = Reservation::of(self, 0);
        reservation.resize(bytes);
        reservation
    }

    /// Turns recorded bytes back into a reservation: drop it once the driver has freed them, or
    /// commit it again if the driver would not.
    pub fn withdraw(&self, bytes: u64, kind: Kind, library: NameId) -> Reservation<'_> {
        self.shift_record(-(bytes as i64), kind, library);
        self.note_change();
        Reservation::of(self, bytes)
    }

    pub(super) fn record(&self, bytes: u64, kind: Kind, library: NameId) {
        self.note_change();
        self.shift_record(bytes as i64, kind, library);
        let ledger = self.ledger();
        if self.index == HOST {
            ledger.sweep_if_due();
            let peak = &ledger.card(self.card).spilled_peak;
            peak.raise(ledger.spilled(self.card));
        } else if self.share.cached_total() > ledger.recent_peak(self.card) {
            // The cached total only hints at a peak: it also counts the dead, and calls in flight.
            ledger.look_for_peak(self.card);
            if self.share.cached_total() > self.held_by_group() {
                self.recount();
            }
        }
    }

    /// A number that changes whenever the record does; none while anything is reserved.
    ///
    /// It is advanced only while a reservation is open, so two equal readings have no change
    /// between them.
    pub fn settled_version(&self) -> Option<u64> {
        let version = self.changes.fetch_or(1, SeqCst) | 1;
        (self.held() == self.by_kind().sum() && self.changes.load(SeqCst) == version)
            .then_some(version)
    }

    fn note_change(&self) {
        self.changes
            .change(|version| (version % 2 == 1).then_some(version + 1));
    }

    fn shift_record(&self, by: i64, kind: Kind, library: NameId) {
        let slot = self.member.slot();
        if self.index == HOST {
            return slot.holdings[self.card.index()].spilled.shift(by);
        }
        self.holding.kinds[kind as usize].shift(by);
        if !self.ledger().is_reporting() {
            return;
        }
        self.ledger().follow(self.card);
        if library != NameId::UNKNOWN {
            let key = library_key(self.card.index(), library.0);
            // Entries are never given up, so that a library is counted either always or never.
            let mut entries = slot.libraries.iter();
            if let Some([_, bytes]) = entries.find(|[entry, _]| entry.claim(key)) {
                bytes.shift(by);
            }
        }
    }

    pub(super) fn shift_held(&self, by: i64) {
        if by < 0 {
            self.share.release(by.unsigned_abs());
        } else {
            self.share.force(by.unsigned_abs());
        }
    }

    pub(super) fn shift_arriving(&self, by: i64) {
        self.holding.arriving.shift(by);
    }

    fn recount(&self) {
        if !self.member.recounting.swap(true, Acquire) {
            self.share
                .recount(self.member.index as u16 + 1, || self.held_by_group());
            self.member.recounting.store(false, Release);
        }
    }

    /// Runs `make`, which makes a context, where the other members can see that it is going on.
    pub fn while_starting_context<T>(&self, make: impl FnOnce() -> T) -> T {
        let step = |change: i64| {
            self.holding.contexts_starting.shift(change);
            self.ledger().card(self.card).context_events.add(1);
        };
        step(1);
        let made = make();
        step(-1);
        made
    }

    pub fn set_contexts(&self, count: usize) {
        self.holding.contexts.set(count as u64);
    }
}
