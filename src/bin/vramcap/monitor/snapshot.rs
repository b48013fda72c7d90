//! A copy of a group's figures. It is also the format of `status --json`; sizes are bytes.

use std::collections::BTreeMap;
use std::io;

use serde::Serialize;
use vramcap_core::budget::Budget;
use vramcap_core::ledger::{CardId, Ledger, MemberView};
use vramcap_core::report::BytesByKind;

#[derive(Serialize)]
pub struct Group {
    pub name: String,
    pub started_unix_ms: u64,
    pub age_ms: u64,
    pub settings: BTreeMap<&'static str, String>,
    pub devices: Vec<Device>,
    /// The largest first.
    pub members: Vec<Member>,
}

#[derive(Serialize)]
pub struct Device {
    pub uuid: String,
    pub index: u32,
    pub name: String,
    pub real_total: u64,
    /// False when vramcap only watches; `limit` is then the whole card.
    pub capped: bool,
    /// The ceiling that is enforced.
    pub limit: u64,
    /// The total that programs are shown.
    pub total: u64,
    pub used: u64,
    pub used_by_kind: BytesByKind,
    pub peak: u64,
    pub spilled: u64,
    pub spilled_peak: u64,
    pub refusals: u64,
    pub largest_refused: u64,
}

#[derive(Serialize)]
pub struct Member {
    /// In the member's own PID namespace.
    pub pid: u32,
    pub name: String,
    /// Over all devices.
    pub used: u64,
    /// Those on which it holds anything.
    pub devices: Vec<Holding>,
}

#[derive(Serialize)]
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
        let devices: Vec<Device> = cards
            .iter()
            .map(|card| Device::of(ledger, *card, &budget))
            .collect();
        let mut members: Vec<Member> = ledger
            .members()
            .map(|member| Member::of(&member, cards.iter().zip(&devices)))
            .collect();
        members.sort_by_key(|member| (std::cmp::Reverse(member.used), member.pid));
        Ok(Self {
            name: ledger.group().unwrap_or_default().into(),
            started_unix_ms: ledger.started_unix_ms(),
            age_ms: ledger.elapsed_ms(),
            settings: budget
                .given()
                .map(|(key, _)| (key.name(), budget.spell(key)))
                .collect(),
            devices,
            members,
        })
    }
}

impl Device {
    fn of(ledger: &Ledger, card: CardId, budget: &Budget) -> Self {
        let identity = ledger.identity(card);
        let limits = budget.limits(&identity);
        let kinds = ledger.by_kind(card);
        Self {
            uuid: identity.uuid,
            index: identity.index,
            name: identity.name,
            real_total: identity.real_total,
            capped: limits.is_capped(),
            limit: limits.ceiling(),
            total: limits.total(ledger.others(card).unwrap_or(0)),
            used: kinds.sum(),
            used_by_kind: kinds.named(),
            peak: ledger.peak(card),
            spilled: ledger.spilled(card),
            spilled_peak: ledger.spilled_peak(card),
            refusals: ledger.refusals(card),
            largest_refused: ledger.largest_refused(card),
        }
    }

    /// `used` as a percentage of `limit`. It passes 100 once a limit is lowered under the use.
    pub fn percent_used(&self) -> f64 {
        if self.limit == 0 {
            return 100.0;
        }
        100.0 * self.used as f64 / self.limit as f64
    }
}

impl Member {
    fn of<'a>(
        member: &MemberView<'_>,
        cards: impl Iterator<Item = (&'a CardId, &'a Device)>,
    ) -> Self {
        let holding = |(card, device): (&CardId, &Device)| {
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
            used: sizes.fold(0, u64::saturating_add),
            devices,
        }
    }
}
