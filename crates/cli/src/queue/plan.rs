//! Who starts, who waits and who steps aside: a pure function of what the jobs have published.
//!
//! Every job's `run` works out the same plan, and follows its own part. A start is still a bid, which
//! the rule judges, so a stale plan can delay a job but never promise the same memory twice.

#[cfg(test)]
mod model;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use vramcap_core::group::{Entry, Stage, Standing, Want};
use vramcap_core::ledger::group_of;
use vramcap_core::rule::{self, Bound, Level, Load, Tree};

/// By their index in the root.
pub type Cards = BTreeMap<usize, Standing>;

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// On these cards.
    Start(Vec<usize>),
    /// As soon as an earlier job has, or has said what it wants.
    Next,
    /// This many earlier jobs need the same cards.
    Behind(usize),
    /// This many jobs are to step aside for it.
    MakingWay(usize),
    /// These cards come closest. The end of other jobs would let it in.
    NoRoom(Vec<usize>),
    /// Only other programs can make room on these.
    HeldByOthers(Vec<usize>),
    /// For the waiter with this id.
    StepAside(u64),
    /// For the other programs on this card.
    GiveBack(usize),
}

#[derive(Default)]
pub struct Plan {
    /// By id. A job that just goes on running has none.
    pub decisions: BTreeMap<u64, Decision>,
    /// For each waiter, one bit for each card on which it holds up those behind it.
    pub holds_up: BTreeMap<u64, u64>,
}

pub fn plan(cards: Cards, entries: &[Entry]) -> Plan {
    let heard = || entries.iter().filter(|it| !it.is_silent);
    let mut running: Vec<_> = heard().filter(|it| it.stage == Stage::Running).collect();
    running.sort_by_key(|it| (it.priority, Reverse(it.since_us), it.id));
    let leaving = heard()
        .filter(|it| it.stage == Stage::SteppingAside)
        .map(|it| it.id)
        .collect();
    let mut planner = Planner {
        cards,
        running,
        leaving,
        ahead: Vec::new(),
        is_start_due: false,
        plan: Plan::default(),
    };
    planner.give_back_headroom();
    let mut waiters: Vec<_> = heard()
        .filter(|it| it.is_waiting() || it.stage == Stage::Asking)
        .collect();
    waiters.sort_by_key(|it| it.rank());
    for waiter in waiters {
        let decision = planner.judge(waiter);
        planner.plan.decisions.insert(waiter.id, decision);
    }
    planner.plan
}

struct Planner<'a> {
    /// With the reserves of those that have been let in so far.
    cards: Cards,
    /// The first to step aside comes first.
    running: Vec<&'a Entry>,
    /// The jobs whose memory is about to come back.
    leaving: Vec<u64>,
    /// The waiters so far that hold others up, and on which cards.
    ahead: Vec<(&'a Entry, u64)>,
    /// Jobs start one by one, in their order.
    is_start_due: bool,
    plan: Plan,
}

impl<'a> Planner<'a> {
    fn give_back_headroom(&mut self) {
        for (index, card) in &self.cards {
            let Some(free) = card.free else { continue };
            let headroom = |job: &Entry| want_on(job, *index).map_or(0, |it| it.headroom);
            let is_squeezed = |job: &&Entry| {
                job.is_preemptible && headroom(job) > free && held(card, &[job.id]) > 0
            };
            let squeezed: Vec<&Entry> = self.running.iter().copied().filter(is_squeezed).collect();
            let is_enough = |gone: &[u64]| {
                let free = free.saturating_add(held(card, gone));
                squeezed
                    .iter()
                    .all(|job| gone.contains(&job.id) || headroom(job) <= free)
            };
            for id in fewest(card, &squeezed, &self.leaving, is_enough).unwrap_or_default() {
                self.leaving.push(id);
                self.plan.decisions.insert(id, Decision::GiveBack(*index));
            }
        }
    }

