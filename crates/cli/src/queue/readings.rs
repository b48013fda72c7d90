//! What the cards really have free, for the queue. One job reads that for all.

use std::time::Duration;

use anyhow::Result;
use vramcap_core::group::{OtherUsers, Queue};
use vramcap_core::ledger::CardEntry;
use vramcap_core::settings::UserBudget;
use vramcap_core::units::Identity;

use crate::cards::{Pending, Reader};

/// An answer that takes longer is picked up at a later call.
const PATIENCE: Duration = Duration::from_millis(50);

pub struct Readings<'a> {
    queue: Queue<'a>,
    reader: &'a Reader,
    other_users: OtherUsers,
    /// Those that this job can see, in the root.
    cards: Vec<CardEntry<'a>>,
    under_way: Option<Reading>,
}

struct Reading {
    held_before: Vec<u64>,
    free: Pending<Vec<Option<u64>>>,
}

impl<'a> Readings<'a> {
    /// Waits for a first reading.
    pub fn new(queue: Queue<'a>, reader: &'a Reader, cards: &[Identity]) -> Result<Self> {
        let in_root = cards.iter().map(|it| queue.0.cards().register(it));
        let readings = Self {
            queue,
            reader,
            other_users: OtherUsers::of(&UserBudget::load()?),
            cards: in_root.collect::<Result<_, _>>()?,
            under_way: None,
        };
        let Reading { held_before, free } = readings.ask();
        readings.note(&held_before, free.wait());
        Ok(readings)
    }

    /// What is free now, less what is kept for other users. This waits for the driver.
    pub fn within_reach(&self, card: &Identity) -> Option<u64> {
        self.other_users
            .leave(|| card.clone(), || self.reader.free_now(&card.uuid))
    }

    /// Takes a reading if one is due. A driver that hangs does not hold this up.
    pub fn keep_fresh(&mut self) {
        let reading = self.under_way.take();
        let Some(reading) = reading.or_else(|| self.is_due().then(|| self.ask())) else {
            return;
        };
        match reading.free.within(PATIENCE) {
            Some(free) => self.note(&reading.held_before, free),
            None => self.under_way = Some(reading),
        }
    }

    fn is_due(&self) -> bool {
        // Every card is asked about, since that also marks it as read.
        let cards = self.cards.iter();
        cards.filter(|it| self.queue.is_reading_due(**it)).count() > 0
    }

    fn ask(&self) -> Reading {
        let uuids = self.cards.iter().map(|it| it.identity().uuid).collect();
        Reading {
            held_before: self.cards.iter().map(CardEntry::held).collect(),
            free: self.reader.free(uuids),
        }
    }

    fn note(&self, held_before: &[u64], free: Result<Vec<Option<u64>>>) {
        let each = self.cards.iter().zip(held_before);
        for ((card, held_before), free) in each.zip(free.unwrap_or_default()) {
            let Some(free) = free else { continue };
            let identity = card.identity();
            let free = free.min(identity.real_total);
            let held = card.held().max(*held_before);
            let others = (identity.real_total - free).saturating_sub(held);
            let outside = others.saturating_add(self.other_users.unused(&identity));
            self.queue.note_reading(*card, free, outside);
        }
    }
}
