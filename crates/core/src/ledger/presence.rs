//! Whether a root's member keeps its groups' reserves, and whose job it is part of.
//!
//! A reserve lasts while some member in its group is present. A process that uses CUDA always is. A
//! `run` is absent while it waits, and while it is stopped with no command running.

use bytemuck::{Pod, Zeroable};

use super::Member;
use crate::os;
use crate::store::{Word, record};

/// A `run` that has been silent for this long is taken to be stopped.
pub const SILENCE_US: u64 = 3_000_000;

const ABSENT: u64 = 0;
/// It keeps reserves already, but has yet to find out which of them are still good.
const ARRIVING: u64 = 1;
const PRESENT: u64 = 2;

record! {
    /// The fields with no comment are those of a [`Presence`] or an [`Origin`].
    struct Stored in PRESENCE {
        state: Word,
        heard_us: Word,
        command_namespace: Word,
        command_pid: Word,
        job: Word,
        run: Word,
        is_run: Word,
        /// Nonzero if this is the root that the member's reserves are promised in.
        is_home: Word,
        /// The identity of the notice in which the member writes its own rows.
        posts_in: Word,
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Presence {
    state: u64,
    /// 0 for a member that gives no signs of life, and needs to give none.
    heard_us: u64,
    /// The PID is 0 while no command runs.
    command_namespace: u64,
    command_pid: u64,
}

impl Presence {
    pub fn is_silent(&self) -> bool {
        self.heard_us != 0 && os::now_us().abs_diff(self.heard_us) >= SILENCE_US
    }

    pub fn keeps_reserves(&self) -> bool {
        let has_no_command = || match self.command_pid as u32 {
            0 => true,
            pid => self.command_namespace == os::pid_namespace() && os::has_ended(pid),
        };
        self.state != ABSENT && !(self.is_silent() && has_no_command())
    }

    /// Whether a newcomer to its group can rely on the reserves that it keeps.
    pub(super) fn is_settled(&self) -> bool {
        self.state == PRESENT && self.keeps_reserves()
    }
}

/// What started a member.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Origin {
    /// The id of the preemptible job that it is part of, or 0.
    pub job: u64,
    /// The id of its `run`, or 0.
    pub run: u64,
    /// Nonzero for that `run` itself.
    pub is_run: u64,
}

/// A root's member, as far as this goes.
#[derive(Clone, Copy)]
pub(crate) struct Attendance<'a>(pub Member<'a>);

impl Attendance<'_> {
    fn stored(&self) -> &Stored {
        self.0.record()
    }

    pub fn presence(self) -> Presence {
        let stored = self.stored();
        Presence {
            state: stored.state.get(),
            heard_us: stored.heard_us.get(),
            command_namespace: stored.command_namespace.get(),
            command_pid: stored.command_pid.get(),
        }
    }

    pub fn origin(self) -> Origin {
        let stored = self.stored();
        Origin {
            job: stored.job.get(),
            run: stored.run.get(),
            is_run: stored.is_run.get(),
        }
    }

    pub fn is_home(self) -> bool {
        self.stored().is_home.get() != 0
    }

    pub fn introduce(self, origin: Origin, is_home: bool) {
        let stored = self.stored();
        stored.job.set(origin.job);
        stored.run.set(origin.run);
        stored.is_run.set(origin.is_run);
        stored.is_home.set(is_home.into());
    }

    pub fn posts_in(self) -> u64 {
        self.stored().posts_in.get()
    }

    pub fn note_notice(self, identity: u64) {
        self.stored().posts_in.set(identity);
    }

    /// Makes it present. `publish` shows each step to the other roots.
    ///
    /// A reserve that nobody kept may have been given to somebody else, and must not come back to
    /// life. The first look keeps such a one from showing even for a moment; the second is the one
    /// that counts, since by then nobody can take the others for lapsed.
    pub fn arrive(self, publish: impl Fn()) {
        for state in [ARRIVING, PRESENT] {
            self.0.ledger.reserves().drop_lapsed(self.0);
            self.stored().state.set(state);
            publish();
        }
    }

    pub fn leave(self) {
        self.stored().state.set(ABSENT);
        self.note_command(0);
    }

    pub fn give_sign_of_life(self) {
        self.stored().heard_us.set(os::now_us());
    }

    pub fn note_command(self, pid: u32) {
        self.stored().command_namespace.set(os::pid_namespace());
        self.stored().command_pid.set(pid.into());
    }
}
