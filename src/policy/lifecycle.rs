//! The start and end of contexts and modules, and all that ends with a context.

use std::sync::Mutex;

use rustc_hash::FxHashSet;
use vramcap_core::units::Kind;

use super::admit::Admission;
use super::base::lock;
use super::device::{Card, Cards, Context, ContextId, Contexts, Origin};
use super::limits::Budgets;
use super::memory::Memory;
use super::overhead::Overhead;
use super::refusals::Denial;
use super::spill::SpilledBlocks;
use super::unsettled;
use crate::driver::abi::*;
use crate::driver::{Outcome, context};

pub struct Lifecycle {
    pub(super) cards: &'static Cards,
    pub(super) contexts: &'static Contexts,
    pub(super) budgets: &'static Budgets,
    pub(super) admission: &'static Admission,
    pub(super) memory: &'static Memory,
    pub(super) spilled: &'static SpilledBlocks,
    pub(super) overhead: &'static Overhead,
    /// The code that has been used in each context, and so is loaded there.
    pub(super) used: Mutex<FxHashSet<(ContextId, usize, u64)>>,
}

impl Lifecycle {
    /// None where the driver has no current context either.
    pub(super) fn current(&self) -> Outcome<Option<Context>> {
        // Asked twice, so that one failed query does not lose the context.
        let handle = context::current().or_else(context::current);
        if let Some(found) = handle.map_or(Ok(None), |handle| self.of_handle(handle))? {
            return Ok(Some(found));
        }
        // A failed query must not let memory past the cap: where the driver works but names no
        // context, the device stands in for one.
        let device = context::free_memory().map(|_| context::current_device().unwrap_or(0));
        let card = device.map_or(Ok(None), |device| self.cards.of_device(device))?;
        Ok(card.map(|card| self.adopt(CUcontext::MAX - card.id.index(), card)))
    }

    /// None if the driver does not know the context either.
    pub(super) fn of_handle(&self, handle: CUcontext) -> Outcome<Option<Context>> {
        if let Some(known) = self.contexts.find(handle) {
            return Ok(Some(known));
        }
        let device = context::within(handle, context::current_device);
        let card = device.map_or(Ok(None), |device| self.cards.of_device(device))?;
        Ok(card.map(|card| self.adopt(handle, card)))
    }

    fn adopt(&self, handle: CUcontext, card: &'static Card) -> Context {
        let context = self.contexts.add(handle, card, Origin::Primary);
        self.budgets.card_is_used(card);
        self.overhead.charge_unseen_context(card);
        context
    }

    /// `call` makes or retains a context, and gives its handle where it has a plain one.
    pub fn start(
        &self,
        device: CUdevice,
        origin: Origin,
        call: impl Fn() -> Outcome<Option<CUcontext>>,
    ) -> Outcome {
        let Some(card) = self.cards.of_device(device)? else {
            return call().map(drop);
        };
        if !self.overhead.has_primary(card) {
            self.budgets.card_is_used(card);
        }
        let make = || {
            let made = call().inspect_err(|code| self.load_failed(card, *code))?;
            let Some(handle) = made.filter(|handle| *handle != 0) else {
                return Ok(None);
            };
            if origin == Origin::Created {
                // A record of this handle is of a context that ended unseen.
                self.destroy(handle, || Ok(true))?;
            }
            let context = self.contexts.add(handle, card, origin);
            Ok((origin == Origin::Created).then_some(context.id))
        };
        if origin == Origin::Primary && self.overhead.has_primary(card) {
            make()?;
        } else if origin == Origin::Primary && context::is_primary_active(device) == Ok(true) {
            make()?;
            self.overhead.charge_unseen_context(card);
        } else {
            let is_new = || origin == Origin::Created || !self.overhead.has_primary(card);
            self.overhead.charge_new_context(card, is_new, make)?;
        }
        card.take_first_look(|| self.contexts.real_free(card));
        card.ask_what_nvml_misses(|| self.contexts.missed_by_nvml(card));
        Ok(())
    }

