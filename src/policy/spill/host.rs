//! Host memory, within `spill` and within what the host can give: pinned, or from a pool there.

use std::sync::{Arc, Mutex};

use vramcap_core::account::{Charge, Claim};
use vramcap_core::ledger::{Ceilings, NameId};
use vramcap_core::os::host_memory;
use vramcap_core::units::Kind;

use super::obstacle::{Obstacle, is_unsupported};
use crate::driver::abi::*;
use crate::driver::device;
use crate::driver::memory::{self, pool};
use crate::policy::admit::Request;
use crate::policy::base::lock;
use crate::policy::device::Card;
use crate::policy::limits::Budgets;
use crate::policy::memory::{Backing, Lease, Pool, Pools};

pub struct Host {
    budgets: &'static Budgets,
    pools: &'static Pools,
    /// Our own, one for each card that has needed one.
    host_pools: Mutex<Vec<Arc<Pool>>>,
}

impl Host {
    pub fn new(budgets: &'static Budgets, pools: &'static Pools) -> Self {
        Self {
            budgets,
            pools,
            host_pools: Mutex::default(),
        }
    }

    pub fn claim(&self, card: &'static Card, needed: u64) -> Result<Claim<'static>, Obstacle> {
        let bounds = self.bounds(card);
        let claim = card.host.claim(needed, &bounds).or_else(|| {
            let host_pools = lock(&self.host_pools).clone();
            host_pools.iter().for_each(|pool| pool.trim());
            card.host.claim_without_sweeping(needed, &bounds)
        });
        let claim = claim.ok_or_else(|| self.past_bound(card, needed))?;
        let fitting = claim.if_it_fits_in(&bounds, || {
            (needed > 0).then(|| host_memory::available().into())
        });
        fitting.ok_or_else(|| Obstacle::HostIsFull {
            needed,
            available: host_memory::available(),
        })
    }

    fn bounds(&self, card: &Card) -> Ceilings {
        self.budgets.in_force(card).spill_ceilings()
    }

    fn past_bound(&self, card: &Card, needed: u64) -> Obstacle {
        Obstacle::Bound {
            needed,
            used: card.host.held_by_group(),
            bound: self.bounds(card).own,
        }
    }

    /// Mapped pinned memory.
    pub fn pin(&self, card: &'static Card, size: u64) -> Result<(CUdeviceptr, Charge), Obstacle> {
        if device::attribute(card.device(), CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY) == Ok(0) {
            return Err(Obstacle::NoPinnedMemory(CUDA_ERROR_NOT_SUPPORTED));
        }
        let claim = self.claim(
            card,
            size.next_multiple_of(vramcap_core::os::page_size() as u64),
        )?;
        let address = memory::pin(size).map_err(Obstacle::NoPinnedMemory)?;
        Ok((address, Charge::of(claim, Kind::Plain, NameId::UNKNOWN)))
    }

    /// A stream-ordered block, whole, from a pool on the host: the driver then keeps stream order.
    pub fn pooled(
        &self,
        request: &Request,
        stream: CUstream,
    ) -> Result<(CUdeviceptr, Lease), Obstacle> {
        let (card, size) = (request.card, request.size);
        let lease = Lease::new(self.pool(card)?, size);
        let host_pool = lease.pool();
        // Idle bytes may be in pieces, so the bound must have room for all of it if it can.
        let claim = |bytes: u64| self.claim(card, bytes.next_multiple_of(host_pool.chunk()));
        let claim = claim(size).or_else(|obstacle| claim(lease.growth()).map_err(|_| obstacle))?;
        let expected = claim.bytes();
        let address = pool::allocate(host_pool.handle, size, stream).map_err(Obstacle::Driver)?;
        if lease.commit(request, claim) > expected && card.host.is_above(&self.bounds(card), 0) {
            let _ = pool::free(address, stream);
            host_pool.trim();
            return Err(self.past_bound(card, size));
        }
        Ok((address, lease))
    }

    fn pool(&self, card: &'static Card) -> Result<Arc<Pool>, Obstacle> {
        if let Some(pool) = lock(&self.host_pools)
            .iter()
            .find(|it| it.card.id == card.id)
        {
            return Ok(pool.clone());
        }
        for location in device::host_pools(card.device()) {
            let made = pool::create(location).and_then(|handle| {
                let granted = pool::grant(handle, card.device());
                granted
                    .map(|()| handle)
                    .inspect_err(|_| pool::destroy(handle))
            });
            let handle = match made {
                Err(code) if is_unsupported(code) => continue,
                made => made.map_err(Obstacle::Driver)?,
            };
            for peer in device::peers(card.device()) {
                let _ = pool::grant(handle, peer);
            }
            let pool = self.pools.add(handle, card, Backing::Host, false);
            lock(&self.host_pools).push(pool.clone());
            return Ok(pool);
        }
        Err(Obstacle::Unsupported("pools on the host"))
    }
}
