//! What the program is shown: the same total and free, whichever library it asks.

use vramcap_core::ledger::OverheadMethod;
use vramcap_core::snapshot::Snapshot;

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
        let total = self.budgets.totals(card).1;
        self.memory.segments.total_shown(total);
        Ok(self.budgets.own(card).is_capped().then_some(total))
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
        Ok(limits.is_capped().then(|| self.shown(card, real_free)))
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
        self.budgets
            .own(card)
            .is_capped()
            .then(|| self.shown(card, real_free))
    }

    fn shown(&self, card: &'static Card, real_free: impl FnOnce() -> Option<u64>) -> Shown {
        let (group_total, total) = self.budgets.totals(card);
        // TensorRT-LLM adds its pool's idle bytes to free, and asserts that the sum is within total.
        if card.account.held() > total && self.memory.pools.idle(card) > total {
            self.memory.pools.trim(card);
        }
        let real_free = real_free()
            .unwrap_or(u64::MAX)
            .saturating_sub(card.account.arriving());
        let free = group_total
            .saturating_sub(card.account.held_by_group())
            .min(total.saturating_sub(card.account.held()))
            .min(real_free.saturating_sub(self.budgets.own(card).headroom));
        Shown { free, total }
    }

    /// None if CUDA has not started, or has no such device.
    pub fn stats(&self, device: CUdevice) -> Option<Stats> {
        let card = self.cards.of_device(device).ok()??;
        self.reclaimer.catch_up(card);
        let (limits, real_free) = (self.budgets.own(card), || self.contexts.real_free(card));
        let mut shown = self.shown(card, real_free);
        if !limits.is_capped() {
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
