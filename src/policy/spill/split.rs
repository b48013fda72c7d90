//! A block made of two VMM handles: what fits on the card, then the rest on the host.

use vramcap_core::ledger::{Ceilings, Kind, NameId, Reservation};
use vramcap_core::size::MIB;

use super::{Obstacle, host_locations, is_unsupported};
use crate::driver::Outcome;
use crate::driver::abi::*;
use crate::driver::memory::{MemoryHandle, vmm};
use crate::policy::Process;
use crate::policy::card::Card;
use crate::policy::gauge::Place;

/// Left really free beside a split, for what the driver allocates by itself.
const DRIVER_MARGIN: u64 = 256 * MIB;
const VMM_ATTRIBUTES: [u32; 3] = [
    CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
];

struct Part {
    handle: MemoryHandle,
    size: u64,
    place: Place,
}

/// Dropping it releases and credits its parts, which must be unmapped by then.
pub(in crate::policy) struct Split {
    process: &'static Process,
    card: &'static Card,
    library: NameId,
    /// In address order; never empty once made.
    parts: Vec<Part>,
}

/// What is asked of a split.
#[derive(Clone, Copy)]
pub(super) struct Wish {
    pub size: u64,
    pub properties: CUmemAllocationProp,
    pub kind: Kind,
    /// The most that the card may hold afterwards.
    pub ceilings: Ceilings,
}

impl Split {
    /// The handle that stands for the whole.
    pub fn handle(&self) -> MemoryHandle {
        self.parts[0].handle
    }

    pub fn device(&self) -> CUdevice {
        self.card.device()
    }

    pub fn size(&self) -> u64 {
        self.parts.iter().map(|part| part.size).sum()
    }

    /// Each part's offset and size.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, u64)> {
        self.parts.iter().scan(0, |next, part| {
            Some((std::mem::replace(next, *next + part.size), part.size))
        })
    }

    /// The offsets at which parts begin and end.
    pub fn edges(&self) -> impl Iterator<Item = u64> {
        self.pieces().map(|(offset, _)| offset).chain([self.size()])
    }

    /// Maps `size` bytes from `offset` on at `address`: all of them, or none.
    pub fn map(&self, address: CUdeviceptr, size: u64, offset: u64) -> Outcome {
        let end = offset
            .checked_add(size)
            .filter(|end| size > 0 && *end <= self.size())
            .ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let mut mapped = 0;
        for (part, (start, _)) in self.parts.iter().zip(self.pieces()) {
            let (from, to) = (offset.max(start), end.min(start + part.size));
            if from < to {
                vmm::map(
                    address.wrapping_add(mapped),
                    to - from,
                    from - start,
                    part.handle,
                )
                .inspect_err(|_| _ = (mapped > 0).then(|| vmm::unmap(address, mapped)))?;
                mapped += to - from;
            }
        }
        Ok(())
    }
}

impl Drop for Split {
    fn drop(&mut self) {
        for part in &self.parts {
            let _bytes = self
                .process
                .withdraw(self.card, part.place, part.size, self.library);
            let _ = vmm::release(part.handle);
        }
    }
}

impl Process {
    /// A stand-in for the program's own `cuMemCreate`.
    pub(in crate::policy) fn spill_handle(
        &'static self,
        card: &'static Card,
        size: u64,
        properties: &CUmemAllocationProp,
    ) -> Option<Split> {
        self.try_spill(card, size, || {
            if properties.allocFlags.usage & CU_MEM_CREATE_USAGE_TILE_POOL != 0 {
                return Err(Obstacle::Unsupported("host memory for sparse arrays"));
            }
            // Two handles cannot be exported as one, so an exportable one goes to the host whole.
            let is_exportable = properties.requestedHandleTypes != 0;
            let ceilings = if is_exportable {
                Ceilings { group: 0, own: 0 }
            } else {
                self.terms(card).ceilings
            };
            self.split(
                card,
                Wish {
                    size,
                    properties: *properties,
                    kind: Kind::Vmm,
                    ceilings,
                },
            )
        })
    }

    pub(super) fn split(&'static self, card: &'static Card, wish: Wish) -> Result<Split, Obstacle> {
        for location in host_locations(card.device(), VMM_ATTRIBUTES) {
            let on_host = CUmemAllocationProp {
                requestedHandleTypes: wish.properties.requestedHandleTypes,
                ..CUmemAllocationProp::at(location)
            };
            match self.split_onto(card, wish, &on_host) {
                Err(Obstacle::Driver(code)) if is_unsupported(code) => {}
                result => return result,
            }
        }
        Err(Obstacle::Unsupported(
            if wish.properties.requestedHandleTypes == 0 {
                "host VMM"
            } else {
                "exportable host VMM"
            },
        ))
    }

    fn split_onto(
        &'static self,
        card: &'static Card,
        wish: Wish,
        on_host: &CUmemAllocationProp,
    ) -> Result<Split, Obstacle> {
        let granularity = |properties| vmm::granularity(properties).map_err(Obstacle::Driver);
        let step = granularity(&wish.properties)?.max(granularity(on_host)?);
        let size = wish.size.next_multiple_of(step);
        let on_card = self.reserve_what_fits(card, wish.ceilings, size, step);
        let on_host_bytes =
            self.reserve_host(card, size - on_card.as_ref().map_or(0, Reservation::bytes))?;

        // The host's part comes first, so that the card is untouched where there is none to be had.
        let mut split = Split {
            process: self,
            card,
            library: self.attribute(size),
            parts: Vec::new(),
        };
        let wanted = [
            (Some(on_host_bytes), on_host, Place::Host),
            (on_card, &wish.properties, Place::Card(wish.kind)),
        ];
        for (reserved, properties, place) in wanted {
            let Some(reserved) = reserved else { continue };
            let size = reserved.bytes();
            let handle = vmm::create(size, properties).map_err(Obstacle::Driver)?;
            self.commit(card, place, reserved, split.library);
            split.parts.insert(
                0,
                Part {
                    handle,
                    size,
                    place,
                },
            );
        }
        Ok(split)
    }

    /// As much of `size` as the card has room for, in whole steps.
    fn reserve_what_fits(
        &self,
        card: &'static Card,
        ceilings: Ceilings,
        size: u64,
        step: u64,
    ) -> Option<Reservation<'static>> {
        let margin = self.terms(card).headroom.max(DRIVER_MARGIN);
        // Another thread or member may take the room between the look and the reservation.
        for _ in 0..4 {
            self.ledger().sweep_if_due();
            let free = self
                .real_free(card)
                .unwrap_or(u64::MAX)
                .saturating_sub(card.account.arriving());
            let room = card.account.room(ceilings).min(free.saturating_sub(margin)) / step * step;
            // If all of it seems to fit, it was the driver that refused, and our figures are no guide.
            if room == 0 || room >= size {
                return None;
            }
            let reserved = card.account.reserve(room, ceilings);
            if let Some(reserved) =
                reserved.and_then(|reserved| self.if_it_leaves_free(card, reserved, margin))
            {
                return Some(reserved);
            }
        }
        None
    }
}
