//! Stream-ordered pools: each is charged its reserve, idle bytes too.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use vramcap_core::ledger::{Kind, Reservation};
use vramcap_core::size::MIB;

use super::books::Block;
use super::brief_lock::BriefLock;
use super::card::Card;
use super::control::Terms;
use super::gauge::{Gauge, Place};
use super::refusal::Denial;
use super::{ABSURD, Granted, Process};
use crate::driver::abi::*;
use crate::driver::memory::pool;
use crate::driver::{Outcome, device, stream};

/// The step in which a reserve is believed to grow, until the driver shows another.
const USUAL_CHUNK: u64 = 32 * MIB;
/// The handle of a pool that is gone, or destroyed and waiting for its last block.
const DEAD: CUmemoryPool = 0;

#[derive(Clone, Copy)]
pub(super) struct PoolId(pub u32);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Traits {
    pub place: Place,
    /// Blocks that may be exported cannot come from our host pool in its stead.
    pub is_shareable: bool,
}

pub(super) struct Pool {
    handle: AtomicUsize,
    pub card: &'static Card,
    pub traits: Traits,
    /// The bytes of live blocks, and of requests in flight.
    wanted: AtomicU64,
    /// A copy of the charge, to read with no lock.
    reserved: AtomicU64,
    /// It was last seen far past its room, so its idle bytes are no promise that a request fits.
    is_overgrown: AtomicBool,
    /// Held while the driver is asked about the pool, so that a dead handle never is.
    reserve: BriefLock<Reserve>,
}

#[derive(Default)]
struct Reserve {
    charge: Gauge,
    /// Every size that the reserve has had, or-ed together: the lowest bit is its step, at most.
    sizes_seen: u64,
    largest_rounding: u64,
}

impl Pool {
    #[inline]
    pub fn handle(&self) -> CUmemoryPool {
        self.handle.load(Acquire)
    }

    fn idle(&self) -> u64 {
        self.reserved
            .load(Relaxed)
            .saturating_sub(self.wanted.load(Relaxed))
    }

    /// How much of a request, already counted as wanted, the reserve cannot cover.
    #[inline]
    pub fn growth_for(&self, size: u64) -> u64 {
        self.wanted
            .load(Relaxed)
            .saturating_sub(self.reserved.load(Relaxed))
            .min(size)
    }
}

/// Read with no lock. An entry is used again, for a like pool, once its own has gone.
#[derive(Default)]
pub(super) struct Pools(boxcar::Vec<Pool>);

impl Pools {
    /// Left to itself, the iterator ends by looking in every bucket that it could ever have. The
    /// count hides no entry, because they are added one at a time.
    #[inline]
    fn all(&self) -> impl Iterator<Item = (usize, &Pool)> {
        self.0.iter().take(self.0.count())
    }

    #[inline]
    pub fn get(&self, id: PoolId) -> &Pool {
        &self.0[id.0 as usize]
    }

    #[inline]
    pub fn find(&self, test: impl Fn(&Pool) -> bool) -> Option<PoolId> {
        self.all()
            .find(|(_, pool)| pool.handle() != DEAD && test(pool))
            .map(|(index, _)| PoolId(index as u32))
    }

    /// The step in which `pool` grows. It is the driver's, so every like pool tells of it.
    pub fn chunk(&self, pool: &Pool) -> u64 {
        let (mut sizes_seen, mut most) = (0, USUAL_CHUNK);
        for (_, other) in self.all() {
            if other.traits.place == pool.traits.place {
                let reserve = other.reserve.lock();
                sizes_seen |= reserve.sizes_seen;
                most = most.max(reserve.largest_rounding.next_power_of_two());
            }
        }
        1 << (sizes_seen | most).trailing_zeros()
    }

    fn on(&self, card: &Card) -> impl Iterator<Item = &Pool> {
        self.all()
            .map(|(_, pool)| pool)
            .filter(move |pool| pool.card.id == card.id)
    }
}

impl Process {
    pub(super) fn add_pool(
        &self,
        handle: CUmemoryPool,
        card: &'static Card,
        traits: Traits,
    ) -> PoolId {
        // Two entries for one pool would charge it twice.
        let _one_at_a_time = self.books();
        let is_spare = |pool: &Pool| {
            (pool.card.id, pool.traits) == (card.id, traits)
                && (
                    pool.handle(),
                    pool.wanted.load(Relaxed),
                    pool.reserved.load(Relaxed),
                ) == (DEAD, 0, 0)
        };
        self.pools
            .find(|pool| pool.handle() == handle)
            .unwrap_or_else(|| {
                let spare = self
                    .pools
                    .all()
                    .find(|(_, pool)| is_spare(pool))
                    .map(|(index, _)| index);
                let index = spare.unwrap_or_else(|| {
                    let (handle, wanted, reserved, is_overgrown, reserve) = Default::default();
                    self.pools.0.push(Pool {
                        handle,
                        card,
                        traits,
                        wanted,
                        reserved,
                        is_overgrown,
                        reserve,
                    })
                });
                self.pools.0[index].handle.store(handle, Release);
                PoolId(index as u32)
            })
    }

