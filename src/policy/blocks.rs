//! Plain, pitched and managed blocks: their rounded size, or a share of a page.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLockReadGuard, RwLockWriteGuard};

use tracing::trace;
use vramcap_core::ledger::{Kind, Reservation};

use super::books::{Block, Removed};
use super::card::Card;
use super::contexts::ContextId;
use super::control::Terms;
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

/// A small block's way through [`Process::page_gate`], kept until the block is on record.
pub(super) struct Passage<'a> {
    _shared: Option<RwLockReadGuard<'a, ()>>,
    _alone: Option<RwLockWriteGuard<'a, ()>>,
}

impl Process {
    /// `call` gives the block's address and true size.
    #[inline]
    pub fn allocate(
        &'static self,
        request: Request,
        call: impl Fn() -> Outcome<(CUdeviceptr, u64)>,
    ) -> Outcome<Granted<CUdeviceptr>> {
        let is_free =
            request.size == 0 || (request.kind == Kind::Managed && self.settings.ignore_managed);
        let Some((context, card)) = self.current_context()?.filter(|_| !is_free) else {
            return call().map(|_| Granted::ByDriver);
        };
        let terms = self.terms(card);
        let granted = if request.size >= ABSURD {
            call().map(|_| Granted::ByDriver).map_err(Denial::Drivers)
        } else if terms.spills && request.may_spill {
            self.allocate_or_spill(card, context, request.size, terms, |terms| {
                self.place(card, context, request, terms, &call)
            })
        } else {
            self.place(card, context, request, terms, &call)
                .map(|()| Granted::ByDriver)
        };
        granted
            .inspect(|_| self.granted(request.size))
            .map_err(|denial| self.refuse(card, request.size, denial))
    }

    /// Room for a block. With none for a new page, a small one may still fit in an old one.
    #[inline]
    pub(super) fn admit_block(
        &self,
        card: &'static Card,
        context: ContextId,
        request: Request,
        terms: Terms,
    ) -> Result<(Reservation<'static>, Passage<'_>), Denial> {
        let is_small = card.is_small(request.size);
        match self.admit(card, terms, || card.round_to_pages(request.size)) {
            Some(reserved) => Ok((
                reserved,
                Passage {
                    _shared: is_small.then(|| self.share_pages()),
                    _alone: None,
                },
            )),
            None if is_small => self
                .claim_gap(card, context, request)
                .map(|alone| (card.account.force(0), alone))
                .ok_or(Denial::Ours),
            None => Err(Denial::Ours),
        }
    }

    #[inline]
    fn share_pages(&self) -> RwLockReadGuard<'_, ()> {
        self.page_gate
            .read()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Never queues for the gate: a free that has it may be waiting for the device.
    #[cold]
    fn claim_gap(&self, card: &Card, context: ContextId, request: Request) -> Option<Passage<'_>> {
        let alone = (0..GATE_TRIES).find_map(|_| {
            self.page_gate
                .try_write()
                .inspect_err(|_| std::thread::yield_now())
                .ok()
        })?;
        self.books()
            .page_with_room(card, context, request.kind, request.size)?;
        Some(Passage {
            _shared: None,
            _alone: Some(alone),
        })
    }

    #[inline]
    fn place(
        &self,
        card: &'static Card,
        context: ContextId,
        request: Request,
        terms: Terms,
        call: impl Fn() -> Outcome<(CUdeviceptr, u64)>,
    ) -> Result<(), Denial> {
        let (mut reserved, _passage) = self.admit_block(card, context, request, terms)?;
        let (pointer, size) = self.call_driver(card, call).map_err(Denial::Drivers)?;
        let block = Block::Owned {
            size,
            context,
            kind: request.kind,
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
        let stale = books.insert(&self.contexts, pointer, block, Some(reserved));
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
        let (removed, _passage) = self.take_off_record(pointer);
        let Some((block, bytes)) = removed else {
            return self.free_if_spilled(pointer, stream, call);
        };
        if let Err(code) = call() {
            self.books().insert(&self.contexts, pointer, block, bytes);
            return Err(code);
        }
        self.forget_if_pooled(Some(block));
        if let (Some(stream), Some(bytes)) = (stream, bytes) {
            self.credit_when_reached(stream, bytes);
        }
        trace!("freed {pointer:#x}");
        Ok(())
    }

    /// A small block's gap must not show before the driver has it, so it passes the gate first.
    #[inline]
    fn take_off_record(
        &self,
        pointer: CUdeviceptr,
    ) -> (Option<Removed>, Option<RwLockReadGuard<'_, ()>>) {
        let mut books = self.books();
        let mut passage = None;
        if books.is_in_shared_page(&self.contexts, pointer) {
            passage = self.page_gate.try_read().ok();
            if passage.is_none() {
                drop(books);
                passage = Some(self.share_pages());
                books = self.books();
            }
        }
        (books.remove(&self.contexts, pointer), passage)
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
