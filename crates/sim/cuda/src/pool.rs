//! How a memory pool grows and shrinks. It reserves whole chunks, serves a request from one
//! contiguous idle range, and can return only chunks with no live block and no pending free.

use std::collections::BTreeMap;

use vramcap_sim_api::{Address, Error, Handle, PoolProps, Result};
use vramcap_sim_card::Account;

use crate::block::{ALIGNMENT, Access, Kind};
use crate::driver::{Driver, round_up};
use crate::extents::Extents;
use crate::handles::Table;
use crate::region::host_page;
use crate::stream::{Mark, Stream};

/// A location's default pool, and the one that is current there.
#[derive(Clone, Copy)]
pub struct PoolChoice {
    pub default: Handle,
    pub current: Handle,
}

#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub enum Sharing {
    #[default]
    Local,
    /// Never shrinks.
    Exported,
    /// Stands for another process's pool, and holds nothing.
    Imported,
}

#[derive(Default)]
struct Chunk {
    tenants: u64,
    /// The latest free in each stream.
    frees: Vec<Mark>,
}

#[derive(Default)]
pub struct Pool {
    pub props: PoolProps,
    pub account: Account,
    pub access: Access,
    pub sharing: Sharing,
    /// Destroyed by the program, but kept for its live blocks and pending frees.
    pub destroyed: bool,
    pub threshold: u64,
    /// The three reuse policies, which are stored but change nothing.
    pub reuse: [i32; 3],
    pub used: u64,
    pub used_high: u64,
    pub reserved_high: u64,
    chunk_size: u64,
    chunks: BTreeMap<Address, Chunk>,
    idle: Extents,
}

impl Chunk {
    fn is_unneeded(&self, streams: &Table<Stream>) -> bool {
        self.tenants == 0 && !self.frees.iter().any(|free| free.is_pending(streams))
    }
}

impl Pool {
    pub fn new(props: PoolProps, account: Account, chunk_size: u64) -> Self {
        let access = Access::default().with(account.card(), Access::READ_WRITE);
        Self {
            props,
            account,
            access,
            reuse: [1; 3],
            chunk_size,
            ..Self::default()
        }
    }

    pub fn reserved(&self) -> u64 {
        self.chunks.len() as u64 * self.chunk_size
    }

    /// What a trim that waits for nothing would give back.
    pub fn trimmable(&self, streams: &Table<Stream>) -> u64 {
        let unneeded = self
            .chunks
            .values()
            .filter(|chunk| chunk.is_unneeded(streams));
        if self.can_shrink() {
            unneeded.count() as u64 * self.chunk_size
        } else {
            0
        }
    }

    /// The room that a block takes. One that can be exported needs host pages to itself.
    pub fn footprint(&self, size: u64) -> Result<u64> {
        round_up(
            size,
            if self.props.handle_types == 0 {
                ALIGNMENT
            } else {
                host_page()
            },
        )
    }

    fn can_shrink(&self) -> bool {
        self.sharing == Sharing::Local && !self.destroyed
    }

    fn chunks_under(&mut self, start: Address, size: u64) -> impl Iterator<Item = &mut Chunk> {
        let first = (start + 1).saturating_sub(self.chunk_size);
        self.chunks
            .range_mut(first..start + size)
            .map(|(_, chunk)| chunk)
    }
}

impl Driver {
    pub fn alloc_from_pool(&mut self, handle: Handle, size: u64) -> Result<Address> {
        let footprint = self.pools[handle].footprint(size)?;
        let address = loop {
            match self.pools[handle].idle.take(footprint) {
                Some(address) => break address,
                None => self.grow_pool(handle, footprint)?,
            }
        };
        let pool = &mut self.pools[handle];
        pool.chunks_under(address, footprint)
            .for_each(|chunk| chunk.tenants += 1);
        pool.used += footprint;
        pool.used_high = pool.used_high.max(pool.used);
        let account = pool.account;
        self.add_block(address, size, account, 0, Kind::Pooled { pool: handle });
        Ok(address)
    }

