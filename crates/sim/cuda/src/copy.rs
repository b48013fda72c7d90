//! Copies and fills. They touch only memory that is allocated, mapped and accessible.

use std::sync::LazyLock;

use vramcap_sim_api::{Address, Copy2d, Copy2dSide, Error, Handle, In, Result};

use crate::block::{Access, Block, Kind};
use crate::driver::{Driver, require};
use crate::graph::Work;
use crate::region::{Region, host_page};

/// This side of a copy must be memory that the driver knows.
pub const DEVICE: bool = true;
/// This side may also be the program's own memory.
pub const ANY: bool = false;
/// From this size on, zeroing drops pages rather than touching them.
const LARGE_FILL: u64 = 64 << 10;
/// A copy on the card looks at this much at a time for whether it is all zeroes.
const SPARSE_STEP: u64 = 2 << 20;

/// One end of a transfer.
#[derive(Clone, Copy)]
pub struct Side {
    address: Address,
    pitch: u64,
    on_device: bool,
}

#[derive(Clone, Copy)]
pub struct Transfer {
    to: Side,
    from: Side,
    width: u64,
    rows: u64,
}

#[derive(Clone, Copy)]
pub struct Fill {
    to: Address,
    size: u64,
    /// The value, repeated to four bytes.
    pattern: [u8; 4],
}

impl Driver {
    /// A copy engine of either the stream's card or the memory's own can do the work.
    fn may_touch(&self, block: Block, card: usize, needed: u32) -> bool {
        let access = match block.kind {
            Kind::Mapping { access, .. } => access,
            Kind::Pooled { pool } => self.pools[pool].access,
            _ => return true,
        };
        let cards = [Some(card), block.account.card()].into_iter().flatten();
        cards
            .map(|card| access.of(Some(card)))
            .any(|flags| flags & needed == needed)
    }

    fn check_range(&self, card: usize, side: Side, size: u64, needed: u32) -> Result {
        let end = side.address.checked_add(size).ok_or(Error::InvalidValue)?;
        let (mut at, mut block) = match self.block_around(side.address) {
            Ok(found) => found,
            Err(error) if side.on_device || self.is_device_address(side.address) => {
                return Err(error);
            }
            Err(_) => return require(side.address != 0),
        };
        // Only mappings make one range with their neighbours.
        while at + block.size < end && self.may_touch(block, card, needed) {
            require(matches!(block.kind, Kind::Mapping { .. }))?;
            at += block.size;
            block = self.block_at(at)?;
        }
        require(self.may_touch(block, card, needed))
    }

    pub fn transfer(
        &mut self,
        card: usize,
        Transfer {
            to,
            from,
            width,
            rows,
        }: Transfer,
    ) -> Result {
        if width == 0 || rows == 0 {
            return Ok(());
        }
        let extent = |side: Side| side.pitch.saturating_mul(rows - 1).saturating_add(width);
        self.check_range(card, to, extent(to), Access::READ_WRITE)?;
        self.check_range(card, from, extent(from), Access::READ)?;
        self.touch(to.address)?;
        self.touch(from.address)?;
        let is_on_the_card = |side: Side| {
            let block = self.block_around(side.address);
            block.is_ok_and(|(_, it)| it.account.card().is_some())
        };
        let is_within_the_card = is_on_the_card(to) && is_on_the_card(from);
        for row in 0..rows {
            let [to, from] = [to, from].map(|side| side.address + row * side.pitch);
            match is_within_the_card && to.abs_diff(from) >= width {
                true => copy_sparsely(to, from, width),
                false => copy(to, from, width),
            }
        }
        Ok(())
    }

    pub fn fill(&mut self, card: usize, Fill { to, size, pattern }: Fill) -> Result {
        if size == 0 {
            return Ok(());
        }
        self.check_range(
            card,
            Side {
                address: to,
                pitch: 0,
                on_device: true,
            },
            size,
            Access::READ_WRITE,
        )?;
        self.touch(to)?;
        let is_ours = !matches!(self.block_around(to)?.1.kind, Kind::Registered { .. });
        match pattern == [0; 4] && is_ours {
            true => write_zeroes(to, size),
            false => write_pattern(to, size, pattern),
        }
        Ok(())
    }
}

/// Both ranges have been checked.
fn copy(to: Address, from: Address, size: u64) {
    // SAFETY: the driver's memory has been checked; the caller vouches for its own.
    unsafe { std::ptr::copy(from as *const u8, to as *mut u8, size as usize) };
}

/// No kernel writes anything, so most tensors are all zeroes, and their copies must not take as
/// much of the host's memory as they do of the card's. The ranges are the card's, and lie apart.
fn copy_sparsely(to: Address, from: Address, size: u64) {
    for offset in (0..size).step_by(SPARSE_STEP as usize) {
        let (to, from, size) = (to + offset, from + offset, SPARSE_STEP.min(size - offset));
        if !is_blank(from, size) {
            copy(to, from, size);
        } else if !is_blank(to, size) {
            write_zeroes(to, size);
        }
    }
}

/// Whether a checked range of the card's, no longer than a step, is all zeroes.
fn is_blank(start: Address, size: u64) -> bool {
    static ZEROES: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; SPARSE_STEP as usize]);
    // SAFETY: the range has been checked, and `ZEROES` is at least as long.
    let is_blank = unsafe { libc::memcmp(start as _, ZEROES.as_ptr().cast(), size as _) } == 0;
    // Looking at shared pages has made the kernel back them. Private ones took no memory, and this
    // advice leaves them mapped, so that the next look is quick.
    if is_blank {
        whole_pages(start, size).inspect(|pages| _ = pages.advise(libc::MADV_REMOVE));
    }
    is_blank
}

