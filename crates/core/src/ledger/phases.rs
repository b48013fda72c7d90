//! The latest marks of phases, and the highest use in each. A mark carries its own name, so that no
//! number of different names can fill a table.

use std::sync::atomic::Ordering::Relaxed;

use super::members::Seat;
use super::{CardId, Ledger, Member, history};

impl Member {
    /// Notes that this process has begun the phase `name`, or with none has ended one.
    pub fn mark_phase(&self, name: Option<&str>) {
        for (ledger, seat) in self.seats() {
            let number = ledger.state.phases_begun.add(1);
            let index = number as usize % ledger.state.phases.len();
            let (phase, notes) = (&ledger.state.phases[index], &ledger.annex.phases[index]);
            phase.at_ms.set(ledger.elapsed_ms());
            phase.pid.set(std::process::id().into());
            phase.name.set(0);
            notes.name.set(name.unwrap_or_default());
            notes.peak.set(0);
            let mark = name.map_or(0, |_| number.wrapping_add(1));
            notes.number.set(mark);
            seat.phase.store(mark, Relaxed);
            for card in ledger
                .is_reporting()
                .then(|| ledger.cards())
                .into_iter()
                .flatten()
            {
                ledger.raise_phase_peak(seat, card);
            }
        }
    }
}

impl Ledger {
    pub(super) fn raise_phase_peak(&self, seat: &Seat, card: CardId) {
        let (mark, all) = (seat.phase.load(Relaxed), &self.annex.phases);
        let notes = mark
            .checked_sub(1)
            .map(|number| &all[number as usize % all.len()]);
        if let Some(notes) = notes.filter(|notes| notes.number.get() == mark) {
            notes.peak.raise(self.used(card));
        }
    }

    /// Oldest first.
    pub fn phases(&self) -> Vec<history::Phase> {
        let (phases, begun) = (&self.state.phases, self.state.phases_begun.get());
        let describe = |number: u64| {
            let index = number as usize % phases.len();
            let notes = Some(&self.annex.phases[index]).filter(|it| it.number.get() == number + 1);
            let phase = &phases[index];
            history::Phase {
                name: notes
                    .map(|it| it.name.get())
                    .or_else(|| self.name(phase.name.get())),
                at_ms: phase.at_ms.get(),
                pid: phase.pid.get() as u32,
                peak: notes
                    .filter(|_| self.is_reporting())
                    .map(|it| it.peak.get()),
            }
        };
        (begun.saturating_sub(phases.len() as u64)..begun)
            .map(describe)
            .collect()
    }
}
