//! Whether the footprint may grow, and what is given back to let it.

use vramcap_core::ledger::{Ceilings, Kind, Reservation};

use super::card::Card;
use super::control::Terms;
use super::{Process, lock};
use crate::driver::Outcome;
use crate::driver::abi::CUDA_ERROR_OUT_OF_MEMORY;

impl Process {
    /// Reserves `cost`, giving back what is idle before it gives up. Trimming can change the cost.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        card: &'static Card,
        terms: Terms,
        cost: impl Fn() -> u64,
    ) -> Option<Reservation<'static>> {
        let bytes = cost();
        if card.pacing.is_due(bytes) {
            self.check_overhead(card);
        }
        self.reserve(card, terms, bytes)
            .or_else(|| self.admit_after_trimming(card, terms.ceilings, cost))
    }

    #[cold]
    fn admit_after_trimming(
        &self,
        card: &'static Card,
        ceilings: Ceilings,
        cost: impl Fn() -> u64,
    ) -> Option<Reservation<'static>> {
        self.give_back_idle_memory(card);
        self.reserve(
            card,
            Terms {
                ceilings,
                ..self.terms(card)
            },
            cost(),
        )
    }

    #[inline(always)]
    pub(super) fn reserve(
        &self,
        card: &'static Card,
        terms: Terms,
        bytes: u64,
    ) -> Option<Reservation<'static>> {
        let reservation = card.account.reserve(bytes, terms.ceilings)?;
        if bytes == 0 || !terms.minds_real_free() {
            return Some(reservation);
        }
        self.if_it_leaves_free(card, reservation, terms.headroom)
    }

    /// The reservation, if `margin` will still be really free once everything announced has arrived.
    pub(super) fn if_it_leaves_free<'a>(
        &self,
        card: &Card,
        mut reservation: Reservation<'a>,
        margin: u64,
    ) -> Option<Reservation<'a>> {
        reservation.announce();
        // A rival's bytes count twice if they arrive between the two readings, so look again.
        for _ in 0..3 {
            let arriving = card.account.arriving();
            let Some(free) = self.real_free(card) else {
                return Some(reservation);
            };
            if free >= arriving.saturating_add(margin) {
                return Some(reservation);
            }
            if free < reservation.bytes().saturating_add(margin) {
                break;
            }
            std::thread::yield_now();
        }
        None
    }

    /// Trims this process's pools and graph memory, and drops charges that have gone stale.
    #[cold]
    pub(super) fn give_back_idle_memory(&self, card: &'static Card) {
        self.collect_returned_memory();
        self.trim_pools(card);
        self.trim_graphs(card);
        let is_unconfirmed = lock(&card.overhead).is_unconfirmed;
        if card.account.by_kind().of(Kind::Overhead) > 0
            && (is_unconfirmed || card.pacing.may_check_early())
        {
            self.check_overhead(card);
        }
    }

    /// Credits what the driver has taken back since we last looked.
    pub fn collect_returned_memory(&self) {
        self.refresh_pools();
        self.finish_frees();
    }

    /// Makes the program's call, and once more if it ran out while we had idle memory.
    #[inline(always)]
    pub(super) fn call_driver<T>(
        &self,
        card: &'static Card,
        call: impl Fn() -> Outcome<T>,
    ) -> Outcome<T> {
        match call() {
            // A process that only watches must not change what happens.
            Err(CUDA_ERROR_OUT_OF_MEMORY)
                if self.limits(card).own.is_capped() && self.idle_in_pools(card) > 0 =>
            {
                self.trim_pools(card);
                call()
            }
            result => result,
        }
    }
}
