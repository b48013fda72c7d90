//! The limits that a group's members are under, as readers get them, and what they were shown.

use super::annex::{self, Maybe};
use super::history::LimitChange;
use super::layout::Word;
use super::{CardId, Ledger};
use crate::budget::Limits;

impl Ledger {
    pub(super) fn notes(&self, card: CardId) -> &annex::Card {
        &self.annex.cards[card.index()]
    }

    /// The group's own limits, within those above it. An error means that the state is damaged.
    pub fn limits(&self, card: CardId) -> Result<Limits, String> {
        let own = self.budget()?.limits(&self.identity(card));
        let [limit, headroom, advertise, spill] = self.notes(card).above.each_ref().map(Maybe::get);
        Ok(Limits {
            limit: limit.map_or(own.limit, |it| it.min(own.limit)),
            headroom: headroom.map_or(own.headroom, |it| it.max(own.headroom)),
            advertise: advertise.map_or(own.advertise, |it| it.min(own.advertise)),
            spill: spill
                .filter(|it| own.spill == 0 || *it < own.spill)
                .unwrap_or(own.spill),
            ..own
        })
    }

    /// A member tells what the levels above come to, which a reader of this ledger cannot see.
    pub fn note_limits_above(&self, card: CardId, above: &Limits) {
        let sizes = [above.limit, above.headroom, above.advertise, above.spill];
        for (word, size) in self.notes(card).above.iter().zip(sizes) {
            word.set(Some(size).filter(|size| (1..u64::MAX).contains(size)));
        }
        self.plot_limits(card);
    }

    /// The total that a new member is shown.
    pub fn total(&self, card: CardId, limits: &Limits) -> u64 {
        let total = limits.total(self.others(card).unwrap_or(0));
        total.saturating_add(if self.shows_spill() { limits.spill } else { 0 })
    }

    pub fn note_spill_is_shown(&self) {
        self.annex.shows_spill.set(1);
    }

    pub fn shows_spill(&self) -> bool {
        self.annex.shows_spill.get() != 0
    }

    pub(super) fn plot_limits(&self, card: CardId) {
        let Ok(limits) = self.limits(card) else {
            return;
        };
        let now = [
            self.elapsed_ms(),
            limits.ceiling(),
            self.total(card, &limits),
        ];
        let latest = self.limit_changes(card).pop();
        if latest.is_none_or(|it| [it.limit, it.total] != now[1..]) {
            let notes = self.notes(card);
            let entry = &notes.limits[notes.limits_begun.add(1) as usize % notes.limits.len()];
            entry
                .iter()
                .zip(now)
                .for_each(|(word, value)| word.set(value));
        }
    }

    /// The latest changes, oldest first.
    pub fn limit_changes(&self, card: CardId) -> Vec<LimitChange> {
        let notes = self.notes(card);
        let (entries, begun) = (&notes.limits, notes.limits_begun.get() as usize);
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

    pub fn note_reserve(&self, card: CardId, bytes: u64) {
        self.notes(card).reserve.set(bytes);
    }

    pub fn reserve(&self, card: CardId) -> u64 {
        self.notes(card).reserve.get()
    }

    /// A member has asked how much is free.
    pub fn note_look(&self, card: CardId, free: u64) {
        let notes = self.notes(card);
        // PyTorch looks only to word its error.
        if notes.first_look_ms.get().is_none() && self.refusals(card) == 0 {
            notes.first_look_ms.set(Some(self.elapsed_ms()));
        }
        notes.last_free.set(Some(free));
    }

    /// When a member first asked how much is free, if that was before any refusal, and what the latest to ask was told.
    pub fn looks(&self, card: CardId) -> (Option<u64>, Option<u64>) {
        (
            self.notes(card).first_look_ms.get(),
            self.notes(card).last_free.get(),
        )
    }
}
