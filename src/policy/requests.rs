//! Takes each request to its card and its kind of memory, and to the host if it does not fit.

use std::sync::Arc;

use vramcap_core::ledger::{Ceilings, Kind};
use vramcap_core::settings::Managed;

use super::admit::{Admission, Request};
use super::base::{ABSURD, Granted};
use super::device::{Card, Cards};
use super::lifecycle::Lifecycle;
use super::limits::Budgets;
use super::memory::{Memory, Place, Pool};
use super::refusals::{Denial, Refusals};
use super::spill::Spill;
use crate::driver::abi::*;
use crate::driver::memory::{MemoryHandle, pool};
use crate::driver::{Outcome, device, stream};

pub struct Requests {
    pub(super) managed: Managed,
    pub(super) cards: &'static Cards,
    pub(super) budgets: &'static Budgets,
    pub(super) refusals: &'static Refusals,
    pub(super) admission: &'static Admission,
    pub(super) lifecycle: &'static Lifecycle,
    pub(super) memory: &'static Memory,
    pub(super) spill: &'static Spill,
}

/// What is left of a request that the card has had its turn at.
fn or_spill<T>(
    request: &Request,
    placed: Result<(), Denial>,
    spill: impl FnOnce() -> Option<T>,
) -> Result<Granted<T>, Denial> {
    let may_spill = request.limits.spill > 0 && request.size < ABSURD;
    match placed {
        Err(denial) if may_spill && denial.is_for_lack_of_room() => spill()
            .map(Granted::Spilled)
            .ok_or(denial.as_out_of_memory()),
        placed => placed.map(|()| Granted::ByDriver),
    }
}

impl Requests {
    /// For a pitched block `size` is a guess. `call` gives the block's address and true size.
    pub fn allocate(
        &self,
        size: u64,
        kind: Kind,
        may_spill: bool,
        call: impl Fn() -> Outcome<(CUdeviceptr, u64)>,
    ) -> Outcome<Granted<CUdeviceptr>> {
        let is_free = size == 0 || (kind == Kind::Managed && self.managed == Managed::Ignore);
        let Some(context) = self.lifecycle.current()?.filter(|_| !is_free) else {
            return call().map(|_| Granted::ByDriver);
        };
        let request = self.admission.request(context.card, size);
        let place = |request: &Request| {
            if size >= ABSURD {
                return call().map(drop).map_err(Denial::Drivers);
            }
            let call = || call().map(|(address, size)| (Some(address), size));
            self.memory
                .blocks
                .allocate(request, (context.id, kind), call)
                .map(drop)
        };
        let ending = if may_spill && request.limits.spill > 0 {
            let preferred = self.below_spill_above(&request);
            let spill = || self.spill.plain(&preferred, context.handle);
            or_spill(&preferred, place(&preferred), spill).or_else(|denial| {
                // `spill_above` is a preference, and no reason to refuse what fits.
                if preferred.ceilings == request.ceilings || !denial.is_for_lack_of_room() {
                    return Err(denial);
                }
                place(&request).map(|()| Granted::ByDriver)
            })
        } else {
            place(&request).map(|()| Granted::ByDriver)
        };
        request.answer(ending)
    }

    fn below_spill_above(&self, request: &Request) -> Request {
        let (group, own) = self.budgets.group_and_own(request.card);
        if request.size < own.spill_min {
            return *request;
        }
        let ceilings = Ceilings {
            group: request.ceilings.group.min(group.spill_above),
            own: request.ceilings.own.min(own.spill_above),
        };
        let mut preferred = *request;
        preferred.ceilings = ceilings;
        preferred
    }

    /// With no `named` pool, the block comes from the current one of the stream's device.
    pub fn allocate_async(
        &self,
        size: u64,
        named: Option<CUmemoryPool>,
        stream: CUstream,
        call: impl Fn() -> Outcome<CUdeviceptr>,
    ) -> Outcome<Granted<CUdeviceptr>> {
        // During a capture this only adds a node, which is charged when its graph is launched.
        let is_free = size == 0 || stream::is_capturing(stream);
        let pool = if is_free {
            None
        } else {
            self.pool_for(named, stream)?
        };
        let Some(pool) = pool else {
            return call().map(|_| Granted::ByDriver);
        };
        let (request, is_shareable) = (self.admission.request(pool.card, size), pool.is_shareable);
        let placed = if size >= ABSURD {
            call().map(drop).map_err(Denial::Drivers)
        } else {
            let placed = self.memory.pools.allocate(&request, pool, stream, call);
            placed.map(|(address, lease)| self.memory.blocks.add_pooled(address, lease))
        };
        let spill = || (!is_shareable).then(|| self.spill.pooled(&request, stream))?;
        request.answer(or_spill(&request, placed, spill))
    }

