//! Plain, pitched and managed blocks: their rounded size, or a share of a page.

use std::sync::atomic::Ordering::Relaxed;

use tracing::trace;
use vramcap_core::ledger::{Kind, Reservation};

use super::books::{Block, GateIsShut, Packed, Removed};
use super::brief_lock::wait_for;
use super::card::Card;
use super::contexts::ContextId;
use super::control::Terms;
use super::page_gate::Passage;
use super::refusal::Denial;
use super::{ABSURD, Process, lock};
use crate::driver::abi::*;
use crate::driver::stream::{self, Mark};
use crate::driver::{Outcome, memory};

#[derive(Clone, Copy)]
pub struct Request {
    /// For a pitched block this is a guess, until the driver has chosen the pitch.
    pub size: u64,
    pub kind: Kind,
    pub may_spill: bool,
}

/// Who made the memory.
pub enum Granted<T> {
    /// The program's own call has filled in its outputs.
    ByDriver,
    Spilled(T),
}

/// A block whose free is queued on a stream. Its bytes are charged until the stream gets there.
pub(super) struct FreeInFlight {
    mark: Mark,
    stream_context: Option<ContextId>,
    _bytes: Reservation<'static>,
}

const GATE_TRIES: usize = 64;

impl Process {
    /// `call` gives the block's address and true size.
    #[inline(always)]
    pub fn allocate(
        &'static self,
        request: Request,
        call: impl Fn() -> Outcome<(CUdeviceptr, u64)> + Copy,
    ) -> Outcome<Granted<CUdeviceptr>> {
        let Request {
            size,
            kind,
            may_spill,
        } = request;
        let is_free = size == 0 || (kind == Kind::Managed && self.settings.ignore_managed);
        let Some((context, card)) = self.current_context()?.filter(|_| !is_free) else {
            return call().map(|_| Granted::ByDriver);
        };
        let terms = self.terms(card);
        let granted = if size >= ABSURD {
            call().map(|_| Granted::ByDriver).map_err(Denial::Drivers)
        } else if terms.spills && may_spill {
            self.allocate_or_spill(card, context, size, &move |terms| {
                self.place(card, context, size, kind, terms, call)
            })
        } else {
            self.place(card, context, size, kind, terms, call)
                .map(|()| Granted::ByDriver)
        };
        granted
            .inspect(|_| self.granted(size))
            .map_err(|denial| self.refuse(card, size, denial))
    }

    /// Room for a block. With none for a new page, a small one may still fit in an old one.
    #[inline(always)]
    pub(super) fn admit_block(
        &self,
        card: &'static Card,
        context: ContextId,
        size: u64,
        kind: Kind,
        terms: Terms,
    ) -> Option<(Reservation<'static>, Option<Passage<'_>>)> {
        let cost = card.round_to_pages(size);
        match self.admit(card, terms, move || cost) {
            Some(reserved) => Some((
                reserved,
                card.is_small(size).then(|| self.page_gate.enter()),
            )),
            None => self
                .claim_gap(card, context, size, kind)
                .map(|alone| (card.account.force(0), Some(alone))),
        }
    }