    fn judge(&mut self, waiter: &'a Entry) -> Decision {
        if waiter.wants.is_empty() {
            self.is_start_due = true;
            return Decision::Next;
        }
        let count = waiter.gpus.unwrap_or(waiter.wants.len());
        let known = waiter
            .wants
            .iter()
            .filter(|it| self.cards.contains_key(&it.card));
        let possible: Vec<&Want> = known
            .filter(|it| self.is_within_reach(waiter, it))
            .collect();
        if possible.len() < count {
            return Decision::HeldByOthers(
                waiter.wants.iter().take(count).map(|it| it.card).collect(),
            );
        }
        let usable = possible.iter().fold(0, |bits, it| bits | 1 << it.card);
        let is_open = |want: &&Want| !self.ahead.iter().any(|it| self.holds_up(*it, waiter, want));
        let open: Vec<&Want> = possible.into_iter().filter(is_open).collect();
        let decision = match open.len() < count {
            true => Decision::Behind(
                self.ahead
                    .iter()
                    .filter(|(_, cards)| cards & usable != 0)
                    .count(),
            ),
            false => self.find_room(waiter, open, count),
        };
        if waiter.stage == Stage::Waiting {
            self.plan.holds_up.insert(waiter.id, usable);
            if matches!(decision, Decision::Behind(_) | Decision::NoRoom(_)) {
                self.ahead.push((waiter, usable));
            }
        }
        decision
    }

    /// Whether the end of the user's own jobs would let it in.
    fn is_within_reach(&self, waiter: &Entry, want: &Want) -> bool {
        let card = &self.cards[&want.card];
        let has_a_reserve = |group| card.promises.reserves.contains_key(group);
        want.bytes == 0
            || want.bytes.saturating_add(want.headroom) <= card.capacity
            || (waiter.path.iter().any(has_a_reserve) && fit(card, waiter, want, &[]).fits())
    }

    fn holds_up(&self, (earlier, cards): (&Entry, u64), waiter: &Entry, want: &Want) -> bool {
        let card = &self.cards[&want.card];
        // The earlier one cannot have what is reserved for another group, nor start before that ends.
        let is_apart = |group: &u64| {
            card.promises.reserves.contains_key(group) && !earlier.path.contains(group)
        };
        let is_exempt = || waiter.within.is_some() || fit(card, waiter, want, &[]).is_reserved;
        want.bytes > 0
            && cards & 1 << want.card != 0
            && !may_displace(earlier, waiter)
            && !(waiter.path.iter().any(is_apart) && is_exempt())
    }

    fn find_room(&mut self, waiter: &Entry, mut open: Vec<&Want>, count: usize) -> Decision {
        open.sort_by_cached_key(|want| {
            let found = fit(&self.cards[&want.card], waiter, want, &[]);
            let jobs = self
                .running
                .iter()
                .filter(|it| want_on(it, want.card).is_some());
            (
                !found.fits(),
                found.needed,
                Reverse(found.room),
                jobs.count(),
                want.card,
            )
        });
        let indices = |wants: &[&Want]| wants.iter().map(|it| it.card).collect();
        let best = open[..count].to_vec();
        if best
            .iter()
            .all(|it| fit(&self.cards[&it.card], waiter, it, &[]).fits())
        {
            if waiter.stage == Stage::Resting {
                return Decision::Start(indices(&best));
            }
            self.let_in(waiter, &best);
            return match std::mem::replace(&mut self.is_start_due, true) {
                true => Decision::Next,
                false => Decision::Start(indices(&best)),
            };
        }
        let cost = |want: &&Want| {
            self.victims(waiter, &[want])
                .map_or(usize::MAX, |it| it.len())
        };
        open.sort_by_cached_key(cost);
        let Some(victims) = self
            .victims(waiter, &open[..count])
            .filter(|_| waiter.stage == Stage::Waiting)
        else {
            return Decision::NoRoom(indices(&best));
        };
        self.plan.decisions.extend(
            victims
                .iter()
                .map(|id| (*id, Decision::StepAside(waiter.id))),
        );
        self.leaving.extend(victims);
        self.let_in(waiter, &open[..count]);
        Decision::MakingWay(self.leaving.len())
    }

    /// Who must step aside, beside those that are leaving, for all of `wants` to fit.
    fn victims(&self, waiter: &Entry, wants: &[&Want]) -> Option<Vec<u64>> {
        let candidates: Vec<&Entry> = self
            .running
            .iter()
            .copied()
            .filter(|it| may_displace(waiter, it))
            .collect();
        let fits =
            |want: &Want, gone: &[u64]| fit(&self.cards[&want.card], waiter, want, gone).fits();
        let mut gone = self.leaving.clone();
        for want in wants {
            gone.extend(fewest(&self.cards[&want.card], &candidates, &gone, |it| {
                fits(want, it)
            })?);
        }
        // One that goes for a later card may make room on an earlier one too.
        let chosen = gone[self.leaving.len()..].to_vec();
        for id in chosen.into_iter().rev() {
            let others: Vec<u64> = gone.iter().copied().filter(|it| *it != id).collect();
            if wants.iter().all(|it| fits(it, &others)) {
                gone = others;
            }
        }
        Some(gone.split_off(self.leaving.len()))
    }

