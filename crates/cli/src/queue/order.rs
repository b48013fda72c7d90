//! The order in which the machine's waiters are served.

use std::collections::{BTreeMap, VecDeque};

use vramcap_core::group::Scene;
use vramcap_core::ledger::{Entry, Stage};

/// One user's waiters, and that user's claim to go next.
#[derive(Default)]
struct Claimant<'a> {
    waiters: VecDeque<&'a Entry>,
    held: u64,
    /// How many of the line are ahead of their last one in it; none while they have none in it.
    last_place: Option<usize>,
    /// Since their first waiter came, or since a job of theirs last started, if that is later.
    waiting_since_us: u64,
}

/// Jobs that are not preemptible come first. Within each kind, the user who holds the least goes
/// next, as if the jobs before in the line had started: all but those that `cannot_start`.
pub fn of(scene: &Scene, cannot_start: impl Fn(&Entry) -> bool) -> Vec<&Entry> {
    let is_in_line = |it: &&Entry| it.is_waiting() || it.head.stage == Stage::Asking;
    let mut waiters: Vec<&Entry> = scene.entries.iter().filter(is_in_line).collect();
    waiters.sort_by_key(|it| it.rank());
    let mut line = Vec::new();
    for kind in waiters.chunk_by(|a, b| a.head.is_preemptible == b.head.is_preemptible) {
        let mut users = claimants(scene, kind);
        while let Some(user) = users
            .values_mut()
            .filter(|it| !it.waiters.is_empty())
            .min_by_key(|it| (it.held, it.last_place, it.waiting_since_us))
        {
            let Some(waiter) = user.waiters.pop_front() else {
                break;
            };
            if !cannot_start(waiter) {
                let cards = waiter.gpus().unwrap_or(waiter.wishes.len()) as u64;
                user.held = user
                    .held
                    .saturating_add(waiter.bytes().saturating_mul(cards));
                user.last_place = Some(line.len());
            }
            line.push(waiter);
        }
    }
    line
}

/// `waiters` are of one kind.
fn claimants<'a>(scene: &Scene, waiters: &[&'a Entry]) -> BTreeMap<u32, Claimant<'a>> {
    let mut users = BTreeMap::<u32, Claimant>::new();
    for waiter in waiters {
        users
            .entry(waiter.user)
            .or_default()
            .waiters
            .push_back(waiter);
    }
    // What preemptible jobs hold does not count against a firm one. If it did, their stepping aside
    // would change the order, and could put somebody else before the job that they made way for.
    let is_firm = waiters.iter().any(|it| !it.head.is_preemptible);
    for card in scene.cards.values() {
        let standing = card.standing.without(|(_, job)| is_firm && job != 0);
        for (user, claimant) in &mut users {
            let weight = standing.tenants.get(user).map_or(0, |it| it.weight());
            claimant.held = claimant.held.saturating_add(weight);
        }
    }
    for (user, claimant) in &mut users {
        let came = claimant.waiters.iter().map(|it| it.head.since_us).min();
        let own = scene.entries.iter().filter(|it| it.user == *user);
        claimant.waiting_since_us = own.map(|it| it.turn_us).chain(came).max().unwrap_or(0);
    }
    users
}
