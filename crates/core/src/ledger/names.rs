//! Names of programs and libraries, each stored once.

use crate::store::layout::NAMES;
use crate::store::{Store, Text, Word, key_of, record};

/// Stands for a name that could not be found out.
pub const UNKNOWN: &str = "unknown";

/// A name in one ledger. The default is `unknown`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NameId(pub u16);

impl NameId {
    pub const UNKNOWN: Self = Self(0);
}

record! {
    struct Name in NAMES {
        key: Word,
        text: Text<15>,
    }
}

pub struct Names<'a>(pub(super) &'a Store);

impl Names<'_> {
    /// A long name is cut short, and one that finds the table full becomes `unknown`.
    pub fn intern(&self, name: &str) -> NameId {
        let (key, length) = (key_of(name.bytes()), NAMES.count);
        for index in (0..length).map(|step| (key as usize % length + step) % length) {
            let entry: &Name = self.0.record(index);
            if entry.key.get() == 0 && entry.key.compare_and_swap(0, key) {
                entry.text.set(name);
            }
            if entry.key.get() == key {
                return NameId(index as u16 + 1);
            }
        }
        NameId::UNKNOWN
    }

    pub(crate) fn get(&self, id: u64) -> Option<String> {
        let index = (id as usize)
            .checked_sub(1)
            .filter(|it| *it < NAMES.count)?;
        Some(self.0.record::<Name>(index).text.get())
    }

    pub(crate) fn or_unknown(&self, id: u64) -> String {
        self.get(id).unwrap_or_else(|| UNKNOWN.into())
    }

    /// This ledger's id for what `other` calls `name`.
    pub(crate) fn translate(&self, name: NameId, other: &Self) -> NameId {
        if std::ptr::eq(self.0, other.0) {
            return name;
        }
        let text = other.get(name.0.into());
        text.map_or(NameId::UNKNOWN, |text| self.intern(&text))
    }
}
