//! Virtual memory: a handle is charged its size until every reference and every mapping is gone.
//!
//! Each of those holds an `Arc` of the allocation. Imported handles are not on
//! record, so they cost nothing: the exporter pays.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use tracing::trace;
use vramcap_core::account::Charge;

use super::split::{SpilledRange, Split};
use crate::driver::Outcome;
use crate::driver::abi::*;
use crate::driver::memory::{MemoryHandle, vmm};
use crate::policy::admit::Request;
use crate::policy::base::{ABSURD, Granted, lock};
use crate::policy::refusals::Denial;
use crate::policy::unsettled;

enum Allocation {
    OnCard(Charge),
    /// Dropping it calls the driver, so that is not done under the lock.
    Spilled(Split),
}

impl Allocation {
    fn split(&self) -> Option<&Split> {
        match self {
            Self::Spilled(split) => Some(split),
            Self::OnCard(_) => None,
        }
    }
}

/// With its length.
type Mapping = (Arc<Allocation>, u64);

/// The part of an array that a tile mapping covers.
type Region = (u32, [u64; 4]);

#[derive(Default)]
pub struct Vmm {
    record: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    /// The handles that the program has references to, and how many.
    handles: FxHashMap<MemoryHandle, (Arc<Allocation>, u32)>,
    mappings: BTreeMap<CUdeviceptr, Mapping>,
    tiles: FxHashMap<usize, FxHashMap<Region, Arc<Allocation>>>,
}

impl Record {
    /// The start, length and allocation of the mapping that `address` lies in.
    fn mapping_at(&self, address: CUdeviceptr) -> Option<(CUdeviceptr, u64, &Arc<Allocation>)> {
        let (start, (allocation, length)) = self.mappings.range(..=address).next_back()?;
        (address - start < *length).then_some((*start, *length, allocation))
    }

    fn take_reference(&mut self, handle: MemoryHandle) -> Option<Arc<Allocation>> {
        let (allocation, count) = self.handles.remove(&handle)?;
        if count > 1 {
            self.handles.insert(handle, (allocation.clone(), count - 1));
        }
        Some(allocation)
    }

    /// The driver sees two mappings in a split one, and would let the program take half.
    fn take_mappings(
        &mut self,
        start: CUdeviceptr,
        end: CUdeviceptr,
    ) -> Outcome<Vec<(CUdeviceptr, Mapping)>> {
        let cuts_a_split = |edge| {
            let mapping = self.mapping_at(edge);
            mapping.is_some_and(|(start, _, it)| start != edge && it.split().is_some())
        };
        if cuts_a_split(start) || cuts_a_split(end) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let take_first = || {
            let first = *self.mappings.range(start..end).next()?.0;
            self.mappings.remove_entry(&first)
        };
        Ok(std::iter::from_fn(take_first).collect())
    }
}

impl Vmm {
    pub fn create(
        &self,
        request: &Request,
        properties: &CUmemAllocationProp,
        call: impl Fn() -> Outcome<MemoryHandle>,
    ) -> Result<(), Denial> {
        let size = request.size;
        let placed = match size {
            ..ABSURD => request.place(|| size, &call),
            _ => Err(Denial::Ours),
        };
        let is_well_formed = || {
            size < ABSURD && vmm::granularity(properties).is_ok_and(|it| size.is_multiple_of(it))
        };
        let (handle, claim) = match placed {
            // A request that the driver would not take anyway gets the driver's own answer.
            Err(Denial::Ours) if !is_well_formed() => {
                let tried = call().map(vmm::release);
                return Err(tried.map_or_else(Denial::Drivers, |_| Denial::Ours));
            }
            // So does one for a kind of handle that it may not offer, which programs fall back from.
            Err(Denial::Ours)
                if properties.requestedHandleTypes > CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR =>
            {
                let tried =
                    vmm::granularity(properties).and_then(|least| vmm::create(least, properties));
                let denial = tried.map(vmm::release).err().map(Denial::Drivers);
                return Err(denial
                    .filter(|it| !it.is_for_lack_of_room())
                    .unwrap_or(Denial::Ours));
            }
            placed => placed?,
        };
        trace!("made a handle of {size} bytes");
        let charge = Charge::of(claim, request.kind, request.holder(size));
        self.add_reference(handle, Arc::new(Allocation::OnCard(charge)));
        Ok(())
    }

    /// Returns the handle that stands for `split`.
    pub fn add_spilled(&self, split: Split) -> MemoryHandle {
        let handle = split.handle();
        self.add_reference(handle, Arc::new(Allocation::Spilled(split)));
        handle
    }

    /// If the handle is on record for other memory, that was released in a way that no hook saw.
    fn add_reference(&self, handle: MemoryHandle, allocation: Arc<Allocation>) {
        let mut record = lock(&self.record);
        let count = match record.handles.get(&handle) {
            Some((known, count)) if Arc::ptr_eq(known, &allocation) => count + 1,
            _ => 1,
        };
        let stale = record.handles.insert(handle, (allocation, count));
        drop((record, stale));
    }

