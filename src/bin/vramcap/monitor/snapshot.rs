//! A copy of a group's figures. It is also the format of `status --json`; sizes are bytes.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};
use vramcap_core::ledger::{CardId, Ledger, MemberView};
use vramcap_core::report::BytesByKind;
use vramcap_core::snapshot::Snapshot;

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
    /// Its jobs that wait for a reserve.
    pub waiting: Vec<Waiting>,
}

#[derive(Serialize, Deserialize)]
pub struct Waiting {
    /// That of its `vramcap run`.
    pub pid: u32,
    pub label: String,
    pub reserve: u64,
    /// In the user's queue, from 1.
    pub position: usize,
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
    pub fn of(ledger: &Ledger) -> io::Result<Self> {
        let budget = ledger.budget().map_err(io::Error::other)?;
        let cards = ledger.cards();
        let devices = cards.iter().map(|card| Snapshot::of(ledger, *card));
        let devices = devices.collect::<io::Result<Vec<_>>>()?;
        let mut members: Vec<Member> = ledger
            .members()
            .map(|member| Member::of(&member, cards.iter().zip(&devices)))
            .collect();
        members.sort_by_key(|member| (std::cmp::Reverse(member.used), member.pid));
        Ok(Self {
            name: ledger.group().unwrap_or_default().into(),
            started_unix_ms: ledger.started_unix_ms(),
            age_ms: ledger.elapsed_ms(),
            settings: budget.spelled(),
            devices,
            members,
            user: String::new(),
            waiting: Vec::new(),
        })
    }
}

impl Member {
    fn of<'a>(
        member: &MemberView<'_>,
        cards: impl Iterator<Item = (&'a CardId, &'a Snapshot)>,
    ) -> Self {
        let holding = |(card, device): (&CardId, &Snapshot)| {
            let (kinds, spilled) = (member.by_kind(*card), member.spilled(*card));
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
