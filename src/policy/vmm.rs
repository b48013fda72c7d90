//! Virtual memory: a handle is charged its size until every reference and every mapping is gone.
//!
//! References and mappings each hold the [`Allocation`], and dropping the last one credits it.
//! Imported handles are not on record, so they cost nothing: the exporter pays.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use vramcap_core::ledger::{Kind, NameId};

use super::card::Card;
use super::gauge::Place;
use super::refusal::Denial;
use super::spill::Split;
use super::{ABSURD, Granted, Process, SpilledRange, lock};
use crate::driver::Outcome;
use crate::driver::abi::*;
use crate::driver::memory::{MemoryHandle, vmm};

pub(super) enum Allocation {
    OnCard {
        process: &'static Process,
        card: &'static Card,
        size: u64,
        library: NameId,
    },
    Spilled {
        split: Box<Split>,
        properties: CUmemAllocationProp,
    },
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Self::OnCard {
            process,
            card,
            size,
            library,
        } = *self
        {
            drop(process.withdraw(card, Place::Card(Kind::Vmm), size, library));
        }
    }
}

impl Allocation {
    fn split(&self) -> Option<&Split> {
        match self {
            Self::Spilled { split, .. } => Some(split),
            Self::OnCard { .. } => None,
        }
    }
}

/// The part of an array that a tile mapping covers.
type Region = (u32, [u64; 4]);

#[derive(Default)]
pub(super) struct Handles {
    /// With the number of references that the program holds.
    named: FxHashMap<MemoryHandle, (Arc<Allocation>, u32)>,
    /// With their length.
    mappings: BTreeMap<CUdeviceptr, (Arc<Allocation>, u64)>,
    tiles: FxHashMap<usize, FxHashMap<Region, Arc<Allocation>>>,
}

impl Handles {
    fn add_reference(&mut self, handle: MemoryHandle, allocation: Arc<Allocation>) {
        self.named.entry(handle).or_insert((allocation, 0)).1 += 1;
    }

    fn take_reference(&mut self, handle: MemoryHandle) -> Option<Arc<Allocation>> {
        let Entry::Occupied(mut entry) = self.named.entry(handle) else {
            return None;
        };
        entry.get_mut().1 -= 1;
        Some(if entry.get().1 == 0 {
            entry.remove().0
        } else {
            entry.get().0.clone()
        })
    }

    fn mapping_at(&self, address: CUdeviceptr) -> Option<(CUdeviceptr, u64, &Arc<Allocation>)> {
        let (start, (allocation, length)) = self.mappings.range(..=address).next_back()?;
        (address - start < *length).then_some((*start, *length, allocation))
    }
}

impl Process {
    fn named(&self, handle: MemoryHandle) -> Option<Arc<Allocation>> {
        lock(&self.handles)
            .named
            .get(&handle)
            .map(|(allocation, _)| allocation.clone())
    }

    #[inline]
    pub fn create(
        &'static self,
        size: u64,
        properties: &CUmemAllocationProp,
        call: impl Fn() -> Outcome<MemoryHandle>,
    ) -> Outcome<Granted<MemoryHandle>> {
        let card = properties
            .location
            .device()
            .map_or(Ok(None), |device| self.card(device))?;
        let Some(card) = card.filter(|_| size > 0) else {
            return call().map(|_| Granted::ByDriver);
        };
        let terms = self.terms(card);
        let reserved = (size < ABSURD)
            .then(|| self.admit(card, terms, || size))
            .flatten();
        // A size that the driver would not take anyway gets the driver's own answer.
        let is_valid = || {
            size < ABSURD
                && vmm::granularity(properties).is_ok_and(|step| size.is_multiple_of(step))
        };
        let made = if reserved.is_none() && is_valid() {
            Err(Denial::Ours)
        } else {
            self.call_driver(card, call).map_err(Denial::Drivers)
        };
        let (handle, allocation, granted) = match (made, reserved) {
            (Ok(handle), Some(reserved)) => {
                let library = self.attribute(size);
                self.commit(card, Place::Card(Kind::Vmm), reserved, library);
                (
                    handle,
                    Allocation::OnCard {
                        process: self,
                        card,
                        size,
                        library,
                    },
                    Granted::ByDriver,
                )
            }
            (Ok(handle), None) => {
                let _ = vmm::release(handle);
                return Err(self.refuse(card, size, Denial::Ours));
            }
            (Err(denial), reserved) => {
                drop(reserved);
                if !(terms.spills && size < ABSURD && denial.is_for_lack_of_room()) {
                    return Err(self.refuse(card, size, denial));
                }
                let split = self.spill_handle(card, size, properties);
                let split = Box::new(
                    split.ok_or_else(|| self.refuse(card, size, denial.as_out_of_memory()))?,
                );
                let handle = split.handle();
                (
                    handle,
                    Allocation::Spilled {
                        split,
                        properties: *properties,
                    },
                    Granted::Spilled(handle),
                )
            }
        };
        let stale = lock(&self.handles)
            .named
            .insert(handle, (Arc::new(allocation), 1));
        drop(stale);
        self.granted(size);
        Ok(granted)
    }

