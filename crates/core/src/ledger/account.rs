//! A member's account on one card, or on the host, and the reservations made against it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::layout::{HOST, Holding};
use super::protocol::{Ceilings, Counter, MAX_BYTES, Share};
use super::{ByKind, CardId, Ledger, Member};

pub struct Account<'a> {
    pub(super) member: &'a Member,
    /// None on the host.
    pub(super) card: Option<CardId>,
    pub(super) holding: &'a Holding,
    pub(super) share: Share<'a, AtomicU64>,
}

impl Member {
    pub fn account(&self, card: CardId) -> Account<'_> {
        self.account_of(Some(card))
    }

    /// Where spilled bytes are reserved, whichever card they stand in for.
    pub fn host_account(&self) -> Account<'_> {
        self.account_of(None)
    }

    fn account_of(&self, card: Option<CardId>) -> Account<'_> {
        let index = card.map_or(HOST, CardId::index);
        let holding = &self.slot().holdings[index];
        let share = Share {
            total: &self.ledger.state.totals[index].0.0,
            held: &holding.held.0,
        };
        Account {
            member: self,
            card,
            holding,
            share,
        }
    }
}

impl<'a> Account<'a> {
    #[inline]
    pub(super) fn ledger(&self) -> &'a Ledger {
        &self.member.ledger
    }

    fn sum(&self, figure: impl Fn(&Holding) -> u64) -> u64 {
        self.ledger()
            .sum(self.card.map_or(HOST, CardId::index), figure)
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
    #[inline]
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

    /// Sets `bytes` aside if they fit. The dead are swept away before any refusal.
    #[inline(always)]
    pub fn reserve(&self, bytes: u64, ceilings: Ceilings) -> Option<Reservation<'_>> {
        let admitted = bytes == 0
            || self.share.reserve_quickly(bytes, ceilings)
            || self.reserve_slowly(bytes, ceilings);
        admitted.then(|| self.resume(bytes))
    }

    #[cold]
    fn reserve_slowly(&self, bytes: u64, ceilings: Ceilings) -> bool {
        if bytes > ceilings.group.min(ceilings.own) {
            return false;
        }
        self.ledger().sweep();
        self.recount();
        self.share
            .reserve_exactly(bytes, ceilings, || self.held_by_group())
    }

    /// Charges `bytes` that the driver has already taken.
    pub fn force(&self, bytes: u64) -> Reservation<'_> {
        self.share.force(bytes);
        self.resume(bytes)
    }

    /// A reservation for `bytes` that are already held.
    #[inline]
    pub(super) fn resume(&self, bytes: u64) -> Reservation<'_> {
        Reservation {
            account: self,
            word: bytes.min(MAX_BYTES),
        }
    }

    pub(super) fn recount(&self) {
        if !self.member.recounting.swap(true, Acquire) {
            self.share
                .recount(self.member.index as u16 + 1, || self.held_by_group());
            self.member.recounting.store(false, Release);
        }
    }

    /// Runs `make`, which makes a context, where the other members can see that it is going on.
    pub fn while_starting_context<T>(&self, make: impl FnOnce() -> T) -> T {
        let step = |change: i64| {
            self.holding.contexts_starting.add(change as u64);
            self.card
                .map(|card| self.ledger().card(card).context_events.add(1));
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

/// Bytes that are charged but not yet on record. Dropping it gives them back.
///
/// Two words, so that it travels in registers.
#[must_use]
pub struct Reservation<'a> {
    pub(super) account: &'a Account<'a>,
    /// The bytes, and [`ANNOUNCED`].
    word: u64,
}

const ANNOUNCED: u64 = 1 << 63;

impl Reservation<'_> {
    #[inline(always)]
    pub fn bytes(&self) -> u64 {
        self.word & !ANNOUNCED
    }

    /// Tells whoever reads the real free figure that these bytes are about to leave it.
    /// That lasts until the reservation is committed, changed or dropped.
    pub fn announce(&mut self) {
        self.retract();
        self.account.holding.arriving.add(self.word);
        self.word |= ANNOUNCED;
    }

    #[inline(always)]
    fn retract(&mut self) {
        if self.word & ANNOUNCED != 0 {
            self.word = self.bytes();
            self.account.holding.arriving.0.fetch_sub(self.word, SeqCst);
        }
    }

    /// Ends the reservation, and leaves its bytes charged.
    #[inline(always)]
    pub(super) fn keep(mut self) -> u64 {
        self.retract();
        std::mem::ManuallyDrop::new(self).word
    }

    /// Takes over the bytes of another reservation on the same account.
    #[inline]
    pub fn absorb(&mut self, other: Self) {
        self.retract();
        self.word += other.keep();
    }

    /// Gives back the excess over `bytes`, or charges the shortfall whatever the ceiling.
    #[inline(always)]
    pub fn resize(&mut self, bytes: u64) {
        self.retract();
        let bytes = bytes.min(MAX_BYTES);
        if bytes < self.word {
            self.account.share.release(self.word - bytes);
        } else if bytes > self.word {
            self.account.share.force(bytes - self.word);
        }
        self.word = bytes;
    }
}

impl Drop for Reservation<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.resize(0);
    }
}
