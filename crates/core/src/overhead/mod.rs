//! The overhead estimate: from readings of the card to a charge. It needs no driver or ledger.

mod own_entry;
mod ration;
mod schedule;
mod watch;

use std::collections::BTreeMap;

pub use own_entry::{OwnEntry, Processes};
pub use schedule::Schedule;
pub use watch::{Books, Findings, Look, Occasion, Reason, Watch};

use crate::units::{GIB, MIB};

/// Contexts are known to cost up to about this much, and no module costs more.
pub const PLAUSIBLE: u64 = 512 * MIB;
/// The most that a context is taken to cost, and that the driver is expected to take unasked.
pub const CONTEXT_BOUND: u64 = GIB;
/// Charged to each context for what its launches take, where NVML has no figure for the process.
/// It is assumed, and errs on the high side.
pub const LAUNCH_ALLOWANCE: u64 = 320 * MIB;

/// What a new context cost, where NVML has no figure for the process.
///
/// `taken` is by how much the card's use rose meanwhile, which any other program may have added to
/// or taken from; none if it is known to mean nothing. Unless it agrees with what is `known`,
/// `repeat` is asked to measure another context, as it comes and as it goes.
pub fn context_cost(
    taken: Option<u64>,
    known: Option<u64>,
    repeat: impl FnOnce() -> Option<[u64; 2]>,
) -> u64 {
    let repeated = (taken.is_none() || taken != known).then(repeat).flatten();
    let bytes = match repeated {
        // A neighbour can disturb one of the three, and hardly two.
        Some([came, went]) => taken
            .unwrap_or(PLAUSIBLE)
            .clamp(came.min(went), came.max(went)),
        None => taken.max(known).unwrap_or(PLAUSIBLE),
    };
    bytes.min(CONTEXT_BOUND)
}

/// What each context, and each thing loaded into one, seemed to cost.
#[derive(Default)]
pub struct Measurements<ContextId> {
    /// The primary context is under none.
    contexts: BTreeMap<Option<ContextId>, u64>,
    /// Modules, libraries and raised limits, by a number that stands for each.
    loads: BTreeMap<usize, (u64, ContextId)>,
    loads_total: u64,
}

impl<ContextId: Ord> Measurements<ContextId> {
    pub fn contexts(&self) -> usize {
        self.contexts.len()
    }

    pub fn has_primary(&self) -> bool {
        self.contexts.contains_key(&None)
    }

    pub fn add_context(&mut self, context: Option<ContextId>, bytes: u64) {
        self.contexts.insert(context, bytes);
    }

    /// `ended` are the contexts whose loads went with it.
    pub fn remove_context(&mut self, context: Option<ContextId>, ended: &[ContextId]) {
        self.contexts.remove(&context);
        self.loads.retain(|_, (_, within)| !ended.contains(within));
        self.loads_total = self.loads.values().map(|(bytes, _)| bytes).sum();
    }

    /// A change larger than any module's was somebody else's doing.
    pub fn add_load(&mut self, load: usize, within: ContextId, change: i64) {
        if change.unsigned_abs() <= PLAUSIBLE {
            let bytes = self
                .remove_load(load)
                .unwrap_or(0)
                .saturating_add_signed(change);
            self.loads.insert(load, (bytes, within));
            self.loads_total += bytes;
        }
    }

    pub fn remove_load(&mut self, load: usize) -> Option<u64> {
        let (bytes, _) = self.loads.remove(&load)?;
        self.loads_total -= bytes;
        Some(bytes)
    }

    /// Forgets for good whatever is more than `room`, loads before contexts.
    pub fn lower_to(&mut self, mut room: u64) {
        for bytes in self.contexts.values_mut() {
            *bytes = room.min(*bytes);
            room -= *bytes;
        }
        while self.loads_total > room
            && let Some(mut last) = self.loads.last_entry()
        {
            let cut = last.get().0.min(self.loads_total - room);
            self.loads_total -= cut;
            last.get_mut().0 -= cut;
            if last.get().0 == 0 {
                last.remove();
            }
        }
    }

    /// What to charge.
    pub fn estimate(&self) -> u64 {
        self.contexts.values().sum::<u64>() + self.loads_total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXT: u32 = 1;

    #[test]
    fn a_disturbed_context_is_measured_again_or_bounded() {
        for (taken, known, repeated, cost) in [
            (Some(300), Some(300), Some([1, 1]), 300),
            (Some(2300), None, Some([300, 300]), 300),
            (Some(100), None, Some([300, 900]), 300),
            (Some(2300), None, None, 1024),
            (Some(0), Some(300), None, 300),
            (None, None, Some([300, 300]), 300),
            (None, None, None, 512),
        ] {
            let mib = |size: u64| size * MIB;
            let repeat = || repeated.map(|both: [u64; 2]| both.map(mib));
            assert_eq!(
                context_cost(taken.map(mib), known.map(mib), repeat),
                mib(cost)
            );
        }
    }

    #[test]
    fn loads_come_and_go_with_their_context() {
        let mut measured = Measurements::default();
        measured.add_context(None, 300);
        measured.add_load(1, CONTEXT, 40);
        measured.add_load(2, CONTEXT, 10);
        measured.add_load(3, CONTEXT, GIB as i64);
        assert_eq!(measured.estimate(), 350);
        measured.remove_load(1);
        assert_eq!(measured.estimate(), 310);
        measured.remove_context(None, &[CONTEXT]);
        assert_eq!(measured.estimate(), 0);
    }

    #[test]
    fn what_the_card_disproves_does_not_come_back() {
        let mut measured = Measurements::default();
        measured.add_context(None, 300);
        measured.add_load(1, CONTEXT, 100);
        for (unexplained, charge) in [(900, 400), (350, 350), (200, 200), (900, 200)] {
            measured.lower_to(unexplained);
            assert_eq!(measured.estimate(), charge);
        }
    }
}