    pub fn pool_created(&self, handle: CUmemoryPool, properties: &CUmemPoolProps) -> Outcome {
        let is_managed = properties.allocType == CU_MEM_ALLOCATION_TYPE_MANAGED;
        let Some(device) = properties
            .location
            .device()
            .filter(|_| !(is_managed && self.settings.ignore_managed))
        else {
            return Ok(());
        };
        if let Some(card) = self.card(device).inspect_err(|_| pool::destroy(handle))? {
            let place = Place::Card(if is_managed {
                Kind::Managed
            } else {
                Kind::Pool
            });
            self.add_pool(
                handle,
                card,
                Traits {
                    place,
                    is_shareable: properties.handleTypes != 0,
                },
            );
        }
        Ok(())
    }

    /// None for a pool that costs us nothing: an imported one, or one on the host.
    #[inline]
    fn pool(&self, handle: CUmemoryPool, likely_card: &Card) -> Outcome<Option<PoolId>> {
        if let Some(id) = self.pools.find(|pool| pool.handle() == handle) {
            return Ok(Some(id));
        }
        // Default pools are never created.
        let mut devices = [likely_card.device()].into_iter().chain(device::all());
        let Some(device) = devices.find(|device| pool::default_of(*device) == Ok(handle)) else {
            return Ok(None);
        };
        let traits = Traits {
            place: Place::Card(Kind::Pool),
            is_shareable: false,
        };
        Ok(self
            .card(device)?
            .map(|card| self.add_pool(handle, card, traits)))
    }

    /// With no `pool`, the block comes from the current one of the stream's device.
    #[inline]
    pub fn allocate_async(
        &self,
        size: u64,
        pool: Option<CUmemoryPool>,
        stream: CUstream,
        call: impl Fn() -> Outcome<CUdeviceptr>,
    ) -> Outcome<Granted<CUdeviceptr>> {
        // During a capture this only adds a node, which is charged when its graph is launched.
        let found = if size == 0 || stream::is_capturing(stream) {
            None
        } else {
            self.pool_for(pool, stream)?
        };
        let Some(id) = found else {
            return call().map(|_| Granted::ByDriver);
        };
        let Pool { card, traits, .. } = *self.pools.get(id);
        if size >= ABSURD {
            return call()
                .map(|_| Granted::ByDriver)
                .map_err(|code| self.refuse(card, size, Denial::Drivers(code)));
        }
        let terms = self.terms(card);
        let granted = match self.wanting(id, size, || {
            self.take_from_pool(id, size, stream, terms, call)
        }) {
            Err(denial) if terms.spills && denial.is_for_lack_of_room() && !traits.is_shareable => {
                self.spill_async(card, size, stream)
                    .map(Granted::Spilled)
                    .ok_or(denial.as_out_of_memory())
            }
            result => result.map(|()| Granted::ByDriver),
        };
        granted
            .inspect(|_| self.granted(size))
            .map_err(|denial| self.refuse(card, size, denial))
    }

    #[inline]
    fn pool_for(&self, named: Option<CUmemoryPool>, stream: CUstream) -> Outcome<Option<PoolId>> {
        if let Some(id) = named.and_then(|handle| self.pools.find(|pool| pool.handle() == handle)) {
            return Ok(Some(id));
        }
        let context = stream::context_of(stream);
        let Some((_, card)) =
            context.map_or_else(|| self.current_context(), |handle| self.context(handle))?
        else {
            return Ok(None);
        };
        let handle = named.or_else(|| {
            pool::current(card.device())
                .or_else(|_| pool::default_of(card.device()))
                .ok()
        });
        handle.map_or(Ok(None), |handle| self.pool(handle, card))
    }

    /// Counts `size` as wanted from the pool while `take` runs, and afterwards if it succeeded.
    #[inline]
    pub(super) fn wanting<T, E>(
        &self,
        id: PoolId,
        size: u64,
        take: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.pools.get(id).wanted.fetch_add(size, Relaxed);
        take().inspect_err(|_| self.pooled_block_ended(id, size))
    }

    #[inline]
    fn take_from_pool(
        &self,
        id: PoolId,
        size: u64,
        stream: CUstream,
        terms: Terms,
        call: impl Fn() -> Outcome<CUdeviceptr>,
    ) -> Result<(), Denial> {
        let pool = self.pools.get(id);
        let card = pool.card;
        if pool.is_overgrown.load(Relaxed) && self.is_far_past_its_room(pool, terms) {
            return Err(Denial::Ours);
        }
        let reserved = self
            .admit(card, terms, || pool.growth_for(size))
            .ok_or(Denial::Ours)?;
        let expected = reserved.bytes();
        let pointer = self.call_driver(card, call).map_err(Denial::Drivers)?;
        let grown = self.refresh_pool(pool, Some((size, reserved)));
        // Idle bytes in pieces too small to use make the pool grow by more than was admitted.
        if grown > expected && expected < size && self.is_far_past_its_room(pool, terms) {
            let _ = pool::free(pointer, stream);
            self.trim_pool(pool);
            return Err(Denial::Ours);
        }
        let stale =
            self.books()
                .insert(&self.cards, pointer, Block::Pooled { size, pool: id }, None);
        self.forget_if_pooled(stale);
        Ok(())
    }

