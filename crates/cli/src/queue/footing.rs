//! What one start of a preemptible job learns of its cards: whether others are taking more of them,
//! and how much room the job should wait for if it has to step aside.

use std::collections::{BTreeMap, VecDeque};

use vramcap_core::group::{Scene, SceneCard};
use vramcap_core::ledger::{Entry, Wish};
use vramcap_core::rule;
use vramcap_core::standing::Want;
use vramcap_core::units::Identity;

/// A reading that crosses an allocation is too low. A figure counts as a new least only once it has
/// held for this many looks.
const LOOKS: usize = 8;
/// A job that had filled its card starts again with this share of the card less: a twentieth. The
/// desktop is seldom as small after a game as it was before.
const SLACK_DIVISOR: u64 = 20;

/// What everything but the job has held on one card.
#[derive(Clone, Debug)]
struct Others {
    latest: VecDeque<u64>,
    least: u64,
}

/// By the card's key.
#[derive(Clone, Debug, Default)]
pub struct Footing(BTreeMap<u64, Others>);

/// Other jobs count as well as other programs.
fn held_by_others(card: &SceneCard, job: &Entry) -> u64 {
    let taken = card
        .identity
        .real_total
        .saturating_sub(card.standing.free());
    taken.saturating_sub(card.standing.held_by(job.id()))
}

impl Footing {
    /// Takes in a look, and notes in the job's wishes whether others have grown. `doubt` gives how
    /// much of a card the driver may have taken for the job itself, with no record of it.
    pub fn follow(&mut self, scene: &Scene, job: &mut Entry, doubt: impl Fn(&Identity) -> u64) {
        for index in 0..job.wishes.len() {
            let key = job.wishes[index].card;
            let Some(card) = scene.cards.get(&key) else {
                continue;
            };
            let now = held_by_others(card, job);
            let others = self.0.entry(key).or_insert_with(|| Others {
                latest: VecDeque::new(),
                least: now,
            });
            others.latest.push_front(now);
            others.latest.truncate(LOOKS);
            others.least = others
                .least
                .min(others.latest.iter().copied().fold(0, u64::max));
            job.wishes[index].have_others_grown =
                now > others.least.saturating_add(doubt(&card.identity));
        }
    }

    /// For each card: what the job holds, but no more than it can be sure to be offered again.
    pub fn room_to_wait_for(&self, scene: &Scene, job: &Entry) -> Rooms {
        let room = |(key, others): (&u64, &Others)| {
            let (card, wish) = (scene.cards.get(key)?, job.wish(*key)?);
            let (mut at_best, total) = (card.standing.without(|_| true), card.identity.real_total);
            at_best.capacity = total.saturating_sub(others.least + total / SLACK_DIVISOR);
            let nothing = Want {
                reserves: <_>::default(),
                room: 0,
                ..wish.want
            };
            let offered = at_best.fit(job.user, job.path, &nothing).room;
            Some((*key, card.standing.held_by(job.id()).min(offered)))
        };
        Rooms(self.0.iter().filter_map(room).collect())
    }
}

/// What a job that has stepped aside waits for, by the card's key.
#[derive(Clone, Debug, Default)]
pub struct Rooms(BTreeMap<u64, u64>);

impl Rooms {
    /// Puts that into the wishes in which the job asks for no reserve of its own.
    pub fn ask_for(&self, job: &mut Entry) {
        // With `--gpus`, it may be given other cards the next time.
        let most = job.gpus().and(self.0.values().max().copied());
        let own = rule::depth(job.path).saturating_sub(1);
        for Wish { card, want, .. } in job
            .wishes
            .iter_mut()
            .filter(|it| it.want.reserves[own] == 0)
        {
            let room = most.or(self.0.get(card).copied()).unwrap_or(0);
            want.room = want
                .limits
                .into_iter()
                .fold(room.min(want.budget), u64::min);
        }
    }
}
