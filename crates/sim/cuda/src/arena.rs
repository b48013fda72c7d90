//! Real, lazily backed addresses for device memory, cut from a few large mappings.

use vramcap_sim_api::{Address, Error, Result};

use crate::extents::Extents;
use crate::region::{PRIVATE, READ_WRITE, Region, SHARED};

const SEGMENT: u64 = 64 << 30;
const LOW_SEGMENT: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    Private,
    /// Can be shown at a second address.
    Shared,
    /// Below 4 GiB, for the 32-bit entry points.
    Low,
}

pub struct Arena {
    backing: Backing,
    /// Every start and every size is a multiple of this.
    grain: u64,
    free: Extents,
    segments: Vec<Region>,
}

impl Arena {
    pub fn new(backing: Backing, grain: u64) -> Self {
        Self {
            backing,
            grain,
            free: Extents::default(),
            segments: Vec::new(),
        }
    }

    pub fn take(&mut self, size: u64) -> Result<Address> {
        if let Some(start) = self.free.take(size) {
            return Ok(start);
        }
        let segment = self.map_segment(size)?;
        self.segments.push(segment);
        self.free
            .insert_within(segment.start, segment.size, segment.start..segment.end());
        self.free.take(size).ok_or(Error::OutOfMemory)
    }

    pub fn release(&mut self, start: Address, size: u64) {
        let shared = self.backing == Backing::Shared;
        Region { start, size }.advise(if shared {
            libc::MADV_REMOVE
        } else {
            libc::MADV_DONTNEED
        });
        let segment = self.segment_of(start).expect("an address from this arena");
        self.free
            .insert_within(start, size, segment.start..segment.end());
    }

    pub fn contains(&self, address: Address) -> bool {
        self.segment_of(address).is_some()
    }

    fn segment_of(&self, address: Address) -> Option<Region> {
        self.segments
            .iter()
            .find(|segment| (segment.start..segment.end()).contains(&address))
            .copied()
    }

    fn map_segment(&self, size: u64) -> Result<Region> {
        if self.backing == Backing::Low {
            let (size, step) = (size.max(LOW_SEGMENT), LOW_SEGMENT.max(self.grain));
            let starts = (1..)
                .map(|index| index * step)
                .take_while(|start| start + size <= 1 << 32);
            let map =
                |start| Region::map(start, size, READ_WRITE, PRIVATE | libc::MAP_FIXED_NOREPLACE);
            return starts
                .map(map)
                .find_map(Result::ok)
                .ok_or(Error::OutOfMemory);
        }
        let flags = if self.backing == Backing::Shared {
            SHARED
        } else {
            PRIVATE
        };
        let map = |size| Region::map_aligned(size, self.grain, READ_WRITE, flags);
        // A limit on address space may leave room for the request, but not for a whole segment.
        map(size.max(SEGMENT)).or_else(|_| map(size))
    }
}
