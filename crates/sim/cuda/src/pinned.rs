//! Pinned host memory: allocated by the driver, or the program's own, registered.

use vramcap_sim_api::{Address, Error, Out, Result};
use vramcap_sim_card::Account;

use crate::block::{Block, Kind};
use crate::driver::{Driver, require, round_up};
use crate::region::host_page;

impl Driver {
    pub fn unpin(&mut self, address: Address, block: Block) {
        let rounded = block.size.next_multiple_of(host_page());
        if let Kind::Pinned { .. } = block.kind {
            self.fine_arena.release(address, rounded);
        }
        self.member.give_back(Account::Host, rounded);
    }
}

pub fn alloc(d: &mut Driver, address: Out<Address>, size: u64) -> Result {
    alloc_with_flags(d, address, size, 0)
}

pub fn alloc_with_flags(d: &mut Driver, address: Out<Address>, size: u64, flags: u32) -> Result {
    let context = d.current()?;
    address.require()?;
    require(flags < 8)?;
    if size == 0 {
        return address.set(0);
    }
    d.forbid_during_capture()?;
    let rounded = round_up(size, host_page())?;
    let start = d.take_backed(Account::Host, rounded, d.cards.most_pinned(), |d| {
        &mut d.fine_arena
    })?;
    d.add_block(start, size, Account::Host, context, Kind::Pinned { flags });
    address.set(start)
}

pub fn free(d: &mut Driver, address: Address) -> Result {
    if address != 0 {
        require(matches!(d.block_at(address)?.kind, Kind::Pinned { .. }))?;
        d.forbid_during_capture()?;
        d.free_block(address, None);
    }
    Ok(())
}

pub fn register(d: &mut Driver, address: Address, size: u64, flags: u32) -> Result {
    let context = d.current()?;
    require(address != 0 && size > 0 && flags < 16 && address.checked_add(size).is_some())?;
    if d.overlaps_a_block(address, size) {
        return Err(Error::Registered);
    }
    require(!d.is_device_address(address))?;
    d.forbid_during_capture()?;
    d.charge(Account::Host, round_up(size, host_page())?)?;
    d.add_block(
        address,
        size,
        Account::Host,
        context,
        Kind::Registered { flags },
    );
    Ok(())
}

pub fn unregister(d: &mut Driver, address: Address) -> Result {
    if !matches!(
        d.block_at(address),
        Ok(Block {
            kind: Kind::Registered { .. },
            ..
        })
    ) {
        return Err(Error::NotRegistered);
    }
    d.forbid_during_capture()?;
    d.free_block(address, None);
    Ok(())
}

fn flags_around(d: &Driver, host: Address) -> Result<u32> {
    match d.block_around(host)?.1.kind {
        Kind::Pinned { flags } | Kind::Registered { flags } => Ok(flags),
        _ => Err(Error::InvalidValue),
    }
}

pub fn device_pointer(d: &mut Driver, device: Out<Address>, host: Address, flags: u32) -> Result {
    d.current()?;
    require(flags == 0)?;
    flags_around(d, host)?;
    device.set(host)
}

pub fn flags(d: &mut Driver, flags: Out<u32>, host: Address) -> Result {
    flags.set(flags_around(d, host)?)
}
