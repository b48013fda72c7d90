//! What the program is shown: the same total and free, whichever library it asks.

use vramcap_core::ledger::OverheadMethod;

use super::card::Card;
use super::{Process, lock};
use crate::driver::abi::CUdevice;
use crate::driver::{Outcome, context, nvml};

#[derive(Clone, Copy)]
pub struct Shown {
    pub free: u64,
    pub total: u64,
}

/// A card's figures, for the C API.
pub struct Stats {
    pub shown: Shown,
    pub real_total: u64,
    pub limit: u64,
    pub used: u64,
    pub process_used: u64,
    pub peak: u64,
    pub spilled: u64,
    pub spilled_peak: u64,
    pub refusals: u64,
    pub largest_refused: u64,
}

impl Process {
    /// What is really free. WSL's driver may not see what Windows holds, so NVML has a say too.
    pub(super) fn real_free(&self, card: &Card) -> Option<u64> {
        let is_current = card
            .ordinal
            .get()
            .is_some_and(|device| context::current_device() == Ok(*device));
        self.lower_with_nvml(
            card,
            is_current.then(context::free_memory).and_then(Result::ok),
        )
        .or_else(|| context::within(self.contexts.any_on(card)?, context::free_memory).ok())
    }

    fn lower_with_nvml(&self, card: &Card, by_driver: Option<u64>) -> Option<u64> {
        by_driver
            .into_iter()
            .chain(card.nvml.and_then(nvml::Device::free))
            .min()
    }

    /// Notes what programs outside the group hold, if that has not been done.
    pub(super) fn take_first_look(&self, card: &Card, real_free: impl FnOnce() -> Option<u64>) {
        let ledger = self.ledger();
        if ledger.others(card.id).is_none()
            && let Some(free) = real_free()
        {
            let taken = ledger.identity(card.id).real_total.saturating_sub(free);
            ledger.sweep();
            ledger.note_others(card.id, taken.saturating_sub(ledger.used(card.id)));
        }
    }

    /// The totals of the group and of this process.
    pub(super) fn totals(&self, card: &Card) -> (u64, u64) {
        let limits = self.limits(card);
        if limits.own.headroom > 0 {
            // With neither NVML nor a context, only a context of our own can tell.
            let borrow_context =
                || context::within_primary(*card.ordinal.get()?, context::free_memory).ok();
            self.take_first_look(card, || self.real_free(card).or_else(borrow_context));
        }
        let others = self.ledger().others(card.id).unwrap_or(0);
        (limits.group.total(others), limits.own.total(others))
    }

    fn is_capped(&self, card: &Card) -> bool {
        self.limits(card).own.is_capped()
    }

    /// None, here and below, leaves the real answer as it is.
    pub fn shown_total(&self, device: CUdevice) -> Outcome<Option<u64>> {
        Ok(self
            .card(device)?
            .filter(|card| self.is_capped(card))
            .map(|card| self.totals(card).1))
    }

    /// The current context's figures, given what the driver said is free.
    pub fn shown_by_driver(&self, free: Option<u64>) -> Outcome<Option<Shown>> {
        let Some((_, card)) = self.current_context()? else {
            return Ok(None);
        };
        self.catch_up(card);
        // The driver is blind to others only where NVML cannot tell processes apart.
        let sees_all = lock(&card.overhead).method() == Some(OverheadMethod::PerProcess)
            && self.terms(card).headroom == 0;
        let real_free = || {
            if sees_all {
                free
            } else {
                self.lower_with_nvml(card, free)
            }
        };
        Ok(self.is_capped(card).then(|| self.shown(card, real_free)))
    }

    pub fn shown_by_nvml(&self, device: nvml::Device, free: u64) -> Option<Shown> {
        let card = self.card_of_nvml(device)?;
        self.catch_up(card);
        self.is_capped(card).then(|| {
            self.shown(card, || {
                Some(self.real_free(card).map_or(free, |real| real.min(free)))
            })
        })
    }

    /// Brings the books up to date with what happened behind our back.
    fn catch_up(&self, card: &'static Card) {
        self.collect_returned_memory();
        self.refresh_graphs_if_any(card);
        if card.pacing.may_check_early() {
            self.check_overhead(card);
        }
        self.ledger().sweep_if_due();
    }

    fn shown(&self, card: &'static Card, real_free: impl FnOnce() -> Option<u64>) -> Shown {
        let (group_total, total) = self.totals(card);
        // TensorRT-LLM adds its pool's idle bytes to free, and asserts that the sum is within total.
        if self.idle_in_pools(card) > total {
            self.trim_pools(card);
        }
        let real_free = real_free()
            .unwrap_or(u64::MAX)
            .saturating_sub(card.account.arriving());
        let free = group_total
            .saturating_sub(card.account.held_by_group())
            .min(total.saturating_sub(card.account.held()))
            .min(real_free.saturating_sub(self.terms(card).headroom));
        Shown { free, total }
    }

    /// None if CUDA has not started, or has no such device.
    pub fn stats(&self, device: CUdevice) -> Option<Stats> {
        let card = self.card(device).ok()??;
        let (ledger, limits) = (self.ledger(), self.limits(card).own);
        self.catch_up(card);
        let mut shown = self.shown(card, || self.real_free(card));
        if !limits.is_capped() {
            shown.free = self.real_free(card).unwrap_or(shown.free);
        }
        Some(Stats {
            shown,
            real_total: limits.real_total,
            limit: limits.ceiling(),
            used: ledger.used(card.id),
            process_used: card.account.by_kind().sum(),
            peak: ledger.recent_peak(card.id),
            spilled: ledger.spilled(card.id),
            spilled_peak: ledger.spilled_peak(card.id),
            refusals: ledger.refusals(card.id),
            largest_refused: ledger.largest_refused(card.id),
        })
    }
}
