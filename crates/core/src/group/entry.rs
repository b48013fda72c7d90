//! What a `run` tells the user's other jobs about its own, in its slot of the root.

use std::cmp::Reverse;

use crate::ledger::{Member, group_of};
use crate::os;
use crate::rule::Path;
use crate::store::layout::MAX_CARDS;
use crate::store::{Maybe, Text, Word, record};
use crate::units::MAX_DEPTH;

/// A `run` that has been silent for this long is stopped, and is passed by until it goes on.
const SILENCE_US: u64 = 3_000_000;

record! {
    /// The fields with no comment are those of an [`Entry`].
    struct Stored in ENTRY {
        /// The id of the preemptible job that the member is part of, or 0.
        job: Word,
        /// 0 for a member that has no entry. It is written last.
        stage: Word,
        heard_us: Word,
        id: Word,
        /// The id of the group that the reserve is for.
        group: Word,
        priority: Word,
        is_preemptible: Word,
        within: Maybe,
        gpus: Maybe,
        since_us: Word,
        command_namespace: Word,
        command_pid: Word,
        holds_up: Word,
        wants_used: Word,
        wants: [StoredWant; MAX_CARDS],
        /// What it waits for, in a word and in a sentence.
        awaited: Text<2>,
        waits_for: Text<24>,
    }
}

record! {
    struct StoredWant {
        card: Word,
        bytes: Word,
        headroom: Word,
        limits: [Word; 1 + MAX_DEPTH],
    }
}

/// The id of the preemptible job that the member is part of, or 0.
pub(super) fn job_of(member: Member) -> u64 {
    member.record::<Stored>().job.get()
}

pub(super) fn note_job(own: Member, job: u64) {
    own.record::<Stored>().job.set(job);
}

/// What the member waits for, in a word and in a sentence.
pub(super) fn wait_of(member: Member) -> (String, String) {
    let stored: &Stored = member.record();
    (stored.awaited.get(), stored.waits_for.get())
}

pub(super) fn note_wait(own: Member, awaited: &str, sentence: &str) {
    let stored: &Stored = own.record();
    stored.awaited.set(awaited);
    stored.waits_for.set(sentence);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// It has asked once, and does not stand in the queue.
    #[default]
    Asking = 1,
    Waiting,
    /// It waits until there has been room for a while, and holds nobody up.
    Resting,
    Running,
    SteppingAside,
}

impl Stage {
    const ALL: [Self; 5] = [
        Self::Asking,
        Self::Waiting,
        Self::Resting,
        Self::Running,
        Self::SteppingAside,
    ];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Want {
    /// The card's index in the root.
    pub card: usize,
    pub bytes: u64,
    pub headroom: u64,
    /// The root's, and then those of the groups along the path.
    pub limits: [u64; 1 + MAX_DEPTH],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub id: u64,
    pub stage: Stage,
    /// Down to the group that the reserve is for.
    pub path: Path,
    pub priority: i32,
    pub is_preemptible: bool,
    /// For a run inside another: the id of the preemptible job that it is part of, or 0.
    pub within: Option<u64>,
    /// How many of `wants` it needs; none for all. It has no wants until it has seen the cards.
    pub gpus: Option<usize>,
    pub wants: Vec<Want>,
    /// When it came, or for a running job when it started.
    pub since_us: u64,
    /// The PID namespace and the PID of its command, or 0 before that has started.
    pub command: (u64, u32),
    /// One bit for each card on which it holds up those behind it.
    pub holds_up: u64,
    pub is_silent: bool,
}

impl Entry {
    pub fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Waiting | Stage::Resting)
    }

    /// Waiters go in the order of this. A job that could be made to step aside for another comes
    /// after it.
    pub fn rank(&self) -> impl Ord + use<> {
        let priority = Reverse(self.priority);
        (self.is_preemptible, priority, self.since_us, self.id)
    }

    pub(super) fn write(&self, own: Member) {
        let stored: &Stored = own.record();
        for (stored, want) in stored.wants.iter().zip(&self.wants) {
            stored.card.set(want.card as u64);
            stored.bytes.set(want.bytes);
            stored.headroom.set(want.headroom);
            Word::set_each(&stored.limits, &want.limits);
        }
        stored.wants_used.set(self.wants.len() as u64);
        stored.id.set(self.id);
        stored.group.set(group_of(self.path));
        stored.priority.set(self.priority as u64);
        stored.is_preemptible.set(self.is_preemptible.into());
        stored.within.set(self.within);
        stored.gpus.set(self.gpus.map(|it| it as u64));
        stored.since_us.set(self.since_us);
        stored.command_namespace.set(self.command.0);
        stored.command_pid.set(self.command.1.into());
        stored.holds_up.set(self.holds_up);
        stored.heard_us.set(os::now_us());
        stored.stage.set(self.stage as u64);
    }

    pub(super) fn read(member: Member, now_us: u64) -> Option<Self> {
        let stored: &Stored = member.record();
        let number = stored.stage.get();
        let stage = Stage::ALL.into_iter().find(|it| *it as u64 == number)?;
        let want = |it: &StoredWant| Want {
            card: it.card.get() as usize % MAX_CARDS,
            bytes: it.bytes.get(),
            headroom: it.headroom.get(),
            limits: it.limits.each_ref().map(Word::get),
        };
        let wants = stored.wants.iter().take(stored.wants_used.get() as usize);
        let mut path = member.path();
        let depth = path.iter().position(|it| *it == stored.group.get())?;
        path[depth + 1..].fill(0);
        let pid = stored.command_pid.get() as u32;
        Some(Self {
            id: stored.id.get(),
            stage,
            path,
            priority: stored.priority.get() as i32,
            is_preemptible: stored.is_preemptible.get() != 0,
            within: stored.within.get(),
            gpus: stored.gpus.get().map(|it| it as usize),
            wants: wants.map(want).collect(),
            since_us: stored.since_us.get(),
            command: (stored.command_namespace.get(), pid),
            holds_up: stored.holds_up.get(),
            is_silent: now_us.saturating_sub(stored.heard_us.get()) >= SILENCE_US,
        })
    }
}
