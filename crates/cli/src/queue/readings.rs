//! What the cards really have free, for the queue. One job reads that for all of its root.

use std::time::{Duration, Instant};

use anyhow::Result;
use vramcap_core::group::{Place, Unread};
use vramcap_core::ledger::{self, CardEntry, Machine};
use vramcap_core::os;
use vramcap_core::units::Identity;

use crate::cards::{Card, Pending, Reader};

/// An answer that takes longer is picked up at a later call.
const PATIENCE: Duration = Duration::from_millis(50);
/// A bid that waits for longer is given up, and made again.
const PATIENCE_OF_A_BID: Duration = Duration::from_millis(500);
/// Between tries after a failure.
const RETRY_PAUSE: Duration = Duration::from_millis(300);
/// A reading that is older than this is no ground for a start.
const READING_LASTS_US: u64 = 3_000_000;

pub struct Readings<'a> {
    machine: Machine<'a>,
    reader: &'a Reader,
    /// Those that this job can see and that have a free figure, in the root.
    cards: Vec<CardEntry<'a>>,
    under_way: Option<Reading>,
    /// When this job is to read them itself: at first, and after a failure.
    own_due: Option<Instant>,
}

struct Reading {
    on_record_before: Vec<u64>,
    free: Pending<Vec<Option<u64>>>,
}

impl<'a> Readings<'a> {
    pub fn new(place: Place<'a>, reader: &'a Reader, cards: &[Card]) -> Result<Self> {
        let with_figure = cards.iter().filter(|it| it.others.is_some());
        let in_root = with_figure.map(|it| place.queue.0.cards().register(&it.identity()));
        let cards = in_root.collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            machine: place.machine,
            reader,
            own_due: (!cards.is_empty()).then(Instant::now),
            cards,
            under_way: None,
        })
    }

    /// Whether the plan rests on what the cards have now.
    pub fn are_sound(&self) -> bool {
        let age = |it: &CardEntry| os::now_us().abs_diff(ledger::Readings(*it).read_us());
        self.own_due.is_none() && self.cards.iter().all(|it| age(it) < READING_LASTS_US)
    }

    /// What one card has free, for a bid.
    pub fn free_now(&mut self, card: &Identity) -> Result<Option<u64>, Unread> {
        if !self.cards.iter().any(|it| it.identity().uuid == card.uuid) {
            return Ok(None);
        }
        let answer = self
            .reader
            .free(vec![card.uuid.clone()])
            .within(PATIENCE_OF_A_BID);
        let free = answer.and_then(|it| it.ok()?.pop()?);
        if free.is_none() {
            self.own_due = Some(Instant::now());
        }
        free.map(Some).ok_or(Unread)
    }

    /// Takes a reading if one is due. A driver that hangs does not hold this up.
    pub fn keep_fresh(&mut self) {
        let reading = self.under_way.take();
        let Some(reading) = reading.or_else(|| self.is_due().then(|| self.ask())) else {
            return;
        };
        match reading.free.within(PATIENCE) {
            Some(free) => self.note(&reading.on_record_before, free.unwrap_or_default()),
            None => self.under_way = Some(reading),
        }
    }

    fn is_due(&self) -> bool {
        // Every card is asked about, since that also marks it as read.
        let by_turn = || {
            self.cards
                .iter()
                .filter(|it| ledger::Readings(**it).is_due())
                .count()
                > 0
        };
        self.own_due.map_or_else(by_turn, |it| it <= Instant::now())
    }

    fn on_record(&self, card: &CardEntry) -> u64 {
        self.machine.standing(*card).on_record()
    }

    fn ask(&self) -> Reading {
        let uuids = self.cards.iter().map(|it| it.identity().uuid).collect();
        Reading {
            on_record_before: self.cards.iter().map(|it| self.on_record(it)).collect(),
            free: self.reader.free(uuids),
        }
    }

    fn note(&mut self, on_record_before: &[u64], free: Vec<Option<u64>>) {
        let free: Vec<u64> = free.into_iter().flatten().collect();
        if free.len() < self.cards.len() {
            self.own_due = Some(Instant::now() + RETRY_PAUSE);
            return;
        }
        for ((card, before), free) in self.cards.iter().zip(on_record_before).zip(free) {
            let (taken, on_record) = (card.real_total().saturating_sub(free), self.on_record(card));
            ledger::Readings(*card).note_outside(taken.saturating_sub(on_record.max(*before)));
        }
        self.own_due = None;
    }
}
