//! Tables of objects that the program knows by handle. Like the real driver's, a freed handle is
//! the next to be given out, which catches callers that remember stale ones.

use std::ops::{Index, IndexMut};

use vramcap_sim_api::{Error, Handle, Result};

const STRIDE: u64 = 16;

pub struct Table<T> {
    first: Handle,
    unknown: Error,
    entries: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Table<T> {
    /// `tag` keeps the handles of different tables apart; `unknown` is the answer to a foreign one.
    pub fn new(tag: u8, unknown: Error) -> Self {
        let first = 0x4000_0000_0000 + (u64::from(tag) << 32);
        Self {
            first,
            unknown,
            entries: Vec::new(),
            vacant: Vec::new(),
        }
    }

    pub fn insert(&mut self, value: T) -> Handle {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        self.entries[index] = Some(value);
        self.first + index as u64 * STRIDE
    }

    fn position(&self, handle: Handle) -> usize {
        let offset = handle.wrapping_sub(self.first);
        if offset.is_multiple_of(STRIDE) {
            (offset / STRIDE) as usize
        } else {
            usize::MAX
        }
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        self.entries
            .get(self.position(handle))
            .and_then(Option::as_ref)
            .ok_or(self.unknown)
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        let index = self.position(handle);
        self.entries
            .get_mut(index)
            .and_then(Option::as_mut)
            .ok_or(self.unknown)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        let index = self.position(handle);
        let value = self
            .entries
            .get_mut(index)
            .and_then(Option::take)
            .ok_or(self.unknown)?;
        self.vacant.push(index);
        Ok(value)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().flatten()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().flatten()
    }

    /// The handles of the objects that are `wanted`.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Handle> {
        let handles = (0..).map(|index| self.first + index * STRIDE);
        let entries = self.entries.iter().zip(handles);
        entries
            .filter(|(entry, _)| entry.as_ref().is_some_and(&wanted))
            .map(|(_, at)| at)
            .collect()
    }
}

/// For handles that the driver itself keeps valid, or has just checked.
impl<T> Index<Handle> for Table<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        self.get(handle).expect("a live handle")
    }
}

impl<T> IndexMut<Handle> for Table<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        self.get_mut(handle).expect("a live handle")
    }
}
