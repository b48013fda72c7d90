//! Stream-ordered pools: each is charged its footprint, idle bytes too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use vramcap_core::account::{Charge, Claim};
use vramcap_core::units::Kind;
use vramcap_core::units::MIB;

use crate::driver::abi::*;
use crate::driver::memory::pool;
use crate::driver::{Outcome, stream};
use crate::policy::admit::Request;
use crate::policy::base::lock;
use crate::policy::device::Card;
use crate::policy::refusals::Denial;
use crate::policy::unsettled;

/// The step in which a footprint is believed to grow, until the driver shows another.
const USUAL_CHUNK: u64 = 32 * MIB;
/// A synchronisation reads every pool that has had a free since the last, and this many others in
/// rotation, whose frees may have been pending then.
const POOLS_IN_ROTATION: usize = 8;

/// Where a pool's memory lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    Device,
    Managed,
    /// The program's own pool on the host, where the card shares the machine's memory.
    Pinned,
    /// Ours, to spill to.
    Host,
}

/// A destroyed pool keeps its last charge until its last block is freed, and with it this value.
pub struct Pool {
    pub handle: CUmemoryPool,
    pub card: &'static Card,
    pub backing: Backing,
    /// Blocks that may be exported cannot come from our host pool in its stead.
    pub is_shareable: bool,
    pools: &'static Pools,
    state: Mutex<State>,
    /// Shared by our own trims, which do not wait for the device. Destroying the pool waits for them,
    /// or the driver would be given a dead handle.
    trimming: RwLock<()>,
}

struct State {
    footprint: Charge,
    /// The bytes of live blocks, and of requests in flight.
    wanted: u64,
    /// The driver must not be asked about the handle any more.
    is_destroyed: bool,
    /// The least request for which the idle bytes proved to be in pieces, until a block is freed.
    too_large: Option<u64>,
    is_listed_as_freed: bool,
}

/// A block's share of its pool, from before the request until after the free.
pub struct Lease {
    pool: Arc<Pool>,
    size: u64,
    /// Whether the program was given the block.
    is_granted: bool,
}

impl Lease {
    pub fn new(pool: Arc<Pool>, size: u64) -> Self {
        lock(&pool.state).wanted += size;
        Self {
            pool,
            size,
            is_granted: false,
        }
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// How much of the block the footprint cannot cover.
    pub fn growth(&self) -> u64 {
        let state = lock(&self.pool.state);
        state
            .wanted
            .saturating_sub(state.footprint.bytes())
            .min(self.size)
    }

    /// Charges what the pool grew by for this block, out of `claim` first, and returns that.
    pub fn commit(&self, request: &Request, claim: Claim<'static>) -> u64 {
        self.pool.read_footprint(Some((request, claim)))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        state.wanted -= self.size;
        state.too_large.take_if(|_| self.is_granted);
        if !std::mem::replace(&mut state.is_listed_as_freed, true) && !state.is_destroyed {
            drop(state);
            lock(&self.pool.pools.table).freed.push(self.pool.handle);
        }
    }
}

impl Pool {
    fn idle(&self) -> u64 {
        let state = lock(&self.state);
        state.footprint.bytes().saturating_sub(state.wanted)
    }

