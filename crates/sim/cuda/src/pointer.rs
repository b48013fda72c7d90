//! What the driver says about an address.

use vramcap_sim_api::{Address, Error, In, Out, Result};
use vramcap_sim_card::Account;

use crate::block::{Access, Block, Kind};
use crate::driver::Driver;

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const IS_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPED: u32 = 13;
const HANDLE_TYPES: u32 = 14;
const IS_RDMA_CAPABLE: u32 = 15;
const ACCESS_FLAGS: u32 = 16;
const POOL: u32 = 17;
const MAPPING_SIZE: u32 = 18;
const MAPPING_BASE: u32 = 19;
const BLOCK_ID: u32 = 20;
const CAN_DECOMPRESS: u32 = 21;
const NO_DEVICE: u64 = -2i32 as u64;

pub fn range_around(d: &Driver, address: Address) -> Result<(Address, u64)> {
    d.current()?;
    let (start, block) = d.block_around(address).map_err(|_| Error::NotFound)?;
    Ok((start, block.size))
}

pub fn range(d: &mut Driver, base: Out<Address>, size: Out<u64>, address: Address) -> Result {
    let range = range_around(d, address)?;
    base.offer(range.0);
    size.offer(range.1);
    Ok(())
}

/// The start, size and id of the physical memory behind a block.
fn backing(d: &Driver, start: Address, block: Block) -> (Address, u64, u64) {
    match block.kind {
        Kind::Plain { span } => (span, d.pages.spans[&span].size, d.pages.spans[&span].id),
        Kind::Mapping { handle, .. } => (start, block.size, d.physical[handle].id),
        Kind::Imported { view, .. } => (view.start, view.size, block.id),
        _ => (start, block.size, block.id),
    }
}

/// `None` where the attribute has no value for this address.
fn describe(d: &Driver, attribute: u32, address: Address) -> Option<u64> {
    let (start, block) = d.block_around(address).ok()?;
    let (on_host, managed) = (
        block.account == Account::Host,
        matches!(block.account, Account::Managed(_)),
    );
    // For a mapping, the range is the whole reservation.
    let range = d.reservation_around(address).unwrap_or((start, block.size));
    let current_card = d.current().ok().map(|context| d.contexts[context].card);
    Some(match (attribute, block.kind) {
        (CONTEXT, _) => block.context,
        (MEMORY_TYPE, _) => {
            if on_host {
                1
            } else {
                2
            }
        }
        (DEVICE_POINTER, _) => address,
        (HOST_POINTER, _) => (on_host || managed).then_some(address)?,
        (BUFFER_ID, _) => block.id,
        (IS_MANAGED, _) => managed.into(),
        (DEVICE_ORDINAL, _) => {
            let owner = d
                .contexts
                .get(block.context)
                .ok()
                .map(|context| context.card);
            block
                .account
                .card()
                .or(owner)
                .map_or(Ok(0), |card| d.ordinal(card))
                .ok()? as u64
        }
        (IS_IPC_CAPABLE, Kind::Plain { .. }) => (!managed).into(),
        (RANGE_START, _) => range.0,
        (RANGE_SIZE, _) => range.1,
        (MAPPED, _) => 1,
        (HANDLE_TYPES, Kind::Mapping { handle, .. }) => {
            d.physical[handle].props.handle_types.into()
        }
        (HANDLE_TYPES, Kind::Pooled { pool }) => d.pools[pool].props.handle_types.into(),
        (ACCESS_FLAGS, Kind::Mapping { access, .. }) => access.of(current_card).into(),
        (ACCESS_FLAGS, Kind::Pooled { pool }) => d.pools[pool].access.of(current_card).into(),
        (ACCESS_FLAGS, _) => Access::READ_WRITE.into(),
        (POOL, Kind::Pooled { pool } | Kind::Imported { pool, .. }) => pool,
        (MAPPING_BASE, _) => backing(d, start, block).0,
        (MAPPING_SIZE, _) => backing(d, start, block).1,
        (BLOCK_ID, _) => backing(d, start, block).2,
        _ => 0,
    })
}

fn write(out: Out<u8>, attribute: u32, value: u64) -> Result {
    match attribute {
        MEMORY_TYPE | SYNC_MEMOPS | IS_MANAGED | DEVICE_ORDINAL | IS_IPC_CAPABLE | MAPPED
        | IS_RDMA_CAPABLE | ACCESS_FLAGS | CAN_DECOMPRESS => out.cast().set(value as u32),
        CONTEXT | DEVICE_POINTER | HOST_POINTER | BUFFER_ID | RANGE_START | RANGE_SIZE
        | HANDLE_TYPES | POOL | MAPPING_SIZE | MAPPING_BASE | BLOCK_ID => out.cast().set(value),
        _ => Err(Error::InvalidValue),
    }
}

pub fn attribute(d: &mut Driver, value: Out<u8>, attribute: u32, address: Address) -> Result {
    write(
        value,
        attribute,
        describe(d, attribute, address).ok_or(Error::InvalidValue)?,
    )
}

/// Unlike the single form, this answers for a foreign address, with defaults.
pub fn attributes(
    d: &mut Driver,
    count: u32,
    attributes: In<u32>,
    values: In<Out<u8>>,
    address: Address,
) -> Result {
    (0..count as usize).try_for_each(|index| {
        let attribute = attributes.get_at(index)?;
        let default = if attribute == DEVICE_ORDINAL {
            NO_DEVICE
        } else {
            0
        };
        write(
            values.get_at(index)?,
            attribute,
            describe(d, attribute, address).unwrap_or(default),
        )
    })
}
