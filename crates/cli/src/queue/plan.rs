//! Who starts, who waits and who steps aside: a pure function of what the jobs have published.
//!
//! Every job's `run` works out its own part of the same plan, and follows it. A start is still a bid, which
//! the rule judges, so a stale plan can delay a job but never promise the same memory twice.

#[cfg(test)]
mod model;
mod victims;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use vramcap_core::group::{Scene, SceneCard};
use vramcap_core::ledger::{Entry, HoldsUp, Stage, Wish};
use vramcap_core::standing::{Fit, JobId, Standing};

use super::order;

/// Cards go by their keys.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// On these cards.
    Start(Vec<u64>),
    /// As soon as an earlier job of the same user has, or has said what it wants.
    Next,
    /// This many earlier jobs need the same cards.
    Behind(usize),
    /// This many jobs are to step aside for it.
    MakingWay(usize),
    /// These cards come closest. The end of other jobs would let it in.
    NoRoom(Vec<u64>),
    /// Only other programs can make room on these.
    HeldByOthers(Vec<u64>),
    /// The driver has not said what the cards have, so there is no plan for this job.
    Unread,
    /// For this waiter.
    StepAside(JobId),
    /// For the other programs on this card.
    GiveBack(u64),
}

/// One job's part of the plan.
pub struct Part {
    /// A job that just goes on running has none.
    pub decision: Option<Decision>,
    /// By the card.
    pub holds_up: BTreeMap<u64, HoldsUp>,
}

/// One card at three times.
struct Card {
    index: u32,
    /// With the jobs that have been told to start.
    now: Standing,
    /// Once those that are leaving have left, and those that they make way for have started.
    soon: Standing,
    /// Once every job has ended.
    empty: Standing,
}

struct Planner<'a> {
    cards: BTreeMap<u64, Card>,
    /// The first to step aside comes first.
    running: Vec<&'a Entry>,
    /// The jobs whose memory is about to come back.
    leaving: Vec<JobId>,
    /// The waiters so far that may hold others up.
    ahead: Vec<&'a Entry>,
    /// The users who have a job that is about to start. Each one's jobs start one by one, in order.
    starting: BTreeSet<u32>,
    decisions: BTreeMap<JobId, Decision>,
    /// By the waiter and the card.
    holds_up: BTreeMap<(JobId, u64), HoldsUp>,
}

/// Those behind a waiter have no say in its part, so the plan is worked out no further.
pub fn part_of(scene: &Scene, job: JobId) -> Part {
    let mut planner = Planner::new(scene);
    for waiter in planner.line(scene).into_iter().filter(|it| !it.is_silent) {
        let is_asking = waiter.id() == job;
        let decision = planner.judge(waiter, is_asking);
        if is_asking {
            planner.decisions.insert(job, decision);
            break;
        }
    }
    let own = planner
        .holds_up
        .into_iter()
        .filter(|((id, _), _)| *id == job);
    Part {
        decision: planner.decisions.remove(&job),
        holds_up: own.map(|((_, card), whom)| (card, whom)).collect(),
    }
}

/// The jobs that wait, in the order in which they are served.
pub fn line(scene: &Scene) -> Vec<&Entry> {
    let mut line = Planner::new(scene).line(scene);
    line.retain(|it| it.is_waiting());
    line
}

/// How many cards it needs.
fn count_of(waiter: &Entry) -> usize {
    waiter.gpus().unwrap_or(waiter.wishes.len())
}

fn fit(standing: &Standing, waiter: &Entry, wish: &Wish) -> Fit {
    standing.fit(waiter.user, waiter.path, &wish.want)
}

fn keys(wishes: &[&Wish]) -> Vec<u64> {
    wishes.iter().map(|it| it.card).collect()
}

fn may_displace(waiter: &Entry, job: &Entry) -> bool {
    let is_same_user = waiter.user == job.user;
    let is_more_urgent = is_same_user && waiter.head.priority > job.head.priority;
    let is_inside_it = is_same_user && waiter.head.within == job.head.id;
    job.head.is_preemptible && (!waiter.head.is_preemptible || is_more_urgent) && !is_inside_it
}

impl<'a> Planner<'a> {
    /// Before any waiter has been judged.
    fn new(scene: &'a Scene) -> Self {
        let at = |stage: Stage| {
            let heard = scene.entries.iter().filter(|it| !it.is_silent);
            heard.filter(move |it| it.head.stage == stage)
        };
        let mut running: Vec<_> = at(Stage::Running).collect();
        running.sort_by_key(|it| (it.head.priority, Reverse(it.head.since_us), it.id()));
        let card = |(key, it): (&u64, &SceneCard)| {
            let card = Card {
                index: it.identity.index,
                now: it.standing.clone(),
                soon: it.standing.clone(),
                empty: it.standing.without(|_| true),
            };
            (*key, card)
        };
        let mut planner = Self {
            cards: scene.cards.iter().map(card).collect(),
            running,
            leaving: Vec::new(),
            ahead: Vec::new(),
            starting: BTreeSet::new(),
            decisions: BTreeMap::new(),
            holds_up: BTreeMap::new(),
        };
        planner.count_on_leaving(at(Stage::SteppingAside).map(Entry::id).collect());
        planner.give_back_headroom();
        planner
    }

