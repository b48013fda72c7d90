//! The record of live blocks, by address.
//!
//! A large block is charged its size, rounded up to pages. Small blocks share pages, which
//! [`SmallPages`] charges. A block from a pool costs nothing here, as the whole pool is charged.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;
use tracing::trace;
use vramcap_core::account::Claim;
use vramcap_core::ledger::NameId;
use vramcap_core::units::Kind;

use super::pools::Lease;
use super::queued_frees::QueuedFrees;
use super::small_pages::{Family, SmallPages, is_small};
use crate::driver::abi::*;
use crate::driver::{Outcome, memory};
use crate::policy::admit::Request;
use crate::policy::base::lock;
use crate::policy::device::{Card, Context, ContextId};
use crate::policy::refusals::Denial;
use crate::policy::unsettled;

/// Arrays have no address, so each is on record under a made-up one. No real pointer has this bit.
const MADE_UP: u64 = 1 << 62;
/// How long a block waits for another thread's block to take its gap. That thread's call may be
/// waiting for a kernel, and the kernel for this thread.
const LONGEST_WAIT_FOR_GAP: Duration = Duration::from_secs(2);

enum Block {
    Owned(Owned),
    Pooled(#[expect(dead_code, reason = "dropping it tells the pool")] Lease),
}

/// A block that ends with its context.
#[derive(Clone, Copy)]
struct Owned {
    card: &'static Card,
    size: u64,
    context: ContextId,
    kind: Kind,
    library: NameId,
}

impl Owned {
    fn is_small(&self) -> bool {
        is_small(self.card, self.size)
    }

    fn withdraw(&self) -> Claim<'static> {
        let bytes = self.card.round_to_pages(self.size);
        self.card.account.withdraw(bytes, self.kind, self.library)
    }
}

