//! The map from addresses to what was allocated there.

use vramcap_sim_api::{AccessDesc, Address, Error, Handle, Result};
use vramcap_sim_card::Account;

use crate::driver::{Driver, ON_DEVICE, require};
use crate::region::Region;

/// The alignment of every device pointer.
pub const ALIGNMENT: u64 = 512;

#[derive(Clone, Copy)]
pub struct Block {
    /// The size that was asked for.
    pub size: u64,
    pub id: u64,
    pub account: Account,
    /// The context with which it ends, or 0.
    pub context: Handle,
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// Plain, pitched or managed, inside the pages that start at `span`.
    Plain {
        span: Address,
    },
    Pinned {
        flags: u32,
    },
    Registered {
        flags: u32,
    },
    Pooled {
        pool: Handle,
    },
    Graph,
    Mapping {
        handle: Handle,
        access: Access,
    },
    /// Another process's block; `pool` is 0 for one opened by `cuIpcOpenMemHandle`.
    Imported {
        view: Region,
        source: [u64; 2],
        opens: u32,
        pool: Handle,
    },
}

/// `CUmemAccess_flags` for each card, and for the CPU: two bits each.
#[derive(Clone, Copy, Default)]
pub struct Access(u64);

impl Access {
    pub const READ: u32 = 1;
    pub const READ_WRITE: u32 = 3;

    fn shift(card: Option<usize>) -> usize {
        card.map_or(0, |card| 2 * card + 2)
    }

    /// The flags of a card, or of the CPU for `None`.
    pub fn of(self, card: Option<usize>) -> u32 {
        (self.0 >> Self::shift(card)) as u32 & 3
    }

    pub fn with(self, card: Option<usize>, flags: u32) -> Self {
        Self(self.0 & !(3 << Self::shift(card)) | u64::from(flags) << Self::shift(card))
    }

    /// What anybody may do.
    pub fn widest(self) -> u32 {
        (0..32).fold(0, |flags, index| flags | (self.0 >> (2 * index)) as u32 & 3)
    }
}

impl Driver {
    pub fn add_block(
        &mut self,
        at: Address,
        size: u64,
        account: Account,
        context: Handle,
        kind: Kind,
    ) {
        let id = self.next_serial();
        self.blocks.insert(
            at,
            Block {
                size,
                id,
                account,
                context,
                kind,
            },
        );
    }

    /// The block that starts exactly at `address`.
    pub fn block_at(&self, address: Address) -> Result<Block> {
        self.blocks
            .get(&address)
            .copied()
            .ok_or(Error::InvalidValue)
    }

    /// The block that contains `address`, and its start.
    pub fn block_around(&self, address: Address) -> Result<(Address, Block)> {
        let before = self.blocks.range(..=address).next_back();
        let inside = before.filter(|(start, block)| address - **start < block.size);
        inside
            .map(|(start, block)| (*start, *block))
            .ok_or(Error::InvalidValue)
    }

    pub fn overlaps_a_block(&self, start: Address, size: u64) -> bool {
        let last = self.blocks.range(..start.saturating_add(size)).next_back();
        last.is_some_and(|(at, block)| at + block.size > start)
    }

    /// Frees any block. `stream` is where the free was queued, if it was.
    pub fn free_block(&mut self, address: Address, stream: Option<Handle>) {
        let Some(block) = self.blocks.remove(&address) else {
            return;
        };
        match block.kind {
            Kind::Plain { span } => self.release_footprint(span, address, block.size),
            Kind::Pinned { .. } | Kind::Registered { .. } => self.unpin(address, block),
            Kind::Pooled { pool } => self.return_to_pool(pool, address, block.size, stream),
            Kind::Graph => self.release_graph_block(address, block),
            Kind::Mapping { handle, .. } => self.drop_mapping_of(handle),
            Kind::Imported { view, .. } => view.unmap(),
        }
    }

    /// Who a grant is for: a card, or the CPU for `None`. The CPU can be given only host memory.
    pub fn grantee(&self, grant: AccessDesc, memory: Account) -> Result<Option<usize>> {
        require(matches!(grant.flags, 0 | Access::READ | Access::READ_WRITE))?;
        match grant.location.kind {
            ON_DEVICE => self.card(grant.location.id).map(Some),
            2..=4 if memory == Account::Host => Ok(None),
            2..=4 => Err(Error::NotSupported),
            _ => Err(Error::InvalidValue),
        }
    }

    /// `access` after all of `grants`.
    pub fn granted(
        &self,
        access: Access,
        grants: &[AccessDesc],
        memory: Account,
    ) -> Result<Access> {
        grants.iter().try_fold(access, |access, &grant| {
            Ok(access.with(self.grantee(grant, memory)?, grant.flags))
        })
    }
}
