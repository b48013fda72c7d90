//! A user's queue, as their root holds it. Each job's `run` reads all of it, and acts for that job alone.

use serde::{Deserialize, Serialize};

use super::entry::{self, Entry, Stage};
use crate::ledger::{CardEntry, Chain, Ledger, Member, Unseen, group_of};
use crate::os;
use crate::rule::{Path, Tree};
use crate::store::{LabelText, Maybe, Text, Word, record};

/// Nobody sweeps, or reads a card, sooner than this after somebody else has. So a long queue costs
/// little more than a short one.
const SWEEP_PAUSE_US: u64 = 100_000;
const READING_PAUSE_US: u64 = 300_000;

record! {
    /// What a card really had, when a job in the queue last looked.
    struct Reading in READING {
        at_us: Word,
        free: Maybe,
        /// What was out of this user's reach then, and the time before.
        outside: [Maybe; 2],
    }
}

record! {
    struct StepsAside in STEPS_ASIDE {
        /// How many jobs have stepped aside: for a waiter, and for other programs.
        by_cause: [Word; 2],
        begun: Word,
        latest: [StoredStep; 16],
    }
}

record! {
    struct StoredStep {
        at_unix_ms: Word,
        pid: Word,
        priority: Word,
        label: LabelText,
        group: Text<16>,
        reason: Text<24>,
    }
}

#[derive(Clone, Copy)]
pub struct Queue<'a>(pub &'a Ledger);

/// A job that waits, as `status` shows it.
pub struct Waiter {
    /// The id of its group.
    pub group: u64,
    pub pid: u32,
    pub label: String,
    /// The most that it asks for on any card.
    pub reserve: u64,
    pub entry: Entry,
    /// What it waits for, in a word and in a sentence.
    pub awaited: String,
    pub waits_for: String,
}

/// One card, as the queue weighs it.
#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// The preemptible job that each process is part of or 0, its path and what it holds; by path.
    pub processes: Vec<(u64, Path, u64)>,
    /// With no processes in it.
    pub promises: Tree,
    /// What the user's jobs could have, if all of them ended.
    pub capacity: u64,
    pub free: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StepAside {
    pub at_unix_ms: u64,
    pub pid: u32,
    pub priority: i32,
    pub label: String,
    pub group: String,
    pub reason: String,
}

impl<'a> Queue<'a> {
    fn members(self) -> impl Iterator<Item = (Member<'a>, Entry)> {
        let now_us = os::now_us();
        let members = self.0.members().iter();
        members.filter_map(move |it| Some((it, Entry::read(it, now_us)?)))
    }

