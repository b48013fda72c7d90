//! What the driver has taken for idle members behind their backs, as at a first launch.
//!
//! Only a member writes its own figures, and an idle one makes no call in which it could. So whoever
//! needs the truth reads NVML's figure for each of them.

use std::collections::BTreeMap;

use super::{CardEntry, CardId, Member};
use crate::os;
use crate::overhead::Processes;
use crate::units::{ByKind, Kind};

#[derive(Clone, Copy)]
struct Growth {
    bytes: u64,
    /// The overhead that the member had on record. One that has another by now has read its own
    /// figure, and charged these bytes itself.
    beyond: u64,
    /// For a member that was in a call, the count of changes to its record. That call may yet put
    /// some of these bytes on record, as a pool does that grows by more than was claimed.
    until_change: Option<u64>,
}

impl Growth {
    fn is_uncharged(&self, member: Member, card: CardId) -> bool {
        let changes = member.holding(card.index()).changes();
        member.by_kind(card).of(Kind::Overhead) == self.beyond
            && self.until_change.is_none_or(|it| it == changes)
    }
}

/// How a member stands on a card.
#[derive(Clone, Copy, PartialEq)]
struct Figures {
    changes: u64,
    held: u64,
    kinds: ByKind,
}

impl Figures {
    fn of(member: Member, card: CardId) -> Self {
        let holding = member.holding(card.index());
        Self {
            changes: holding.changes(),
            held: holding.held(),
            kinds: member.by_kind(card),
        }
    }

    fn claimed(&self) -> u64 {
        self.held.saturating_sub(self.kinds.sum())
    }

    fn stood_still_until(&self, after: &Self) -> bool {
        self == after && self.held == self.kinds.sum()
    }

    /// What NVML has `listed` beyond them, some time before `after`. What a member has claimed may be
    /// on the card or not, so for one that is in a call this is the least that it can be.
    fn growth(&self, listed: u64, after: &Self) -> Option<Growth> {
        let (beyond, claimed) = (
            self.kinds.of(Kind::Overhead),
            self.claimed().max(after.claimed()),
        );
        let known = self.kinds.blocks().saturating_add(beyond);
        let bytes = listed.saturating_sub(known).saturating_sub(claimed);
        let has_same_record = (self.changes, self.kinds) == (after.changes, after.kinds);
        (bytes > 0 && has_same_record).then_some(Growth {
            bytes,
            beyond,
            until_change: (!self.stood_still_until(after)).then_some(self.changes),
        })
    }
}

#[derive(Clone, Default)]
pub struct Unseen {
    namespace: u64,
    /// By the member's PID in NVML.
    growth: BTreeMap<u32, Growth>,
    /// Some member was in a call, and could not be compared exactly.
    is_partial: bool,
}

impl Unseen {
    /// Compares the members of `entries`, all of one card, with what `list` says. That is not
    /// called if only `own`, the caller's PID in NVML, is there to compare. A member that
    /// is in a call counts for no less than in this survey.
    pub fn survey_again<'a>(
        &self,
        entries: impl Iterator<Item = CardEntry<'a>>,
        own: Option<u32>,
        list: impl FnOnce() -> Option<Processes>,
    ) -> Self {
        let namespace = os::pid_namespace();
        let listed = |(member, card): (Member<'a>, CardId)| {
            let pid = member.listed_pid(namespace).filter(|it| Some(*it) != own)?;
            Some((member, card, pid, Figures::of(member, card)))
        };
        let members =
            entries.flat_map(|it| it.ledger.members().iter().map(move |one| (one, it.id)));
        let before: Vec<_> = members.filter_map(listed).collect();
        let list = (!before.is_empty())
            .then(list)
            .flatten()
            .unwrap_or_default();
        let mut found = Self {
            namespace,
            ..Self::default()
        };
        for (member, card, pid, before) in before {
            let after = Figures::of(member, card);
            let is_exact = before.stood_still_until(&after);
            let new = list.held_by(pid).and_then(|it| before.growth(it, &after));
            let earlier = self.growth.get(&pid).copied();
            let earlier = earlier.filter(|it| !is_exact && it.is_uncharged(member, card));
            let most = new.into_iter().chain(earlier).max_by_key(|it| it.bytes);
            found.growth.extend(most.map(|it| (pid, it)));
            found.is_partial |= !is_exact;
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
            growth.is_uncharged(member, card.id).then_some(growth.bytes)
        };
        uncharged().unwrap_or(0)
    }
}
