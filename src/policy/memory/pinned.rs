//! Pinned host memory on a card that shares the machine's: a block is charged its pages until it is
//! freed or unregistered, or its context ends.

use std::sync::Mutex;

use rustc_hash::FxHashMap;
use vramcap_core::account::Charge;
use vramcap_core::os;
use vramcap_core::units::Kind;

use crate::driver::Outcome;
use crate::policy::admit::Request;
use crate::policy::base::{ABSURD, lock};
use crate::policy::device::{Context, ContextId};
use crate::policy::refusals::Denial;

/// The live blocks, by address.
#[derive(Default)]
pub struct Pinned(Mutex<FxHashMap<usize, (Charge, ContextId)>>);

impl Pinned {
    /// `call` makes or registers the block, and gives its address.
    pub fn add(
        &self,
        request: &Request,
        context: ContextId,
        call: impl Fn() -> Outcome<usize>,
    ) -> Result<(), Denial> {
        let bytes = request
            .size
            .min(ABSURD)
            .next_multiple_of(os::page_size() as u64);
        let (address, claim) = request.place(|| bytes, call)?;
        let charge = Charge::of(claim, Kind::Pinned, request.holder(bytes));
        lock(&self.0).insert(address, (charge, context));
        Ok(())
    }

    /// `call` frees or unregisters the block at `address`, which need not be on record.
    pub fn remove(&self, address: usize, call: impl Fn() -> Outcome) -> Outcome {
        // Off the record first: the address may be handed out again before the call returns.
        let block = lock(&self.0).remove(&address);
        call().inspect_err(|_| lock(&self.0).extend(block.map(|it| (address, it))))
    }

    pub fn contexts_ended(&self, ended: &[Context]) {
        lock(&self.0).retain(|_, (_, context)| ended.iter().all(|it| it.id != *context));
    }
}