    #[inline]
    pub fn release(&self, handle: MemoryHandle, call: impl Fn() -> Outcome) -> Outcome {
        // Off the record first: the value may be handed out again before the call returns.
        let allocation = lock(&self.handles).take_reference(handle);
        let Some(allocation) = allocation else {
            return call();
        };
        self.settling(move || {
            // A split keeps the driver's references to its parts for as long as it lives.
            if allocation.split().is_some() {
                return Ok(());
            }
            call().inspect_err(move |_| lock(&self.handles).add_reference(handle, allocation))
        })
    }

    /// `call` gives the handle that is mapped at `address`.
    pub fn retain(
        &self,
        address: CUdeviceptr,
        call: impl Fn() -> Outcome<MemoryHandle>,
    ) -> Outcome<Granted<MemoryHandle>> {
        let allocation = lock(&self.handles)
            .mapping_at(address)
            .map(|(.., allocation)| allocation.clone());
        let Some(allocation) = allocation else {
            return call().map(|_| Granted::ByDriver);
        };
        let (handle, granted) = match allocation.split() {
            Some(split) => (split.handle(), Granted::Spilled(split.handle())),
            None => (call()?, Granted::ByDriver),
        };
        lock(&self.handles).add_reference(handle, allocation);
        Ok(granted)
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
        allocation
            .split()
            .map_or_else(call, |split| split.map(address, size, offset))?;
        let stale = lock(&self.handles)
            .mappings
            .insert(address, (allocation, size));
        drop(stale);
        Ok(())
    }

    /// One call may cover many mappings.
    pub fn unmap(&self, address: CUdeviceptr, size: u64, call: impl Fn() -> Outcome) -> Outcome {
        let end = address.saturating_add(size);
        let mut handles = lock(&self.handles);
        // The driver sees two mappings in a split one, and would let the program take half.
        let cuts_a_split = |at| {
            handles
                .mapping_at(at)
                .is_some_and(|(start, _, allocation)| start != at && allocation.split().is_some())
        };
        if cuts_a_split(address) || cuts_a_split(end) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let starts: Vec<CUdeviceptr> = handles
            .mappings
            .range(address..end)
            .map(|(start, _)| *start)
            .collect();
        let taken: Vec<_> = starts
            .iter()
            .filter_map(|start| handles.mappings.remove_entry(start))
            .collect();
        drop(handles);
        self.settling(move || {
            call().inspect_err(move |_| lock(&self.handles).mappings.extend(taken))
        })
    }

    /// After the driver has refused one call across device and host parts, tries them one by one.
    pub fn set_access_piecewise(
        &self,
        address: CUdeviceptr,
        size: u64,
        access: &[CUmemAccessDesc],
    ) -> Option<Outcome> {
        let end = address.checked_add(size)?;
        let handles = lock(&self.handles);
        let splits = handles
            .mappings
            .range(address..end)
            .filter_map(|(start, (allocation, _))| Some((*start, allocation.split()?)));
        let mut edges: Vec<u64> = splits
            .flat_map(|(start, split)| split.edges().map(move |edge| end.min(start + edge)))
            .collect();
        drop(handles);
        edges.first()?;
        edges.extend([address, end]);
        edges.sort_unstable();
        edges.dedup();
        Some(
            edges
                .windows(2)
                .try_for_each(|piece| vmm::set_access(piece[0], piece[1] - piece[0], access)),
        )
    }

    /// A sparse array keeps the handles that back its tiles, as a mapping does.
    pub fn map_tiles(&self, operations: &[CUarrayMapInfo], call: impl Fn() -> Outcome) -> Outcome {
        let mapped = |operation: &CUarrayMapInfo| {
            (operation.memOperationType == CU_MEM_OPERATION_TYPE_MAP)
                .then(|| self.named(operation.memHandle))?
        };
        let allocations: Vec<_> = operations.iter().map(mapped).collect();
        call()?;
        let mut handles = lock(&self.handles);
        for (operation, allocation) in operations.iter().zip(allocations) {
            let tiles = handles.tiles.entry(operation.resource).or_default();
            let region = (operation.subresourceType, operation.subresource);
            match allocation {
                Some(allocation) => tiles.insert(region, allocation),
                None => tiles.remove(&region),
            };
        }
        Ok(())
    }

    pub(super) fn destroy_tiled_array(&self, array: usize, call: impl Fn() -> Outcome) -> Outcome {
        let tiles = lock(&self.handles).tiles.remove_entry(&array);
        self.settling(move || call().inspect_err(move |_| lock(&self.handles).tiles.extend(tiles)))
    }

    /// The properties that a spilled handle was asked for with.
    pub fn spilled_properties(&self, handle: MemoryHandle) -> Option<CUmemAllocationProp> {
        match &*self.named(handle)? {
            Allocation::Spilled { properties, .. } => Some(*properties),
            Allocation::OnCard { .. } => None,
        }
    }

    pub(super) fn spilled_mapping(&self, address: CUdeviceptr) -> Option<SpilledRange> {
        let handles = lock(&self.handles);
        let (start, size, allocation) = handles.mapping_at(address)?;
        Some(SpilledRange {
            start,
            size,
            device: allocation.split()?.device(),
            context: None,
        })
    }
}
