//! What the program is shown: the same total and free, whichever library it asks.

use vramcap_core::budget::Limits;
use vramcap_core::host_memory;
use vramcap_core::ledger::OverheadMethod;
use vramcap_core::snapshot::Snapshot;

use super::admit::DRIVER_MARGIN;
use super::device::{Card, Cards, Contexts};
use super::lifecycle::Lifecycle;
use super::limits::Budgets;
use super::memory::Memory;
use super::overhead::Overhead;
use super::reclaim::Reclaimer;
use crate::driver::abi::CUdevice;
use crate::driver::{Outcome, nvml};

#[derive(Clone, Copy)]
pub struct Shown {
    pub free: u64,
    pub total: u64,
}

/// A card as this process sees it, for the C API.
pub struct Stats {
    pub group: Snapshot,
    pub shown: Shown,
    pub own_ceiling: u64,
    pub own_use: u64,
    pub recent_peak: u64,
}

pub struct View {
    pub(super) shows_spill: bool,
    pub(super) cards: &'static Cards,
    pub(super) contexts: &'static Contexts,
    pub(super) budgets: &'static Budgets,
    pub(super) memory: &'static Memory,
    pub(super) overhead: &'static Overhead,
    pub(super) lifecycle: &'static Lifecycle,
    pub(super) reclaimer: &'static Reclaimer,
}

impl View {
    /// None, here and below, leaves the real answer as it is.
    pub fn total(&self, device: CUdevice) -> Outcome<Option<u64>> {
        let Some(card) = self.cards.of_device(device)? else {
            return Ok(None);
        };
        let limits = self.budgets.own(card);
        let total = self
            .budgets
            .totals(card)
            .own
            .saturating_add(self.spill_shown(&limits));
        self.memory.segments.total_shown(total);
        Ok(self.changes_answers(&limits).then_some(total))
    }

    /// The current context's figures, given what the driver said is free.
    pub fn by_driver(&self, free: Option<u64>) -> Outcome<Option<Shown>> {
        let Some(card) = self.lifecycle.current()?.map(|context| context.card) else {
            return Ok(None);
        };
        self.reclaimer.catch_up(card);
        let limits = self.budgets.own(card);
        // The driver is blind to others only where NVML cannot tell processes apart.
        let sees_all =
            self.overhead.method(card) == Some(OverheadMethod::PerProcess) && limits.headroom == 0;
        let real_free = || {
            if sees_all {
                free
            } else {
                card.lower_with_nvml(free)
            }
        };
        Ok(self.look(card, free, real_free))
    }

    pub fn by_nvml(&self, device: nvml::Device, free: u64) -> Option<Shown> {
        let card = self.cards.of_nvml(device)?;
        self.reclaimer.catch_up(card);
        let real_free = || {
            Some(
                self.contexts
                    .real_free(card)
                    .map_or(free, |it| it.min(free)),
            )
        };
        self.look(card, Some(free), real_free)
    }

    fn spill_shown(&self, limits: &Limits) -> u64 {
        if self.shows_spill { limits.spill } else { 0 }
    }

    fn changes_answers(&self, limits: &Limits) -> bool {
        limits.is_capped() || self.spill_shown(limits) > 0
    }

    /// Other groups' reserves bind even a process that has no limit.
    fn changes_free(&self, card: &Card) -> bool {
        let (limits, ceilings) = self.budgets.enforced(card);
        self.changes_answers(&limits) || card.account.standing(&ceilings, 0).is_some()
    }

    /// A verdict wants to know whether the program looked, and what it saw.
    fn look(
        &self,
        card: &'static Card,
        answered: Option<u64>,
        real_free: impl FnOnce() -> Option<u64>,
    ) -> Option<Shown> {
        let shown = self.changes_free(card).then(|| self.shown(card, real_free));
        if let Some(free) = shown.map(|shown| shown.free).or(answered) {
            card.account
                .in_each_ledger()
                .for_each(|(ledger, id)| ledger.note_look(id, free));
        }
        shown
    }

    fn shown(&self, card: &'static Card, real_free: impl FnOnce() -> Option<u64>) -> Shown {
        let (totals, limits) = (self.budgets.totals(card), self.budgets.own(card));
        // TensorRT-LLM adds its pool's idle bytes to free, and asserts that the sum is within total.
        if card.account.held() > totals.own && self.memory.pools.idle(card) > totals.own {
            self.memory.pools.trim(card);
        }
        let spill = self.spill_shown(&limits);
        let margin = limits
            .headroom
            .max(if spill > 0 { DRIVER_MARGIN } else { 0 });
        let real_free = real_free().unwrap_or(u64::MAX);
        let unclaimed = real_free.saturating_sub(card.account.arriving());
        let bound = match card.account.standing(&totals, 0) {
            // Anything beyond its reserve would move with what other groups do.
            Some(standing) if standing.reserved > 0 => standing.reserved.min(real_free),
            Some(standing) => unclaimed.saturating_sub(standing.unspent.saturating_add(margin)),
            None => unclaimed.saturating_sub(margin),
        };
        let mut free = card.account.room(&totals).min(bound);
        if spill > 0 {
            let left = card
                .host
                .room(&self.budgets.in_force(card).spill_ceilings());
            free += left.min(host_memory::available());
        }
        Shown {
            free,
            total: totals.own.saturating_add(spill),
        }
    }

    /// None if CUDA has not started, or has no such device.
    pub fn stats(&self, device: CUdevice) -> Option<Stats> {
        let card = self.cards.of_device(device).ok()??;
        self.reclaimer.catch_up(card);
        let (limits, real_free) = (self.budgets.own(card), || self.contexts.real_free(card));
        let mut shown = self.shown(card, real_free);
        if !self.changes_free(card) {
            shown.free = real_free().unwrap_or(shown.free);
        }
        Some(Stats {
            group: Snapshot::of(card.ledger, card.id).ok()?,
            shown,
            own_ceiling: limits.ceiling(),
            own_use: card.account.by_kind().sum(),
            recent_peak: card.ledger.recent_peak(card.id),
        })
    }
}
