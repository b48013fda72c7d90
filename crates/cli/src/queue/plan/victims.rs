//! Picks the jobs that step aside: as few as will do, and none in vain.

use std::cmp::Reverse;

use vramcap_core::ledger::Entry;
use vramcap_core::standing::{JobId, Standing};

/// The fewest of `candidates` whose end is enough, and of equally few the earliest ones.
///
/// Jobs that share a reserve free it only together. Among those, it may not find the very fewest,
/// but those that it gives are enough, and each of them is needed.
pub fn fewest(
    card: &Standing,
    candidates: &[&Entry],
    is_enough: impl Fn(&[JobId]) -> bool,
) -> Option<Vec<JobId>> {
    let size = |job: &Entry| {
        let reserves = job.path.iter().map(|it| card.reserve(job.user, *it));
        reserves.fold(card.held_by(job.id()), u64::max)
    };
    let sized: Vec<(JobId, u64)> = candidates.iter().map(|it| (it.id(), size(it))).collect();
    // If any `count` will do that begin with `chosen`, the largest of the `rest` complete them.
    let can_do = |chosen: &[JobId], rest: &[(JobId, u64)], count: usize| {
        let mut rest = rest.to_vec();
        rest.sort_by_key(|(_, size)| Reverse(*size));
        let some = chosen.iter().chain(rest.iter().map(|(id, _)| id));
        is_enough(&some.take(count).copied().collect::<Vec<_>>())
    };
    can_do(&[], &sized, sized.len()).then_some(())?;
    let count = (0..=sized.len()).find(|count| can_do(&[], &sized, *count))?;
    let mut chosen = Vec::new();
    for (index, (id, _)) in sized.iter().enumerate() {
        chosen.push(*id);
        if chosen.len() > count || !can_do(&chosen, &sized[index + 1..], count) {
            chosen.pop();
        }
    }
    Some(without_the_needless(chosen, is_enough))
}

/// The later ones are spared first.
pub fn without_the_needless(
    mut gone: Vec<JobId>,
    is_enough: impl Fn(&[JobId]) -> bool,
) -> Vec<JobId> {
    for index in (0..gone.len()).rev() {
        let spared = gone.remove(index);
        if !is_enough(&gone) {
            gone.insert(index, spared);
        }
    }
    gone
}