    /// Every card that a job has asked for or used. The queue knows one by its `id`'s index.
    pub fn cards(self) -> Vec<CardEntry<'a>> {
        self.0.cards().all()
    }

    pub fn entries(self) -> Vec<Entry> {
        self.0.store.sweep_unless_within(SWEEP_PAUSE_US);
        self.members().map(|(_, entry)| entry).collect()
    }

    /// In the order in which they are served.
    pub fn waiters(self) -> Vec<Waiter> {
        let describe = |(member, entry): (Member, Entry)| {
            let (awaited, waits_for) = entry::wait_of(member);
            Waiter {
                group: group_of(member.path()),
                pid: member.pid(),
                label: member.label(),
                reserve: entry.wants.iter().map(|it| it.bytes).max().unwrap_or(0),
                entry,
                awaited,
                waits_for,
            }
        };
        let waiting = self.members().filter(|(_, entry)| entry.is_waiting());
        let mut waiters: Vec<_> = waiting.map(describe).collect();
        waiters.sort_by_key(|it| it.entry.rank());
        waiters
    }

    /// How many waiters a request that cannot wait would pass on these cards.
    pub(super) fn ahead_on(self, cards: u64) -> usize {
        let is_ahead =
            |it: &Entry| it.stage == Stage::Waiting && !it.is_preemptible && it.priority >= 0;
        let holds_up = |it: &&Entry| is_ahead(it) && !it.is_silent && it.holds_up & cards != 0;
        self.entries().iter().filter(holds_up).count()
    }

    pub fn standing(self, card: CardEntry) -> Standing {
        let process = |member: Member| {
            let held = member.holding(card.id.index()).held();
            (entry::job_of(member), member.path(), held)
        };
        let mut processes: Vec<_> = self.0.members().iter().map(process).collect();
        processes.sort_unstable_by_key(|it| it.1);
        let mut promises = self.0.reserves().tree(card.id, None, 0, &Unseen::default());
        promises.processes.clear();
        promises.bids.clear();
        let reading: &Reading = card.record();
        // A context is on the card before it is on record, and must not pass for another program's.
        let outside = reading.outside.iter().filter_map(|it| it.get()).min();
        Standing {
            processes,
            promises,
            capacity: card.real_total().saturating_sub(outside.unwrap_or(0)),
            free: reading.free.get(),
        }
    }

    /// Whether the caller should read the card anew. Of several that ask, one is told to.
    pub fn is_reading_due(self, card: CardEntry) -> bool {
        let (at_us, now) = (&card.record::<Reading>().at_us, os::now_us());
        let last = at_us.get();
        now.abs_diff(last) >= READING_PAUSE_US && at_us.compare_and_swap(last, now)
    }

    /// `outside` is what this user's processes neither hold nor could take.
    pub fn note_reading(self, card: CardEntry, free: u64, outside: u64) {
        let reading: &Reading = card.record();
        reading.free.set(Some(free));
        reading.outside[1].set(reading.outside[0].get());
        reading.outside[0].set(Some(outside));
    }

    /// Gives up a job's reserve, unless another process is in its group. Says whether it did.
    pub fn release(self, job: &Entry) -> bool {
        let group = group_of(job.path);
        let paths = self.0.members().iter().map(|it| it.path());
        let is_alone = paths.filter(|path| path.contains(&group)).count() <= 1;
        for card in self.cards().into_iter().filter(|_| is_alone) {
            self.0.reserves().set(group, card.id, 0);
        }
        is_alone
    }

    /// Oldest first; and how many there have been for a waiter, and for other programs.
    pub fn steps_aside(self) -> (Vec<StepAside>, [u64; 2]) {
        let stored: &StepsAside = self.0.store.only();
        let (all, begun) = (&stored.latest, stored.begun.get() as usize);
        let describe = |it: &StoredStep| StepAside {
            at_unix_ms: it.at_unix_ms.get(),
            pid: it.pid.get() as u32,
            priority: it.priority.get() as i32,
            label: it.label.get(),
            group: it.group.get(),
            reason: it.reason.get(),
        };
        let latest =
            (begun.saturating_sub(all.len())..begun).map(|it| describe(&all[it % all.len()]));
        let by_cause = stored.by_cause.each_ref().map(Word::get);
        (latest.collect(), by_cause)
    }
}

/// This process's own place in the queue.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub queue: Queue<'a>,
    chain: &'a Chain,
    own: Member<'a>,
}

impl<'a> Place<'a> {
    /// None if the chain has no root.
    pub fn of(chain: &'a Chain) -> Option<Self> {
        let root = chain.root()?;
        Some(Self {
            queue: Queue(&root.ledger),
            chain,
            own: root.own()?,
        })
    }

    /// This is also the sign of life, which is due at least once a second.
    pub fn publish(self, entry: &Entry) {
        entry.write(self.own);
    }

    pub fn say_what_it_waits_for(self, awaited: &str, sentence: &str) {
        entry::note_wait(self.own, awaited, sentence);
    }

    pub fn note_step_aside(self, entry: &Entry, is_for_other_programs: bool, reason: &str) {
        let stored: &StepsAside = self.queue.0.store.only();
        let number = stored.begun.add(1) as usize;
        let it = &stored.latest[number % stored.latest.len()];
        let group = self.chain.own_group().name();
        it.at_unix_ms.set(os::unix_ms());
        it.pid.set(self.own.pid().into());
        it.priority.set(entry.priority as u64);
        it.label.set(&self.own.label());
        it.group.set(group.unwrap_or_default());
        it.reason.set(reason);
        stored.by_cause[usize::from(is_for_other_programs)].add(1);
    }
}
