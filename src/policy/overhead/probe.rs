//! Reads the card, at moments when its figures and the ledger's can be compared.

use vramcap_core::ledger::Kind;
use vramcap_core::overhead::CONTEXT_BOUND;

use crate::driver::{context, nvml};
use crate::policy::admit::Admission;
use crate::policy::device::{Card, Contexts};
use crate::policy::memory::Memory;
use crate::policy::unsettled;

pub struct Probe {
    pub contexts: &'static Contexts,
    pub admission: &'static Admission,
    pub memory: &'static Memory,
}

impl Probe {
    /// What is taken on the card that the group has not charged as blocks.
    pub fn unexplained(&self, card: &Card) -> Option<u64> {
        let blocks = || {
            let kinds = card.ledger.by_kind(card.id);
            // Managed memory takes nothing until it is touched, so it explains nothing for certain.
            kinds.sum() - kinds.of(Kind::Overhead) - kinds.of(Kind::Managed)
        };
        let before = blocks();
        // One source throughout, because the driver's and NVML's figures may differ.
        let free = card.nvml.and_then(nvml::Device::free);
        let free = free.or_else(|| self.contexts.real_free(card))?;
        let taken = card.real_total().saturating_sub(free);
        Some(taken.saturating_sub(before.min(blocks())))
    }

    /// Makes a second context only to measure it, twice over: as it comes and as it goes.
    pub fn scratch_context(&self, card: &'static Card, at_most: u64) -> Option<u64> {
        let request = self
            .admission
            .request(card, 2 * at_most.min(CONTEXT_BOUND), Kind::Overhead);
        let reserve = || request.reserve(request.size);
        let _room = request.limits.is_capped().then(reserve)??;
        let read = || self.unexplained(card);
        let before = read()?;
        let during = context::within_scratch(card.device(), || Ok(read())).ok()??;
        Some(during.saturating_sub(before.max(read()?)))
    }

    /// A number that stays the same for as long as our record does; none while a call is in flight.
    pub fn quiet_moment(&self, card: &Card) -> Option<u64> {
        // Reading a pool would charge again what a request in flight has reserved for it.
        card.account.settled_version()?;
        self.memory.pools.read_all(card);
        let is_moving = unsettled::is_any() || self.memory.blocks.is_freeing();
        (!is_moving).then(|| card.account.settled_version())?
    }
}