/// A block that the driver has made and that must be freed again, with what was claimed for it.
struct OverTheLimit(CUdeviceptr, Claim<'static>);

#[derive(Default)]
pub struct Blocks {
    record: Mutex<Record>,
    gap_filled: Condvar,
    queued: QueuedFrees<Claim<'static>>,
}

#[derive(Default)]
struct Record {
    blocks: FxHashMap<CUdeviceptr, Block>,
    pages: SmallPages,
    pages_made_up: u64,
}

impl Blocks {
    /// `call` makes the block, and gives its address (an array has none) and its true size. Returns
    /// the address that the block is on record under.
    pub fn allocate(
        &self,
        request: &Request,
        family: Family,
        call: impl Fn() -> Outcome<(Option<CUdeviceptr>, u64)>,
    ) -> Result<CUdeviceptr, Denial> {
        let (card, size) = (request.card, request.size);
        let place = |cost| {
            let (made, claim) = request.place(|| cost, &call)?;
            Ok(self.add(request, family, made, claim))
        };
        let added = match place(card.round_to_pages(size)) {
            // With no room for a new page, a small block may still fit in an old one.
            Err(Denial::Ours) if is_small(card, size) && self.find_gap(card, family, size) => {
                let placed = unsettled::during(|| place(0));
                lock(&self.record).pages.stop_counting_on_gap();
                self.gap_filled.notify_all();
                placed
            }
            placed => placed,
        }?;
        added.map_err(|OverTheLimit(address, _until_freed)| {
            let _ = unsettled::during(|| memory::free(address));
            Denial::Ours
        })
    }

    /// Whether a page that is paid for has room for the block. If so, the block counts on that gap.
    ///
    /// Blocks take turns at this, because two that counted on one gap would make the driver take a
    /// page past the limit. After a long wait that is risked, and the page is given back at once.
    fn find_gap(&self, card: &'static Card, family: Family, size: u64) -> bool {
        let is_taken = |record: &mut Record| record.pages.is_gap_counted_on();
        let waited =
            self.gap_filled
                .wait_timeout_while(lock(&self.record), LONGEST_WAIT_FOR_GAP, is_taken);
        let (mut record, _) = waited.unwrap_or_else(PoisonError::into_inner);
        record.count_on_gap(card, family, size)
    }

    /// Records a block that the driver has made. It costs more than was claimed if its pitch is
    /// wider than we guessed, or if the driver took a new page in place of a gap.
    fn add(
        &self,
        request: &Request,
        (context, kind): Family,
        (address, size): (Option<CUdeviceptr>, u64),
        mut claim: Claim<'static>,
    ) -> Result<CUdeviceptr, OverTheLimit> {
        let card = request.card;
        let block = Owned {
            card,
            size,
            context,
            kind,
            library: request.holder(size),
        };
        loop {
            let added = lock(&self.record).add(address, block, claim);
            claim = match added {
                Ok(address) => {
                    trace!("allocated {size} bytes at {address:#x}");
                    return Ok(address);
                }
                Err(too_little) => too_little,
            };
            let shortfall = card.round_to_pages(size) - claim.bytes();
            // The card had room for it, so only the limits are checked.
            claim.absorb(
                match (card.account.claim(shortfall, &request.ceilings), address) {
                    (Some(more), _) => more,
                    (None, None) => card.account.force(shortfall),
                    (None, Some(address)) => return Err(OverTheLimit(address, claim)),
                },
            );
        }
    }

    pub fn add_pooled(&self, address: CUdeviceptr, block: Lease) {
        lock(&self.record).insert(address, Block::Pooled(block));
    }

    /// Frees a block, in stream order if there is a `stream`. None if it is not on record.
    pub fn free(
        &self,
        address: CUdeviceptr,
        stream: Option<CUstream>,
        call: impl Fn() -> Outcome,
    ) -> Option<Outcome> {
        // Off the record first: the address may be handed out again before the call returns.
        let mut record = lock(&self.record);
        let block = record.blocks.remove(&address)?;
        let freed = match block {
            Block::Owned(small) if small.is_small() => {
                let place = (address, small.size);
                record.pages.free_began(place);
                drop(record);
                let outcome = call();
                let mut record = lock(&self.record);
                record.pages.free_ended(place);
                outcome.map(|()| record.pages.leave(small.card, place))
            }
            Block::Owned(whole) => {
                drop(record);
                let bytes = whole.withdraw();
                match call() {
                    Ok(()) => Ok(Some(bytes)),
                    Err(code) => {
                        bytes.commit(whole.kind, whole.library);
                        Err(code)
                    }
                }
            }
            Block::Pooled(_) => {
                drop(record);
                call().map(|()| None)
            }
        };
        Some(match freed {
            Ok(bytes) => {
                if let Some((stream, bytes)) = stream.zip(bytes) {
                    drop(self.queued.push(stream, bytes));
                }
                trace!("freed {address:#x}");
                Ok(())
            }
            Err(code) => {
                lock(&self.record).insert(address, block);
                Err(code)
            }
        })
    }

    /// Whether the driver is freeing a small block, whose page it may have given back already.
    pub fn is_freeing(&self) -> bool {
        lock(&self.record).pages.is_freeing()
    }

    /// Credits the queued frees that their streams have reached.
    pub fn finish_frees(&self) {
        drop(self.queued.take_reached());
    }

    /// Credits a block that was freed in a way that no hook saw.
    pub fn forget(&self, address: CUdeviceptr) {
        let mut record = lock(&self.record);
        let block = record.blocks.remove(&address);
        record.credit(address, block);
    }

    pub fn contexts_ended(&self, ended: &[Context]) {
        let has_ended = |id| ended.iter().any(|context| context.id == id);
        let mut record = lock(&self.record);
        let is_gone =
            |_: &_, block: &mut _| matches!(block, Block::Owned(it) if has_ended(it.context));
        for (address, block) in record.blocks.extract_if(is_gone).collect::<Vec<_>>() {
            record.credit(address, Some(block));
        }
        drop(record);
        drop(self.queued.take_ended(ended, |_| false));
    }
}

impl Record {
    /// Returns `claim` as the error if it cannot pay for the block.
    fn add(
        &mut self,
        address: Option<CUdeviceptr>,
        block: Owned,
        mut claim: Claim<'static>,
    ) -> Result<CUdeviceptr, Claim<'static>> {
        let address = address.unwrap_or_else(|| self.make_up_address(&block));
        let Owned { card, size, .. } = block;
        if block.is_small() {
            let family = (block.context, block.kind);
            self.pages.enter(card, family, (address, size), claim)?;
        } else if claim.bytes() >= card.round_to_pages(size) {
            claim.resize(card.round_to_pages(size));
            claim.commit(block.kind, block.library);
        } else {
            return Err(claim);
        }
        self.insert(address, Block::Owned(block));
        Ok(address)
    }

    /// If the address is on record already, its old block was freed in a way that no hook saw.
    fn insert(&mut self, address: CUdeviceptr, block: Block) {
        let stale = self.blocks.insert(address, block);
        self.credit(address, stale);
    }

    fn credit(&mut self, address: CUdeviceptr, block: Option<Block>) {
        match block {
            Some(Block::Owned(small)) if small.is_small() => {
                drop(self.pages.leave(small.card, (address, small.size)));
            }
            Some(Block::Owned(whole)) => drop(whole.withdraw()),
            Some(Block::Pooled(_)) | None => {}
        }
    }

    fn count_on_gap(&mut self, card: &'static Card, family: Family, size: u64) -> bool {
        let size_at = |address| match self.blocks.get(&address)? {
            Block::Owned(block) => Some(block.size),
            Block::Pooled(_) => None,
        };
        let places = (family.1 != Kind::Array).then_some(&size_at as _);
        let has_gap = self.pages.with_room(card, family, size, places).is_some();
        if has_gap {
            self.pages.start_counting_on_gap(card);
        }
        has_gap
    }

    /// A small array gets an address in a page of arrays that has room, so that they share its charge.
    fn make_up_address(&mut self, array: &Owned) -> CUdeviceptr {
        let (card, family) = (array.card, (array.context, array.kind));
        let roomy = self.pages.with_room(card, family, array.size, None);
        let page = roomy.unwrap_or_else(|| {
            self.pages_made_up = card.round_to_pages(self.pages_made_up + 1);
            MADE_UP | self.pages_made_up
        });
        let mut addresses = page..;
        addresses
            .find(|it| !self.blocks.contains_key(it))
            .unwrap_or(page)
    }
}
