//! What device memory is held as.

use std::collections::BTreeMap;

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
    /// Host memory, on a card that shares the machine's.
    Pinned,
}

impl Kind {
    pub const ALL: [Kind; 8] = [
        Kind::Plain,
        Kind::Managed,
        Kind::Array,
        Kind::Vmm,
        Kind::Pool,
        Kind::Graph,
        Kind::Overhead,
        Kind::Pinned,
    ];

    pub fn name(self) -> &'static str {
        [
            "plain", "managed", "array", "vmm", "pool", "graph", "overhead", "pinned",
        ][self as usize]
    }
}

/// Bytes of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByKind(pub(crate) [u64; Kind::ALL.len()]);

impl ByKind {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|kind| {
            self.0[kind].saturating_add(other.0[kind])
        }))
    }

    pub(crate) fn shifted(mut self, kind: Kind, by: i64) -> Self {
        self.0[kind as usize] = self.of(kind).saturating_add_signed(by);
        self
    }

    pub fn of(&self, kind: Kind) -> u64 {
        self.0[kind as usize]
    }

    pub fn sum(&self) -> u64 {
        self.0.iter().copied().fold(0, u64::saturating_add)
    }

    /// What is sure to lie on the card, apart from overhead.
    pub fn blocks(&self) -> u64 {
        let others = self.of(Kind::Overhead).saturating_add(self.uncertain());
        self.sum().saturating_sub(others)
    }

    /// What the card's figure may not show, and NVML leaves out of a process's. Managed memory takes
    /// nothing until it is touched, and memory that is pinned may have been the program's before.
    pub fn uncertain(&self) -> u64 {
        self.of(Kind::Managed).saturating_add(self.of(Kind::Pinned))
    }

    /// The kinds that hold anything, by name.
    pub fn named(&self) -> BytesByKind {
        let held = Kind::ALL.into_iter().filter(|kind| self.of(*kind) > 0);
        held.map(|kind| (kind.name().to_owned(), self.of(kind)))
            .collect()
    }
}
