//! What a root knows of its own jobs in the queue beyond their entries: their names, what they wait
//! for, and who has stepped aside. None of that is on its notice.

use serde::{Deserialize, Serialize};

use super::Scene;
use crate::history::LimitHistory;
use crate::ledger::{Attendance, Chain, Entry, EntryOf, Ledger, Machine, Member, Role};
use crate::os;
use crate::rule::group_of;
use crate::store::{LabelText, Text, Word, record};

/// Nobody sweeps sooner than this after somebody else has. So a long queue costs little more than
/// a short one.
const SWEEP_PAUSE_US: u64 = 100_000;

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
    pub entry: Entry,
    /// What it waits for, in a word and in a sentence.
    pub awaited: String,
    pub waits_for: String,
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

fn entry_of(member: Member, user: u32) -> Option<Entry> {
    let stored = EntryOf(member);
    Some(Entry {
        head: stored.head()?,
        wishes: stored.wishes(),
        user,
        path: member.path(),
        turn_us: stored.turn_us(),
        is_silent: Attendance(member).presence().is_silent(),
    })
}

impl<'a> Queue<'a> {
    fn jobs(self) -> impl Iterator<Item = (Member<'a>, Entry)> {
        let (members, user) = (self.0.members().iter(), os::outer_user_id());
        members.filter_map(move |it| Some((it, entry_of(it, user)?)))
    }

    pub fn entries(self) -> Vec<Entry> {
        self.jobs().map(|(_, entry)| entry).collect()
    }

    /// In the order in which they are served.
    pub fn waiters(self) -> Vec<Waiter> {
        let describe = |(member, entry): (Member, Entry)| {
            let (awaited, waits_for) = EntryOf(member).wait();
            Waiter {
                group: group_of(member.path()),
                pid: member.pid(),
                label: member.label(),
                entry,
                awaited,
                waits_for,
            }
        };
        let waiting = self.jobs().filter(|(_, entry)| entry.is_waiting());
        let mut waiters: Vec<_> = waiting.map(describe).collect();
        waiters.sort_by_key(|it| it.entry.rank());
        waiters
    }

    /// The members whose `run` has ended.
    pub fn orphans(self) -> Vec<Member<'a>> {
        let origins = || {
            self.0
                .members()
                .iter()
                .map(|it| (it, Attendance(it).origin()))
        };
        let runs: Vec<u64> = origins()
            .filter(|it| it.1.is_run != 0)
            .map(|it| it.1.run)
            .collect();
        let orphans = origins().filter(|(_, it)| it.run != 0 && !runs.contains(&it.run));
        orphans.map(|it| it.0).collect()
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
    pub machine: Machine<'a>,
    chain: &'a Chain,
    own: Member<'a>,
}

impl<'a> Place<'a> {
    /// None if the chain has no root.
    pub fn of(chain: &'a Chain) -> Option<Self> {
        let root = chain.root()?;
        Some(Self {
            queue: Queue(&root.ledger),
            machine: chain.machine(),
            chain,
            own: root.own()?,
        })
    }

    /// This is also the sign of life, which is due at least once a second.
    pub fn publish(self, entry: &Entry) {
        let attendance = Attendance(self.own);
        // Others may have taken our reserves for lapsed, and a sign of life must not revive them.
        if !attendance.presence().keeps_reserves() {
            attendance.leave();
        }
        EntryOf(self.own).write(entry);
        attendance.give_sign_of_life();
        self.machine.post_own();
    }

    /// Whether the reserves that this job has won are still its own.
    pub fn keeps_reserves(self) -> bool {
        Attendance(self.own).presence().keeps_reserves()
    }

    /// From now on the job keeps its reserves while this command lives, even if its `run` is stopped.
    pub fn note_start(self, command: u32) {
        let attendance = Attendance(self.own);
        // Stopped since its bid, it may have lost them. The command then asks anew, at `cuInit`.
        if !self.keeps_reserves() {
            attendance.leave();
            attendance.give_sign_of_life();
            self.machine.arrive();
        }
        attendance.note_command(command);
        EntryOf(self.own).note_turn(os::now_us());
    }

    /// Lets go of the job's reserves. Those that no other process keeps are over.
    pub fn leave(self) {
        self.chain.sweep();
        self.machine.leave();
        for group in self.chain.with_role(Role::Group) {
            for card in group.cards().all() {
                let in_root = self.queue.0.cards().register(&card.identity()).ok();
                let left = in_root.and_then(|it| self.queue.0.reserves().of(group.id(), it.id));
                LimitHistory(card).note_reserve(left.unwrap_or(0));
            }
        }
    }

    /// What can matter to the job with this `entry`, which stands in for the published one.
    pub fn look(self, entry: &Entry) -> Scene {
        self.queue.0.store.sweep_unless_within(SWEEP_PAUSE_US);
        let mut scene = Scene::of(self.machine);
        scene.narrow_to(entry.wishes.iter().map(|it| it.card).collect());
        scene.entries.retain(|it| it.id() != entry.id());
        let turn_us = EntryOf(self.own).turn_us();
        scene.entries.push(Entry {
            turn_us,
            ..entry.clone()
        });
        // Those of this root that have yet to see the cards are on no page, and have their places.
        let is_new = |it: &Member| EntryOf(*it).head().is_some() && !EntryOf(*it).has_wishes();
        let new = self.queue.0.members().iter().filter(is_new);
        scene.entries.extend(
            new.filter_map(|it| entry_of(it, entry.user))
                .filter(|it| it.id() != entry.id()),
        );
        scene
    }

    pub fn say_what_it_waits_for(self, awaited: &str, sentence: &str) {
        EntryOf(self.own).note_wait(awaited, sentence);
    }

    pub fn note_step_aside(self, entry: &Entry, is_for_other_programs: bool, reason: &str) {
        let stored: &StepsAside = self.queue.0.store.only();
        let number = stored.begun.add(1) as usize;
        let it = &stored.latest[number % stored.latest.len()];
        let group = self.chain.own_group().name();
        it.at_unix_ms.set(os::unix_ms());
        it.pid.set(self.own.pid().into());
        it.priority.set(entry.head.priority as u64);
        it.label.set(&self.own.label());
        it.group.set(group.unwrap_or_default());
        it.reason.set(reason);
        stored.by_cause[usize::from(is_for_other_programs)].add(1);
    }
}
