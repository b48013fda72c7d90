//! A stream-ordered block, whole, from a pool on the host: the driver then keeps stream order.

use super::plain::{Backing, SpilledBlock};
use super::{Obstacle, host_locations, is_unsupported};
use crate::driver::abi::*;
use crate::driver::device;
use crate::driver::memory::pool;
use crate::policy::card::Card;
use crate::policy::gauge::Place;
use crate::policy::pools::{PoolId, Traits};
use crate::policy::{Process, lock};

const POOL_ATTRIBUTES: [u32; 3] = [
    CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED,
];

impl Process {
    pub(in crate::policy) fn spill_async(
        &self,
        card: &'static Card,
        size: u64,
        stream: CUstream,
    ) -> Option<CUdeviceptr> {
        self.try_spill(card, size, || {
            let id = self
                .host_pool(card)
                .map_or_else(|| self.make_host_pool(card), Ok)?;
            let host_pool = self.pools.get(id);
            let pointer = self.wanting(id, size, || {
                // Idle bytes may be in pieces, so the bound must have room for all of it if it can.
                let reserve = |bytes: u64| {
                    self.reserve_host(card, bytes.next_multiple_of(self.pools.chunk(host_pool)))
                };
                let reserved = reserve(size).or_else(|obstacle| {
                    reserve(host_pool.growth_for(size)).map_err(|_| obstacle)
                })?;
                let expected = reserved.bytes();
                let pointer =
                    pool::allocate(host_pool.handle(), size, stream).map_err(Obstacle::Driver)?;
                let bound = self.limits(card).own.spill;
                if self.refresh_pool(host_pool, Some((size, reserved))) > expected
                    && self.host.held_by_group() > bound
                {
                    let _ = pool::free(pointer, stream);
                    self.trim_pool(host_pool);
                    return Err(Obstacle::Bound {
                        needed: size,
                        bound,
                    });
                }
                Ok(pointer)
            })?;
            let block = SpilledBlock {
                pointer,
                size,
                card,
                context: None,
                backing: Backing::Pool(id),
            };
            lock(&self.spills.blocks).insert(pointer, block);
            Ok(pointer)
        })
    }

    fn host_pool(&self, card: &Card) -> Option<PoolId> {
        self.pools
            .find(|pool| pool.card.id == card.id && pool.traits.place == Place::Host)
    }

    pub(super) fn trim_host_pool(&self, card: &Card) {
        if let Some(id) = self.host_pool(card) {
            self.trim_pool(self.pools.get(id));
        }
    }

    fn make_host_pool(&self, card: &'static Card) -> Result<PoolId, Obstacle> {
        for location in host_locations(card.device(), POOL_ATTRIBUTES) {
            let made = pool::create(location).and_then(|handle| {
                pool::grant(handle, card.device())
                    .map(|()| handle)
                    .inspect_err(|_| pool::destroy(handle))
            });
            match made {
                Ok(handle) => {
                    for peer in device::peers(card.device()) {
                        let _ = pool::grant(handle, peer);
                    }
                    return Ok(self.add_pool(
                        handle,
                        card,
                        Traits {
                            place: Place::Host,
                            is_shareable: false,
                        },
                    ));
                }
                Err(code) if is_unsupported(code) => {}
                Err(code) => return Err(Obstacle::Driver(code)),
            }
        }
        Err(Obstacle::Unsupported("pools on the host"))
    }
}
