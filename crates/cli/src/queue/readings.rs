//! What the cards really have free, for the queue. One job reads that for all.

use vramcap_core::group::{OtherUsers, Queue};
use vramcap_core::ledger::CardEntry;
use vramcap_core::units::Identity;

use crate::cards::Watcher;

pub struct Readings<'a> {
    pub queue: Queue<'a>,
    pub watcher: Watcher,
    pub other_users: OtherUsers,
    /// Those that this job can see, in the root.
    pub cards: Vec<CardEntry<'a>>,
}

impl Readings<'_> {
    /// Now, and less what is kept for other users.
    pub fn within_reach(&mut self, card: &Identity) -> Option<u64> {
        self.other_users
            .leave(|| card.clone(), || self.watcher.real_free(card))
    }

    pub fn take_if_due(&mut self) {
        // Every card is asked about, since that also marks it as read.
        let due = self
            .cards
            .iter()
            .filter(|it| self.queue.is_reading_due(**it));
        if due.count() > 0 {
            self.take();
        }
    }

    pub fn take(&mut self) {
        let held_before: Vec<u64> = self.cards.iter().map(CardEntry::held).collect();
        let found = self.watcher.cards().unwrap_or_default();
        for (card, held_before) in self.cards.iter().zip(held_before) {
            let identity = card.identity();
            let same = found.iter().find(|it| it.uuid == identity.uuid);
            if let Some(taken) = same.and_then(|it| it.others) {
                let others = taken.saturating_sub(held_before.max(card.held()));
                let outside = others.saturating_add(self.other_users.unused(&identity));
                self.queue
                    .note_reading(*card, identity.real_total.saturating_sub(taken), outside);
            }
        }
    }
}
