//! What the program is shown: the same total and free, whichever library it asks.

use vramcap_core::history::{self, Peaks};
use vramcap_core::os::host_memory;
use vramcap_core::settings::Limits;
use vramcap_report::OverheadMethod;
use vramcap_report::Snapshot;

use super::admit::DRIVER_MARGIN;
use super::device::{Card, Cards, Contexts};
use super::lifecycle::Lifecycle;
use super::limits::Budgets;
use super::memory::Memory;
use super::overhead::Overhead;
use super::reclaim::Reclaimer;
use super::refusals::Refusals;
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
    pub(super) refusals: &'static Refusals,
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
            .totals_to_show(card)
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
        self.catch_up(card);
        let limits = self.budgets.own(card);
        // The driver is blind to others only where NVML cannot tell processes apart.
        let sees_all =
            self.overhead.method(card) == Some(OverheadMethod::PerProcess) && limits.headroom == 0;
        let real_free = || {
            if sees_all {
                card.available().or(free)
            } else {
                card.really_free(free)
            }
        };
        Ok(self.look(card, free, real_free))
    }

    pub fn by_nvml(&self, device: nvml::Device, free: u64) -> Option<Shown> {
        let card = self.cards.of_nvml(device)?;
        self.catch_up(card);
        let real_free = || {
            Some(
                self.contexts
                    .real_free(card)
                    .map_or(free, |it| it.min(free)),
            )
        };
        self.look(card, Some(free), real_free)
    }

    fn catch_up(&self, card: &'static Card) {
        self.refusals.count_unrepeated();
        self.reclaimer
            .catch_up(card, &self.budgets.in_force(card).ceilings());
    }

    fn spill_shown(&self, limits: &Limits) -> u64 {
        if self.shows_spill { limits.spill } else { 0 }
    }

    fn changes_answers(&self, limits: &Limits) -> bool {
        limits.is_capped() || self.spill_shown(limits) > 0
    }

    /// Other groups' reserves bind even a process that has no limit.
    fn changes_free(&self, card: &Card) -> bool {
        let in_force = self.budgets.in_force(card);
        self.changes_answers(&in_force.own)
            || card
                .account
                .surroundings(&in_force.ceilings())
                .have_reserves()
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
                .entries()
                .for_each(|it| history::LimitHistory(it).note_look(free));
        }
        shown
    }

    fn shown(&self, card: &'static Card, real_free: impl FnOnce() -> Option<u64>) -> Shown {
        let (totals, limits) = (self.budgets.totals_to_show(card), self.budgets.own(card));
        // TensorRT-LLM adds its pool's idle bytes to free, and asserts that the sum is within total.
        if card.account.held() > totals.own && self.memory.pools.idle(card) > totals.own {
            self.memory.pools.trim(card);
        }
        let spill = self.spill_shown(&limits);
        let margin = limits
            .headroom
            .max(if spill > 0 { DRIVER_MARGIN } else { 0 });
        let room = self.budgets.room(card, (&totals, margin), real_free);
        let mut free = match room.reserved {
            0 => room.bytes,
            // Anything beyond its reserve would move with what other groups do.
            reserved => room.bytes.min(reserved),
        };
        if spill > 0 {
            let left = card
                .host
                .room(&self.budgets.in_force(card).spill_ceilings(), None);
            free += left.bytes.min(host_memory::available());
        }
        Shown {
            free,
            total: totals.own.saturating_add(spill),
        }
    }

    /// None if CUDA has not started, or has no such device.
    pub fn stats(&self, device: CUdevice) -> Option<Stats> {
        let card = self.cards.of_device(device).ok()??;
        self.catch_up(card);
        let (limits, real_free) = (self.budgets.own(card), || self.contexts.real_free(card));
        let mut shown = self.shown(card, real_free);
        if !self.changes_free(card) {
            shown.free = real_free().unwrap_or(shown.free);
        }
        Some(Stats {
            group: Snapshot::of(card.entry).ok()?,
            shown,
            own_ceiling: limits.ceiling(),
            own_use: card.account.by_kind().sum(),
            recent_peak: Peaks(card.entry).recent(),
        })
    }
}
