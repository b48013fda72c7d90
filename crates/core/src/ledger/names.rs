//! Names of programs and libraries, each stored once.

use super::history;
use super::{Ledger, key_of};

/// A name in the ledger. The default is `unknown`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NameId(pub u16);

impl NameId {
    pub const UNKNOWN: Self = Self(0);
}

impl Ledger {
    /// A long name is cut short, and one that finds the table full becomes `unknown`.
    pub fn intern(&self, name: &str) -> NameId {
        let key = key_of(name.bytes());
        let names = &self.state.names;
        for (index, entry) in names
            .iter()
            .enumerate()
            .cycle()
            .skip(key as usize % names.len())
            .take(names.len())
        {
            if entry.key.get() == 0 && entry.key.swap(0, key) {
                entry.text.set(name);
            }
            if entry.key.get() == key {
                return NameId(index as u16 + 1);
            }
        }
        NameId::UNKNOWN
    }

    pub(super) fn name(&self, id: u64) -> Option<String> {
        let entry = self.state.names.get((id as usize).checked_sub(1)?)?;
        Some(entry.text.get())
    }

    pub(super) fn name_or_unknown(&self, id: u64) -> String {
        self.name(id).unwrap_or_else(|| history::UNKNOWN.into())
    }

    /// This ledger's id for what `other` calls `name`.
    pub(super) fn translate(&self, name: NameId, other: &Ledger) -> NameId {
        if std::ptr::eq(self, other) {
            return name;
        }
        other
            .name(name.0.into())
            .map_or(NameId::UNKNOWN, |text| self.intern(&text))
    }
}
