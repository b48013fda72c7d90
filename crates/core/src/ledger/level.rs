//! A member's share of one card, or of the host, in one ledger. The member's own figures are
//! written plainly, so `claim`, `force`, `release` and `record` are called only in its turn.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::layout::{HOST, Holding, Word, library_key};
use super::members::Seat;
use super::protocol::{MAX_BYTES, Own, Share};
use super::{CardId, Kind, Ledger, NameId};

pub(super) struct Level<'a> {
    pub ledger: &'a Ledger,
    seat: &'a Seat,
    pub card: CardId,
    /// The card's place among a member's holdings, or the host's.
    index: usize,
    pub holding: &'a Holding,
    recent_peak: &'a Word,
    /// None at a root with no budget, where nobody needs a total.
    share: Option<Share<'a, AtomicU64, Own<'a>>>,
}

impl<'a> Level<'a> {
    pub fn new((ledger, seat): (&'a Ledger, &'a Seat), card: CardId, is_host: bool) -> Self {
        let index = if is_host { HOST } else { card.index() };
        let holding = &ledger.state.slots[seat.index].holdings[index];
        let share = Share {
            total: &ledger.state.totals[index].0.0,
            held: Own(&holding.held.0),
        };
        Self {
            ledger,
            seat,
            card,
            index,
            holding,
            recent_peak: &ledger.card(card).recent_peak,
            share: Some(share),
        }
    }

    pub fn without_total(self) -> Self {
        Self {
            share: None,
            ..self
        }
    }

    pub fn sum(&self, figure: impl Fn(&Holding) -> u64) -> u64 {
        self.ledger.sum(self.index, figure)
    }

    /// What all members hold, calls in flight included.
    pub fn held_by_all(&self) -> u64 {
        self.sum(|holding| holding.held.get())
    }

    /// Whether the members hold more than `most`. Adds them up only if the total says that they may.
    pub fn is_above(&self, most: u64, before_adding: impl FnOnce()) -> bool {
        self.cached_total() > most && self.add_up(before_adding) > most
    }

    #[cold]
    fn add_up(&self, before_adding: impl FnOnce()) -> u64 {
        before_adding();
        self.recount();
        self.held_by_all()
    }

    pub fn claim(&self, bytes: u64, ceiling: u64, own: u64) -> bool {
        let Some(share) = &self.share else {
            self.force(bytes.min(MAX_BYTES));
            return true;
        };
        share.reserve_quickly(bytes, ceiling, own)
            || share.reserve_exactly(bytes, ceiling, own, || self.held_by_all())
    }

    /// Whatever the ceiling.
    pub fn force(&self, bytes: u64) {
        match &self.share {
            Some(share) => share.force(bytes),
            // With no total to move, this is what orders a claim before the look at the reserves.
            None => self.holding.held.shift(bytes as i64),
        }
    }

    pub fn release(&self, bytes: u64) {
        match &self.share {
            Some(share) => share.release(bytes),
            None => Own(&self.holding.held.0).shift(-(bytes as i64)),
        }
    }

    fn recount(&self) {
        if let Some(share) = &self.share
            && !self.seat.recounting.swap(true, Acquire)
        {
            share.recount(self.seat.index as u16 + 1, || self.held_by_all());
            self.seat.recounting.store(false, Release);
        }
    }

    /// Puts bytes on record, or takes them off.
    pub fn record(&self, by: i64, kind: Kind) {
        let figure = match self.index {
            HOST => &self.ledger.state.slots[self.seat.index].holdings[self.card.index()].spilled,
            _ => &self.holding.kinds[kind as usize],
        };
        Own(&figure.0).shift(by);
    }

    /// The cached total only hints at a peak: it also counts the dead, and calls in flight.
    fn may_be_at_peak(&self) -> bool {
        self.cached_total() > self.recent_peak.get()
    }

    fn cached_total(&self) -> u64 {
        self.share.as_ref().map_or(0, Share::cached_total)
    }

    pub fn must_follow(&self, by: i64) -> bool {
        self.index == HOST || self.ledger.is_reporting() || (by > 0 && self.may_be_at_peak())
    }

    /// Keeps the peaks and the report up with the record. `library` gives this ledger's name for it.
    #[cold]
    pub fn follow_record(&self, by: i64, library: impl FnOnce() -> NameId) {
        let (ledger, card) = (self.ledger, self.card);
        // Of two members that record at once, one must see the other's bytes.
        fence(SeqCst);
        if self.index == HOST {
            ledger.sweep_if_due();
            ledger.card(card).spilled_peak.raise(ledger.spilled(card));
            return;
        }
        if ledger.is_reporting() {
            self.report(by, library());
        }
        if by > 0 && self.may_be_at_peak() {
            ledger.look_for_peak(card, self.seat);
            if self.cached_total() > self.held_by_all() {
                self.recount();
            }
        }
    }

    fn report(&self, by: i64, library: NameId) {
        self.ledger.follow(self.card);
        self.ledger.raise_phase_peak(self.seat, self.card);
        if library != NameId::UNKNOWN {
            let key = library_key(self.card.index(), library.0);
            // Entries are never given up, so that a library is counted either always or never.
            let mut entries = self.ledger.state.slots[self.seat.index].libraries.iter();
            if let Some([_, bytes]) = entries.find(|[entry, _]| entry.claim(key)) {
                bytes.shift(by);
            }
        }
    }
}
