//! Reads the card, at moments when its figures and the ledger's can be compared.

use vramcap_core::overhead::{Books, CONTEXT_BOUND, Look, PLAUSIBLE, Processes};
use vramcap_core::units::Kind;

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

pub fn listed(card: &Card) -> Option<Processes> {
    card.nvml?.processes()
}

/// Over every member that this process can know of.
pub fn books(card: &Card) -> Books {
    let widest = card.account.widest();
    let (kinds, members) = (widest.by_kind(), widest.ledger.members());
    let versions = members
        .iter()
        .filter_map(|it| it.settled_version(widest.id));
    Books {
        blocks: kinds.blocks(),
        overhead: kinds
            .of(Kind::Overhead)
            .saturating_add(card.account.unseen_in(widest)),
        managed: kinds.uncertain(),
        in_flight: widest.held().saturating_sub(kinds.sum()),
        version: versions.map(|it| it.0).fold(0, u64::wrapping_add),
    }
}

impl Probe {
    /// One source throughout, because the driver's and NVML's figures may differ.
    fn free(&self, card: &Card) -> Option<u64> {
        let by_nvml = card.nvml.and_then(nvml::Device::free);
        by_nvml.or_else(|| self.contexts.real_free(card))
    }

    /// Where the card has no figure, every change in the ledgers counts as unexplained.
    pub fn look(&self, card: &Card) -> Look {
        let (before, free, after) = (books(card), self.free(card), books(card));
        Look {
            taken: free.map_or(0, |free| card.real_total().saturating_sub(free)),
            // A block that came or went meanwhile must not explain something else away.
            books: std::cmp::min_by_key(after, before, |it| it.blocks),
        }
    }

    /// What is taken on the card that the group has not charged as blocks. It is below 0 where another
    /// member's pool has shrunk unseen. None also if the card is full, since WSL's driver then keeps
    /// blocks on the host, and nobody can tell which.
    pub fn unexplained(&self, card: &Card) -> Option<i64> {
        let blocks = || card.entry.by_kind().blocks();
        let before = blocks();
        let free = self.free(card).filter(|it| *it > 0)?;
        let taken = card.real_total().saturating_sub(free);
        Some(taken as i64 - before.min(blocks()) as i64)
    }

    /// Makes a context only to measure it, twice over: as it comes and as it goes.
    pub fn scratch_context(&self, card: &Card) -> Option<[u64; 2]> {
        let read = || self.unexplained(card);
        let before = read()?;
        let during = context::within_scratch(card.device(), || Ok(read())).ok()??;
        Some([before, read()?].map(|it| (during - it).max(0) as u64))
    }

    /// The same beside one that seemed to take `taken`, if the budget has room for both.
    pub fn second_context(&self, card: &'static Card, taken: Option<u64>) -> Option<[u64; 2]> {
        let each = taken.unwrap_or(0).clamp(PLAUSIBLE, CONTEXT_BOUND);
        let request = self.admission.request(card, 2 * each, Kind::Overhead);
        let _room = request
            .limits
            .is_capped()
            .then(|| request.claim(request.size))??;
        self.scratch_context(card)
    }

    /// A value that stays the same for as long as our record does; none while a call is in flight.
    pub fn quiet_moment(&self, card: &Card) -> Option<(u64, u64)> {
        // Reading a pool would charge again what a request in flight has claimed for it.
        card.account.settled_version()?;
        self.memory.pools.read_all(card);
        let is_moving = unsettled::is_any() || self.memory.blocks.is_freeing();
        (!is_moving).then(|| card.account.settled_version())?
    }
}
