//! Address reservations, and the mappings of physical handles into them.

use vramcap_sim_api::{AccessDesc, Address, Error, Handle, In, Location, Out, Result};
use vramcap_sim_card::Account;

use crate::block::{Access, Block, Kind};
use crate::driver::{Driver, require};
use crate::physical::Physical;
use crate::region::{PRIVATE, READ_WRITE, Region};

fn protection(access: Access) -> i32 {
    match access.widest() {
        Access::READ_WRITE => READ_WRITE,
        Access::READ => libc::PROT_READ,
        _ => libc::PROT_NONE,
    }
}

impl Driver {
    pub fn reservation_around(&self, address: Address) -> Option<(Address, u64)> {
        let (&start, &size) = self.reservations.range(..=address).next_back()?;
        (address - start < size).then_some((start, size))
    }

    /// Whether the driver owns an address, allocated or not.
    pub fn is_device_address(&self, address: Address) -> bool {
        let arenas = [&self.page_arena, &self.low_arena, &self.fine_arena];
        arenas.iter().any(|arena| arena.contains(address))
            || self.reservation_around(address).is_some()
    }

    /// Points a handle's mappings at its contents again, after those have moved.
    pub fn refresh_mappings_of(&self, moved: Handle) -> Result {
        let Physical {
            contents, mappings, ..
        } = self.physical[moved];
        let of_handle = self
            .blocks
            .iter()
            .filter_map(|(&start, block)| match block.kind {
                Kind::Mapping { handle, access } if handle == moved => Some((
                    Region {
                        start,
                        size: block.size,
                    },
                    access,
                )),
                _ => None,
            });
        of_handle
            .take(mappings as usize)
            .try_for_each(|(region, access)| {
                region.mirror(contents.start)?;
                region.protect(protection(access))
            })
    }

    /// The whole mappings inside a range, which must not split any.
    fn mappings_in(&self, start: Address, size: u64) -> Result<Vec<(Address, Block)>> {
        let end = start.checked_add(size).ok_or(Error::InvalidValue)?;
        require(size > 0 && self.is_reserved(start, end))?;
        let splits = |edge| self.block_around(edge).is_ok_and(|(at, _)| at != edge);
        require(!splits(start) && !splits(end))?;
        let found: Vec<_> = self
            .blocks
            .range(start..end)
            .map(|(at, block)| (*at, *block))
            .collect();
        require(!found.is_empty()).map(|()| found)
    }

    /// A mapping needs its place on the card from its first access on. Other programs may have taken
    /// that since the handle was made, which WSL reports as "device not ready".
    fn make_resident(&self, account: Account) -> Result {
        let is_overfull = |card| self.cards.used(account) > self.cards.capacity(card);
        match account.card().is_some_and(is_overfull) {
            true if self.settings.wsl => Err(Error::NotReady),
            true => Err(Error::OutOfMemory),
            false => Ok(()),
        }
    }

    /// Adjacent reservations count as one, which is how a virtual buffer grows in place.
    fn is_reserved(&self, mut from: Address, end: Address) -> bool {
        while from < end {
            let Some((start, size)) = self.reservation_around(from) else {
                return false;
            };
            from = start + size;
        }
        true
    }
}

pub fn reserve(
    d: &mut Driver,
    address: Out<Address>,
    size: u64,
    alignment: u64,
    hint: Address,
    flags: u64,
) -> Result {
    let page = d.settings.page;
    address.require()?;
    require(size > 0 && size.is_multiple_of(page) && hint.is_multiple_of(page) && flags == 0)?;
    require(alignment == 0 || alignment.is_power_of_two())?;
    let alignment = alignment.max(page);
    let at_hint = (hint != 0 && hint.is_multiple_of(alignment)).then(|| {
        Region::map(
            hint,
            size,
            libc::PROT_NONE,
            PRIVATE | libc::MAP_FIXED_NOREPLACE,
        )
    });
    let region = match at_hint {
        Some(Ok(region)) => region,
        _ => Region::map_aligned(size, alignment, libc::PROT_NONE, PRIVATE)?,
    };
    d.reservations.insert(region.start, size);
    address.set(region.start)
}

pub fn unreserve(d: &mut Driver, start: Address, size: u64) -> Result {
    require(d.reservations.get(&start) == Some(&size) && !d.overlaps_a_block(start, size))?;
    d.reservations.remove(&start);
    Region { start, size }.unmap();
    Ok(())
}

pub fn map(
    d: &mut Driver,
    start: Address,
    size: u64,
    offset: u64,
    handle: Handle,
    flags: u64,
) -> Result {
    let &mut Physical {
        contents, account, ..
    } = d.referenced(handle)?;
    let page = d.settings.page;
    require(size > 0 && size.is_multiple_of(page) && start.is_multiple_of(page) && flags == 0)?;
    require(size <= contents.size && d.is_reserved(start, start.saturating_add(size)))?;
    require(!d.overlaps_a_block(start, size))?;
    if offset != 0 {
        return Err(Error::NotSupported);
    }
    let region = Region { start, size };
    let mapped = region
        .mirror(contents.start)
        .and_then(|()| region.protect(libc::PROT_NONE));
    mapped.inspect_err(|_| _ = region.reset(libc::PROT_NONE))?;
    d.physical[handle].mappings += 1;
    d.add_block(
        start,
        size,
        account,
        0,
        Kind::Mapping {
            handle,
            access: Access::default(),
        },
    );
    Ok(())
}

pub fn unmap(d: &mut Driver, start: Address, size: u64) -> Result {
    let mappings = d.mappings_in(start, size)?;
    Region { start, size }.reset(libc::PROT_NONE)?;
    mappings
        .into_iter()
        .for_each(|(at, _)| d.free_block(at, None));
    Ok(())
}

pub fn set_access(
    d: &mut Driver,
    start: Address,
    size: u64,
    grants: In<AccessDesc>,
    count: usize,
) -> Result {
    let (mut mappings, grants) = (d.mappings_in(start, size)?, grants.all(count)?);
    require(count > 0 && mappings.iter().map(|(_, block)| block.size).sum::<u64>() == size)?;
    for (_, block) in &mut mappings {
        if let Kind::Mapping { access, .. } = &mut block.kind {
            let granted = d.granted(*access, &grants, block.account)?;
            if access.widest() == 0 && granted.widest() != 0 {
                d.make_resident(block.account)?;
            }
            *access = granted;
        }
    }
    for (start, block) in mappings {
        if let Kind::Mapping { access, .. } = block.kind {
            Region {
                start,
                size: block.size,
            }
            .protect(protection(access))?;
        }
        d.blocks.insert(start, block);
    }
    Ok(())
}

pub fn access(d: &mut Driver, flags: Out<u64>, place: In<Location>, address: Address) -> Result {
    let (
        _,
        Block {
            kind: Kind::Mapping { access, .. },
            account,
            ..
        },
    ) = d.block_around(address)?
    else {
        return Err(Error::InvalidValue);
    };
    let grantee = d.grantee(
        AccessDesc {
            location: place.get()?,
            flags: 0,
        },
        account,
    )?;
    flags.set(access.of(grantee).into())
}
