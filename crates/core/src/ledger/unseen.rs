//! What the driver has taken for idle members behind their backs, as at a first launch.
//!
//! Only a member writes its own figures, and an idle one makes no call in which it could. So whoever
//! needs the truth reads NVML's figure for each of them.

use std::collections::BTreeMap;

use super::{CardEntry, CardId, Member};
use crate::os;
use crate::overhead::Processes;
use crate::units::Kind;

struct Growth {
    bytes: u64,
    /// The overhead that the member had on record. One that has another by now has read its own
    /// figure, and charged these bytes itself.
    beyond: u64,
}

#[derive(Default)]
pub struct Unseen {
    namespace: u64,
    /// By the member's PID in NVML.
    growth: BTreeMap<u32, Growth>,
    /// Some member was in a call, and could not be compared.
    is_partial: bool,
}

impl Unseen {
    /// Compares the members of `entries`, all of one card, with what `list` says. That is not
    /// called if only `own`, the caller's PID in NVML, is there to compare.
    pub fn survey<'a>(
        entries: impl Iterator<Item = CardEntry<'a>>,
        own: Option<u32>,
        list: impl FnOnce() -> Option<Processes>,
    ) -> Self {
        let namespace = os::pid_namespace();
        let listed = |(member, card): (Member<'a>, CardId)| {
            let pid = member.listed_pid(namespace).filter(|it| Some(*it) != own)?;
            Some((member, card, pid, member.settled_version(card)))
        };
        let members =
            entries.flat_map(|it| it.ledger.members().iter().map(move |one| (one, it.id)));
        let before: Vec<_> = members.filter_map(listed).collect();
        let is_any_settled = before.iter().any(|(.., version)| version.is_some());
        let list = is_any_settled.then(list).flatten().unwrap_or_default();
        let mut found = Self {
            namespace,
            ..Self::default()
        };
        for (member, card, pid, version) in before {
            let kinds = member.by_kind(card);
            let overhead = kinds.of(Kind::Overhead);
            let known = kinds.blocks().saturating_add(overhead);
            if version.is_none() || member.settled_version(card) != version {
                found.is_partial = true;
            } else if let Some(held) = list.held_by(pid).filter(|held| *held > known) {
                let (bytes, beyond) = (held - known, overhead);
                found.growth.insert(pid, Growth { bytes, beyond });
            }
        }
        found
    }

    /// Whether every member stood still for it.
    pub fn is_whole(&self) -> bool {
        !self.is_partial
    }

    pub fn sum(&self) -> u64 {
        self.growth.values().map(|it| it.bytes).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.growth.is_empty()
    }

    pub(crate) fn of(&self, member: Member, column: usize) -> u64 {
        // The PID lies in another page of each member's, which a large group should not have to read.
        if self.is_empty() {
            return 0;
        }
        let uncharged = || {
            let growth = self.growth.get(&member.listed_pid(self.namespace)?)?;
            let mut cards = member.ledger.cards().all().into_iter();
            let card = cards.find(|it| it.id.index() == column)?;
            (member.by_kind(card.id).of(Kind::Overhead) == growth.beyond).then_some(growth.bytes)
        };
        uncharged().unwrap_or(0)
    }
}
