//! Typed views of a ledger's memory. Each owner declares its records, and keeps their fields to itself.

use std::ops::Range;

use super::layout::{Area, FILE_SIZE};
use super::{Store, Word};
use crate::os::Shareable;

/// What lies in one area of the [layout](super::layout).
pub trait Record: Shareable {
    const AREA: Area;
}

/// Declares a struct that can lie in shared memory, and with `in AREA` where it does.
macro_rules! record {
    ($(#[$about:meta])* $seen:vis struct $name:ident $(in $area:ident)? {
        $($(#[$meaning:meta])* $field_seen:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$about])*
        #[repr(C)]
        $seen struct $name {
            $($(#[$meaning])* $field_seen $field: $type,)*
        }

        #[allow(unsafe_code)]
        // SAFETY: each of its fields is shareable.
        unsafe impl $crate::os::Shareable for $name where $($type: $crate::os::Shareable,)* {}

        $(impl $crate::store::Record for $name {
            const AREA: $crate::store::layout::Area = $crate::store::layout::$area;
        })?
    };
}
pub(crate) use record;

pub(super) type Memory = [Word; FILE_SIZE / size_of::<Word>()];

impl Store {
    /// The record of a type that a ledger has one of.
    pub(crate) fn only<T: Record>(&self) -> &T {
        const { assert!(T::AREA.count == 1) };
        self.record(0)
    }

    /// `index` is that of the card, the member or the row.
    #[allow(unsafe_code)]
    pub(crate) fn record<T: Record>(&self, index: usize) -> &T {
        const { assert!(size_of::<T>() <= T::AREA.room && align_of::<T>() == align_of::<Word>()) };
        let start = T::AREA.offset(index);
        let words = self.words(start..start + size_of::<T>());
        // SAFETY: the words are as large as a `T` and as aligned, and any bytes are a valid one.
        unsafe { &*words.as_ptr().cast() }
    }

    /// Every row of a table.
    pub(crate) fn table<'a, T: Record + 'a>(&'a self) -> impl Iterator<Item = &'a T> + Clone {
        (0..T::AREA.count).map(|index| self.record(index))
    }

    pub(super) fn words(&self, bytes: Range<usize>) -> &[Word] {
        &self.memory[bytes.start / size_of::<Word>()..bytes.end / size_of::<Word>()]
    }
}
