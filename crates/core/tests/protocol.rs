//! Model-checks the reservation protocol. Members take turns at every access to a shared word,
//! and one of them stops or dies before any one of its accesses.
//!
//! Every access is sequentially consistent, so interleavings are all there is.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use shuttle::scheduler::{DfsScheduler, PctScheduler, RandomScheduler, Scheduler};
use shuttle::{Runner, thread};
use vramcap_core::ledger::protocol::{self, Counter, MAX_BYTES, Share};

const CEILING: u64 = 10;
const SEED: u64 = 1;

#[derive(Clone, Copy, Debug)]
enum Step {
    /// A claim, and after a refusal a sweep and another, as an account makes them.
    Claim(u64),
    /// One round of a claim that goes by the totals alone.
    Quickly(u64),
    /// Every round of a claim that goes by the members alone.
    Exactly(u64),
    /// Gives back all that the member was granted.
    Release,
    Force(u64),
    Recount,
}
use Step::*;

/// A mistake that the model must catch. Each is made around the real protocol, not in a copy.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    TotalBeforeHeld,
    SumBeforeMark,
    LookBeforeClaim,
}

/// The first member halts for good after this many accesses.
#[derive(Clone, Copy, Debug)]
enum Fate {
    Lives,
    Stops(u64),
    Dies(u64),
}

#[derive(Default)]
struct Member {
    held: AtomicU64,
    /// What the member's program may use. The protocol never sees this.
    granted: AtomicU64,
    accesses: AtomicU64,
    halted: AtomicBool,
    dead: AtomicBool,
    swept: AtomicBool,
    /// A rise of `held` that [`Mistake::TotalBeforeHeld`] keeps back.
    delayed: AtomicU64,
}

struct World {
    total: AtomicU64,
    members: Vec<Member>,
    fate: Fate,
    mistake: Option<Mistake>,
    /// Forced charges may pass the ceiling, so only claims are held against it.
    forced: AtomicU64,
    violation: Mutex<Option<&'static str>>,
}

impl World {
    fn require(&self, holds: bool, violation: &'static str) {
        if !holds {
            self.violation.lock().unwrap().get_or_insert(violation);
        }
    }

    fn among_the_living(&self, figure: impl Fn(&Member) -> &AtomicU64) -> u64 {
        let living = self.members.iter().filter(|one| !one.dead.load(SeqCst));
        living.map(|one| figure(one).load(SeqCst)).sum()
    }

    fn check(&self) {
        let granted = self.among_the_living(|one| &one.granted);
        let allowed = CEILING + self.forced.load(SeqCst);
        self.require(granted <= allowed, "over the ceiling");
        let total = self.total.load(SeqCst) & MAX_BYTES;
        self.require(total >= granted, "the total is too low");
    }

    /// With everyone at rest, a newcomer gets exactly the room that the living leave. The unfinished
    /// claim of a stopped member may count or not.
    fn check_room(&self) {
        for one in self.members.iter().filter(|one| !one.halted.load(SeqCst)) {
            let exact = one.held.load(SeqCst) == one.granted.load(SeqCst);
            self.require(exact, "bytes were lost");
        }
        let left_by = |used| CEILING.saturating_sub(used);
        let room = left_by(self.among_the_living(|one| &one.held));
        let most = left_by(self.among_the_living(|one| &one.granted));
        let newcomer = Process {
            world: self,
            index: self.members.len() - 1,
        };
        self.require(!newcomer.take(Claim(most + 1)), "too much room");
        self.require(room == 0 || newcomer.take(Claim(room)), "too little room");
    }
}

#[derive(Clone, Copy)]
struct Process<'a> {
    world: &'a World,
    index: usize,
}