    pub fn release(&self, handle: MemoryHandle, call: impl Fn() -> Outcome) -> Outcome {
        // Off the record first: the value may be handed out again before the call returns.
        let Some(mut allocation) = lock(&self.record).take_reference(handle) else {
            return call();
        };
        if let Some(Allocation::OnCard(charge)) = Arc::get_mut(&mut allocation) {
            let bytes = charge.withdraw_all();
            let outcome = call().inspect_err(|_| charge.restore(bytes));
            return outcome.inspect_err(|_| self.add_reference(handle, allocation));
        }
        unsettled::during(move || match allocation.split() {
            // A split keeps the driver's references to its parts for as long as it lives.
            Some(_) => Ok(()),
            None => call().inspect_err(|_| self.add_reference(handle, allocation)),
        })
    }

    /// `call` gives the handle that is mapped at `address`.
    pub fn retain(
        &self,
        address: CUdeviceptr,
        call: impl Fn() -> Outcome<MemoryHandle>,
    ) -> Outcome<Granted<MemoryHandle>> {
        let mapped = lock(&self.record)
            .mapping_at(address)
            .map(|(.., it)| it.clone());
        let Some(allocation) = mapped else {
            return call().map(|_| Granted::ByDriver);
        };
        let spilled = allocation.split().map(Split::handle);
        self.add_reference(spilled.map_or_else(call, Ok)?, allocation);
        Ok(spilled.map_or(Granted::ByDriver, Granted::Spilled))
    }

    fn named(&self, handle: MemoryHandle) -> Option<Arc<Allocation>> {
        Some(lock(&self.record).handles.get(&handle)?.0.clone())
    }

    pub fn map(
        &self,
        address: CUdeviceptr,
        size: u64,
        offset: u64,
        handle: MemoryHandle,
        call: impl Fn() -> Outcome,
    ) -> Outcome {
        let Some(allocation) = self.named(handle) else {
            return call();
        };
        let split = allocation.split();
        split.map_or_else(call, |split| split.map(address, size, offset))?;
        let _stale = lock(&self.record)
            .mappings
            .insert(address, (allocation, size));
        Ok(())
    }

    /// One call may cover many mappings.
    pub fn unmap(&self, address: CUdeviceptr, size: u64, call: impl Fn() -> Outcome) -> Outcome {
        let taken = lock(&self.record).take_mappings(address, address.saturating_add(size))?;
        let put_back = move |_: &_| lock(&self.record).mappings.extend(taken);
        unsettled::during(|| call().inspect_err(put_back))
    }

    /// After the driver has refused one call across device and host parts, tries them one by one.
    pub fn set_access_piecewise(
        &self,
        address: CUdeviceptr,
        size: u64,
        access: &[CUmemAccessDesc],
    ) -> Option<Outcome> {
        let end = address.checked_add(size)?;
        let mut edges = Vec::new();
        for (start, (allocation, _)) in lock(&self.record).mappings.range(address..end) {
            for (offset, size) in allocation.split().into_iter().flat_map(Split::pieces) {
                edges.extend([offset, offset + size].map(|edge| end.min(start + edge)));
            }
        }
        edges.first()?;
        edges.extend([address, end]);
        edges.sort_unstable();
        edges.dedup();
        let set = |piece: &[u64]| vmm::set_access(piece[0], piece[1] - piece[0], access);
        Some(edges.windows(2).try_for_each(set))
    }

    /// A sparse array keeps the handles that back its tiles, as a mapping does.
    pub fn map_tiles(&self, operations: &[CUarrayMapInfo], call: impl Fn() -> Outcome) -> Outcome {
        let backing = |operation: &CUarrayMapInfo| {
            let maps = operation.memOperationType == CU_MEM_OPERATION_TYPE_MAP;
            maps.then(|| self.named(operation.memHandle))?
        };
        let backings: Vec<_> = operations.iter().map(backing).collect();
        call()?;
        for (operation, backing) in operations.iter().zip(backings) {
            let region = (operation.subresourceType, operation.subresource);
            let mut record = lock(&self.record);
            let tiles = record.tiles.entry(operation.resource).or_default();
            let replaced = match backing {
                Some(allocation) => tiles.insert(region, allocation),
                None => tiles.remove(&region),
            };
            drop((record, replaced));
        }
        Ok(())
    }

    pub fn destroy_tiled_array(&self, array: usize, call: impl Fn() -> Outcome) -> Outcome {
        let tiles = lock(&self.record).tiles.remove_entry(&array);
        let put_back = move |_: &_| lock(&self.record).tiles.extend(tiles);
        unsettled::during(|| call().inspect_err(put_back))
    }

    /// The properties that a spilled handle was asked for with.
    pub fn spilled_properties(&self, handle: MemoryHandle) -> Option<CUmemAllocationProp> {
        Some(self.named(handle)?.split()?.properties)
    }

    pub fn spilled_range(&self, address: CUdeviceptr) -> Option<SpilledRange> {
        let record = lock(&self.record);
        let (start, size, allocation) = record.mapping_at(address)?;
        Some(SpilledRange {
            start,
            size,
            device: allocation.split()?.device(),
            context: None,
        })
    }
}