/// None for a range that is too small to be worth a system call.
fn whole_pages(start: Address, size: u64) -> Option<Region> {
    let (end, start) = (start + size, start.next_multiple_of(host_page()));
    (size >= LARGE_FILL).then(|| Region {
        start,
        size: (end - start) / host_page() * host_page(),
    })
}

/// Zeroes a range of the driver's own that has been checked, by dropping its pages where it can.
fn write_zeroes(to: Address, size: u64) {
    match whole_pages(to, size).filter(|pages| pages.clear()) {
        Some(pages) => {
            write_pattern(to, pages.start - to, [0; 4]);
            write_pattern(pages.end(), to + size - pages.end(), [0; 4]);
        }
        None => write_pattern(to, size, [0; 4]),
    }
}

/// Fills a range that has been checked, by doubling what is already written.
fn write_pattern(to: Address, size: u64, pattern: [u8; 4]) {
    let (to, size) = (to as *mut u8, size as usize);
    let mut done = size.min(pattern.len());
    // SAFETY: the range is writable, and `done` is within both it and the pattern.
    unsafe { to.copy_from_nonoverlapping(pattern.as_ptr(), done) };
    while done < size {
        let step = done.min(size - done);
        // SAFETY: both halves lie in the range, one after the other.
        unsafe { to.add(done).copy_from_nonoverlapping(to, step) };
        done += step;
    }
}

/// Synchronous work goes to the default stream, and cannot be captured.
fn run_now(d: &mut Driver, work: Work) -> Result {
    let stream = d.stream_for_work(0)?;
    d.forbid_capturing(stream)?;
    d.run(stream, &work)
}

fn queue(d: &mut Driver, work: Work, stream: Handle) -> Result {
    let stream = d.stream_for_work(stream)?;
    d.submit(stream, work)
}

fn linear<const TO: bool, const FROM: bool>(to: Address, from: Address, width: u64) -> Work {
    let side = |address, on_device| Side {
        address,
        pitch: 0,
        on_device,
    };
    Work::Copy(Transfer {
        to: side(to, TO),
        from: side(from, FROM),
        width,
        rows: 1,
    })
}

fn rows(shape: Copy2d) -> Result<Work> {
    let side = |side: Copy2dSide| {
        let (base, on_device) = match side.kind {
            1 => (side.host, ANY),
            2 => (side.device, DEVICE),
            3 => return Err(Error::NotSupported),
            4 => (side.device, ANY),
            _ => return Err(Error::InvalidValue),
        };
        require(shape.height <= 1 || side.pitch >= shape.width)?;
        let address = side
            .y
            .saturating_mul(side.pitch)
            .saturating_add(side.x)
            .saturating_add(base);
        Ok(Side {
            address,
            pitch: side.pitch,
            on_device,
        })
    };
    let (width, rows) = (shape.width, shape.height);
    Ok(Work::Copy(Transfer {
        to: side(shape.to)?,
        from: side(shape.from)?,
        width,
        rows,
    }))
}

fn filling<T: Into<u32>>(to: Address, value: T, count: u64) -> Result<Work> {
    let (width, bytes) = (size_of::<T>(), value.into().to_le_bytes());
    require(to.is_multiple_of(width as u64))?;
    let pattern = std::array::from_fn(|index| bytes[index % width]);
    Ok(Work::Fill(Fill {
        to,
        size: count.saturating_mul(width as u64),
        pattern,
    }))
}

pub fn now<const TO: bool, const FROM: bool>(
    d: &mut Driver,
    to: Address,
    from: Address,
    size: u64,
) -> Result {
    run_now(d, linear::<TO, FROM>(to, from, size))
}

pub fn queued<const TO: bool, const FROM: bool>(
    d: &mut Driver,
    to: Address,
    from: Address,
    size: u64,
    stream: Handle,
) -> Result {
    queue(d, linear::<TO, FROM>(to, from, size), stream)
}

pub fn peer_now(
    d: &mut Driver,
    to: Address,
    to_context: Handle,
    from: Address,
    from_context: Handle,
    size: u64,
) -> Result {
    d.named_or_current(to_context)
        .and(d.named_or_current(from_context))?;
    now::<DEVICE, DEVICE>(d, to, from, size)
}

pub fn peer_queued(
    d: &mut Driver,
    to: Address,
    to_context: Handle,
    from: Address,
    from_context: Handle,
    size: u64,
    stream: Handle,
) -> Result {
    d.named_or_current(to_context)
        .and(d.named_or_current(from_context))?;
    queued::<DEVICE, DEVICE>(d, to, from, size, stream)
}

pub fn rows_now(d: &mut Driver, shape: In<Copy2d>) -> Result {
    run_now(d, rows(shape.get()?)?)
}

pub fn rows_queued(d: &mut Driver, shape: In<Copy2d>, stream: Handle) -> Result {
    queue(d, rows(shape.get()?)?, stream)
}

pub fn fill_now<T: Into<u32>>(d: &mut Driver, to: Address, value: T, count: u64) -> Result {
    run_now(d, filling(to, value, count)?)
}

pub fn fill_queued<T: Into<u32>>(
    d: &mut Driver,
    to: Address,
    value: T,
    count: u64,
    stream: Handle,
) -> Result {
    queue(d, filling(to, value, count)?, stream)
}

pub fn write_value(d: &mut Driver, stream: Handle, to: Address, value: u32, _flags: u32) -> Result {
    fill_queued(d, to, value, 1, stream)
}