impl<'a> Process<'a> {
    fn member(self) -> &'a Member {
        &self.world.members[self.index]
    }

    /// Lets others run first. A halted member runs on to its end, but touches nothing.
    fn may_access(self) -> bool {
        let member = self.member();
        if member.halted.load(SeqCst) {
            return false;
        }
        thread::sleep(std::time::Duration::ZERO);
        self.world.check();
        let made = member.accesses.fetch_add(1, SeqCst);
        match self.world.fate {
            Fate::Stops(after) | Fate::Dies(after) if self.index == 0 && made == after => {
                member.halted.store(true, SeqCst);
                let dies = matches!(self.world.fate, Fate::Dies(_));
                member.dead.store(dies, SeqCst);
                false
            }
            _ => true,
        }
    }

    fn sweep(self) {
        for one in &self.world.members {
            if one.dead.load(SeqCst) && self.may_access() {
                one.swept.store(true, SeqCst);
            }
        }
    }

    /// Reads the slots one at a time. The newcomer's is skipped while it is empty.
    fn sum(self) -> u64 {
        let (newcomer, members) = self.world.members.split_last().unwrap();
        let counts = |one: &&Member| self.may_access() && !one.swept.load(SeqCst);
        let held = |one: &Member| one.held.load(SeqCst);
        members.iter().filter(counts).map(held).sum::<u64>() + held(newcomer)
    }

    /// Whether the step got the member any bytes.
    fn take(self, step: Step) -> bool {
        let (world, member) = (self.world, self.member());
        let [total, held] = [&world.total, &member.held].map(|value| Word {
            process: self,
            value,
        });
        let share = Share {
            total: &total,
            held: &held,
        };
        let sum_with = |mistake| {
            let stale = (world.mistake == Some(mistake)).then(|| self.sum());
            move || stale.unwrap_or_else(|| self.sum())
        };
        let recount = || share.recount(self.index as u16 + 1, sum_with(Mistake::SumBeforeMark));
        let claim = |bytes: u64, by_totals: bool, by_members: bool| {
            let stale = (world.mistake == Some(Mistake::LookBeforeClaim)).then(|| self.sum());
            let fits_by_members = |claimed| {
                let others = stale.unwrap_or_else(|| self.sum().saturating_sub(claimed));
                if by_totals && claimed > 0 {
                    recount();
                }
                others + bytes <= CEILING
            };
            // A round looks at the totals twice. Two rivals that go by them can back off in turn, and
            // more rounds of that have too many schedules to try them all.
            let looks = Cell::new(0);
            let goes_on = || by_members || looks.replace(looks.get() + 1) < 2;
            protocol::claim(
                std::slice::from_ref(&share),
                bytes,
                |_, totals| by_totals && goes_on() && totals[0] + bytes <= CEILING,
                |claimed| by_members && fits_by_members(claimed),
            )
        };
        let after_a_sweep = |bytes| {
            self.sweep();
            claim(bytes, true, true)
        };
        let got = match step {
            Claim(bytes) if claim(bytes, true, true) || after_a_sweep(bytes) => bytes,
            Quickly(bytes) if claim(bytes, true, false) => bytes,
            Exactly(bytes) if claim(bytes, false, true) => bytes,
            Claim(_) | Quickly(_) | Exactly(_) => 0,
            Force(bytes) => {
                world.forced.fetch_add(bytes, SeqCst);
                share.raise(bytes);
                bytes
            }
            Release => {
                // The program has the memory for a while, and may halt with it.
                if self.may_access() {
                    share.lower(member.granted.swap(0, SeqCst));
                }
                0
            }
            Recount => {
                self.sweep();
                recount();
                0
            }
        };
        if !member.halted.load(SeqCst) {
            member.granted.fetch_add(got, SeqCst);
        }
        world.check();
        got > 0
    }
}

/// A shared word, as one process reaches it.
struct Word<'a> {
    process: Process<'a>,
    value: &'a AtomicU64,
}

impl Counter for Word<'_> {
    fn read(&self) -> u64 {
        // Only a member writes its own figure, so others need no turn before it reads that.
        let is_own = std::ptr::eq(self.value, &self.process.member().held);
        match is_own || self.process.may_access() {
            true => self.value.read(),
            false => 0,
        }
    }

    fn change(&self, change: impl Fn(u64) -> u64) -> u64 {
        let (world, member) = (self.process.world, self.process.member());
        if world.mistake == Some(Mistake::TotalBeforeHeld) && std::ptr::eq(self.value, &member.held)
        {
            let before = self.value.read();
            if let Some(after) = Some(change(before)).filter(|after| *after > before) {
                member.delayed.store(after - before, SeqCst);
                return before;
            }
        }
        let before = if self.process.may_access() {
            self.value.change(change)
        } else {
            0
        };
        let delayed = member.delayed.swap(0, SeqCst);
        if delayed > 0 && self.process.may_access() {
            member.held.fetch_add(delayed, SeqCst);
        }
        before
    }
}

type Scripts = &'static [&'static [Step]];

