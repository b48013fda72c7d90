//! Sharing plain and pooled blocks with other processes. The exporter pays; importers map.

use std::fs::File;

use vramcap_sim_api::{Address, Error, Handle, In, Out, PoolProps, Result, SharedPointer};
use vramcap_sim_card::Account;

use crate::block::{Block, Kind};
use crate::driver::{Driver, require};
use crate::physical::{DESCRIPTOR, PINNED};
use crate::pool::{Pool, Sharing};
use crate::region::{READ_WRITE, Region};
use crate::shared_file::Content;

const PLAIN_POINTER: u64 = u64::from_le_bytes(*b"vcsimipc");
const POOL_POINTER: u64 = u64::from_le_bytes(*b"vcsimptr");
const HOST: u64 = u64::MAX;

impl Driver {
    /// Moves `region` into a file, once, and describes the block at `address` inside it.
    fn share(
        &mut self,
        tag: u64,
        region: Region,
        address: Address,
        block: Block,
    ) -> Result<SharedPointer> {
        if !self.exported_ranges.contains_key(&region.start) {
            let shared = self.new_shared_file(region.size)?;
            let file = shared.open()?;
            region.save_to(&file)?;
            region.replace_with(&file)?;
            self.exported_ranges.insert(region.start, shared);
        }
        let [owner, number] = self.exported_ranges[&region.start].name;
        let card = block.account.card().map_or(HOST, |card| card as u64);
        let offset = address - region.start;
        Ok(SharedPointer {
            words: [
                tag,
                owner,
                number,
                region.size,
                offset,
                block.size,
                card,
                block.id,
            ],
        })
    }

    pub fn stop_sharing(&mut self, start: Address) {
        if let Some(shared) = self.exported_ranges.remove(&start) {
            let _ = Region {
                start,
                size: shared.size,
            }
            .reset(READ_WRITE);
        }
    }

    fn import(&mut self, shared: SharedPointer, context: Handle, pool: Handle) -> Result<Address> {
        let [_, owner, number, length, offset, size, card, id] = shared.words;
        require(size > 0 && offset.saturating_add(size) <= length)?;
        let account = if card == HOST {
            Account::Host
        } else {
            Account::Device(card as usize)
        };
        account.card().map(|card| self.ordinal(card)).transpose()?;
        let file = File::options()
            .read(true)
            .write(true)
            .open(self.path_of([owner, number]));
        let view = Region::map_file(&file.map_err(|_| Error::InvalidValue)?, length)?;
        let kind = Kind::Imported {
            view,
            source: [owner, id],
            opens: 1,
            pool,
        };
        self.add_block(view.start + offset, size, account, context, kind);
        Ok(view.start + offset)
    }
}

pub fn export(d: &mut Driver, shared: Out<SharedPointer>, address: Address) -> Result {
    shared.require()?;
    let block = d.block_at(address)?;
    let (Kind::Plain { span }, Account::Device(_)) = (block.kind, block.account) else {
        return Err(Error::InvalidValue);
    };
    let region = Region {
        start: span,
        size: d.pages.spans[&span].size,
    };
    shared.set(d.share(PLAIN_POINTER, region, address, block)?)
}

pub fn open(d: &mut Driver, address: Out<Address>, shared: SharedPointer, flags: u32) -> Result {
    let context = d.current()?;
    let [tag, owner, .., id] = shared.words;
    address.require()?;
    require(tag == PLAIN_POINTER && flags <= 1)?;
    if owner == d.exporter_id() {
        return Err(Error::InvalidContext);
    }
    for (&start, block) in d
        .blocks
        .iter_mut()
        .filter(|(_, block)| block.context == context)
    {
        if let Kind::Imported { source, opens, .. } = &mut block.kind
            && *source == [owner, id]
        {
            *opens += 1;
            return address.set(start);
        }
    }
    address.set(d.import(shared, context, 0)?)
}

pub fn close(d: &mut Driver, address: Address) -> Result {
    match d.blocks.get_mut(&address).map(|block| &mut block.kind) {
        Some(Kind::Imported {
            pool: 0, opens: 1, ..
        }) => d.free_block(address, None),
        Some(Kind::Imported { pool: 0, opens, .. }) => *opens -= 1,
        _ => return Err(Error::InvalidValue),
    }
    Ok(())
}

pub fn export_pool(d: &mut Driver, fd: Out<i32>, pool: Handle, kind: u32, flags: u64) -> Result {
    let &mut Pool {
        props,
        account,
        sharing,
        ..
    } = d.pool(pool)?;
    fd.require()?;
    require(kind == DESCRIPTOR && props.handle_types == kind && flags == 0)?;
    require(sharing != Sharing::Imported)?;
    fd.set(
        d.new_shared_file(0)?
            .export(Content::Pool, kind, props.location, account)?,
    )?;
    d.pools[pool].sharing = Sharing::Exported;
    Ok(())
}

pub fn import_pool(d: &mut Driver, pool: Out<Handle>, fd: u64, kind: u32, flags: u64) -> Result {
    pool.require()?;
    require(kind == DESCRIPTOR && flags == 0)?;
    let source = d.inspect_export(fd, Content::Pool)?;
    let (handle_types, location) = (source.handle_types, source.location);
    let props = PoolProps {
        kind: PINNED,
        handle_types,
        location,
        ..PoolProps::default()
    };
    let mut imported = Pool::new(props, source.account, d.settings.chunk);
    imported.sharing = Sharing::Imported;
    pool.set(d.pools.insert(imported))
}

pub fn export_pool_pointer(d: &mut Driver, shared: Out<SharedPointer>, address: Address) -> Result {
    shared.require()?;
    let block = d.block_at(address)?;
    let Kind::Pooled { pool } = block.kind else {
        return Err(Error::InvalidValue);
    };
    require(d.pools[pool].props.handle_types != 0)?;
    let region = Region {
        start: address,
        size: d.pools[pool].footprint(block.size)?,
    };
    shared.set(d.share(POOL_POINTER, region, address, block)?)
}

pub fn import_pool_pointer(
    d: &mut Driver,
    address: Out<Address>,
    pool: Handle,
    shared: In<SharedPointer>,
) -> Result {
    let shared = shared.get()?;
    address.require()?;
    require(d.pool(pool)?.sharing == Sharing::Imported && shared.words[0] == POOL_POINTER)?;
    address.set(d.import(shared, 0, pool)?)
}
