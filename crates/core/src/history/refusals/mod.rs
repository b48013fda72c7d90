//! Refusals: grouped by size and caller for the report, and counted by the second for health.

mod entry;
mod seconds;

pub use seconds::{LONGEST_WINDOW_S, RECOVERY_US};

use entry::Entry;

use super::records::{BudgetHit, LevelOwner, RefusalGroup, Refuser};
use super::{History, Timeline};
use crate::ledger::{CardEntry, CardId, Ledger, Member, NameId};
use crate::rule::Level;
use crate::store::layout::REFUSALS;
use crate::store::{Word, key_of, record};
use crate::units::Kind;

/// How many entries a kind of refusal may choose from before it displaces the stalest.
const CHOICES: usize = 16;

record! {
    struct Counts in REFUSAL_COUNTS {
        count: Word,
        largest: Word,
    }
}

/// What the rule knew at a refusal.
#[derive(Default)]
pub struct Weighing {
    /// The group of the process that was refused.
    pub(crate) group: String,
    /// In the order in which the rule takes them.
    pub(crate) levels: Vec<OwnedLevel>,
}

pub(crate) struct OwnedLevel {
    pub owner: LevelOwner,
    /// The id of the owner's ledger, if it has one.
    pub ledger: Option<u64>,
    /// For a group: how many bytes of [`Weighing::group`] its name is.
    pub name_length: usize,
    pub level: Level,
}

/// A request that failed, and what the process knew at that moment.
pub struct Refusal {
    pub size: u64,
    /// What a request that came in pieces had been granted. It is part of `size`, which is then a
    /// lower bound, and the program is expected to give it back.
    pub granted: u64,
    pub caller: NameId,
    pub phase: Option<String>,
    pub kind: Option<Kind>,
    pub can_spill: bool,
    pub budget: Option<BudgetHit>,
    pub weighing: Weighing,
    pub refuser: Refuser,
    pub code: u32,
    pub limit: u64,
    pub total: u64,
    pub real_free: Option<u64>,
    /// How many cards the process can see.
    pub cards: u64,
}

/// A sign that a process has outlived a refusal.
#[derive(Clone, Copy)]
pub enum Work {
    /// Of a whole request, whatever its size.
    Grant,
    Synchronisation,
}

/// Finds a refusal again, should it be recovered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RefusalId {
    key: u64,
    second: u64,
}

#[derive(Clone, Copy)]
pub struct Refusals<'a>(pub &'a Ledger);

impl<'a> Refusals<'a> {
    /// How many there have been on the card.
    pub fn count_on(card: CardEntry) -> u64 {
        card.record::<Counts>().count.get()
    }

    pub fn largest_on(card: CardEntry) -> u64 {
        card.record::<Counts>().largest.get()
    }

    /// `caller` is this ledger's id for the refusal's.
    pub(crate) fn record(
        self,
        (card, member): (CardEntry, Member),
        caller: NameId,
        refusal: &Refusal,
    ) -> RefusalId {
        let (now_us, counts) = (History(self.0).elapsed_us(), card.record::<Counts>());
        counts.count.add(1);
        counts.largest.raise(refusal.size);
        Timeline(card).plot(now_us / 1000, card.by_kind());

        let identity = Entry::identity(card.id, caller, refusal);
        let key = key_of(identity.into_iter().flat_map(u64::to_le_bytes));
        let entry = self.entry_for(key, now_us / 1000);
        entry.write(identity, (card, member), refusal, now_us);
        let second = self.count_in_its_second(now_us / 1000);
        RefusalId { key, second }
    }

    /// The entries that a kind of refusal may have.
    fn choices(self, key: u64) -> impl Iterator<Item = &'a Entry> {
        let first = (key >> 32) as usize % (REFUSALS.count / CHOICES) * CHOICES;
        (first..first + CHOICES).map(move |index| self.0.store.record(index))
    }

    fn find(self, key: u64) -> Option<&'a Entry> {
        self.choices(key).find(|it| it.key() == key)
    }

    fn entry_for(self, key: u64, now_ms: u64) -> &'a Entry {
        loop {
            let stalest = || {
                self.choices(key)
                    .min_by_key(|it| (it.key() != 0, it.last_us()))
            };
            let taken = || stalest().filter(|it| it.take_over(key, now_ms));
            if let Some(entry) = self.find(key).or_else(taken) {
                return entry;
            }
        }
    }

    /// Notes that `count` such refusals were made good.
    pub(crate) fn recover(self, id: RefusalId, count: u64) {
        self.find(id.key).inspect(|it| it.recover(count));
        self.take_from_its_second(id.second, count);
    }

    /// Notes that this process, if it was the last to be so refused, has done some work since.
    pub(crate) fn outlive(self, id: RefusalId, work: Work) {
        let now_ms = History(self.0).elapsed_ms();
        self.find(id.key).inspect(|it| it.outlive(work, now_ms));
    }

    /// The card's most recent kinds of refusal, the latest last.
    pub fn groups(self, card: CardId) -> Vec<RefusalGroup> {
        let all = self.0.store.table::<Entry>();
        let mut entries: Vec<_> = all.filter(|it| it.is_on(card)).collect();
        entries.sort_by_cached_key(|it| it.last_us());
        entries.iter().map(|it| it.read(&self.0.names())).collect()
    }
}