    /// `call` says whether the context has ended.
    pub fn destroy(&self, handle: CUcontext, call: impl Fn() -> Outcome<bool>) -> Outcome {
        if let Some(ended) = self.end(|context| context.handle == handle, call)?
            && let Some(first) = ended.first()
        {
            self.overhead.discharge(first.card, Some(first.id), &ended);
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
        let Some(card) = self.cards.known(device) else {
            return call();
        };
        let is_primary = |it: &Context| it.card.id == card.id && it.origin == Origin::Primary;
        // The driver is asked, because the runtime may hold references that we never saw.
        let has_ended =
            || call().map(|()| is_reset || context::is_primary_active(device) == Ok(false));
        if let Some(ended) = self.end(is_primary, has_ended)? {
            self.overhead.discharge(card, None, &ended);
        }
        Ok(())
    }

    /// A green context held a reference to some card's primary one.
    pub fn green_context_ended(&self) {
        for card in self.cards.all() {
            let _ = self.let_go_of_primary(card.device(), false, || Ok(()));
        }
    }

    /// Returns the contexts, if `call` says that they have ended.
    fn end(
        &self,
        which: impl Fn(&Context) -> bool,
        call: impl Fn() -> Outcome<bool>,
    ) -> Outcome<Option<Vec<Context>>> {
        self.overhead.check_all();
        let ending = self.contexts.take(which);
        unsettled::during(|| {
            let has_ended = call();
            if has_ended != Ok(true) {
                self.contexts.put_back(ending);
                return has_ended.map(|_| None);
            }
            if !ending.is_empty() {
                lock(&self.used).clear();
                self.memory.arrays.contexts_ended(&ending);
                self.memory.blocks.contexts_ended(&ending);
                self.memory.pinned.contexts_ended(&ending);
                self.spilled.contexts_ended(&ending);
            }
            Ok(Some(ending))
        })
    }

    /// `call` loads a module or the like, and gives a number that stands for it. If it `takes_more`,
    /// it is refused at the ceiling.
    pub fn load(&self, takes_more: bool, call: impl Fn() -> Outcome<usize>) -> Outcome {
        let Some(context) = self.current()? else {
            return call().map(drop);
        };
        let call = || call().inspect_err(|code| self.load_failed(context.card, *code));
        self.load_into(context, takes_more, call)
    }

    /// The same for a module, a library or a part of one.
    pub fn load_code(&self, takes_more: bool, call: impl Fn() -> Outcome<usize>) -> Outcome {
        self.load(takes_more, || {
            call().inspect(|_| self.overhead.code_was_loaded())
        })
    }

    /// The same for an executable graph, whose `call` records its own refusals.
    pub fn load_graph(&self, takes_more: bool, call: impl Fn() -> Outcome<usize>) -> Outcome {
        match self.current()? {
            Some(context) => self.load_into(context, takes_more, call),
            None => call().map(drop),
        }
    }

    fn load_into(
        &self,
        context: Context,
        takes_more: bool,
        call: impl Fn() -> Outcome<usize>,
    ) -> Outcome {
        if takes_more {
            drop(
                self.admission
                    .request(context.card, 0, Kind::Overhead)
                    .admit_overhead(None)?,
            );
        }
        self.overhead.charge_load(context, call)
    }

    /// `call` may load some of `code` lazily: the part that `name` stands for. Whether it will cannot
    /// be told, so it is never refused. Runtimes repeat such calls, so only the first is measured.
    pub fn use_code(&self, code: usize, name: u64, call: impl Fn() -> Outcome) -> Outcome {
        let Some(key) = self.current()?.map(|context| (context.id, code, name)) else {
            return call();
        };
        if lock(&self.used).contains(&key) {
            return call();
        }
        self.load_code(false, || call().map(|()| code))?;
        lock(&self.used).insert(key);
        Ok(())
    }

    pub fn unloaded(&self, load: usize) {
        // The driver may give its handles out again.
        std::mem::take(&mut *lock(&self.used));
        for card in self.cards.all() {
            self.overhead.discharge_load(card, load);
        }
    }

    /// A context or a module that does not fit is a refusal too, of a size that nobody knows.
    fn load_failed(&self, card: &'static Card, code: CUresult) {
        if Denial::Drivers(code).is_for_lack_of_room() {
            let request = self.admission.request(card, 0, Kind::Overhead);
            let _ = request.answer::<()>(Err(Denial::Drivers(code)));
        }
    }
}
