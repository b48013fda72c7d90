//! The one sequence behind every request: reserve, call the driver, then commit or refuse.
//!
//! It knows no kind of memory. The caller says what the request costs, and commits the reservation
//! to its own record; what can be given back to make room is behind [`Reclaim`].

use std::sync::OnceLock;

use vramcap_core::budget::Limits;
use vramcap_core::ledger::{Ceilings, Reservation};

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

#[derive(Clone, Copy)]
pub struct Request {
    pub card: &'static Card,
    pub size: u64,
    /// This process's own limits when the request came.
    pub limits: Limits,
    pub ceilings: Ceilings,
}

pub struct Admission {
    contexts: &'static Contexts,
    budgets: &'static Budgets,
    refusals: &'static Refusals,
    reclaim: OnceLock<&'static dyn Reclaim>,
}

impl Admission {
    pub fn new(
        contexts: &'static Contexts,
        budgets: &'static Budgets,
        refusals: &'static Refusals,
    ) -> Self {
        Self {
            contexts,
            budgets,
            refusals,
            reclaim: OnceLock::new(),
        }
    }

    /// Comes after `new`, because what is reclaimed from needs admission in its turn.
    pub fn reclaim_with(&self, reclaim: &'static dyn Reclaim) {
        let _ = self.reclaim.set(reclaim);
    }

    pub fn request(&self, card: &'static Card, size: u64) -> Request {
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
            card,
            size,
            limits,
            ceilings,
        }
    }

    /// Reserves `cost` and makes the program's call. Giving back what is idle can change the cost.
    pub fn place<T>(
        &self,
        request: &Request,
        cost: impl Fn() -> u64,
        call: impl Fn() -> Outcome<T>,
    ) -> Result<(T, Reservation<'static>), Denial> {
        let Request { card, ceilings, .. } = *request;
        let (reclaim, bytes) = (self.reclaim.wait(), cost());
        reclaim.before_growth(card, bytes);
        let reserved = self.reserve(request, bytes).or_else(|| {
            reclaim.give_back_idle(card);
            self.if_really_free(request, card.account.reserve_again(cost(), ceilings)?)
        });
        let reserved = reserved.ok_or(Denial::Ours)?;
        let made = match call() {
            // A process that only watches must not change what happens.
            Err(CUDA_ERROR_OUT_OF_MEMORY)
                if request.limits.is_capped() && reclaim.relieve_driver(card) =>
            {
                call()
            }
            made => made,
        };
        Ok((made.map_err(Denial::Drivers)?, reserved))
    }

    /// Records how the request ended, and gives the program's answer.
    pub fn answer<T>(&self, request: &Request, ending: Result<T, Denial>) -> Outcome<T> {
        ending
            .inspect(|_| self.refusals.granted(request.size))
            .map_err(|denial| self.refusals.refuse(request.card, request.size, denial))
    }

    /// Sets `bytes` aside if they fit as things stand.
    pub fn reserve(&self, request: &Request, bytes: u64) -> Option<Reservation<'static>> {
        let reserved = request.card.account.reserve(bytes, request.ceilings)?;
        self.if_really_free(request, reserved)
    }

    fn if_really_free(
        &self,
        request: &Request,
        reserved: Reservation<'static>,
    ) -> Option<Reservation<'static>> {
        let limits = &request.limits;
        if reserved.bytes() == 0 || (limits.headroom == 0 && limits.spill == 0) {
            return Some(reserved);
        }
        self.if_it_leaves_free(request.card, reserved, limits.headroom)
    }

    /// The reservation, if `margin` will still be really free once everything announced has arrived.
    pub fn if_it_leaves_free(
        &self,
        card: &Card,
        mut reserved: Reservation<'static>,
        margin: u64,
    ) -> Option<Reservation<'static>> {
        reserved.announce();
        // Another request that the driver grants between our two readings is counted twice: as
        // arriving, and as no longer free. So a shortage that this could explain is read again.
        for _ in 0..3 {
            let arriving = card.account.arriving();
            let Some(free) = self.contexts.real_free(card) else {
                return Some(reserved);
            };
            if free >= arriving.saturating_add(margin) {
                return Some(reserved);
            }
            if free < reserved.bytes().saturating_add(margin) {
                break;
            }
            std::thread::yield_now();
        }
        None
    }

    /// Whether use is more than `allowance` past what may be used, even with all that is idle gone.
    pub fn is_past(&self, request: &Request, allowance: u64) -> bool {
        let Request { card, ceilings, .. } = *request;
        let least_free = request.limits.headroom.saturating_sub(allowance);
        let is_short = |free: u64| free < least_free;
        let is_past = || {
            card.account.is_above(ceilings, allowance)
                || (least_free > 0 && self.contexts.real_free(card).is_some_and(is_short))
        };
        is_past() && {
            card.ledger.sweep();
            self.reclaim.wait().give_back_idle(card);
            is_past()
        }
    }
}
