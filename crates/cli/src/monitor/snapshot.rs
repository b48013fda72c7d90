//! A copy of a group's figures. It is also the format of `status --json`; sizes are bytes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vramcap_core::history::History;
use vramcap_core::ledger::{self, CardEntry, Ledger};
use vramcap_core::settings::Limits;
use vramcap_core::store::StoreError;
use vramcap_core::units::BytesByKind;
use vramcap_report::Snapshot;

use super::above::Above;

#[derive(Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub user: String,
    pub started_unix_ms: u64,
    pub age_ms: u64,
    pub settings: BTreeMap<String, String>,
    pub devices: Vec<Snapshot>,
    /// The largest first.
    pub members: Vec<Member>,
    /// Whether it has had members with a context, and now has none.
    pub workers_have_ended: bool,
    /// Its jobs that wait for a reserve.
    pub waiting: Vec<Waiting>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Waiting {
    /// Tells it from every other job of its user.
    pub id: String,
    pub group: String,
    /// That of its `vramcap run`.
    pub pid: u32,
    pub label: String,
    pub reserve: u64,
    /// In the user's queue, from 1.
    pub position: usize,
    pub priority: i32,
    pub preemptible: bool,
    /// How many cards it needs, if it takes any that have room.
    pub gpus: Option<usize>,
    /// What it waits for, in a word and in a sentence.
    pub awaited: String,
    pub waits_for: String,
}

#[derive(Serialize, Deserialize)]
pub struct Member {
    /// In the member's own PID namespace.
    pub pid: u32,
    pub name: String,
    pub label: String,
    /// Over all devices.
    pub used: u64,
    /// Those on which it holds anything.
    pub devices: Vec<Holding>,
}

#[derive(Serialize, Deserialize)]
pub struct Holding {
    pub uuid: String,
    pub index: u32,
    pub used: u64,
    pub used_by_kind: BytesByKind,
    pub spilled: u64,
}

impl Group {
    /// An error means that the ledger is damaged.
    pub fn of(ledger: &Ledger, above: &Above) -> Result<Self, StoreError> {
        let budget = ledger.budget().in_force()?;
        let cards = ledger.cards().all();
        let devices = cards.iter().map(|card| match above.budgets() {
            Some(above) => {
                let limits = Limits::within(above.into_iter().chain([&budget]), &card.identity());
                Ok(Snapshot::under(*card, &limits))
            }
            None => Snapshot::of(*card),
        });
        let devices = devices.collect::<Result<Vec<_>, _>>()?;
        let mut members: Vec<Member> = ledger
            .members()
            .iter()
            .map(|member| Member::of(&member, cards.iter().zip(&devices)))
            .collect();
        members.sort_by_key(|member| (std::cmp::Reverse(member.used), member.pid));
        Ok(Self {
            name: ledger.name().unwrap_or_default().into(),
            started_unix_ms: History(ledger).started_unix_ms(),
            age_ms: History(ledger).elapsed_ms(),
            settings: budget.spelled(),
            devices,
            members,
            workers_have_ended: ledger.members().have_all_workers_ended(),
            user: String::new(),
            waiting: Vec::new(),
        })
    }
}

impl Member {
    fn of<'a>(
        member: &ledger::Member,
        cards: impl Iterator<Item = (&'a CardEntry<'a>, &'a Snapshot)>,
    ) -> Self {
        let holding = |(card, device): (&CardEntry, &Snapshot)| {
            let (kinds, spilled) = (member.by_kind(card.id), member.spilled(card.id));
            (kinds.sum() > 0 || spilled > 0).then(|| Holding {
                uuid: device.uuid.clone(),
                index: device.index,
                used: kinds.sum(),
                used_by_kind: kinds.named(),
                spilled,
            })
        };
        let devices: Vec<Holding> = cards.filter_map(holding).collect();
        let sizes = devices.iter().map(|holding| holding.used);
        Self {
            pid: member.pid(),
            name: member.name(),
            label: member.label(),
            used: sizes.fold(0, u64::saturating_add),
            devices,
        }
    }
}