    fn let_in(&mut self, waiter: &Entry, wants: &[&Want]) {
        for want in wants {
            let Some(card) = self.cards.get_mut(&want.card) else {
                continue;
            };
            let reserve = card
                .promises
                .reserves
                .entry(group_of(waiter.path))
                .or_default();
            *reserve = want.bytes.max(*reserve);
            let groups = waiter.path.into_iter().take_while(|id| *id != 0);
            card.promises
                .limits
                .extend(groups.zip(want.limits.into_iter().skip(1)));
        }
    }
}

fn may_displace(waiter: &Entry, job: &Entry) -> bool {
    let outranks = !waiter.is_preemptible || waiter.priority > job.priority;
    job.is_preemptible && outranks && waiter.within != Some(job.id)
}

fn want_on(job: &Entry, card: usize) -> Option<&Want> {
    job.wants.iter().find(|it| it.card == card)
}

fn held(card: &Standing, jobs: &[u64]) -> u64 {
    let theirs = card.processes.iter().filter(|(job, ..)| jobs.contains(job));
    theirs.map(|it| it.2).fold(0, u64::saturating_add)
}

/// The fewest of `candidates` that are enough beside `gone`, and of equally few the earliest ones.
fn fewest(
    card: &Standing,
    candidates: &[&Entry],
    gone: &[u64],
    is_enough: impl Fn(&[u64]) -> bool,
) -> Option<Vec<u64>> {
    let reserve = |job: &Entry| card.promises.reserve(group_of(job.path));
    let candidates = candidates.iter().filter(|it| !gone.contains(&it.id));
    let sized: Vec<(u64, u64)> = candidates
        .map(|it| (it.id, held(card, &[it.id]).max(reserve(it))))
        .collect();
    // If any `count` will do that begin with `chosen`, the largest of the `rest` complete them.
    let can_do = |chosen: &[u64], rest: &[(u64, u64)], count: usize| {
        let mut rest = rest.to_vec();
        rest.sort_by_key(|(_, size)| Reverse(*size));
        let some = chosen
            .iter()
            .chain(rest.iter().map(|(id, _)| id))
            .take(count);
        is_enough(&gone.iter().chain(some).copied().collect::<Vec<_>>())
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
    Some(chosen)
}

struct Fit {
    /// How much more than now the group would weigh at the least.
    needed: u64,
    room: u64,
    /// Whether that comes out of a reserve above it.
    is_reserved: bool,
}

impl Fit {
    fn fits(&self) -> bool {
        self.needed <= self.room
    }
}

/// What the rule says of a want, once the jobs that are `gone` have ended.
fn fit(card: &Standing, waiter: &Entry, want: &Want, gone: &[u64]) -> Fit {
    let left = card
        .processes
        .iter()
        .filter(|(job, ..)| !gone.contains(job));
    // A reserve counts only while a process is in its group.
    let tree = Tree {
        processes: left
            .map(|(_, path, held)| (*path, Load::plain(*held)))
            .collect(),
        ..card.promises.clone()
    };
    let level = |depth: usize| {
        let (groups, limit) = (&waiter.path[..depth], want.limits[depth]);
        let load = tree.inside(groups);
        Level {
            bound: Bound::Ledger(depth),
            limit,
            used: load.used,
            inside: load.weight,
            reserve: groups.last().map_or(0, |it| tree.reserve(*it)),
        }
    };
    let depth = waiter.path.iter().take_while(|id| **id != 0).count();
    let mut levels: Vec<Level> = (0..=depth).rev().map(level).collect();
    let (own, reachable) = (levels[0], card.capacity.saturating_sub(want.headroom));
    levels.push(Level {
        inside: levels[depth].inside,
        ..Level::plain(Bound::Card, reachable, 0)
    });
    let needed = if own.reserve >= want.bytes {
        0
    } else {
        want.bytes.saturating_sub(own.inside)
    };
    let room = rule::room(levels);
    Fit {
        needed,
        room: room.bytes,
        is_reserved: needed <= room.reserved,
    }
}
