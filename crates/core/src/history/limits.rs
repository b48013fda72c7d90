//! The limits that a group's members are under on one card, and what they were shown.

use super::records::LimitChange;
use super::{History, Refusals};
use crate::ledger::CardEntry;
use crate::settings::{Budget, Key, Limits, UNLIMITED};
use crate::store::{Maybe, Result, Word, record};

/// The order in which the limits above a group are stored.
const ABOVE: [Key; 4] = [Key::Limit, Key::Headroom, Key::Advertise, Key::Spill];

record! {
    struct Stored in LIMITS {
        /// What programs outside the group held when its newest member first looked.
        others: Maybe,
        reserve: Word,
        /// What the levels above come to.
        above: [Maybe; ABOVE.len()],
        first_look_ms: Maybe,
        /// The free figure that a member was last shown.
        last_free: Maybe,
        limits_begun: Word,
        /// When, the ceiling, and the total.
        limits: [[Word; 3]; 32],
        page_cache: Maybe,
    }
}

#[derive(Clone, Copy)]
pub struct LimitHistory<'a>(pub CardEntry<'a>);

impl<'a> LimitHistory<'a> {
    fn stored(self) -> &'a Stored {
        self.0.record()
    }

    /// The group's own limits, within those above it.
    pub fn limits(self) -> Result<Limits> {
        let stored = ABOVE.into_iter().zip(&self.stored().above);
        let above: Budget = stored
            .filter_map(|(key, it)| Some((key, it.get()?)))
            .collect();
        let own = self.0.ledger.budget().in_force()?;
        Ok(Limits::within([&own, &above], &self.0.identity()))
    }

    /// A member or a `set` tells what the levels above come to, which this ledger does not show.
    pub fn note_limits_above(self, above: &Limits) {
        let sizes = [above.limit, above.headroom, above.advertise, above.spill];
        for (word, size) in self.stored().above.iter().zip(sizes) {
            word.set(Some(size).filter(|size| (1..UNLIMITED).contains(size)));
        }
        self.plot();
    }

    /// What programs outside the group held when its newest member first looked.
    pub fn others(self) -> Option<u64> {
        self.stored().others.get()
    }

    /// Works that out from what is `taken` on the whole card, and returns it.
    pub fn note_others(self, taken: u64) -> u64 {
        let card = self.0;
        card.ledger.members().sweep_if_due();
        let used = card.used();
        let mut bytes = taken.saturating_sub(used);
        // What a member is taking just now is on the card before it is on record.
        if card.contexts_starting() > 0 || card.held() > used {
            bytes = bytes.min(self.others().unwrap_or(bytes));
        }
        self.stored().others.set(Some(bytes));
        self.plot();
        bytes
    }

    /// The total that a new member is shown.
    pub fn total(self, limits: &Limits) -> u64 {
        let spill = History(self.0.ledger).shows_spill().then_some(limits.spill);
        let total = limits.total(self.others().unwrap_or(0));
        total.saturating_add(spill.unwrap_or(0))
    }

    /// Notes the limit and the total, if they have changed.
    pub(crate) fn plot(self) {
        let Ok(limits) = self.limits() else { return };
        let (limit, total, stored) = (limits.ceiling(), self.total(&limits), self.stored());
        let latest = self.changes().pop();
        if latest.is_none_or(|it| (it.limit, it.total) != (limit, total)) {
            let entry = &stored.limits[stored.limits_begun.add(1) as usize % stored.limits.len()];
            Word::set_each(entry, &[History(self.0.ledger).elapsed_ms(), limit, total]);
        }
    }

    /// The latest ones, oldest first.
    pub fn changes(self) -> Vec<LimitChange> {
        let entries = &self.stored().limits;
        let begun = self.stored().limits_begun.get() as usize;
        let change = |number: usize| {
            let [at_ms, limit, total] = entries[number % entries.len()].each_ref().map(Word::get);
            LimitChange {
                at_ms,
                limit,
                total,
            }
        };
        (begun.saturating_sub(entries.len())..begun)
            .map(change)
            .collect()
    }

    pub fn note_reserve(self, bytes: u64) {
        self.stored().reserve.set(bytes);
    }

    pub fn reserve(self) -> u64 {
        self.stored().reserve.get()
    }

    /// On an integrated card, what the page cache held of the available memory at the latest refusal.
    pub fn page_cache(self) -> Option<u64> {
        self.stored().page_cache.get()
    }

    pub fn note_page_cache(self, bytes: u64) {
        self.stored().page_cache.set(Some(bytes));
    }

    /// A member has asked how much is free.
    pub fn note_look(self, free: u64) {
        let stored = self.stored();
        // PyTorch looks only to word its error.
        if stored.first_look_ms.get().is_none() && Refusals::count_on(self.0) == 0 {
            let now_ms = History(self.0.ledger).elapsed_ms();
            stored.first_look_ms.set(Some(now_ms));
        }
        stored.last_free.set(Some(free));
    }

    /// When a member first asked, if that was before any refusal, and what the latest one was told.
    pub fn looks(self) -> (Option<u64>, Option<u64>) {
        let stored = self.stored();
        (stored.first_look_ms.get(), stored.last_free.get())
    }
}
