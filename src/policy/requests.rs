//! Takes each request to its card and its kind of memory, and to the host if it does not fit.

use std::sync::Arc;

use vramcap_core::history::Work;
use vramcap_core::settings::{FollowedPolicy, Managed};
use vramcap_core::units::Kind;

use super::admit::{Admission, Request};
use super::base::{ABSURD, Granted};
use super::device::{Card, Cards};
use super::lifecycle::Lifecycle;
use super::memory::{Backing, Graphs, Memory, Pool};
use super::refusals::{Denial, Refusals};
use super::shortage;
use super::spill::{self, Spill};
use crate::driver::abi::*;
use crate::driver::memory::{MemoryHandle, pool};
use crate::driver::{Outcome, context, stream};

pub struct Requests {
    pub(super) managed: Managed,
    pub(super) policy: &'static FollowedPolicy,
    pub(super) cards: &'static Cards,
    pub(super) refusals: &'static Refusals,
    pub(super) admission: &'static Admission,
    pub(super) lifecycle: &'static Lifecycle,
    pub(super) memory: &'static Memory,
    pub(super) graphs: &'static Graphs,
    pub(super) spill: &'static Spill,
}

impl Requests {
    /// No setting of a user's own may lift the machine's policy.
    fn managed(&self) -> Managed {
        match self.managed {
            Managed::Ignore if !self.policy.get().is_set() => Managed::Ignore,
            _ => Managed::Charge,
        }
    }