    #[cold]
    fn is_far_past_its_room(&self, pool: &Pool, terms: Terms) -> bool {
        let (card, chunk) = (pool.card, self.pools.chunk(pool));
        let is_past = || {
            let short_of_headroom = terms.headroom > chunk
                && self
                    .real_free(card)
                    .is_some_and(|free| free + chunk < terms.headroom);
            short_of_headroom
                || card.account.held_by_group() > terms.ceilings.group + chunk
                || card.account.held() > terms.ceilings.own + chunk
        };
        let is_overgrown = is_past() && {
            self.ledger().sweep();
            self.give_back_idle_memory(card);
            is_past()
        };
        pool.is_overgrown.store(is_overgrown, Relaxed);
        is_overgrown
    }

    /// Reads the reserve again, after a request and its reservation if there was one. Returns the growth.
    #[inline(always)]
    pub(super) fn refresh_pool(
        &self,
        pool: &Pool,
        request: Option<(u64, Reservation<'static>)>,
    ) -> u64 {
        let mut reserve = pool.reserve.lock();
        let before = reserve.charge.bytes();
        if pool.handle() == DEAD {
            return 0;
        }
        // With no figure from the driver, the pool holds at least its blocks.
        let bytes = pool::reserved(pool.handle()).unwrap_or_else(|_| pool.wanted.load(Relaxed));
        if bytes != before {
            let (size, reservation) = request.unzip();
            reserve.sizes_seen |= bytes;
            let rounding = size.map_or(0, |size| bytes.saturating_sub(before + size));
            reserve.largest_rounding = reserve.largest_rounding.max(rounding.min(4 * USUAL_CHUNK));
            reserve
                .charge
                .set(self, pool.card, pool.traits.place, bytes, reservation);
            pool.reserved.store(bytes, Relaxed);
        }
        bytes.saturating_sub(before)
    }

    /// Only a pool with idle bytes can have shrunk.
    #[inline]
    pub(super) fn refresh_pools(&self) {
        for (_, pool) in self.pools.all().filter(|(_, pool)| pool.idle() > 0) {
            self.refresh_pool(pool, None);
        }
    }

    /// Those with no idle bytes too: a call in flight may have moved any of them.
    pub(super) fn refresh_every_pool(&self, card: &Card) {
        for pool in self.pools.on(card) {
            self.refresh_pool(pool, None);
        }
    }

    pub(super) fn trim_pool(&self, pool: &Pool) {
        let reserve = pool.reserve.lock();
        if pool.handle() != DEAD {
            pool::trim(pool.handle());
        }
        drop(reserve);
        self.refresh_pool(pool, None);
    }

    pub(super) fn trim_pools(&self, card: &Card) {
        // Not only those with idle bytes: the request that is about to be refused counts as wanted.
        self.pools
            .on(card)
            .filter(|pool| pool.reserved.load(Relaxed) > 0)
            .for_each(|pool| self.trim_pool(pool));
    }

    pub(super) fn idle_in_pools(&self, card: &Card) -> u64 {
        self.pools
            .on(card)
            .filter(|pool| pool.handle() != DEAD && pool.traits.place != Place::Host)
            .map(Pool::idle)
            .sum()
    }

    #[inline(always)]
    pub(super) fn forget_if_pooled(&self, block: Option<Block>) {
        if let Some(Block::Pooled { size, pool }) = block {
            self.pooled_block_ended(pool, size);
        }
    }

    #[inline]
    pub(super) fn pooled_block_ended(&self, id: PoolId, size: u64) {
        let pool = self.pools.get(id);
        if pool
            .wanted
            .fetch_sub(size, std::sync::atomic::Ordering::SeqCst)
            == size
            && pool.handle() == DEAD
        {
            self.credit_if_gone(pool);
        }
    }

    /// A destroyed pool keeps its last charge until its last block is freed.
    pub fn destroy_pool(&self, handle: CUmemoryPool, call: impl Fn() -> Outcome) -> Outcome {
        let Some(id) = self.pools.find(|pool| pool.handle() == handle) else {
            return call();
        };
        let pool = self.pools.get(id);
        // Counting a byte as wanted keeps the entry ours until the driver has answered.
        pool.wanted.fetch_add(1, Relaxed);
        self.refresh_pool(pool, None);
        let reserve = pool.reserve.lock();
        pool.handle.store(DEAD, Release);
        drop(reserve);
        self.settling(|| {
            let result = call().inspect_err(|_| pool.handle.store(handle, Release));
            self.pooled_block_ended(id, 1);
            result
        })
    }

    #[cold]
    fn credit_if_gone(&self, pool: &Pool) {
        let mut reserve = pool.reserve.lock();
        if pool.handle() == DEAD && pool.wanted.load(Relaxed) == 0 {
            reserve
                .charge
                .set(self, pool.card, pool.traits.place, 0, None);
            pool.reserved.store(0, Relaxed);
        }
    }
}
