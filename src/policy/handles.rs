//! The record of VMM allocations, and of the references and mappings that each hold one.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;
use vramcap_core::ledger::{CardId, NameId};

use super::spill::Split;
use crate::driver::abi::*;
use crate::driver::memory::MemoryHandle;

/// A handle that stands for a split, and the properties that it was asked for with.
pub(super) struct SpilledHandle {
    pub split: Split,
    pub properties: CUmemAllocationProp,
}

/// Kept to 16 bytes, like a block. Dropping a spilled one calls the driver.
pub(super) enum Allocation {
    OnCard {
        card: CardId,
        library: NameId,
        holds: u32,
        size: u64,
    },
    Spilled {
        holds: u32,
        handle: Arc<SpilledHandle>,
    },
}

const _: () = assert!(size_of::<Allocation>() == 16);

impl Allocation {
    #[inline]
    fn holds(&mut self) -> &mut u32 {
        let (Self::OnCard { holds, .. } | Self::Spilled { holds, .. }) = self;
        holds
    }
}

/// One hold on an allocation, to be given back to [`Handles::let_go`].
#[must_use]
pub(super) struct Hold(u32);

/// The part of an array that a tile mapping covers.
pub(super) type Region = (u32, [u64; 4]);

#[derive(Default)]
pub(super) struct Handles {
    allocations: Slab<Allocation>,
    /// Each handle's allocation, and how many references the program has: each is a hold.
    named: FxHashMap<MemoryHandle, (u32, u32)>,
    /// With their length.
    pub mappings: BTreeMap<CUdeviceptr, (Hold, u64)>,
    pub tiles: FxHashMap<usize, FxHashMap<Region, Hold>>,
}

impl Handles {
    #[inline]
    pub fn add(&mut self, allocation: Allocation) -> Hold {
        let index = self.allocations.insert(allocation);
        self.hold(index as u32)
    }

    #[inline]
    fn hold(&mut self, index: u32) -> Hold {
        *self.allocations[index as usize].holds() += 1;
        Hold(index)
    }

    /// The allocation, if that was its last hold.
    #[inline]
    pub fn let_go(&mut self, hold: Hold) -> Option<Allocation> {
        let holds = self.allocations[hold.0 as usize].holds();
        *holds -= 1;
        (*holds == 0).then(|| self.allocations.remove(hold.0 as usize))
    }

    #[inline]
    pub fn is_last(&mut self, hold: &Hold) -> bool {
        *self.allocations[hold.0 as usize].holds() == 1
    }

    #[inline]
    pub fn spilled(&self, hold: &Hold) -> Option<Arc<SpilledHandle>> {
        match &self.allocations[hold.0 as usize] {
            Allocation::Spilled { handle, .. } => Some(handle.clone()),
            Allocation::OnCard { .. } => None,
        }
    }

    /// Makes `hold` a reference of the program's.
    ///
    /// Returns the references that stood under this value for another allocation, which must have
    /// been released without our seeing it.
    #[inline]
    pub fn name(&mut self, handle: MemoryHandle, hold: Hold) -> impl Iterator<Item = Hold> + use<> {
        let entry = self.named.entry(handle).or_insert((hold.0, 0));
        let (index, stale) = if entry.0 == hold.0 {
            (0, 0)
        } else {
            std::mem::replace(entry, (hold.0, 0))
        };
        entry.1 += 1;
        (0..stale).map(move |_| Hold(index))
    }

    #[inline]
    pub fn take_reference(&mut self, handle: MemoryHandle) -> Option<Hold> {
        let Entry::Occupied(mut entry) = self.named.entry(handle) else {
            return None;
        };
        entry.get_mut().1 -= 1;
        Some(Hold(if entry.get().1 == 0 {
            entry.remove().0
        } else {
            entry.get().0
        }))
    }

    #[inline]
    pub fn hold_named(&mut self, handle: MemoryHandle) -> Option<Hold> {
        let (index, _) = *self.named.get(&handle)?;
        Some(self.hold(index))
    }

    pub fn hold_mapped(&mut self, address: CUdeviceptr) -> Option<Hold> {
        let index = self.mapping_at(address)?.2.0;
        Some(self.hold(index))
    }

    pub fn spilled_named(&self, handle: MemoryHandle) -> Option<Arc<SpilledHandle>> {
        self.spilled(&Hold(self.named.get(&handle)?.0))
    }

    /// The start, length and hold of the mapping that `address` lies in.
    pub fn mapping_at(&self, address: CUdeviceptr) -> Option<(CUdeviceptr, u64, &Hold)> {
        let (start, (hold, length)) = self.mappings.range(..=address).next_back()?;
        (address - start < *length).then_some((*start, *length, hold))
    }
}
