//! Plain, pitched and managed memory. A large block has whole pages to itself; blocks of up to half
//! a page share pages, which come back when they are empty.

use std::collections::HashMap;

use vramcap_sim_api::{Address, Error, Handle, Location, Ordinal, Out, Result};
use vramcap_sim_card::Account;

use crate::arena::Arena;
use crate::block::{ALIGNMENT, Kind};
use crate::driver::{Driver, ON_DEVICE, require, round_up};
use crate::extents::Extents;

/// `CU_DEVICE_CPU`
const CPU: Ordinal = -1;

/// Only blocks of the same class share a page.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class {
    pub context: Handle,
    pub account: Account,
    /// Whether the address must fit in 32 bits.
    pub low: bool,
}

/// A run of pages that was charged as one.
pub struct Span {
    pub size: u64,
    pub id: u64,
    class: Class,
    tenants: u64,
    /// False for managed memory that takes nothing of the card yet.
    is_resident: bool,
}

#[derive(Default)]
pub struct Pages {
    pub spans: HashMap<Address, Span>,
    /// The room left in shared pages.
    gaps: HashMap<Class, Extents>,
}

impl Class {
    fn arena(self) -> fn(&mut Driver) -> &mut Arena {
        if self.low {
            |d| &mut d.low_arena
        } else {
            |d| &mut d.page_arena
        }
    }
}

impl Driver {
    /// The class of the current context's device memory.
    pub fn device_class(&self) -> Result<Class> {
        let context = self.current()?;
        Ok(Class {
            context,
            account: Account::Device(self.contexts[context].card),
            low: false,
        })
    }

    /// Finds room for `size` bytes, and gives the start of its span and its address.
    pub fn take_footprint(&mut self, class: Class, size: u64) -> Result<(Address, Address)> {
        let (page, size) = (self.settings.page, round_up(size, ALIGNMENT)?);
        let shares = size <= page / 2;
        if shares && let Some(address) = self.pages.gaps.entry(class).or_default().take(size) {
            let span = address - address % page;
            self.pages
                .spans
                .get_mut(&span)
                .expect("a gap lies in a span")
                .tenants += 1;
            return Ok((span, address));
        }
        let rounded = size.next_multiple_of(page);
        let limit = self.limit(class.account);
        let is_resident =
            !(self.settings.lazy_managed && matches!(class.account, Account::Managed(_)));
        let span = if is_resident {
            self.take_backed(class.account, rounded, limit, class.arena())?
        } else if rounded <= limit {
            class.arena()(self).take(rounded)?
        } else {
            return Err(Error::OutOfMemory);
        };
        let id = self.next_serial();
        self.pages.spans.insert(
            span,
            Span {
                size: rounded,
                id,
                class,
                tenants: 1,
                is_resident,
            },
        );
        if shares {
            let gaps = self.pages.gaps.entry(class).or_default();
            gaps.insert_within(span + size, page - size, span..span + page);
        }
        Ok((span, span))
    }

    pub fn release_footprint(&mut self, start: Address, address: Address, size: u64) {
        let (page, size) = (self.settings.page, size.next_multiple_of(ALIGNMENT));
        let span = self
            .pages
            .spans
            .get_mut(&start)
            .expect("a block lies in a span");
        span.tenants -= 1;
        let Span {
            size: rounded,
            class,
            tenants,
            is_resident,
            ..
        } = *span;
        if size <= page / 2 {
            let gaps = self.pages.gaps.entry(class).or_default();
            gaps.insert_within(address, size, start..start + page);
            if tenants == 0 {
                gaps.carve(start, page);
            }
        }
        if tenants == 0 {
            self.pages.spans.remove(&start);
            self.stop_sharing(start);
            class.arena()(self).release(start, rounded);
            if is_resident {
                self.member.give_back(class.account, rounded);
            }
        }
    }