    /// Follows the driver's figure, after a request if there was one. Returns the growth.
    fn read_footprint(&self, request: Option<(&Request, Claim<'static>)>) -> u64 {
        let mut state = lock(&self.state);
        if state.is_destroyed {
            return 0;
        }
        let before = state.footprint.bytes();
        // With no figure from the driver, the pool holds at least its blocks.
        let bytes = pool::reserved(self.handle).unwrap_or(state.wanted);
        if bytes == before {
            return 0;
        }
        let mut rounding = 0;
        if let Some((request, claim)) = request {
            rounding = bytes.saturating_sub(before + request.size);
            let holder = || request.holder(bytes);
            state.footprint.follow_request(bytes, claim, holder);
        } else {
            state.footprint.follow(bytes);
        }
        lock(&self.pools.steps)[self.backing as usize].note(bytes, rounding);
        bytes.saturating_sub(before)
    }

    /// Only a pool with idle bytes can have shrunk.
    fn read_if_idle(&self) {
        if self.idle() > 0 {
            self.read_footprint(None);
        }
    }

    pub fn trim(&self) {
        let trimming = self.trimming.read().unwrap_or_else(PoisonError::into_inner);
        let state = lock(&self.state);
        // Not only with idle bytes: the request that is about to be refused counts as wanted.
        let may_shrink = !state.is_destroyed && state.footprint.bytes() > 0;
        drop(state);
        if may_shrink {
            pool::trim(self.handle);
            drop(trimming);
            self.read_footprint(None);
        }
    }

    /// The step in which the pool grows. It is the driver's, so every like pool tells of it.
    pub fn chunk(&self) -> u64 {
        let steps = lock(&self.pools.steps)[self.backing as usize];
        let most = USUAL_CHUNK.max(steps.largest_rounding.next_power_of_two());
        1 << (steps.sizes_seen | most).trailing_zeros()
    }

    fn set_destroyed(&self, is_destroyed: bool) {
        let _no_trim = self
            .trimming
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        lock(&self.state).is_destroyed = is_destroyed;
    }
}

#[derive(Clone, Copy, Default)]
struct Steps {
    /// Every size that a footprint has had, or-ed together: the lowest bit is its step, at most.
    sizes_seen: u64,
    largest_rounding: u64,
}

impl Steps {
    fn note(&mut self, footprint: u64, rounding: u64) {
        self.sizes_seen |= footprint;
        self.largest_rounding = self.largest_rounding.max(rounding.min(4 * USUAL_CHUNK));
    }
}

#[derive(Default)]
pub struct Pools {
    table: Mutex<Table>,
    /// For each [`Backing`].
    steps: Mutex<[Steps; 4]>,
}

#[derive(Default)]
struct Table {
    living: BTreeMap<CUmemoryPool, Arc<Pool>>,
    /// The program's pools that take nothing of a card.
    uncharged: BTreeSet<CUmemoryPool>,
    /// Those with a free since the last synchronisation.
    freed: Vec<CUmemoryPool>,
    /// The last that was read in rotation.
    cursor: CUmemoryPool,
}

impl Pools {
    pub fn find(&self, handle: CUmemoryPool) -> Option<Arc<Pool>> {
        lock(&self.table).living.get(&handle).cloned()
    }

    pub fn add_uncharged(&self, handle: CUmemoryPool) {
        lock(&self.table).uncharged.insert(handle);
    }

    pub fn is_uncharged(&self, handle: CUmemoryPool) -> bool {
        lock(&self.table).uncharged.contains(&handle)
    }

    /// Finds or makes the handle's entry.
    pub fn add(
        &'static self,
        handle: CUmemoryPool,
        card: &'static Card,
        backing: Backing,
        is_shareable: bool,
    ) -> Arc<Pool> {
        let footprint = match backing {
            Backing::Device => Charge::empty(&card.account, Kind::Pool),
            Backing::Managed => Charge::empty(&card.account, Kind::Managed),
            Backing::Pinned => Charge::empty(&card.account, Kind::Pinned),
            Backing::Host => Charge::empty(&card.host, Kind::Pool),
        };
        let state = State {
            footprint,
            wanted: 0,
            is_destroyed: false,
            too_large: None,
            is_listed_as_freed: false,
        };
        let pool = Pool {
            handle,
            card,
            backing,
            is_shareable,
            pools: self,
            state: Mutex::new(state),
            trimming: RwLock::default(),
        };
        let mut table = lock(&self.table);
        table.living.entry(handle).or_insert(Arc::new(pool)).clone()
    }

    /// `call` gives the block's address.
    pub fn allocate(
        &self,
        request: &Request,
        pool: Arc<Pool>,
        stream: CUstream,
        call: impl Fn() -> Outcome<CUdeviceptr>,
    ) -> Result<(CUdeviceptr, Lease), Denial> {
        match Self::attempt(request, pool.clone(), stream, &call) {
            Err(Denial::Ours) => {
                // A full card would take back what the stream has finished freeing, and so do we.
                stream::poll(stream);
                Self::attempt(request, pool, stream, &call)
            }
            attempted => attempted,
        }
    }

