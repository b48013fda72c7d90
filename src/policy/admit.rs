//! The one sequence behind every request: reserve, call the driver, then commit or refuse.
//!
//! It knows no kind of memory. The caller says what the request costs, and commits the reservation
//! to its own record; what can be given back to make room is behind [`Reclaim`].

use std::sync::OnceLock;

use vramcap_core::budget::Limits;
use vramcap_core::ledger::{Ceilings, NameId, Reservation};

use super::attribution::Attribution;
use super::device::{Card, Contexts};
use super::limits::Budgets;
use super::refusals::{Denial, Refusals};
use crate::driver::Outcome;
use crate::driver::abi::CUDA_ERROR_OUT_OF_MEMORY;

pub trait Reclaim: Sync {
    /// The card's use is about to grow by `bytes`: a chance to correct stale charges first.
    fn before_growth(&self, card: &'static Card, bytes: u64);
    /// Gives back all that is idle, and drops charges that have gone stale.
    fn give_back_idle(&self, card: &'static Card);
    /// The driver has run out. Says whether there was anything to give back to it.
    fn relieve_driver(&self, card: &'static Card) -> bool;
}

pub struct Admission {
    pub(super) contexts: &'static Contexts,
    pub(super) budgets: &'static Budgets,
    pub(super) attribution: &'static Attribution,
    pub(super) refusals: &'static Refusals,
    /// Set last, because what is reclaimed from needs admission in its turn.
    pub(super) reclaim: OnceLock<&'static dyn Reclaim>,
}

#[derive(Clone, Copy)]
pub struct Request {
    admission: &'static Admission,
    pub card: &'static Card,
    pub size: u64,
    /// This process's own limits when the request came.
    pub limits: Limits,
    pub ceilings: Ceilings,
}

impl Admission {
    pub fn request(&'static self, card: &'static Card, size: u64) -> Request {
        let (group, limits) = self.budgets.group_and_own(card);
        // With spill on, a driver that grants more than the card has must not get the chance.
        let ceilings = if limits.is_capped() || limits.spill > 0 {
            Ceilings {
                group: group.ceiling(),
                own: limits.ceiling(),
            }
        } else {
            Ceilings::NONE
        };
        Request {
            admission: self,
            card,
            size,
            limits,
            ceilings,
        }
    }
}

impl Request {
    /// Reserves `cost` and makes the program's call. Giving back what is idle can change the cost.
    pub fn place<T>(
        &self,
        cost: impl Fn() -> u64,
        call: impl Fn() -> Outcome<T>,
    ) -> Result<(T, Reservation<'static>), Denial> {
        let (card, reclaim, bytes) = (self.card, self.admission.reclaim.wait(), cost());
        reclaim.before_growth(card, bytes);
        let reserved = self.reserve(bytes).or_else(|| {
            reclaim.give_back_idle(card);
            self.if_really_free(card.account.reserve_again(cost(), self.ceilings)?)
        });
        let reserved = reserved.ok_or(Denial::Ours)?;
        // A process that only watches must not change what happens.
        let is_relieved = || self.limits.is_capped() && reclaim.relieve_driver(card);
        let made = match call() {
            Err(CUDA_ERROR_OUT_OF_MEMORY) if is_relieved() => call(),
            made => made,
        };
        Ok((made.map_err(Denial::Drivers)?, reserved))
    }

    /// Records how the request ended, and gives the program's answer.
    pub fn answer<T>(&self, ending: Result<T, Denial>) -> Outcome<T> {
        let refusals = self.admission.refusals;
        ending
            .inspect(|_| refusals.granted(self.size, false))
            .map_err(|denial| refusals.refuse(self.card, self.size, denial))
    }

    /// The library to name as the holder of `bytes` that this request takes.
    pub fn holder(&self, bytes: u64) -> NameId {
        self.admission.attribution.holder(bytes)
    }

    pub fn real_free(&self) -> Option<u64> {
        self.admission.contexts.real_free(self.card)
    }

    /// Sets `bytes` aside if they fit as things stand.
    pub fn reserve(&self, bytes: u64) -> Option<Reservation<'static>> {
        self.if_really_free(self.card.account.reserve(bytes, self.ceilings)?)
    }

    fn if_really_free(&self, reserved: Reservation<'static>) -> Option<Reservation<'static>> {
        if reserved.bytes() == 0 || (self.limits.headroom == 0 && self.limits.spill == 0) {
            return Some(reserved);
        }
        reserved.if_it_leaves(self.limits.headroom, || self.real_free())
    }

    /// Whether use is more than `allowance` past what may be used, even with all that is idle gone.
    pub fn is_past(&self, allowance: u64) -> bool {
        let least_free = self.limits.headroom.saturating_sub(allowance);
        let is_past = || {
            self.card.account.is_above(self.ceilings, allowance)
                || (least_free > 0 && self.real_free().is_some_and(|free| free < least_free))
        };
        is_past() && {
            self.card.ledger.sweep();
            self.admission.reclaim.wait().give_back_idle(self.card);
            is_past()
        }
    }
}
