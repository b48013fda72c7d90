//! The latest marks of phases, and the highest use in each. A mark carries its own name, so that no
//! number of different names can fill a table.

use super::History;
use super::records::Phase;
use crate::ledger::Ledger;
use crate::store::layout::PHASES;
use crate::store::{Text, Word, record};

record! {
    struct Marks in MARKS {
        begun: Word,
    }
}

record! {
    struct Mark in PHASES {
        /// One more than the number of the mark; 0 for one that ends a phase.
        number: Word,
        at_ms: Word,
        pid: Word,
        name: Text<15>,
        peak: Word,
    }
}

#[derive(Clone, Copy)]
pub struct Phases<'a>(pub &'a Ledger);

impl<'a> Phases<'a> {
    fn stored(self, number: u64) -> &'a Mark {
        self.0.store.record(number as usize % PHASES.count)
    }

    /// Notes that this process has begun the phase `name`, or with none has ended one. Returns a
    /// number for the mark, which is 0 for an end.
    pub(crate) fn mark(self, name: Option<&str>) -> u64 {
        let number = self.0.store.only::<Marks>().begun.add(1);
        let stored = self.stored(number);
        stored.at_ms.set(History(self.0).elapsed_ms());
        stored.pid.set(std::process::id().into());
        stored.peak.set(0);
        stored.name.set(name.unwrap_or_default());
        let mark = name.map_or(0, |_| number.wrapping_add(1));
        stored.number.set(mark);
        for card in self.0.cards().all() {
            self.raise_peak(mark, || card.used());
        }
        mark
    }

    pub(crate) fn raise_peak(self, mark: u64, used: impl FnOnce() -> u64) {
        let stored = self.stored(mark.wrapping_sub(1));
        if mark != 0 && stored.number.get() == mark {
            stored.peak.raise(used());
        }
    }

    /// Oldest first.
    pub fn all(self) -> Vec<Phase> {
        let begun = self.0.store.only::<Marks>().begun.get();
        let describe = |number: u64| {
            let stored = self.stored(number);
            let begins = stored.number.get() == number + 1;
            Phase {
                name: begins.then(|| stored.name.get()),
                at_ms: stored.at_ms.get(),
                pid: stored.pid.get() as u32,
                peak: (begins && History(self.0).is_reporting()).then(|| stored.peak.get()),
            }
        };
        (begun.saturating_sub(PHASES.count as u64)..begun)
            .map(describe)
            .collect()
    }
}
