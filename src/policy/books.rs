//! The record of every live block, and of the pages that small blocks share.

use std::collections::hash_map::Entry;
use std::ops::Range;

use rustc_hash::FxHashMap;
use vramcap_core::ledger::{Kind, NameId, Reservation, Tally};

use super::card::Card;
use super::contexts::{ContextId, Contexts};
use super::pools::PoolId;
use crate::driver::abi::CUdeviceptr;

/// How the driver aligns blocks within a page.
const ALIGNMENT: u64 = 512;
/// Keeps a refusal quick where thousands of pages have only crumbs left.
const PAGES_SEARCHED: usize = 64;

/// Kept to 16 bytes: there may be millions.
#[derive(Clone, Copy)]
pub(super) enum Block {
    /// Memory of its own, or a part of a shared page, that ends with its context.
    Owned {
        size: u64,
        context: ContextId,
        kind: Kind,
        library: NameId,
    },
    /// Paid for by its pool's reserve.
    Pooled { size: u64, pool: PoolId },
}

const _: () = assert!(size_of::<Block>() == 16);

/// A block that is off the record, with the bytes that come back once the driver has freed it.
pub(super) type Removed = (Block, Option<Reservation<'static>>);

struct Page {
    filled: u64,
    context: ContextId,
    kind: Kind,
}

#[derive(Default)]
pub(super) struct Books {
    pub tally: Tally,
    blocks: FxHashMap<CUdeviceptr, Block>,
    pages: FxHashMap<CUdeviceptr, Page>,
    /// Arrays have no address, so each is on record under a made-up one.
    pub arrays: FxHashMap<usize, CUdeviceptr>,
    made_up_addresses: u64,
}

/// No real pointer has this bit.
const MADE_UP: u64 = 1 << 62;

/// The page that a block shares with others, if it is small enough to.
#[inline]
fn shared_page(card: &Card, pointer: CUdeviceptr, size: u64) -> Option<CUdeviceptr> {
    card.is_small(size).then(|| pointer & !(card.page() - 1))
}

impl Books {
    /// By how much the footprint grew when the driver placed a block at `pointer`.
    #[inline]
    pub fn cost(&self, card: &Card, pointer: CUdeviceptr, size: u64) -> u64 {
        match shared_page(card, pointer, size) {
            Some(page) if self.pages.contains_key(&page) => 0,
            _ => card.round_to_pages(size),
        }
    }

    /// A page that is paid for and may well have room for `size`.
    pub fn page_with_room(
        &self,
        card: &Card,
        context: ContextId,
        kind: Kind,
        size: u64,
    ) -> Option<CUdeviceptr> {
        shared_page(card, 0, size)?;
        let fits = |address: u64, page: &Page| {
            (page.context, page.kind) == (context, kind)
                && (address & MADE_UP != 0) == (kind == Kind::Array)
                && page.filled + size.next_multiple_of(ALIGNMENT) <= card.page()
        };
        let candidates = self
            .pages
            .iter()
            .filter(|(address, page)| fits(**address, page));
        let mut candidates = candidates.map(|(address, _)| *address).take(PAGES_SEARCHED);
        candidates.find(|page| kind == Kind::Array || self.has_gap(*page..page + card.page(), size))
    }

    fn has_gap(&self, page: Range<CUdeviceptr>, size: u64) -> bool {
        let (mut gap_start, mut address) = (page.start, page.start);
        while address < page.end && address - gap_start < size {
            if let Some(Block::Owned { size: taken, .. }) = self.blocks.get(&address) {
                address += taken.next_multiple_of(ALIGNMENT);
                gap_start = address;
            } else {
                address += ALIGNMENT;
            }
        }
        address - gap_start >= size
    }

    /// An address for an array: within a page of small arrays where one has room.
    pub fn make_up_address(&mut self, card: &Card, context: ContextId, size: u64) -> CUdeviceptr {
        let page = self
            .page_with_room(card, context, Kind::Array, size)
            .unwrap_or_else(|| {
                self.made_up_addresses += card.page();
                MADE_UP | card.round_to_pages(self.made_up_addresses)
            });
        (page..)
            .find(|address| !self.blocks.contains_key(address))
            .unwrap_or(page)
    }

    /// Records `block`, and charges for it out of `reserved`, whatever the ceiling.
    ///
    /// Returns a record that was at that address still: its memory went without our seeing it.
    #[inline]
    pub fn insert(
        &mut self,
        contexts: &Contexts,
        pointer: CUdeviceptr,
        block: Block,
        reserved: Option<Reservation<'static>>,
    ) -> Option<Block> {
        if let Block::Owned {
            size,
            context,
            kind,
            mut library,
        } = block
        {
            let card = contexts.card(context);
            let mut cost = card.round_to_pages(size);
            if let Some(page) = shared_page(card, pointer, size) {
                let page = self.pages.entry(page).or_insert(Page {
                    filled: 0,
                    context,
                    kind,
                });
                cost = if page.filled == 0 { cost } else { 0 };
                page.filled += size.next_multiple_of(ALIGNMENT);
                library = NameId::UNKNOWN;
            }
            if cost > 0 {
                let mut reservation = reserved.unwrap_or_else(|| card.account.force(0));
                reservation.resize(cost);
                self.tally.commit(reservation, kind, library);
            }
        }
        let stale = self.blocks.insert(pointer, block)?;
        drop(self.discharge(contexts, pointer, stale));
        Some(stale)
    }

    #[inline]
    pub fn is_in_shared_page(&self, contexts: &Contexts, pointer: CUdeviceptr) -> bool {
        matches!(self.blocks.get(&pointer), Some(Block::Owned { size, context, .. }) if contexts.card(*context).is_small(*size))
    }

    /// Takes a block off the record.
    #[inline]
    pub fn remove(&mut self, contexts: &Contexts, pointer: CUdeviceptr) -> Option<Removed> {
        let block = self.blocks.remove(&pointer)?;
        Some((block, self.discharge(contexts, pointer, block)))
    }

    #[inline]
    fn discharge(
        &mut self,
        contexts: &Contexts,
        pointer: CUdeviceptr,
        block: Block,
    ) -> Option<Reservation<'static>> {
        let Block::Owned {
            size,
            context,
            kind,
            library,
        } = block
        else {
            return None;
        };
        let card = contexts.card(context);
        let Some(page) = shared_page(card, pointer, size) else {
            return Some(self.tally.withdraw(
                &card.account,
                card.round_to_pages(size),
                kind,
                library,
            ));
        };
        let Entry::Occupied(mut page) = self.pages.entry(page) else {
            return None;
        };
        page.get_mut().filled = page
            .get()
            .filled
            .saturating_sub(size.next_multiple_of(ALIGNMENT));
        let page = (page.get().filled == 0).then(|| page.remove())?;
        let card = contexts.card(page.context);
        Some(
            self.tally
                .withdraw(&card.account, card.page(), page.kind, NameId::UNKNOWN),
        )
    }

    /// Credits all that ended with these contexts.
    pub fn forget_contexts(&mut self, contexts: &Contexts, ended: &[ContextId]) {
        let is_gone = |_: &CUdeviceptr, block: &mut Block| matches!(block, Block::Owned { context, .. } if ended.contains(context));
        let gone: Vec<_> = self.blocks.extract_if(is_gone).collect();
        for (pointer, block) in gone {
            drop(self.discharge(contexts, pointer, block));
        }
        self.arrays
            .retain(|_, address| self.blocks.contains_key(address));
    }
}