    fn line(&self, scene: &'a Scene) -> Vec<&'a Entry> {
        order::of(scene, |it| {
            it.is_silent || self.within_reach(it).len() < count_of(it)
        })
    }

    fn count_on_leaving(&mut self, jobs: Vec<JobId>) {
        for card in self.cards.values_mut().filter(|_| !jobs.is_empty()) {
            card.soon = card.soon.without(|it| jobs.contains(&it));
        }
        self.leaving.extend(jobs);
    }

    fn give_back_headroom(&mut self) {
        for key in self.cards.keys().copied().collect::<Vec<_>>() {
            let soon = &self.cards[&key].soon;
            let headroom = |job: &Entry| job.wish(key).map_or(0, |it| it.want.headroom);
            // The job's own code may have eaten into the headroom, and would again after a restart.
            let is_squeezed = |job: &&Entry| {
                job.head.is_preemptible
                    && job.wish(key).is_some_and(|it| it.have_others_grown)
                    && headroom(job) > soon.free()
                    && soon.held_by(job.id()) > 0
            };
            let squeezed: Vec<&Entry> = self.running.iter().copied().filter(is_squeezed).collect();
            let is_enough = |gone: &[JobId]| {
                let free = soon.without(|it| gone.contains(&it)).free();
                let mut staying = squeezed.iter().filter(|it| !gone.contains(&it.id()));
                staying.all(|job| headroom(job) <= free)
            };
            let gone = victims::fewest(soon, &squeezed, is_enough).unwrap_or_default();
            let decisions = gone.iter().map(|id| (*id, Decision::GiveBack(key)));
            self.decisions.extend(decisions);
            self.count_on_leaving(gone);
        }
    }

    /// Its wishes that fit now, or would once vramcap's own jobs had ended.
    fn within_reach<'w>(&self, waiter: &'w Entry) -> Vec<&'w Wish> {
        let could_fit = |wish: &&Wish| {
            let standings = self.cards.get(&wish.card).map(|it| [&it.empty, &it.now]);
            standings.is_some_and(|all| all.iter().any(|it| fit(it, waiter, wish).fits()))
        };
        waiter.wishes.iter().filter(could_fit).collect()
    }

    /// The jobs in its way are counted only if it `is_asking`. For every waiter, that would take the
    /// square of the line's length.
    fn judge(&mut self, waiter: &'a Entry, is_asking: bool) -> Decision {
        if waiter.wishes.is_empty() {
            self.starting.insert(waiter.user);
            return Decision::Next;
        }
        let (possible, count) = (self.within_reach(waiter), count_of(waiter));
        if possible.len() < count {
            let out_of_reach = waiter.wishes.iter().filter(|it| !possible.contains(it));
            return Decision::HeldByOthers(out_of_reach.map(|it| it.card).collect());
        }
        let is_open = |wish: &&Wish| !self.ahead.iter().any(|it| self.holds_up(it, waiter, wish));
        let open: Vec<&Wish> = possible.iter().copied().filter(is_open).collect();
        let in_the_way = |it: &&&Entry| possible.iter().any(|wish| self.holds_up(it, waiter, wish));
        // Room on a card is kept from other users only if that room is what the waiter lacks.
        let lacks_only_room =
            |wish: &&Wish| !fit(&self.cards[&wish.card].soon, waiter, wish).is_past_own_limits;
        let mut contested: Vec<&Wish> = open.iter().copied().filter(lacks_only_room).collect();
        if contested.len() < count {
            contested.clear();
        }
        let decision = match open.len() < count {
            true if is_asking => Decision::Behind(self.ahead.iter().filter(in_the_way).count()),
            true => Decision::Behind(0),
            false => self.find_room(waiter, open, count),
        };
        if waiter.head.stage == Stage::Waiting {
            for wish in possible {
                let whom = match contested.contains(&wish) {
                    true => HoldsUp::Everybody,
                    false => HoldsUp::OwnUser,
                };
                self.holds_up.insert((waiter.id(), wish.card), whom);
            }
            if matches!(decision, Decision::Behind(_) | Decision::NoRoom(_)) {
                self.ahead.push(waiter);
            }
        }
        decision
    }

    fn holds_up(&self, earlier: &Entry, waiter: &Entry, wish: &Wish) -> bool {
        let (now, is_same_user) = (&self.cards[&wish.card].now, earlier.user == waiter.user);
        let reaches_it = match self.holds_up.get(&(earlier.id(), wish.card)) {
            Some(HoldsUp::Everybody) => true,
            Some(HoldsUp::OwnUser) => is_same_user,
            _ => false,
        };
        // The earlier one cannot have what is reserved for others, nor start before that ends.
        let is_exempt = || {
            let is_apart = |group: &u64| {
                now.reserve(waiter.user, *group) > 0
                    && !(is_same_user && earlier.path.contains(group))
            };
            let is_in_a_reserve = waiter.path.iter().any(is_apart)
                && (waiter.head.is_nested || !fit(now, waiter, wish).exceeds_parents_reserve);
            is_in_a_reserve || !(is_same_user || fit(now, waiter, wish).exceeds_users_reserve)
        };
        reaches_it && wish.want.bytes() > 0 && !may_displace(earlier, waiter) && !is_exempt()
    }

    /// A job that starts must leave room for those that others are making way for.
    fn fits_at_once(&self, waiter: &Entry, wish: &Wish) -> bool {
        let Card { now, soon, .. } = &self.cards[&wish.card];
        fit(now, waiter, wish).fits() && fit(soon, waiter, wish).fits()
    }

    fn find_room(&mut self, waiter: &Entry, mut open: Vec<&Wish>, count: usize) -> Decision {
        open.sort_by_cached_key(|wish| {
            let card = &self.cards[&wish.card];
            let Fit { needed, room, .. } = fit(&card.now, waiter, wish);
            let jobs = self
                .running
                .iter()
                .filter(|it| it.wish(wish.card).is_some());
            let lacks_room = !self.fits_at_once(waiter, wish);
            (lacks_room, needed, Reverse(room), jobs.count(), card.index)
        });
        let best = open[..count].to_vec();
        if best.iter().all(|it| self.fits_at_once(waiter, it)) {
            if waiter.head.stage == Stage::Resting {
                return Decision::Start(keys(&best));
            }
            self.let_in(waiter, &best, true);
            return match self.starting.insert(waiter.user) {
                true => Decision::Start(keys(&best)),
                false => Decision::Next,
            };
        }
        if waiter.head.stage != Stage::Waiting {
            return Decision::NoRoom(keys(&best));
        }
        let cost = |wish: &&Wish| {
            self.victims(waiter, &[wish])
                .map_or(usize::MAX, |it| it.len())
        };
        open.sort_by_cached_key(cost);
        let victims = self.victims(waiter, &open[..count]);
        let Some(victims) = victims.filter(|it| it.len() + self.leaving.len() > 0) else {
            return Decision::NoRoom(keys(&best));
        };
        let decisions = victims
            .iter()
            .map(|id| (*id, Decision::StepAside(waiter.id())));
        self.decisions.extend(decisions);
        self.count_on_leaving(victims);
        self.let_in(waiter, &open[..count], false);
        Decision::MakingWay(self.leaving.len())
    }

    /// Who must step aside, beside those that are leaving, for all of `wishes` to fit.
    fn victims(&self, waiter: &Entry, wishes: &[&Wish]) -> Option<Vec<JobId>> {
        let may_go = |it: &&Entry| may_displace(waiter, it) && !self.leaving.contains(&it.id());
        let mut candidates: Vec<&Entry> = self.running.iter().copied().filter(may_go).collect();
        let fits = |wish: &Wish, gone: &[JobId]| {
            let rest = self.cards[&wish.card].soon.without(|it| gone.contains(&it));
            fit(&rest, waiter, wish).fits()
        };
        let mut gone = Vec::new();
        for wish in wishes {
            let is_enough = |more: &[JobId]| fits(wish, &[&gone, more].concat());
            let more = victims::fewest(&self.cards[&wish.card].soon, &candidates, is_enough)?;
            candidates.retain(|it| !more.contains(&it.id()));
            gone.extend(more);
        }
        // One that goes for a later card may make room on an earlier one too.
        let is_enough = |gone: &[JobId]| wishes.iter().all(|it| fits(it, gone));
        Some(victims::without_the_needless(gone, is_enough))
    }

    fn let_in(&mut self, waiter: &Entry, wishes: &[&Wish], is_at_once: bool) {
        for wish in wishes {
            if let Some(Card { now, soon, .. }) = self.cards.get_mut(&wish.card) {
                for standing in [soon].into_iter().chain(is_at_once.then_some(now)) {
                    standing.let_in(waiter.id(), waiter.path, &wish.want);
                }
            }
        }
    }
}