    fn grow_pool(&mut self, handle: Handle, footprint: u64) -> Result {
        let &Pool {
            account,
            chunk_size,
            props,
            ..
        } = &self.pools[handle];
        let growth = footprint.next_multiple_of(chunk_size);
        if props.max_size != 0 {
            let most = props
                .max_size
                .checked_next_multiple_of(chunk_size)
                .unwrap_or(u64::MAX);
            self.trim_pool(handle, most.saturating_sub(growth));
            if self.pools[handle].reserved() + growth > most {
                return Err(Error::OutOfMemory);
            }
        }
        let start =
            self.take_backed(account, growth, self.limit(account), |d| &mut d.fine_arena)?;
        let pool = &mut self.pools[handle];
        let starts = (start..start + growth).step_by(chunk_size as usize);
        pool.chunks
            .extend(starts.map(|start| (start, Chunk::default())));
        pool.idle.insert(start, growth);
        pool.reserved_high = pool.reserved_high.max(pool.reserved());
        Ok(())
    }

    /// The room can be used again at once, even while the free is pending in `stream`.
    pub fn return_to_pool(
        &mut self,
        handle: Handle,
        address: Address,
        size: u64,
        stream: Option<Handle>,
    ) {
        self.stop_sharing(address);
        let mark = stream.map(|stream| self.mark(stream));
        let (pool, streams) = (&mut self.pools[handle], &self.streams);
        let footprint = pool.footprint(size).expect("it was allocated");
        for chunk in pool.chunks_under(address, footprint) {
            chunk.tenants -= 1;
            chunk
                .frees
                .retain(|free| Some(free.stream) != stream && free.is_pending(streams));
            chunk.frees.extend(mark);
        }
        pool.used -= footprint;
        pool.idle.insert(address, footprint);
        if pool.destroyed && pool.used == 0 {
            self.finish_destroyed_pools();
        }
    }

    /// Returns unneeded chunks while at least `keep` bytes stay reserved.
    pub fn trim_pool(&mut self, handle: Handle, keep: u64) {
        let pool = &self.pools[handle];
        if pool.can_shrink() {
            self.release_chunks(
                handle,
                pool.reserved().saturating_sub(keep) / pool.chunk_size,
            );
        }
    }

    pub fn trim_pools_of(&mut self, account: Account) {
        for handle in self.pools.select(|pool| pool.account == account) {
            self.trim_pool(handle, 0);
        }
    }

    pub fn shrink_pools_to_thresholds(&mut self) {
        for handle in self.pools.select(|pool| pool.reserved() > pool.threshold) {
            let pool = &self.pools[handle];
            self.trim_pool(handle, pool.threshold - pool.threshold % pool.chunk_size);
        }
    }

    /// Lets go of each destroyed pool whose last block and last pending free are gone.
    pub fn finish_destroyed_pools(&mut self) {
        let is_unneeded = |chunk: &Chunk| chunk.is_unneeded(&self.streams);
        for handle in self
            .pools
            .select(|pool| pool.destroyed && pool.chunks.values().all(is_unneeded))
        {
            self.release_chunks(handle, u64::MAX);
            let _ = self.pools.remove(handle);
        }
    }

    fn release_chunks(&mut self, handle: Handle, most: u64) {
        let pool = &mut self.pools[handle];
        let unneeded = pool
            .chunks
            .iter()
            .rev()
            .filter(|(_, chunk)| chunk.is_unneeded(&self.streams));
        for start in unneeded
            .map(|(start, _)| *start)
            .take(most as usize)
            .collect::<Vec<_>>()
        {
            pool.chunks.remove(&start);
            pool.idle.carve(start, pool.chunk_size);
            self.fine_arena.release(start, pool.chunk_size);
            self.member.give_back(pool.account, pool.chunk_size);
        }
    }
}
