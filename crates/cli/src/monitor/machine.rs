//! What the notices show of the whole machine: each user's part of each card, and the line of jobs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vramcap_core::group::Scene;
use vramcap_core::ledger::Entry;
use vramcap_core::os;
use vramcap_core::settings::UNLIMITED;

use super::snapshot::Waiting;
use crate::queue::plan;

/// One user's part of one card, over all of their processes, in a group or not.
#[derive(Serialize, Deserialize)]
pub struct Share {
    pub uuid: String,
    pub index: u32,
    pub used: u64,
    /// With the unused part of their groups' reserves.
    pub weight: u64,
    /// What the machine's policy gives them.
    pub budget: Option<u64>,
    pub reserve: u64,
    /// Since the first of their living processes began.
    pub refusals: u64,
}

/// A job in the machine's line.
#[derive(Serialize, Deserialize)]
pub struct InLine {
    /// From 1.
    pub position: usize,
    pub user: String,
    pub reserve: u64,
    pub preemptible: bool,
    pub gpus: Option<usize>,
    /// Only root and its owner see this.
    pub job: Option<Waiting>,
}

/// What a job is known by, in a listing that comes from another process.
pub fn id_of(entry: &Entry) -> String {
    format!("{:016x}", entry.head.id)
}

/// By the user's number.
pub fn shares(scene: &Scene) -> BTreeMap<u32, Vec<Share>> {
    let (mut shares, mut cards) = (
        BTreeMap::<u32, Vec<Share>>::new(),
        Vec::from_iter(scene.cards.values()),
    );
    cards.sort_by_key(|it| it.identity.index);
    for card in cards {
        for (user, tenant) in &card.standing.tenants {
            let used = tenant.held_by(|_| true);
            shares.entry(*user).or_default().push(Share {
                uuid: card.identity.uuid.clone(),
                index: card.identity.index,
                used,
                weight: tenant.weight().max(used),
                budget: Some(tenant.budget).filter(|it| *it != UNLIMITED),
                reserve: tenant.reserve,
                refusals: card.refusals.get(user).copied().unwrap_or(0),
            });
        }
    }
    shares
}

/// `named` finds a job by its user's name and its id, if the caller may see it.
pub fn line(scene: &Scene, named: impl Fn(&str, &str) -> Option<Waiting>) -> Vec<InLine> {
    let mut names = BTreeMap::new();
    let describe = |(position, entry): (usize, &Entry)| {
        let user = names
            .entry(entry.user)
            .or_insert_with(|| os::user_name(entry.user));
        InLine {
            position,
            job: named(user, &id_of(entry)),
            user: user.clone(),
            reserve: entry.bytes(),
            preemptible: entry.head.is_preemptible,
            gpus: entry.gpus(),
        }
    };
    (1..).zip(plan::line(scene)).map(describe).collect()
}
