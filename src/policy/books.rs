//! The record of every live block, and of the pages that small blocks share.

use std::collections::hash_map::Entry;
use std::ops::Range;

use rustc_hash::FxHashMap;
use vramcap_core::ledger::{Kind, NameId, Reservation, Tally};

use super::card::{Card, Cards};
use super::contexts::ContextId;
use super::handles::Handles;
use super::page_gate::{InnerCount, PageGate, Passage};
use super::pools::PoolId;
use crate::driver::abi::CUdeviceptr;

/// How the driver aligns blocks within a page.
const ALIGNMENT: u64 = 512;
/// Keeps a refusal quick where thousands of pages have only crumbs left.
const PAGES_SEARCHED: usize = 64;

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

/// A block as it is stored. There may be millions; and two plain words are written and read back
/// without the stall that a struct of small fields costs.
#[derive(Clone, Copy)]
pub(super) struct Packed(u64, u64);

/// In place of a kind.
const POOLED: u64 = 0xff;

impl From<Block> for Packed {
    #[inline(always)]
    fn from(block: Block) -> Self {
        match block {
            Block::Owned {
                size,
                context,
                kind,
                library,
            } => Self(
                size,
                (u64::from(context.0) << 32) | (u64::from(library.0) << 16) | kind as u64,
            ),
            Block::Pooled { size, pool } => Self(size, (u64::from(pool.0) << 32) | POOLED),
        }
    }
}

impl From<Packed> for Block {
    #[inline(always)]
    fn from(Packed(size, rest): Packed) -> Self {
        let owner = (rest >> 32) as u32;
        match Kind::ALL.get(usize::from(rest as u8)) {
            Some(&kind) => Self::Owned {
                size,
                context: ContextId(owner),
                kind,
                library: NameId((rest >> 16) as u16),
            },
            None => Self::Pooled {
                size,
                pool: PoolId(owner),
            },
        }
    }
}

/// A block that is off the record.
pub(super) struct Removed<'a> {
    pub block: Block,
    /// What comes back once the driver has freed it.
    pub bytes: Option<Reservation<'static>>,
    /// A small block's gap must not be counted on before the driver has it.
    pub passage: Option<Passage<'a>>,
}

/// The block is small, and another is counting on the gaps as they are.
pub(super) struct GateIsShut;

struct Page {
    filled: u64,
    context: ContextId,
    kind: Kind,
}

#[derive(Default)]
pub(super) struct Books {
    pub tally: Tally,
    pub handles: Handles,
    pub small_calls: InnerCount,
    blocks: FxHashMap<CUdeviceptr, Packed>,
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
            if let Some(Packed(taken, _)) = self.blocks.get(&address) {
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
    #[inline(always)]
    pub fn insert(
        &mut self,
        cards: &Cards,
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
            let card = context.card(cards);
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
        let stale = self.blocks.insert(pointer, block.into())?;
        self.discharge_stale(cards, pointer, stale);
        Some(stale.into())
    }

    /// Takes a block off the record, to be freed.
    #[inline(always)]
    pub fn take<'a>(
        &mut self,
        cards: &Cards,
        gate: &'a PageGate,
        pointer: CUdeviceptr,
    ) -> Result<Option<Removed<'a>>, GateIsShut> {
        let Some(block) = self.blocks.remove(&pointer).map(Block::from) else {
            return Ok(None);
        };
        let is_small = matches!(block, Block::Owned { size, context, .. } if context.card(cards).is_small(size));
        let (bytes, passage) = if !is_small {
            (self.discharge(cards, pointer, block), None)
        } else if let Some(passage) = gate.enter_with(&mut self.small_calls) {
            (None, Some(passage))
        } else {
            self.blocks.insert(pointer, block.into());
            return Err(GateIsShut);
        };
        Ok(Some(Removed {
            block,
            bytes,
            passage,
        }))
    }

    /// Ends a small block's free. Any sooner, and a neighbour's free would credit a page that the
    /// driver still holds for this one.
    #[inline(always)]
    pub fn leave_page(
        &mut self,
        cards: &Cards,
        pointer: CUdeviceptr,
        block: Block,
        passage: Passage<'_>,
    ) -> Option<Reservation<'static>> {
        passage.leave_with(&mut self.small_calls);
        self.discharge(cards, pointer, block)
    }

    /// Credits a block that went without our seeing it.
    pub fn forget(&mut self, cards: &Cards, pointer: CUdeviceptr) {
        if let Some(block) = self.blocks.remove(&pointer) {
            self.discharge_stale(cards, pointer, block);
        }
    }

    #[cold]
    fn discharge_stale(&mut self, cards: &Cards, pointer: CUdeviceptr, block: Packed) {
        drop(self.discharge(cards, pointer, block.into()));
    }

    #[inline(always)]
    fn discharge(
        &mut self,
        cards: &Cards,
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
        let card = context.card(cards);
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
        let card = page.context.card(cards);
        Some(
            self.tally
                .withdraw(&card.account, card.page(), page.kind, NameId::UNKNOWN),
        )
    }

    /// Credits all that ended with these contexts.
    pub fn forget_contexts(&mut self, cards: &Cards, ended: &[ContextId]) {
        let is_gone = |_: &CUdeviceptr, block: &mut Packed| matches!((*block).into(), Block::Owned { context, .. } if ended.contains(&context));
        let gone: Vec<_> = self.blocks.extract_if(is_gone).collect();
        for (pointer, block) in gone {
            self.discharge_stale(cards, pointer, block);
        }
        self.arrays
            .retain(|_, address| self.blocks.contains_key(address));
    }
}