    fn attempt(
        request: &Request,
        pool: Arc<Pool>,
        stream: CUstream,
        call: impl Fn() -> Outcome<CUdeviceptr>,
    ) -> Result<(CUdeviceptr, Lease), Denial> {
        let mut lease = Lease::new(pool, request.size);
        let pool = lease.pool();
        // It would overshoot again, and the driver may not have taken the last excess back yet.
        let too_large = lock(&pool.state).too_large;
        if too_large.is_some_and(|least| request.size >= least) {
            let whole = request.place(|| request.size, || Ok(()));
            drop(whole?);
        }
        let (address, claim) = request.place(|| lease.growth(), call)?;
        let expected = claim.bytes();
        // Idle bytes in pieces too small to use make the pool grow by more than was admitted.
        let is_unexpected = lease.commit(request, claim) > expected && expected < request.size;
        if is_unexpected && request.is_past(pool.chunk()) {
            lock(&pool.state).too_large = Some(request.size);
            let _ = pool::free(address, stream);
            stream::poll(stream);
            pool.trim();
            return Err(Denial::Ours);
        }
        lease.is_granted = true;
        Ok((address, lease))
    }

    pub fn destroy(&self, handle: CUmemoryPool, call: impl Fn() -> Outcome) -> Outcome {
        let Some(pool) = lock(&self.table).living.remove(&handle) else {
            let was_known = lock(&self.table).uncharged.remove(&handle);
            return call().inspect_err(|_| _ = was_known.then(|| self.add_uncharged(handle)));
        };
        pool.read_footprint(None);
        pool.set_destroyed(true);
        unsettled::during(move || {
            call().inspect_err(|_| {
                pool.set_destroyed(false);
                lock(&self.table).living.insert(handle, pool);
            })
        })
    }

    fn on(&self, card: &Card) -> Vec<Arc<Pool>> {
        let table = lock(&self.table);
        let pools = table.living.values().filter(|pool| pool.card.id == card.id);
        pools.cloned().collect()
    }

    /// The program has trimmed the pool.
    pub fn trimmed(&self, handle: CUmemoryPool) {
        self.find(handle).inspect(|pool| pool.read_if_idle());
    }

    /// Pools shrink at a synchronisation, and other members may be waiting for the bytes.
    pub fn synchronised(&self) {
        let mut table = lock(&self.table);
        let Table {
            living,
            freed,
            cursor,
            ..
        } = &mut *table;
        let next = living.range(*cursor + 1..).chain(living.range(..=*cursor));
        let next = next.take(POOLS_IN_ROTATION).map(|(handle, _)| *handle);
        let mut handles: Vec<CUmemoryPool> = next.collect();
        *cursor = handles.last().copied().unwrap_or(0);
        handles.append(freed);
        handles.sort_unstable();
        handles.dedup();
        let pools: Vec<_> = handles
            .iter()
            .filter_map(|it| living.get(it).cloned())
            .collect();
        drop(table);
        for pool in pools {
            lock(&pool.state).is_listed_as_freed = false;
            pool.read_if_idle();
        }
    }

    /// Credits whatever the card's pools have shrunk by.
    pub fn read_idle(&self, card: &Card) {
        self.on(card).iter().for_each(|pool| pool.read_if_idle());
    }

    /// Reads those with no idle bytes too: a call in flight may have moved any of them.
    pub fn read_all(&self, card: &Card) {
        self.on(card)
            .iter()
            .for_each(|pool| _ = pool.read_footprint(None));
    }

    pub fn trim(&self, card: &Card) {
        self.on(card).iter().for_each(|pool| pool.trim());
    }

    /// What lies idle in the pools on the card itself.
    pub fn idle(&self, card: &Card) -> u64 {
        let pools = self.on(card).into_iter();
        pools
            .filter(|pool| pool.backing != Backing::Host)
            .map(|pool| pool.idle())
            .sum()
    }
}
