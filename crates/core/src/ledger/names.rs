//! Names of processes, libraries and phases, each stored once.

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

    /// Notes that this process has begun the phase `name`; `UNKNOWN` is the end of a phase.
    pub fn mark_phase(&self, name: NameId) {
        let phases = &self.state.phases;
        let phase = &phases[self.state.phases_begun.add(1) as usize % phases.len()];
        phase.at_ms.set(self.elapsed_ms());
        phase.pid.set(std::process::id().into());
        phase.name.set(name.0.into());
    }

    /// The latest phase marks, oldest first.
    pub fn phases(&self) -> Vec<history::Phase> {
        let (phases, begun) = (&self.state.phases, self.state.phases_begun.get() as usize);
        let kept = (begun.saturating_sub(phases.len())..begun).map(|at| &phases[at % phases.len()]);
        kept.map(|phase| history::Phase {
            name: self.name(phase.name.get()),
            at_ms: phase.at_ms.get(),
            pid: phase.pid.get() as u32,
        })
        .collect()
    }
}
