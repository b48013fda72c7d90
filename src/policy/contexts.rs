//! Contexts: which card each is on, and what ends with it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use vramcap_core::ledger::layout::MAX_CARDS;

use super::Process;
use super::card::{Card, Cards};
use crate::driver::abi::*;
use crate::driver::{Outcome, context};

const FREE: CUcontext = 0;
/// Hides an entry while its context may be ending, because the handle can recur at once.
const ENDING: CUcontext = 1;

/// An entry's index and its card's, in one word: every free needs the card, and not the entry.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ContextId(pub u32);

impl ContextId {
    #[inline]
    fn new(entry: usize, card: &Card) -> Self {
        Self((entry * MAX_CARDS + card.id.index()) as u32)
    }

    #[inline]
    pub fn card(self, cards: &Cards) -> &'static Card {
        cards.at(self.0 as usize % MAX_CARDS)
    }
}

/// A context that we did not see made is the primary one, or a green one that lives within it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Primary,
    Created,
}

struct Entry {
    handle: AtomicUsize,
    is_primary: AtomicBool,
    card: &'static Card,
}

/// Read with no lock. An entry is used again, for the same card, once its context has ended.
#[derive(Default)]
pub(super) struct Contexts(boxcar::Vec<Entry>);

impl Contexts {
    #[inline]
    fn entry(&self, id: ContextId) -> &Entry {
        &self.0[id.0 as usize / MAX_CARDS]
    }

    pub fn handle(&self, id: ContextId) -> Option<CUcontext> {
        Some(self.entry(id).handle.load(Acquire)).filter(|handle| *handle > ENDING)
    }

    #[inline]
    fn matching(
        &self,
        test: impl Fn(CUcontext, &Entry) -> bool,
    ) -> impl Iterator<Item = ContextId> {
        let is_match = move |entry: &Entry| {
            let handle = entry.handle.load(Acquire);
            handle > ENDING && test(handle, entry)
        };
        self.0
            .iter()
            .filter(move |(_, entry)| is_match(entry))
            .map(|(index, entry)| ContextId::new(index, entry.card))
    }

    #[inline]
    pub fn find(&self, handle: CUcontext) -> Option<ContextId> {
        self.matching(|found, _| found == handle).next()
    }

    pub fn any_on(&self, card: &Card) -> Option<CUcontext> {
        self.matching(|_, entry| entry.card.id == card.id)
            .find_map(|id| self.handle(id))
    }

    fn add(&self, handle: CUcontext, card: &'static Card, origin: Origin) -> ContextId {
        let claim = |entry: &Entry| {
            entry.card.id == card.id
                && entry
                    .handle
                    .compare_exchange(FREE, ENDING, Acquire, Relaxed)
                    .is_ok()
        };
        let index = self
            .0
            .iter()
            .find(|(_, entry)| claim(entry))
            .map(|(index, _)| index)
            .unwrap_or_else(|| {
                self.0.push(Entry {
                    handle: AtomicUsize::new(ENDING),
                    is_primary: AtomicBool::new(false),
                    card,
                })
            });
        self.0[index]
            .is_primary
            .store(origin == Origin::Primary, Relaxed);
        self.0[index].handle.store(handle, Release);
        ContextId::new(index, card)
    }
}

impl Process {
    #[inline(always)]
    pub(super) fn current_context(&self) -> Outcome<Option<(ContextId, &'static Card)>> {
        match context::current().and_then(|handle| self.contexts.find(handle)) {
            Some(id) => Ok(Some((id, id.card(&self.cards)))),
            None => self.find_current_context(),
        }
    }

    /// A failed query must not let memory past the cap: where the driver works but names no
    /// context, the device stands in for one.
    #[cold]
    fn find_current_context(&self) -> Outcome<Option<(ContextId, &'static Card)>> {
        if let Some(found) = context::current().map_or(Ok(None), |handle| self.context(handle))? {
            return Ok(Some(found));
        }
        let device = context::free_memory().map(|_| context::current_device().unwrap_or(0));
        let Some(card) = device.map_or(Ok(None), |device| self.card(device))? else {
            return Ok(None);
        };
        let stand_in = CUcontext::MAX - card.id.index();
        Ok(Some((
            self.contexts
                .find(stand_in)
                .unwrap_or_else(|| self.add_unseen_context(stand_in, card)),
            card,
        )))
    }