    /// For a pitched block `size` is a guess. `call` gives the block's address and true size.
    pub fn allocate(
        &self,
        size: u64,
        kind: Kind,
        may_spill: bool,
        call: impl Fn() -> Outcome<(CUdeviceptr, u64)>,
    ) -> Outcome<Granted<CUdeviceptr>> {
        let is_free = size == 0 || (kind == Kind::Managed && self.managed() == Managed::Ignore);
        let Some(context) = self.lifecycle.current()?.filter(|_| !is_free) else {
            return self.uncharged(|| call().map(|(address, _)| address));
        };
        let request = self.admission.request(context.card, size, kind);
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
        request.answer(if may_spill {
            let spill = |request: &Request| self.spill.plain(request, context.handle);
            self.spill.place(&request, place, spill)
        } else {
            place(&request).map(|()| Granted::ByDriver)
        })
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
            // A pool that is not ours to charge is on the host, unless this is a capture.
            return match is_free || self.managed() == Managed::Ignore {
                true => self.uncharged(call),
                false => self.on_host(size, call),
            };
        };
        let kind = match pool.backing {
            Backing::Managed => Kind::Managed,
            Backing::Pinned => Kind::Pinned,
            Backing::Device | Backing::Host => Kind::Pool,
        };
        let request = self.admission.request(pool.card, size, kind);
        let place = |request: &Request| {
            if size >= ABSURD {
                return call().map(drop).map_err(Denial::Drivers);
            }
            let placed = self
                .memory
                .pools
                .allocate(request, pool.clone(), stream, &call);
            placed.map(|(address, block)| self.memory.blocks.add_pooled(address, block))
        };
        request.answer(if pool.is_shareable || kind != Kind::Pool {
            place(&request).map(|()| Granted::ByDriver)
        } else {
            self.spill.place(&request, place, |request| {
                self.spill.pooled(request, stream)
            })
        })
    }

    /// None for a pool that costs us nothing: one in memory that no card shares, or of
    /// managed memory that is ignored.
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
        if self.memory.pools.is_uncharged(handle) {
            return Ok(None);
        }
        // Default pools are never created. One that we cannot find out about is not taken as free.
        let properties = pool::properties(handle).unwrap_or(CUmemPoolProps {
            location: CUmemLocation::on(likely),
            ..<_>::default()
        });
        self.add_pool(handle, &properties, likely)
    }

    fn card_of(&self, device: Option<CUdevice>) -> Outcome<Option<&'static Card>> {
        device.map_or(Ok(None), |device| self.cards.of_device(device))
    }

    /// Managed memory that prefers no device is charged to the `likely` one, as a block of it is.
    fn add_pool(
        &self,
        handle: CUmemoryPool,
        properties: &CUmemPoolProps,
        likely: CUdevice,
    ) -> Outcome<Option<Arc<Pool>>> {
        let device = properties.location.device();
        let (backing, card) = match (properties.allocType, self.managed()) {
            (CU_MEM_ALLOCATION_TYPE_MANAGED, Managed::Ignore) => (Backing::Managed, None),
            (CU_MEM_ALLOCATION_TYPE_MANAGED, Managed::Charge) => {
                (Backing::Managed, self.card_of(device.or(Some(likely)))?)
            }
            _ if device.is_none() => (Backing::Pinned, self.cards.of_host_memory()?),
            _ => (Backing::Device, self.card_of(device)?),
        };
        let (pools, is_shareable) = (&self.memory.pools, properties.handleTypes != 0);
        let pool = card.map(|card| pools.add(handle, card, backing, is_shareable));
        if pool.is_none() {
            pools.add_uncharged(handle);
        }
        Ok(pool)
    }

    pub fn pool_created(&self, handle: CUmemoryPool, properties: &CUmemPoolProps) -> Outcome {
        let likely = context::current_device().unwrap_or(0);
        let added = self.add_pool(handle, properties, likely);
        added.map(drop).inspect_err(|_| pool::destroy(handle))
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
        let unknown = || {
            call()?;
            // During a capture it only adds a node.
            if !stream.is_some_and(stream::is_capturing) {
                self.graphs.freed(address);
            }
            Ok(())
        };
        known
            .unwrap_or_else(unknown)
            .inspect(|()| self.spill.settle())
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
            return self.create_on_host(size, properties, call);
        };
        let segments = &self.memory.segments;
        let mut request = self.admission.request(card, size, Kind::Vmm);
        request.granted = segments.run();
        let granted = request.answer(if segments.is_filled_by(size) {
            Err(Denial::Ours)
        } else {
            let place = |request: &Request| self.memory.vmm.create(request, properties, &call);
            self.spill.place(&request, place, |request| {
                self.spill.handle(request, properties)
            })
        })?;
        segments.handle_made(size);
        Ok(granted)
    }

    fn create_on_host(
        &self,
        size: u64,
        properties: &CUmemAllocationProp,
        call: impl Fn() -> Outcome<MemoryHandle>,
    ) -> Outcome<Granted<MemoryHandle>> {
        let Some(card) = self.cards.of_host_memory()?.filter(|_| size > 0) else {
            return self.on_host(size, call);
        };
        let request = self.admission.request(card, size, Kind::Pinned);
        let made = self.memory.vmm.create(&request, properties, call);
        request.answer(made.map(|()| Granted::ByDriver))
    }

    /// `call` makes or registers pinned host memory, and gives its address.
    pub fn pin(&self, size: u64, call: impl Fn() -> Outcome<usize>) -> Outcome {
        if let Some(card) = self.cards.of_host_memory()?.filter(|_| size > 0)
            && let Some(context) = self.lifecycle.current()?
        {
            let request = self.admission.request(card, size, Kind::Pinned);
            return request.answer(self.memory.pinned.add(&request, context.id, call));
        }
        let outcome = call().map(drop);
        self.pinning_ended(size, outcome);
        outcome
    }

    /// A thread maps its handles once it has them all.
    pub fn mapping_began(&self) {
        let run = self.memory.segments.mapped();
        self.refusals.granted(run, false);
        if run > 0 {
            self.refusals.worked(Work::Grant);
        }
        spill::request_ended();
    }

    pub fn synchronised(&self) {
        self.refusals.worked(Work::Synchronisation);
    }

    /// `levels` is given for a mipmap. `call` gives the new handle.
    pub fn create_array(
        &self,
        shape: CUDA_ARRAY3D_DESCRIPTOR,
        levels: Option<u32>,
        call: impl Fn() -> Outcome<usize>,
    ) -> Outcome {
        // Sparse and deferred arrays are backed by handles, which are charged on their own.
        let has_memory = shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) == 0;
        match self.lifecycle.current()?.filter(|_| has_memory) {
            Some(context) => self.memory.arrays.create(
                (self.admission, &self.memory.blocks),
                context,
                shape,
                levels,
                call,
            ),
            None => self.uncharged(call).map(drop),
        }
    }

    pub fn destroy_array(&self, handle: usize, call: impl Fn() -> Outcome + Copy) -> Outcome {
        let known = self
            .memory
            .arrays
            .destroy(&self.memory.blocks, handle, call);
        known.unwrap_or_else(|| self.memory.vmm.destroy_tiled_array(handle, call))
    }

    /// A call that asks for no block has failed, on `device` or else in the current context.
    pub fn call_failed(&self, device: Option<CUdevice>, code: CUresult) {
        shortage::note(self.cards, self.admission, device, code);
    }

    /// Makes a call for memory that is not charged, of which the driver can still run out.
    fn uncharged<T>(&self, call: impl Fn() -> Outcome<T>) -> Outcome<Granted<T>> {
        let made = call().inspect_err(|code| self.call_failed(None, *code));
        made.map(|_| Granted::ByDriver)
    }

    /// The same for the program's own handles and pools on the host, which are pinned memory.
    fn on_host<T>(&self, size: u64, call: impl Fn() -> Outcome<T>) -> Outcome<Granted<T>> {
        let made = call();
        if let Ok(_) | Err(CUDA_ERROR_OUT_OF_MEMORY) = made {
            self.pinning_ended(size, made.as_ref().map(drop).map_err(|code| *code));
        }
        made.map(|_| Granted::ByDriver)
    }

    /// The program has asked for pinned host memory, which no card shares and which is not charged.
    fn pinning_ended(&self, size: u64, outcome: Outcome) {
        let Err(code) = outcome else {
            return self.refusals.granted(size, true);
        };
        if let Ok(Some(context)) = self.lifecycle.current() {
            self.refusals.pinning_failed(context.card, size, code);
        }
    }
}
