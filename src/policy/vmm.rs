//! Virtual memory: a handle is charged its size until every reference and every mapping is gone.
//!
//! Imported handles are not on record, so they cost nothing: the exporter pays.

use std::sync::Arc;

use vramcap_core::ledger::{Kind, Reservation};

use super::books::Books;
use super::card::Card;
use super::handles::{Allocation, Hold, SpilledHandle};
use super::refusal::Denial;
use super::{ABSURD, Granted, Process, SpilledRange};
use crate::driver::Outcome;
use crate::driver::abi::*;
use crate::driver::memory::{MemoryHandle, vmm};

impl Process {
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
        let reserved = if size < ABSURD {
            self.admit(card, self.terms(card), || size)
        } else {
            None
        };
        let denial = match reserved {
            Some(reserved) => match self.call_driver(card, call) {
                Ok(handle) => {
                    self.record_handle(card, handle, reserved);
                    self.granted(size);
                    return Ok(Granted::ByDriver);
                }
                Err(code) => Denial::Drivers(code),
            },
            // A request that the driver would not take anyway gets the driver's own answer.
            None if size < ABSURD
                && vmm::granularity(properties).is_ok_and(|step| size.is_multiple_of(step)) =>
            {
                Denial::Ours
            }
            None => call()
                .map(vmm::release)
                .map_or_else(Denial::Drivers, |_| Denial::Ours),
        };
        self.spill_or_refuse(card, size, properties, denial)
            .map(Granted::Spilled)
    }

    #[inline]
    fn record_handle(&self, card: &Card, handle: MemoryHandle, reserved: Reservation<'_>) {
        let (size, library) = (reserved.bytes(), self.attribute(reserved.bytes()));
        let mut books = self.books();
        books.tally.commit(reserved, Kind::Vmm, library);
        let hold = books.handles.add(Allocation::OnCard {
            card: card.id,
            library,
            holds: 0,
            size,
        });
        let stale = books.handles.name(handle, hold);
        drop(books);
        self.let_go(stale);
    }

    #[cold]
    fn spill_or_refuse(
        &'static self,
        card: &'static Card,
        size: u64,
        properties: &CUmemAllocationProp,
        denial: Denial,
    ) -> Outcome<MemoryHandle> {
        if !(self.terms(card).spills && size < ABSURD && denial.is_for_lack_of_room()) {
            return Err(self.refuse(card, size, denial));
        }
        let split = self
            .spill_handle(card, size, properties)
            .ok_or_else(|| self.refuse(card, size, denial.as_out_of_memory()))?;
        let handle = split.handle();
        let spilled = Arc::new(SpilledHandle {
            split,
            properties: *properties,
        });
        let hold = self.books().handles.add(Allocation::Spilled {
            holds: 0,
            handle: spilled,
        });
        self.add_reference(handle, hold);
        self.granted(size);
        Ok(handle)
    }

    fn add_reference(&self, handle: MemoryHandle, hold: Hold) {
        let stale = self.books().handles.name(handle, hold);
        self.let_go(stale);
    }

    /// The charge for an allocation that has ended, if it lay on a card.
    #[inline(always)]
    fn withdraw_handle(
        &self,
        books: &mut Books,
        ended: Option<&Allocation>,
    ) -> Option<(&'static Card, Reservation<'static>)> {
        let Allocation::OnCard {
            card,
            library,
            size,
            ..
        } = *ended?
        else {
            return None;
        };
        let card = self.cards.at(card.index());
        Some((
            card,
            books
                .tally
                .withdraw(&card.account, size, Kind::Vmm, library),
        ))
    }

    /// Credits each allocation for which that was the last hold.
    #[inline]
    fn let_go(&self, holds: impl IntoIterator<Item = Hold>) {
        for hold in holds {
            let mut books = self.books();
            let ended = books.handles.let_go(hold);
            drop(self.withdraw_handle(&mut books, ended.as_ref()));
            // Before `ended`: a split takes the books as it goes.
            drop(books);
        }
    }

    #[inline]
    pub fn release(&self, handle: MemoryHandle, call: impl Fn() -> Outcome) -> Outcome {
        // Off the record first: the value may be handed out again before the call returns.
        let mut books = self.books();
        let Some(hold) = books.handles.take_reference(handle) else {
            drop(books);
            return call();
        };
        let is_spilled = books.handles.spilled(&hold).is_some();
        if is_spilled || !books.handles.is_last(&hold) {
            drop(books);
            return self.settling(|| {
                // A split keeps the driver's references to its parts for as long as it lives.
                let result = if is_spilled { Ok(()) } else { call() };
                if result.is_ok() {
                    self.let_go([hold])
                } else {
                    self.add_reference(handle, hold)
                }
                result
            });
        }
        let ended = books.handles.let_go(hold);
        let (card, bytes) = self
            .withdraw_handle(&mut books, ended.as_ref())
            .ok_or(CUDA_ERROR_UNKNOWN)?;
        drop(books);
        call().inspect_err(|_| self.record_handle(card, handle, bytes))
    }

    /// `call` gives the handle that is mapped at `address`.
    pub fn retain(
        &self,
        address: CUdeviceptr,
        call: impl Fn() -> Outcome<MemoryHandle>,
    ) -> Outcome<Granted<MemoryHandle>> {
        let mut books = self.books();
        let Some(hold) = books.handles.hold_mapped(address) else {
            drop(books);
            return call().map(|_| Granted::ByDriver);
        };
        let spilled = books
            .handles
            .spilled(&hold)
            .map(|spilled| spilled.split.handle());
        drop(books);
        match spilled.map_or_else(call, Ok) {
            Ok(handle) => {
                self.add_reference(handle, hold);
                Ok(spilled.map_or(Granted::ByDriver, Granted::Spilled))
            }
            Err(code) => {
                self.let_go([hold]);
                Err(code)
            }
        }
    }

    #[inline]
    pub fn map(
        &self,
        address: CUdeviceptr,
        size: u64,
        offset: u64,
        handle: MemoryHandle,
        call: impl Fn() -> Outcome,
    ) -> Outcome {
        let mut books = self.books();
        let hold = books.handles.hold_named(handle);
        let spilled = hold.as_ref().and_then(|hold| books.handles.spilled(hold));
        drop(books);
        let result = spilled.map_or_else(call, |spilled| spilled.split.map(address, size, offset));
        let unused = match hold {
            Some(hold) if result.is_ok() => self
                .books()
                .handles
                .mappings
                .insert(address, (hold, size))
                .map(|(stale, _)| stale),
            hold => hold,
        };
        self.let_go(unused);
        result
    }

    /// One call may cover many mappings.
    #[inline]
    pub fn unmap(&self, address: CUdeviceptr, size: u64, call: impl Fn() -> Outcome) -> Outcome {
        let end = address.saturating_add(size);
        // The driver sees two mappings in a split one, and would let the program take half.
        if [address, end].into_iter().any(|edge| {
            self.spilled_range(edge)
                .is_some_and(|range| range.start != edge)
        }) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let mut books = self.books();
        let mappings = &mut books.handles.mappings;
        // Nearly always there is just the one, which needs no list.
        let first = mappings.remove_entry(&address);
        let rest = first.as_ref().map_or(address, |(_, (_, length))| {
            address.saturating_add(*length).min(end)
        })..end;
        let starts: Vec<CUdeviceptr> = if rest.is_empty() {
            Vec::new()
        } else {
            mappings.range(rest).map(|(start, _)| *start).collect()
        };
        let others: Vec<_> = starts
            .iter()
            .filter_map(|start| mappings.remove_entry(start))
            .collect();
        drop(books);
        let taken = first.into_iter().chain(others);
        self.settling(|| {
            let result = call();
            if result.is_ok() {
                self.let_go(taken.map(|(_, (hold, _))| hold))
            } else {
                self.books().handles.mappings.extend(taken)
            }
            result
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
        let books = self.books();
        let mut edges = Vec::new();
        for (start, (hold, _)) in books.handles.mappings.range(address..end) {
            if let Some(spilled) = books.handles.spilled(hold) {
                edges.extend(spilled.split.edges().map(|edge| end.min(start + edge)));
            }
        }
        drop(books);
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
        let hold = |operation: &CUarrayMapInfo| {
            (operation.memOperationType == CU_MEM_OPERATION_TYPE_MAP)
                .then(|| self.books().handles.hold_named(operation.memHandle))?
        };
        let holds: Vec<_> = operations.iter().map(hold).collect();
        let result = call();
        for (operation, hold) in operations.iter().zip(holds) {
            let region = (operation.subresourceType, operation.subresource);
            let unused = match hold {
                _ if result.is_err() => hold,
                Some(hold) => self
                    .books()
                    .handles
                    .tiles
                    .entry(operation.resource)
                    .or_default()
                    .insert(region, hold),
                None => self
                    .books()
                    .handles
                    .tiles
                    .get_mut(&operation.resource)
                    .and_then(|tiles| tiles.remove(&region)),
            };
            self.let_go(unused);
        }
        result
    }

    pub(super) fn destroy_tiled_array(&self, array: usize, call: impl Fn() -> Outcome) -> Outcome {
        let tiles = self.books().handles.tiles.remove_entry(&array);
        self.settling(|| {
            let result = call();
            if result.is_ok() {
                self.let_go(tiles.into_iter().flat_map(|(_, tiles)| tiles.into_values()))
            } else {
                self.books().handles.tiles.extend(tiles)
            }
            result
        })
    }

    /// The properties that a spilled handle was asked for with.
    pub fn spilled_properties(&self, handle: MemoryHandle) -> Option<CUmemAllocationProp> {
        self.books()
            .handles
            .spilled_named(handle)
            .map(|spilled| spilled.properties)
    }

    pub(super) fn spilled_mapping(&self, address: CUdeviceptr) -> Option<SpilledRange> {
        let books = self.books();
        let (start, size, hold) = books.handles.mapping_at(address)?;
        let device = books.handles.spilled(hold)?.split.device();
        Some(SpilledRange {
            start,
            size,
            device,
            context: None,
        })
    }
}