    fn add_unseen_context(&self, handle: CUcontext, card: &'static Card) -> ContextId {
        let id = self.contexts.add(handle, card, Origin::Primary);
        self.charge_unseen_context(card);
        id
    }

    /// None if the driver does not know the context either.
    #[inline]
    pub(super) fn context(&self, handle: CUcontext) -> Outcome<Option<(ContextId, &'static Card)>> {
        match self.contexts.find(handle) {
            Some(id) => Ok(Some((id, id.card(&self.cards)))),
            None => self.adopt_context(handle),
        }
    }

    #[cold]
    fn adopt_context(&self, handle: CUcontext) -> Outcome<Option<(ContextId, &'static Card)>> {
        let Ok(device) = context::within(handle, context::current_device) else {
            return Ok(None);
        };
        let Some(card) = self.card(device)? else {
            return Ok(None);
        };
        Ok(Some((self.add_unseen_context(handle, card), card)))
    }

    /// `call` makes or retains a context, and gives its handle where it has a plain one.
    pub fn start_context(
        &self,
        device: CUdevice,
        origin: Origin,
        call: impl Fn() -> Outcome<Option<CUcontext>>,
    ) -> Outcome {
        let Some(card) = self.card(device)? else {
            return call().map(drop);
        };
        self.charge_new_context(card, origin, || {
            let handle = call()?;
            if let Some(handle) = handle.filter(|handle| *handle > ENDING) {
                if origin == Origin::Created {
                    // A record of this handle is of a context that ended unseen.
                    self.end_contexts(|found, _| found == handle, || Ok(true))?;
                }
                self.contexts
                    .find(handle)
                    .unwrap_or_else(|| self.contexts.add(handle, card, origin));
            }
            Ok(handle)
        })?;
        self.take_first_look(card, || self.real_free(card));
        Ok(())
    }

    /// `call` says whether the context has ended.
    pub fn destroy_context(&self, handle: CUcontext, call: impl Fn() -> Outcome<bool>) -> Outcome {
        let Some(id) = self.contexts.find(handle) else {
            return call().map(drop);
        };
        if self.end_contexts(|found, _| found == handle, call)? {
            self.discharge_context(id.card(&self.cards), Some(handle));
        }
        Ok(())
    }

    /// A reset always wipes the primary context, and a release does if it was the last.
    pub fn let_go_of_primary(
        &self,
        device: CUdevice,
        is_reset: bool,
        call: impl Fn() -> Outcome,
    ) -> Outcome {
        let Some(card) = self
            .cards
            .all()
            .into_iter()
            .find(|card| card.device() == device)
        else {
            return call();
        };
        let is_primary =
            |_, entry: &Entry| entry.card.id == card.id && entry.is_primary.load(Relaxed);
        // The driver is asked, because the runtime may hold references that we never saw.
        let has_ended =
            || call().map(|()| is_reset || context::is_primary_active(device) == Ok(false));
        if self.end_contexts(is_primary, has_ended)? {
            self.discharge_context(card, None);
        }
        Ok(())
    }

    /// A green context held a reference to some card's primary one.
    pub fn green_context_ended(&self) {
        for card in self.cards.all() {
            let _ = self.let_go_of_primary(card.device(), false, || Ok(()));
        }
    }

    fn end_contexts(
        &self,
        which: impl Fn(CUcontext, &Entry) -> bool,
        call: impl Fn() -> Outcome<bool>,
    ) -> Outcome<bool> {
        let contexts = &self.contexts;
        let hide = |id| {
            let handle = contexts.handle(id)?;
            contexts
                .entry(id)
                .handle
                .compare_exchange(handle, ENDING, Acquire, Relaxed)
                .ok()
                .map(|_| (id, handle))
        };
        let (ids, handles): (Vec<_>, Vec<_>) = contexts.matching(which).filter_map(hide).unzip();
        let ended = self.settling(|| {
            let ended = call();
            if ended == Ok(true) && !ids.is_empty() {
                self.books().forget_contexts(&self.cards, &ids);
                self.forget_frees_in(&ids);
                self.forget_spills_in(&ids);
            }
            ended
        });
        for (id, handle) in ids.into_iter().zip(handles) {
            contexts
                .entry(id)
                .handle
                .store(if ended == Ok(true) { FREE } else { handle }, Release);
        }
        ended
    }
}