    /// Makes the block around `address` resident, if it is managed memory that was not.
    pub fn touch(&mut self, address: Address) -> Result {
        if let Ok((_, block)) = self.block_around(address)
            && let Kind::Plain { span } = block.kind
            && let Some(found) = self.pages.spans.get_mut(&span)
            && !found.is_resident
        {
            if !self.member.take(block.account, found.size, u64::MAX) {
                return Err(Error::OutOfMemory);
            }
            found.is_resident = true;
        }
        Ok(())
    }

    pub fn alloc_plain(&mut self, class: Class, size: u64) -> Result<Address> {
        require(size > 0)?;
        self.forbid_during_capture()?;
        let (span, address) = self.take_footprint(class, size)?;
        self.add_block(
            address,
            size,
            class.account,
            class.context,
            Kind::Plain { span },
        );
        Ok(address)
    }

    /// Gives the address and the pitch.
    pub fn alloc_rows(
        &mut self,
        class: Class,
        width: u64,
        height: u64,
        element: u32,
    ) -> Result<(Address, u64)> {
        require(matches!(element, 4 | 8 | 16))?;
        let pitch = round_up(width, ALIGNMENT)?;
        Ok((
            self.alloc_plain(class, pitch.saturating_mul(height))?,
            pitch,
        ))
    }

    /// Checks that `cuMemFree` and `cuMemFreeAsync` accept a pointer.
    pub fn require_freeable(&self, address: Address) -> Result {
        match self.block_at(address)?.kind {
            Kind::Plain { .. } | Kind::Pooled { .. } | Kind::Graph => Ok(()),
            Kind::Imported { pool, .. } => require(pool != 0),
            Kind::Pinned { .. } | Kind::Registered { .. } | Kind::Mapping { .. } => {
                Err(Error::InvalidValue)
            }
        }
    }
}

pub fn alloc(d: &mut Driver, address: Out<Address>, size: u64) -> Result {
    let class = d.device_class()?;
    address.require()?;
    address.set(d.alloc_plain(class, size)?)
}

pub fn alloc_pitch(
    d: &mut Driver,
    address: Out<Address>,
    pitch: Out<u64>,
    width: u64,
    height: u64,
    element: u32,
) -> Result {
    let class = d.device_class()?;
    address.require().and(pitch.require())?;
    let rows = d.alloc_rows(class, width, height, element)?;
    address.set(rows.0).and(pitch.set(rows.1))
}

pub fn alloc_managed(d: &mut Driver, address: Out<Address>, size: u64, flags: u32) -> Result {
    let class = d.device_class()?;
    address.require()?;
    require(matches!(flags, 1 | 2))?;
    let account = Account::Managed(d.contexts[class.context].card);
    address.set(d.alloc_plain(Class { account, ..class }, size)?)
}

pub fn free(d: &mut Driver, address: Address) -> Result {
    if address == 0 {
        return Ok(());
    }
    d.require_freeable(address)?;
    d.forbid_during_capture()?;
    d.free_block(address, None);
    Ok(())
}

/// Managed memory never leaves the card here, so advice is only checked.
pub fn advise<Place>(d: &mut Driver, address: Address, size: u64, advice: u32, _: Place) -> Result {
    require((1..=6).contains(&advice))?;
    require_managed(d, address, size)
}

pub fn prefetch(
    d: &mut Driver,
    address: Address,
    size: u64,
    to: Ordinal,
    stream: Handle,
) -> Result {
    d.stream_for_work(stream)?;
    require_managed(d, address, size)?;
    if to == CPU { Ok(()) } else { d.touch(address) }
}

pub fn prefetch_v2(
    d: &mut Driver,
    address: Address,
    size: u64,
    place: Location,
    _flags: u32,
    stream: Handle,
) -> Result {
    let to = if place.kind == ON_DEVICE {
        place.id
    } else {
        CPU
    };
    prefetch(d, address, size, to, stream)
}

fn require_managed(d: &Driver, address: Address, size: u64) -> Result {
    let (start, block) = d.block_around(address)?;
    require(matches!(block.account, Account::Managed(_)) && size <= start + block.size - address)
}
