//! A set of free address ranges, handed out by best fit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use vramcap_sim_api::Address;

#[derive(Default)]
pub struct Extents {
    by_start: BTreeMap<Address, u64>,
    by_size: BTreeSet<(u64, Address)>,
}

impl Extents {
    pub fn take(&mut self, size: u64) -> Option<Address> {
        let &(_, start) = self.by_size.range((size, 0)..).next()?;
        self.carve(start, size);
        Some(start)
    }

    /// Removes a range that is known to be free.
    pub fn carve(&mut self, start: Address, size: u64) {
        let (&outer, &outer_size) = self
            .by_start
            .range(..=start)
            .next_back()
            .expect("a free range");
        self.forget(outer, outer_size);
        self.record(outer, start - outer);
        self.record(start + size, outer + outer_size - (start + size));
    }

    pub fn insert(&mut self, start: Address, size: u64) {
        self.insert_within(start, size, 0..Address::MAX);
    }

    /// Adds a range, and joins it to its neighbours, but not across the edges of `bounds`.
    pub fn insert_within(&mut self, mut start: Address, size: u64, bounds: Range<Address>) {
        let mut end = start + size;
        if let Some((&before, &length)) = self.by_start.range(bounds.start..start).next_back()
            && before + length == start
        {
            self.forget(before, length);
            start = before;
        }
        if let Some(&length) = self.by_start.get(&end).filter(|_| end < bounds.end) {
            self.forget(end, length);
            end += length;
        }
        self.record(start, end - start);
    }

    fn record(&mut self, start: Address, size: u64) {
        if size > 0 {
            self.by_start.insert(start, size);
            self.by_size.insert((size, start));
        }
    }

    fn forget(&mut self, start: Address, size: u64) {
        self.by_start.remove(&start);
        self.by_size.remove(&(size, start));
    }
}
