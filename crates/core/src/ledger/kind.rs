//! What device memory is held as.

use std::collections::BTreeMap;

use super::layout::{KINDS, Word};

pub type BytesByKind = BTreeMap<String, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Plain,
    Managed,
    Array,
    Vmm,
    Pool,
    Graph,
    Overhead,
}

impl Kind {
    pub const ALL: [Kind; KINDS] = [
        Kind::Plain,
        Kind::Managed,
        Kind::Array,
        Kind::Vmm,
        Kind::Pool,
        Kind::Graph,
        Kind::Overhead,
    ];

    pub fn name(self) -> &'static str {
        [
            "plain", "managed", "array", "vmm", "pool", "graph", "overhead",
        ][self as usize]
    }
}

/// Bytes of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByKind([u64; KINDS]);

impl ByKind {
    pub(super) fn load(words: &[Word; KINDS]) -> Self {
        Self(words.each_ref().map(Word::get))
    }

    pub(super) fn store(&self, words: &[Word; KINDS]) {
        words
            .iter()
            .zip(self.0)
            .for_each(|(word, bytes)| word.set(bytes));
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|kind| {
            self.0[kind].saturating_add(other.0[kind])
        }))
    }

    pub(super) fn minus(mut self, kind: Kind, bytes: u64) -> Self {
        self.0[kind as usize] = self.of(kind).saturating_sub(bytes);
        self
    }

    pub fn of(&self, kind: Kind) -> u64 {
        self.0[kind as usize]
    }

    pub fn sum(&self) -> u64 {
        self.0.iter().copied().fold(0, u64::saturating_add)
    }

    /// The kinds that hold anything, by name.
    pub fn named(&self) -> BytesByKind {
        let held = Kind::ALL.into_iter().filter(|kind| self.of(*kind) > 0);
        held.map(|kind| (kind.name().to_owned(), self.of(kind)))
            .collect()
    }
}
