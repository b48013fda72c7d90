//! The overhead estimate: from readings of the card to a charge. It needs no driver or ledger.

mod own_entry;
mod schedule;

use std::collections::BTreeMap;

pub use own_entry::{OwnEntry, Processes};
pub use schedule::Schedule;

use crate::size::{GIB, MIB};

/// Contexts are known to cost up to about this much, and no module costs more.
const PLAUSIBLE: u64 = 512 * MIB;
pub const CONTEXT_BOUND: u64 = GIB;

/// What a new context cost, from what was unexplained on the card before and after it.
///
/// `repeat` measures another context, given the first measurement, if that looks wrong.
pub fn context_cost(
    before: Option<u64>,
    after: Option<u64>,
    repeat: impl FnOnce(u64) -> Option<u64>,
) -> u64 {
    let taken = after.unwrap_or(0).saturating_sub(before.unwrap_or(0));
    // With nothing to compare with, all that others hold would count as ours.
    let is_doubtful = taken > if before.is_some() { PLAUSIBLE } else { 0 };
    let bytes = match is_doubtful.then(|| repeat(taken)).flatten() {
        Some(repeated) => taken.min(repeated),
        None if before.is_none() && taken > CONTEXT_BOUND => 0,
        None => taken,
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

/// The card at a moment when none of this process's calls was in flight.
#[derive(Clone, Copy)]
pub struct Reading {
    /// What is taken on the card, and is no block of the group's.
    pub unexplained: u64,
    /// Given if other members were busy while a context of ours was measured.
    pub crowd: Option<Crowd>,
}

#[derive(Clone, Copy)]
pub struct Crowd {
    /// What was on the card before the group came.
    pub others: u64,
    /// All members' contexts.
    pub contexts: u64,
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
    pub fn add_load(&mut self, load: usize, within: ContextId, before: u64, after: u64) {
        if after.abs_diff(before) <= PLAUSIBLE {
            let bytes = (self.remove_load(load).unwrap_or(0) + after).saturating_sub(before);
            self.loads.insert(load, (bytes, within));
            self.loads_total += bytes;
        }
    }

    pub fn remove_load(&mut self, load: usize) -> Option<u64> {
        let (bytes, _) = self.loads.remove(&load)?;
        self.loads_total -= bytes;
        Some(bytes)
    }

    /// Forgets for good whatever `reading` disproves, loads before contexts.
    pub fn lower_to(&mut self, reading: Reading) {
        let mut room = reading.unexplained;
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
    pub fn estimate(&self, reading: Option<Reading>) -> u64 {
        let mut contexts: u64 = self.contexts.values().sum();
        if let Some(Reading {
            unexplained,
            crowd: Some(crowd),
        }) = reading
        {
            // Each member measured the others' contexts along with its own, so none is charged
            // more than its share of what has arrived on the card.
            let each = unexplained.saturating_sub(crowd.others) / crowd.contexts.max(1);
            contexts = contexts.min(each * self.contexts.len() as u64);
        }
        contexts + self.loads_total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXT: u32 = 1;

    fn alone(unexplained: u64) -> Reading {
        let crowd = None;
        Reading { unexplained, crowd }
    }

    #[test]
    fn a_doubtful_context_is_measured_again_or_bounded() {
        for (before, after, repeated, cost) in [
            (Some(1500), 1800, Some(1), 300),
            (Some(1500), 3800, Some(300), 300),
            (Some(1500), 3800, None, 1024),
            (Some(1500), 1000, None, 0),
            (None, 800, Some(300), 300),
            (None, 1800, None, 0),
        ] {
            let mib = |size: u64| size * MIB;
            let found = context_cost(before.map(mib), Some(mib(after)), |_| repeated.map(mib));
            assert_eq!(found, mib(cost), "{before:?} to {after}");
        }
    }

    #[test]
    fn loads_come_and_go_with_their_context() {
        let mut measured = Measurements::default();
        measured.add_context(None, 300);
        measured.add_load(1, CONTEXT, 300, 340);
        measured.add_load(2, CONTEXT, 340, 350);
        measured.add_load(3, CONTEXT, 350, GIB);
        assert_eq!(measured.estimate(None), 350);
        measured.remove_load(1);
        assert_eq!(measured.estimate(None), 310);
        measured.remove_context(None, &[CONTEXT]);
        assert_eq!(measured.estimate(None), 0);
    }

    #[test]
    fn what_the_card_disproves_does_not_come_back() {
        let mut measured = Measurements::default();
        measured.add_context(None, 300);
        measured.add_load(1, CONTEXT, 300, 400);
        for (unexplained, charge) in [(900, 400), (350, 350), (200, 200), (900, 200)] {
            measured.lower_to(alone(unexplained));
            assert_eq!(measured.estimate(Some(alone(unexplained))), charge);
        }
    }

    #[test]
    fn members_that_start_together_share_what_arrived() {
        let mut measured = Measurements::<u32>::default();
        measured.add_context(None, 1000);
        let crowd = Some(Crowd {
            others: 1500,
            contexts: 4,
        });
        assert_eq!(
            measured.estimate(Some(Reading {
                crowd,
                ..alone(2700)
            })),
            300
        );
    }
}
