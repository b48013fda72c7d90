//! The cards that a ledger knows, by UUID, and their figures over all members.

use super::{Attendance, Ledger, Member};
use crate::os;
use crate::store::layout::{CARD_BLOCKS, MAX_CARDS};
use crate::store::{Maybe, Record, Result, StoreError, Text, Word, card_key, record};
use crate::units::{ByKind, Identity};

/// A card's index in one ledger, the same for every member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CardId(u8);

impl CardId {
    pub fn index(self) -> usize {
        usize::from(self.0) % MAX_CARDS
    }
}

record! {
    struct Card in CARDS {
        /// A hash of the UUID; 0 while the entry is free.
        key: Word,
        /// Written last: 0 until the entry is complete.
        real_total: Word,
        index: Word,
        uuid: Text<6>,
        name: Text<12>,
        /// What a context was last measured to cost.
        context_cost: Maybe,
        /// Until when it is one member's turn to make a context.
        turn_until_us: Word,
        is_integrated: Word,
    }
}

pub struct Cards<'a>(pub(super) &'a Ledger);

impl<'a> Cards<'a> {
    /// Finds or makes the card's entry. Rivals write the same values, so none waits for another.
    pub fn register(&self, card: &Identity) -> Result<CardEntry<'a>> {
        let key = card_key(card);
        let store = &self.0.store;
        let mut entries = store.table::<Card>();
        let index = entries.position(|it| it.key.fill_with(key));
        let index = index.ok_or(StoreError::TooManyCards)?;
        let stored: &Card = store.record(index);
        if stored.real_total.get() == 0 {
            store.allocate(CARD_BLOCKS, index)?;
            stored.index.set(card.index.into());
            stored.uuid.set(&card.uuid);
            stored.name.set(&card.name);
            stored.is_integrated.set(card.is_integrated.into());
            stored.real_total.set(card.real_total);
        }
        Ok(self.entry(index))
    }

    fn entry(&self, index: usize) -> CardEntry<'a> {
        let (ledger, id) = (self.0, CardId(index as u8));
        CardEntry { ledger, id }
    }

    /// Every card that a member has used, by `nvidia-smi`'s index.
    pub fn all(&self) -> Vec<CardEntry<'a>> {
        let all = (0..MAX_CARDS).map(|index| self.entry(index));
        let mut cards: Vec<_> = all.filter(|it| it.real_total() != 0).collect();
        cards.sort_by_cached_key(|it| it.stored().index.get());
        cards
    }

    pub fn with_uuid(&self, uuid: &str) -> Option<CardEntry<'a>> {
        self.all().into_iter().find(|it| it.identity().uuid == uuid)
    }
}

/// One card, as one ledger knows it.
#[derive(Clone, Copy)]
pub struct CardEntry<'a> {
    pub ledger: &'a Ledger,
    pub id: CardId,
}

impl<'a> CardEntry<'a> {
    /// The card's record of this type.
    pub(crate) fn record<T: Record>(&self) -> &'a T {
        self.ledger.store.record(self.id.index())
    }

    fn stored(&self) -> &'a Card {
        self.record()
    }

    /// The same in every ledger.
    pub fn key(&self) -> u64 {
        self.stored().key.get()
    }

    pub fn identity(&self) -> Identity {
        let stored = self.stored();
        Identity {
            uuid: stored.uuid.get(),
            index: stored.index.get() as u32,
            name: stored.name.get(),
            real_total: stored.real_total.get(),
            is_integrated: stored.is_integrated.get() != 0,
        }
    }

    pub fn real_total(&self) -> u64 {
        self.stored().real_total.get()
    }

    /// Puts CUDA's own total in place of one worked out from NVML's.
    pub fn correct_real_total(&self, real_total: u64) {
        self.stored().real_total.set(real_total);
    }

    /// What the members have on record, which leaves out their claims.
    pub fn by_kind(&self) -> ByKind {
        let each = self.ledger.members().iter().map(|it| it.by_kind(self.id));
        each.fold(ByKind::default(), ByKind::plus)
    }

    pub fn used(&self) -> u64 {
        self.by_kind().sum()
    }

    /// The same in a root, for the members that are on no other root's page.
    pub(crate) fn used_at_home(&self) -> u64 {
        let used = |it: Member| Attendance(it).is_home().then(|| it.by_kind(self.id).sum());
        self.ledger.members().sum(|it| used(it).unwrap_or(0))
    }

    /// What they have on record or have claimed.
    pub fn held(&self) -> u64 {
        let members = self.ledger.members();
        members.sum(|it| it.holding(self.id.index()).held.get())
    }

    /// Host memory that stands in for this card's.
    pub fn spilled(&self) -> u64 {
        self.ledger.members().sum(|it| it.spilled(self.id))
    }

    /// How many contexts its members are making just now.
    pub fn contexts_starting(&self) -> u64 {
        let members = self.ledger.members();
        members.sum(|it| it.holding(self.id.index()).contexts_starting.get())
    }

    /// What a context was last measured to cost.
    pub fn context_cost(&self) -> Option<u64> {
        self.stored().context_cost.get()
    }

    pub fn note_context_cost(&self, bytes: u64) {
        self.stored().context_cost.set(Some(bytes));
    }

    /// Whether this member may now be the only one to make a context. Its turn lapses after
    /// `for_us`, in case it is stopped or killed. The result ends the turn when it is called.
    pub fn take_turn(&self, for_us: u64) -> Option<impl FnOnce() + use<'a>> {
        let (until_us, now) = (&self.stored().turn_until_us, os::now_us());
        let (last, own) = (until_us.get(), now + for_us);
        let is_ours = !(now..=own).contains(&last) && until_us.compare_and_swap(last, own);
        is_ours.then_some(move || _ = until_us.compare_and_swap(own, 0))
    }
}
