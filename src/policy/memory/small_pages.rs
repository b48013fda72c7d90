//! The pages that small blocks share. A page is charged from its first block to its last.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use vramcap_core::account::{Charge, Claim};
use vramcap_core::ledger::CardId;
use vramcap_core::units::Kind;

use crate::driver::abi::CUdeviceptr;
use crate::policy::device::{Card, ContextId};

/// How the driver aligns blocks within a page.
const ALIGNMENT: u64 = 512;
/// Keeps a refusal quick where thousands of pages have only crumbs left.
const PAGES_SEARCHED: usize = 64;

/// Only blocks of one context and kind share a page.
pub type Family = (ContextId, Kind);

struct Page {
    family: Family,
    filled: u64,
    charge: Charge,
}

#[derive(Default)]
pub struct SmallPages {
    pages: FxHashMap<CUdeviceptr, Page>,
    /// The pages, emptiest first. Kept only from the first search on: most programs make none.
    by_filling: Option<BTreeSet<(Family, u64, CUdeviceptr)>>,
    /// The address and size of each block whose free is in the driver now.
    freeing: Vec<(CUdeviceptr, u64)>,
    /// While a block counts on a gap, other calls may fill that gap or free its page. The driver
    /// then takes a new page for the block, so what those calls would give back is kept for it.
    kept_for_gap: Option<(CardId, Claim<'static>)>,
    /// How many blocks count on a gap now.
    counting_on_gaps: usize,
}

/// Whether a block of this size shares a page with others.
pub fn is_small(card: &Card, size: u64) -> bool {
    size <= card.page() / 2
}

fn page_of(card: &Card, address: CUdeviceptr) -> CUdeviceptr {
    address & !(card.page() - 1)
}

impl SmallPages {
    /// Puts a block in its page. If that is not paid for and `claim` cannot pay, it comes back.
    pub fn enter(
        &mut self,
        card: &'static Card,
        family: Family,
        (address, size): (CUdeviceptr, u64),
        mut claim: Claim<'static>,
    ) -> Result<(), Claim<'static>> {
        let start = page_of(card, address);
        if claim.bytes() < card.page() && !self.is_paid(start) {
            self.find_payment(card, family, &mut claim);
            if claim.bytes() < card.page() {
                return Err(claim);
            }
        }
        let page = self.pages.entry(start).or_insert_with(|| Page {
            family,
            filled: 0,
            charge: Charge::empty(&card.account, family.1),
        });
        let (family, before) = (page.family, page.filled);
        page.filled += size.next_multiple_of(ALIGNMENT);
        let after = page.filled;
        if page.charge.bytes() > 0 {
            drop(self.unless_kept(card, claim));
        } else {
            claim.resize(card.page());
            page.charge.restore(claim);
        }
        self.refile(family, start, before, after);
        Ok(())
    }

    fn is_paid(&self, start: CUdeviceptr) -> bool {
        let page = self.pages.get(&start);
        page.is_some_and(|page| page.charge.bytes() > 0)
    }

    /// The driver has taken a new page for a block that counted on a gap. If the only blocks of
    /// some page are being freed, that page is gone already, and its charge pays for the new one.
    fn find_payment(&mut self, card: &Card, family: Family, claim: &mut Claim<'static>) {
        if let Some((_, kept)) = self.kept_for_gap.take_if(|(id, _)| *id == card.id) {
            claim.absorb(kept);
        }
        for (address, _) in &self.freeing {
            let start = page_of(card, *address);
            let leaving = self.freeing.iter();
            let leaving = leaving.filter(|(other, _)| page_of(card, *other) == start);
            let leaving: u64 = leaving
                .map(|(_, size)| size.next_multiple_of(ALIGNMENT))
                .sum();
            if let Some(page) = self.pages.get_mut(&start)
                && (page.family, page.filled) == (family, leaving)
                && claim.bytes() < card.page()
            {
                claim.absorb(page.charge.withdraw_all());
            }
        }
    }