    /// Gives up on the gate before long: a free that is in it may be waiting for the device.
    #[cold]
    fn claim_gap(
        &self,
        card: &Card,
        context: ContextId,
        size: u64,
        kind: Kind,
    ) -> Option<Passage<'_>> {
        let mut tries = 0..GATE_TRIES;
        wait_for(|| {
            let books = self.books();
            let has_gap = books.page_with_room(card, context, kind, size).is_some();
            let passage = has_gap
                .then(|| self.page_gate.enter_alone(&books.small_calls))
                .flatten();
            (passage.is_some() || !has_gap || tries.next().is_none()).then_some(passage)
        })
    }

    #[inline(always)]
    fn place(
        &self,
        card: &'static Card,
        context: ContextId,
        size: u64,
        kind: Kind,
        terms: Terms,
        call: impl Fn() -> Outcome<(CUdeviceptr, u64)>,
    ) -> Result<(), Denial> {
        let Some((mut reserved, passage)) = self.admit_block(card, context, size, kind, terms)
        else {
            return Err(Denial::Ours);
        };
        let (pointer, size) = self.call_driver(card, call).map_err(Denial::Drivers)?;
        let block = Block::Owned {
            size,
            context,
            kind,
            library: self.attribute(size),
        };
        let mut books = self.books();
        let guessed_too_low = reserved.bytes() < card.round_to_pages(size);
        let shortfall = if guessed_too_low {
            books
                .cost(card, pointer, size)
                .saturating_sub(reserved.bytes())
        } else {
            0
        };
        if shortfall > 0 {
            drop(books);
            // The driver has taken it already, so only the ceiling can object.
            let Some(more) = card.account.reserve(shortfall, terms.ceilings) else {
                let _ = memory::free(pointer);
                return Err(Denial::Ours);
            };
            reserved.absorb(more);
            books = self.books();
        }
        let stale = books.insert(&self.cards, pointer, block, Some(reserved));
        if let Some(passage) = passage {
            passage.leave_with(&mut books.small_calls);
        }
        drop(books);
        self.forget_if_pooled(stale);
        trace!("allocated {size} bytes at {pointer:#x}");
        Ok(())
    }

    /// Frees any pointer; in stream order if there is a `stream`.
    #[inline]
    pub fn free(
        &self,
        pointer: CUdeviceptr,
        stream: Option<CUstream>,
        call: impl Fn() -> Outcome,
    ) -> Outcome {
        // Off the record first: the address may be handed out again before the call returns.
        let removed = loop {
            let taken = self.books().take(&self.cards, &self.page_gate, pointer);
            match taken {
                Ok(removed) => break removed,
                Err(GateIsShut) => self.page_gate.wait_until_open(),
            }
        };
        let Some(Removed {
            block,
            mut bytes,
            passage,
        }) = removed
        else {
            return self.free_if_spilled(pointer, stream, call);
        };
        let outcome = call();
        if let Some(passage) = passage {
            bytes = self
                .books()
                .leave_page(&self.cards, pointer, block, passage);
        }
        if let Err(code) = outcome {
            self.put_back(pointer, block.into(), bytes);
            return Err(code);
        }
        self.forget_if_pooled(Some(block));
        if let (Some(stream), Some(bytes)) = (stream, bytes) {
            self.credit_when_reached(stream, bytes);
        }
        trace!("freed {pointer:#x}");
        Ok(())
    }

    #[cold]
    fn put_back(&self, pointer: CUdeviceptr, block: Packed, bytes: Option<Reservation<'static>>) {
        self.books()
            .insert(&self.cards, pointer, block.into(), bytes);
    }

    #[cold]
    fn credit_when_reached(&self, stream: CUstream, bytes: Reservation<'static>) {
        let Ok(mark) = Mark::at_end_of(stream) else {
            return;
        };
        let stream_context =
            stream::context_of(stream).and_then(|handle| self.contexts.find(handle));
        lock(&self.frees_in_flight).push(FreeInFlight {
            mark,
            stream_context,
            _bytes: bytes,
        });
        self.has_frees_in_flight.store(true, Relaxed);
        self.finish_frees();
    }

    /// Completes the frees that were waiting for a stream, or for a capture to end.
    #[inline]
    pub(super) fn finish_frees(&self) {
        if self.has_frees_in_flight.load(Relaxed) {
            let mut frees = lock(&self.frees_in_flight);
            frees
                .extract_if(.., |free| free.mark.is_reached())
                .for_each(|free| free.mark.destroy());
            self.has_frees_in_flight.store(!frees.is_empty(), Relaxed);
        }
        self.finish_spilled_frees();
    }

    /// Their events ended with these contexts, and so did the wait.
    pub(super) fn forget_frees_in(&self, ended: &[ContextId]) {
        lock(&self.frees_in_flight).retain(|free| {
            !free
                .stream_context
                .is_some_and(|context| ended.contains(&context))
        });
    }
}
