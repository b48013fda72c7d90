//! The living contexts, and which card each is on.

use std::sync::Mutex;

use super::cards::Card;
use crate::driver::abi::*;
use crate::driver::context;
use crate::policy::base::lock;

/// Unlike a context's handle, this is not used again.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContextId(pub u32);

/// A context that we did not see made is the primary one, or a green one that lives within it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Primary,
    Created,
}

#[derive(Clone, Copy)]
pub struct Context {
    pub id: ContextId,
    pub handle: CUcontext,
    pub card: &'static Card,
    pub origin: Origin,
}

#[derive(Default)]
pub struct Contexts(Mutex<State>);

#[derive(Default)]
struct State {
    living: Vec<Context>,
    added: u32,
}

impl Contexts {
    pub fn find(&self, handle: CUcontext) -> Option<Context> {
        self.first(|context| context.handle == handle)
    }

    fn first(&self, test: impl Fn(&Context) -> bool) -> Option<Context> {
        lock(&self.0).living.iter().copied().find(test)
    }

    /// Finds or makes the handle's entry.
    pub fn add(&self, handle: CUcontext, card: &'static Card, origin: Origin) -> Context {
        let mut state = lock(&self.0);
        if let Some(known) = state.living.iter().find(|known| known.handle == handle) {
            return *known;
        }
        state.added = state.added.wrapping_add(1);
        let context = Context {
            id: ContextId(state.added),
            handle,
            card,
            origin,
        };
        state.living.push(context);
        context
    }

    /// Takes contexts off the record before the call that may end them, because the driver can
    /// give a handle to another thread's new context before that call returns.
    pub fn take(&self, which: impl Fn(&Context) -> bool) -> Vec<Context> {
        let mut state = lock(&self.0);
        state.living.extract_if(.., |it| which(it)).collect()
    }

    pub fn put_back(&self, contexts: Vec<Context>) {
        lock(&self.0).living.splice(..0, contexts);
    }

    /// [`Card::measure_what_nvml_misses`], in any context on the card.
    pub fn missed_by_nvml(&self, card: &Card) -> Option<u64> {
        let any = self.first(|context| context.card.id == card.id)?;
        context::within(any.handle, || Ok(card.measure_what_nvml_misses())).ok()?
    }

    /// What is really free on the card. The driver tells only through a context on it.
    pub fn real_free(&self, card: &Card) -> Option<u64> {
        let is_current = context::current_device() == Ok(card.device());
        let by_driver = is_current.then(context::free_memory).and_then(Result::ok);
        card.really_free(by_driver).or_else(|| {
            let any = self.first(|context| context.card.id == card.id)?;
            context::within(any.handle, context::free_memory).ok()
        })
    }
}