#[derive(Default)]
struct Findings {
    schedules: usize,
    violation: Option<&'static str>,
    /// Whether the first member ever got far enough to meet its fate.
    halted: bool,
}

fn explore(
    scheduler: impl Scheduler + 'static,
    scripts: Scripts,
    fate: Fate,
    mistake: Option<Mistake>,
) -> Findings {
    let findings = Arc::new(Mutex::new(Findings::default()));
    let shared = Arc::clone(&findings);
    Runner::new(scheduler, shuttle::Config::new()).run(move || {
        let world = Arc::new(World {
            total: AtomicU64::new(0),
            members: (0..=scripts.len()).map(|_| Member::default()).collect(),
            fate,
            mistake,
            forced: AtomicU64::new(0),
            violation: Mutex::new(None),
        });
        let script_of = |index: usize| {
            let world = Arc::clone(&world);
            move || {
                for step in scripts[index] {
                    let world = &world;
                    Process { world, index }.take(*step);
                }
            }
        };
        let rivals: Vec<_> = (1..scripts.len())
            .map(|index| thread::spawn(script_of(index)))
            .collect();
        script_of(0)();
        rivals.into_iter().for_each(|rival| rival.join().unwrap());
        world.check_room();
        let mut findings = shared.lock().unwrap();
        findings.schedules += 1;
        findings.violation = findings.violation.or(*world.violation.lock().unwrap());
        findings.halted |= world.members[0].halted.load(SeqCst);
    });
    std::mem::take(&mut findings.lock().unwrap())
}

/// Explores `scripts` with the first member living, and stopping and dying at each of its accesses.
fn holds_under_every_fate<S: Scheduler + 'static>(scheduler: impl Fn() -> S, scripts: Scripts) {
    let mut schedules = 0;
    let mut halts_under = |fate| {
        let findings = explore(scheduler(), scripts, fate, None);
        assert_eq!(findings.violation, None, "{scripts:?} with {fate:?}");
        schedules += findings.schedules;
        findings.halted
    };
    halts_under(Fate::Lives);
    let points = (0..)
        .take_while(|after| halts_under(Fate::Stops(*after)) | halts_under(Fate::Dies(*after)))
        .count();
    assert!(points >= 3, "{scripts:?} never halted in mid-step");
    println!("{scripts:?}: {points} halting points, {schedules} schedules");
}

fn every_schedule() -> DfsScheduler {
    DfsScheduler::new(None, false)
}

const QUICK_RIVALS: Scripts = &[&[Quickly(6), Release], &[Quickly(6)]];
const QUICK_AND_RECOUNT: Scripts = &[&[Quickly(6), Release], &[Recount]];
const QUICK_AND_EXACT: Scripts = &[&[Quickly(6)], &[Exactly(6)]];
const CROWD: Scripts = &[
    &[Claim(4), Claim(3), Release, Claim(6)],
    &[Claim(6), Release, Recount, Claim(5)],
    &[Claim(5), Recount, Release, Exactly(4), Force(2)],
];

#[test]
fn every_schedule_of_two_members_keeps_the_ceiling() {
    let pairs: [Scripts; 6] = [
        QUICK_RIVALS,
        QUICK_AND_RECOUNT,
        QUICK_AND_EXACT,
        &[&[Recount], &[Quickly(6), Release]],
        &[&[Recount], &[Force(6), Recount]],
        &[&[Exactly(6)], &[Quickly(6)]],
    ];
    for scripts in pairs {
        holds_under_every_fate(every_schedule, scripts);
    }
}

#[test]
fn sampled_schedules_of_three_members_keep_the_ceiling() {
    holds_under_every_fate(|| RandomScheduler::new_from_seed(SEED, 100), CROWD);
    holds_under_every_fate(|| PctScheduler::new_from_seed(SEED, 4, 100), CROWD);
}

#[test]
fn wrong_orderings_are_caught() {
    for (mistake, scripts, violation) in [
        (
            Mistake::TotalBeforeHeld,
            QUICK_AND_RECOUNT,
            "the total is too low",
        ),
        (
            Mistake::SumBeforeMark,
            QUICK_AND_RECOUNT,
            "the total is too low",
        ),
        (
            Mistake::LookBeforeClaim,
            QUICK_AND_EXACT,
            "over the ceiling",
        ),
    ] {
        let findings = explore(every_schedule(), scripts, Fate::Lives, Some(mistake));
        assert_eq!(findings.violation, Some(violation), "{mistake:?}");
    }
}