    /// None for a pool that costs us nothing: an imported one, or one on the host.
    fn pool_for(
        &self,
        named: Option<CUmemoryPool>,
        stream: CUstream,
    ) -> Outcome<Option<Arc<Pool>>> {
        if let Some(pool) = named.and_then(|handle| self.memory.pools.find(handle)) {
            return Ok(Some(pool));
        }
        let context = match stream::context_of(stream) {
            Some(handle) => self.lifecycle.of_handle(handle)?,
            None => self.lifecycle.current()?,
        };
        let Some(likely) = context.map(|context| context.card.device()) else {
            return Ok(None);
        };
        let current = || {
            pool::current(likely)
                .or_else(|_| pool::default_of(likely))
                .ok()
        };
        let Some(handle) = named.or_else(current) else {
            return Ok(None);
        };
        if let Some(pool) = self.memory.pools.find(handle) {
            return Ok(Some(pool));
        }
        // Default pools are never created.
        let mut devices = [likely].into_iter().chain(device::all());
        let owner = devices.find(|device| pool::default_of(*device) == Ok(handle));
        let card = self.card_of(owner)?;
        Ok(card.map(|card| self.memory.pools.add(handle, card, Place::Device, false)))
    }

    fn card_of(&self, device: Option<CUdevice>) -> Outcome<Option<&'static Card>> {
        device.map_or(Ok(None), |device| self.cards.of_device(device))
    }

    pub fn pool_created(&self, handle: CUmemoryPool, properties: &CUmemPoolProps) -> Outcome {
        let place = match (properties.allocType, self.managed) {
            (CU_MEM_ALLOCATION_TYPE_MANAGED, Managed::Ignore) => return Ok(()),
            (CU_MEM_ALLOCATION_TYPE_MANAGED, Managed::Charge) => Place::Managed,
            _ => Place::Device,
        };
        let card = self.card_of(properties.location.device());
        if let Some(card) = card.inspect_err(|_| pool::destroy(handle))? {
            self.memory
                .pools
                .add(handle, card, place, properties.handleTypes != 0);
        }
        Ok(())
    }

    /// Frees any pointer; in stream order if there is a `stream`.
    pub fn free(
        &self,
        address: CUdeviceptr,
        stream: Option<CUstream>,
        call: impl Fn() -> Outcome + Copy,
    ) -> Outcome {
        let known = self.memory.blocks.free(address, stream, call);
        let known = known.or_else(|| self.spill.blocks.free(address, stream, call));
        known.unwrap_or_else(call)
    }

    pub fn create_handle(
        &self,
        size: u64,
        properties: &CUmemAllocationProp,
        call: impl Fn() -> Outcome<MemoryHandle>,
    ) -> Outcome<Granted<MemoryHandle>> {
        let Some(card) = self
            .card_of(properties.location.device())?
            .filter(|_| size > 0)
        else {
            return call().map(|_| Granted::ByDriver);
        };
        if let Some(segment) = self.memory.segments.filled_by(size) {
            return Err(self.refusals.refuse(card, segment, Denial::Ours));
        }
        let request = self.admission.request(card, size);
        let placed = self.memory.vmm.create(&request, properties, call);
        let ending = or_spill(&request, placed, || self.spill.handle(&request, properties));
        let granted = request.answer(ending)?;
        self.memory.segments.handle_made(size);
        Ok(granted)
    }

    /// `levels` is given for a mipmap. `call` gives the new handle.
    pub fn create_array(
        &self,
        shape: CUDA_ARRAY3D_DESCRIPTOR,
        levels: Option<u32>,
        call: impl Fn() -> Outcome<usize>,
    ) -> Outcome {
        match self.lifecycle.current()? {
            Some(context) => self.memory.arrays.create(
                (self.admission, &self.memory.blocks),
                context,
                shape,
                levels,
                call,
            ),
            None => call().map(drop),
        }
    }

    pub fn destroy_array(&self, handle: usize, call: impl Fn() -> Outcome + Copy) -> Outcome {
        let known = self
            .memory
            .arrays
            .destroy(&self.memory.blocks, handle, call);
        known.unwrap_or_else(|| self.memory.vmm.destroy_tiled_array(handle, call))
    }

    /// The program has asked for pinned host memory, which is not charged.
    pub fn pinning_ended(&self, size: u64, outcome: Outcome) {
        let Err(code) = outcome else {
            return self.refusals.granted(size, true);
        };
        if let Ok(Some(context)) = self.lifecycle.current() {
            self.refusals.pinning_failed(context.card, size, code);
        }
    }
}
