//! The cards that a ledger knows, by UUID, and their figures over all members.

use std::io;

use serde::{Deserialize, Serialize};

use super::annex::Annex;
use super::layout::{self, MAX_CARDS, State};
use super::{ByKind, Ledger, key_of};
use crate::os;
use crate::per_device::{Identity, uuid_digits};

/// A card's place in a ledger, the same for every member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CardId(u8);

impl CardId {
    pub fn index(self) -> usize {
        usize::from(self.0) % MAX_CARDS
    }
}

/// How a member comes by what the driver takes for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OverheadMethod {
    /// NVML's figure for the process, which misses nothing.
    PerProcess,
    /// Free memory around context and module loads; later growth goes uncharged.
    Measured,
    /// The `overhead` setting.
    Fixed,
}

impl Ledger {
    /// Finds or makes the card's entry. Rivals write the same values, so none waits for another.
    pub fn register(&self, card: &Identity) -> io::Result<CardId> {
        let key = key_of(uuid_digits(&card.uuid).unwrap_or(&card.uuid).bytes());
        let claim = |entry: &layout::Card| entry.key.claim(key);
        let index = self.state.cards.iter().position(claim).ok_or_else(|| {
            io::Error::other(format!("a group holds at most {MAX_CARDS} devices"))
        })?;
        let entry = &self.state.cards[index];
        if entry.real_total.get() == 0 {
            self.allocate(State::history_bytes(index))?;
            self.allocate_in_annex(Annex::label_bytes(index))?;
            entry.index.set(card.index.into());
            entry.uuid.set(&card.uuid);
            entry.name.set(&card.name);
            entry.real_total.set(card.real_total);
        }
        Ok(CardId(index as u8))
    }

    pub(super) fn card(&self, card: CardId) -> &layout::Card {
        &self.state.cards[card.index()]
    }

    /// Every card that a member has used, by `nvidia-smi`'s index.
    pub fn cards(&self) -> Vec<CardId> {
        let all = (0..MAX_CARDS as u8).map(CardId);
        let mut cards: Vec<CardId> = all
            .filter(|id| self.card(*id).real_total.get() != 0)
            .collect();
        cards.sort_by_cached_key(|id| self.card(*id).index.get());
        cards
    }

    pub fn identity(&self, card: CardId) -> Identity {
        let entry = self.card(card);
        Identity {
            uuid: entry.uuid.get(),
            index: entry.index.get() as u32,
            name: entry.name.get(),
            real_total: entry.real_total.get(),
        }
    }

    pub fn real_total(&self, card: CardId) -> u64 {
        self.card(card).real_total.get()
    }

    /// Puts CUDA's own total in place of one worked out from NVML's.
    pub fn correct_real_total(&self, card: CardId, real_total: u64) {
        self.card(card).real_total.set(real_total);
    }

    /// What programs outside the group held before it came.
    pub fn others_at_first(&self, card: CardId) -> Option<u64> {
        self.card(card).others.get().checked_sub(1)
    }

    /// What they held when its newest member first looked.
    pub fn others(&self, card: CardId) -> Option<u64> {
        self.notes(card).others.get().or(self.others_at_first(card))
    }

    /// Works that out from what is `taken` on the whole card, and returns it.
    pub fn note_others(&self, card: CardId, taken: u64) -> u64 {
        self.sweep();
        let mut bytes = taken.saturating_sub(self.used(card));
        // What a member is taking just now is on the card before it is on record.
        if self.contexts_starting(card) > 0 || self.held(card) > self.used(card) {
            bytes = bytes.min(self.others(card).unwrap_or(bytes));
        }
        self.card(card).others.swap(0, bytes.saturating_add(1));
        self.notes(card).others.set(Some(bytes));
        self.plot_limits(card);
        bytes
    }

    /// The least that a context has been measured to cost.
    pub fn context_cost(&self, card: CardId) -> Option<u64> {
        self.card(card).context_cost.get().checked_sub(1)
    }

    pub fn note_context_cost(&self, card: CardId, bytes: u64) {
        let least = self
            .context_cost(card)
            .map_or(bytes, |known| known.min(bytes));
        self.card(card).context_cost.set(least + 1);
    }

    /// Whether this member may be the one that finds out what a context costs. Its turn lapses
    /// after `for_us`, in case it is stopped or killed.
    pub fn take_turn_to_measure(&self, card: CardId, for_us: u64) -> bool {
        let (until_us, now) = (&self.notes(card).measuring_until_us, os::now_us());
        let last = until_us.get();
        !(now..=now + for_us).contains(&last) && until_us.swap(last, now + for_us)
    }

    pub fn end_turn_to_measure(&self, card: CardId) {
        self.notes(card).measuring_until_us.set(0);
    }

    pub fn by_kind(&self, card: CardId) -> ByKind {
        let members = self
            .slots()
            .map(|slot| ByKind::load(&slot.holdings[card.index()].kinds));
        members.fold(ByKind::default(), ByKind::plus)
    }

    /// What the members hold on the card, leaving out calls in flight.
    pub fn used(&self, card: CardId) -> u64 {
        self.by_kind(card).sum()
    }

    /// The same with calls in flight. It is all that the root knows.
    pub fn held(&self, card: CardId) -> u64 {
        self.sum(card.index(), |holding| holding.held.get())
    }

    /// Host memory that stands in for this card's.
    pub fn spilled(&self, card: CardId) -> u64 {
        self.sum(card.index(), |holding| holding.spilled.get())
    }

    pub fn spilled_peak(&self, card: CardId) -> u64 {
        self.card(card).spilled_peak.get()
    }

    /// The members' contexts, those being made included.
    pub fn contexts(&self, card: CardId) -> u64 {
        self.sum(card.index(), |holding| holding.contexts.get())
            .saturating_add(self.contexts_starting(card))
    }

    pub fn contexts_starting(&self, card: CardId) -> u64 {
        self.sum(card.index(), |holding| holding.contexts_starting.get())
    }

    /// Moves whenever a member begins or finishes making a context.
    pub fn context_events(&self, card: CardId) -> u64 {
        self.card(card).context_events.get()
    }

    pub fn note_overhead_method(&self, card: CardId, method: OverheadMethod) {
        let methods = &self.card(card).overhead_methods.0;
        methods.fetch_or(1 << method as u8, std::sync::atomic::Ordering::Relaxed);
    }

    pub fn overhead_methods(&self, card: CardId) -> Vec<OverheadMethod> {
        let noted = self.card(card).overhead_methods.get();
        let all = [
            OverheadMethod::PerProcess,
            OverheadMethod::Measured,
            OverheadMethod::Fixed,
        ];
        all.into_iter()
            .filter(|method| noted & (1 << *method as u8) != 0)
            .collect()
    }
}