    /// Takes a block out of its page. Returns the page's bytes if that was its last.
    pub fn leave(
        &mut self,
        card: &Card,
        (address, size): (CUdeviceptr, u64),
    ) -> Option<Claim<'static>> {
        let start = page_of(card, address);
        let Entry::Occupied(mut page) = self.pages.entry(start) else {
            return None;
        };
        let (family, before) = (page.get().family, page.get().filled);
        let after = before.saturating_sub(size.next_multiple_of(ALIGNMENT));
        page.get_mut().filled = after;
        let bytes = (after == 0).then(|| page.remove().charge.withdraw_all());
        self.refile(family, start, before, after);
        self.unless_kept(card, bytes?)
    }

    fn unless_kept(&mut self, card: &Card, bytes: Claim<'static>) -> Option<Claim<'static>> {
        match &mut self.kept_for_gap {
            Some((id, kept)) if *id == card.id && kept.bytes() == 0 => kept.absorb(bytes),
            _ => return Some(bytes),
        }
        None
    }

    fn refile(&mut self, family: Family, start: CUdeviceptr, before: u64, after: u64) {
        if let Some(index) = &mut self.by_filling {
            index.remove(&(family, before, start));
            index.extend((after > 0).then_some((family, after, start)));
        }
    }

    /// A block stays in its page until the driver has freed it: any sooner, and its gap would be
    /// counted on too early.
    pub fn free_began(&mut self, block: (CUdeviceptr, u64)) {
        self.freeing.push(block);
    }

    pub fn is_freeing(&self) -> bool {
        !self.freeing.is_empty()
    }

    pub fn free_ended(&mut self, block: (CUdeviceptr, u64)) {
        if let Some(index) = self.freeing.iter().position(|other| *other == block) {
            self.freeing.swap_remove(index);
        }
    }

    /// A page whose free bytes come to `size`, in one piece if `size_at` tells where the blocks lie.
    pub fn with_room(
        &mut self,
        card: &Card,
        family: Family,
        size: u64,
        size_at: Option<&dyn Fn(CUdeviceptr) -> Option<u64>>,
    ) -> Option<CUdeviceptr> {
        let fullest =
            is_small(card, size).then(|| card.page() - size.next_multiple_of(ALIGNMENT))?;
        let index = self.by_filling.get_or_insert_with(|| {
            let pages = self.pages.iter();
            pages
                .map(|(start, page)| (page.family, page.filled, *start))
                .collect()
        });
        let roomy = index.range((family, 0, 0)..=(family, fullest, CUdeviceptr::MAX));
        let mut starts = roomy.take(PAGES_SEARCHED).map(|(.., start)| *start);
        let Some(size_at) = size_at else {
            return starts.next();
        };
        let freeing = |address| self.freeing.iter().find(|(other, _)| *other == address);
        let taken = |address| size_at(address).or_else(|| Some(freeing(address)?.1));
        starts.find(|start| has_gap(*start..start + card.page(), size, taken))
    }

    /// From now until [`Self::stop_counting_on_gap`], a block counts on a gap.
    pub fn start_counting_on_gap(&mut self, card: &'static Card) {
        self.counting_on_gaps += 1;
        self.kept_for_gap
            .get_or_insert_with(|| (card.id, card.account.force(0)));
    }

    pub fn stop_counting_on_gap(&mut self) {
        self.counting_on_gaps -= 1;
        self.kept_for_gap.take_if(|_| self.counting_on_gaps == 0);
    }

    pub fn is_gap_counted_on(&self) -> bool {
        self.counting_on_gaps > 0
    }
}

fn has_gap(
    page: std::ops::Range<CUdeviceptr>,
    size: u64,
    size_at: impl Fn(CUdeviceptr) -> Option<u64>,
) -> bool {
    let (mut gap_start, mut address) = (page.start, page.start);
    while address < page.end && address - gap_start < size {
        if let Some(taken) = size_at(address) {
            address += taken.next_multiple_of(ALIGNMENT);
            gap_start = address;
        } else {
            address += ALIGNMENT;
        }
    }
    address - gap_start >= size
}
