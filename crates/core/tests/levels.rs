//! Model-checks the reservation across levels: two jobs of one team and a stranger, each charged
//! to its groups and to the root. The first of them stops for good before any one of its accesses.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use shuttle::scheduler::{PctScheduler, RandomScheduler, Scheduler};
use shuttle::{Runner, thread};
use vramcap_core::ledger::protocol::{Levels, reserve_across};
use vramcap_core::ledger::tree::{Ceilings, Path, Tree};

const TEAM: u64 = 1;
const PATHS: [Path; 3] = [[TEAM, 2, 0, 0], [TEAM, 3, 0, 0], [4, 0, 0, 0]];
/// The ceiling of the root, and of each group by its id.
const CEILINGS: [u64; 5] = [12, 9, 7, 7, 8];
/// Each member asks for these in turn, and gives everything back at a 0.
const SCRIPTS: [&[u64]; 3] = [&[5, 2, 0, 6], &[3, 1, 0, 4, 3], &[6, 0, 4, 4]];

#[derive(Clone, Copy, Default)]
struct Case {
    /// By group.
    reserves: &'static [(u64, u64)],
    stops_after: Option<usize>,
    /// The mistake of trusting the look that comes before the claims.
    skips_second_look: bool,
}

#[derive(Default)]
struct World {
    case: Case,
    /// By member, and then by level.
    held: [[AtomicU64; 3]; 3],
    granted: [AtomicU64; 3],
    accesses_of_first: AtomicUsize,
    violation: Arc<Mutex<Option<&'static str>>>,
}

/// The groups of a member from its own outwards, and then 0 for the root.
fn groups_of(member: usize) -> Vec<u64> {
    let groups = PATHS[member].into_iter().rev().filter(|id| *id != 0);
    groups.chain([0]).collect()
}

impl World {
    fn require(&self, holds: bool, violation: &'static str) {
        if !holds {
            self.violation.lock().unwrap().get_or_insert(violation);
        }
    }

    fn reserve_of(&self, group: u64) -> u64 {
        let reserve = self.case.reserves.iter().find(|(id, _)| *id == group);
        reserve.map_or(0, |(_, bytes)| *bytes)
    }

    /// Written out by hand, so that it does not share a mistake with [`Tree`].
    fn check(&self) {
        let [first, second, stranger] = self.granted.each_ref().map(|it| it.load(SeqCst));
        let counted = |group, used: u64| used.max(self.reserve_of(group));
        let team = counted(2, first) + counted(3, second);
        let root = counted(TEAM, team) + counted(4, stranger);
        for (used, ceiling) in [root, team, first, second, stranger].iter().zip(CEILINGS) {
            self.require(*used <= ceiling, "a budget was passed");
        }
    }
}

struct Process<'a> {
    world: &'a World,
    index: usize,
}

impl Process<'_> {
    fn is_stopped(&self) -> bool {
        let made = self.world.accesses_of_first.load(SeqCst);
        self.index == 0 && self.world.case.stops_after.is_some_and(|most| made > most)
    }

    /// Lets others run first. A stopped member runs on to its end, but changes nothing.
    fn may_access(&self) -> bool {
        thread::sleep(std::time::Duration::ZERO);
        let step = usize::from(self.index == 0);
        self.world.accesses_of_first.fetch_add(step, SeqCst);
        !self.is_stopped()
    }

    fn held_in(&self, member: usize, group: u64) -> u64 {
        let level = groups_of(member).iter().position(|id| *id == group);
        let level = level.filter(|_| self.may_access());
        level.map_or(0, |level| self.world.held[member][level].load(SeqCst))
    }

    fn sum(&self, level: usize) -> u64 {
        let group = groups_of(self.index)[level];
        (0..3).map(|member| self.held_in(member, group)).sum()
    }

    fn ceiling(&self, level: usize) -> u64 {
        CEILINGS[groups_of(self.index)[level] as usize]
    }

    fn follow_script(&self) {
        let (world, granted) = (self.world, &self.world.granted[self.index]);
        for &bytes in SCRIPTS[self.index] {
            if bytes == 0 && self.may_access() {
                let all = granted.swap(0, SeqCst);
                (0..self.count()).for_each(|level| self.release(level, all));
            } else if bytes > 0 {
                let is_promised =
                    granted.load(SeqCst) + bytes <= world.reserve_of(groups_of(self.index)[0]);
                let got = reserve_across(self, bytes);
                if self.is_stopped() {
                    return;
                }
                world.require(got || !is_promised, "refused within its reserve");
                granted.fetch_add(if got { bytes } else { 0 }, SeqCst);
                world.check();
            }
        }
        for held in &world.held[self.index][..self.count()] {
            let is_exact = held.load(SeqCst) == granted.load(SeqCst);
            world.require(is_exact || self.is_stopped(), "bytes were lost");
        }
    }
}

impl Levels for Process<'_> {
    fn count(&self) -> usize {
        groups_of(self.index).len()
    }

    fn may_fit(&self, level: usize, bytes: u64) -> bool {
        self.sum(level) + bytes <= self.ceiling(level)
    }

    /// One level's own protocol is checked in `protocol.rs`; this is its exact path.
    fn claim(&self, level: usize, bytes: u64, is_forced: bool) -> bool {
        if self.may_access() {
            self.world.held[self.index][level].fetch_add(bytes, SeqCst);
        }
        let fits = is_forced || self.world.case.skips_second_look || self.may_fit(level, 0);
        if !fits {
            self.release(level, bytes);
        }
        fits
    }

    fn release(&self, level: usize, bytes: u64) {
        if self.may_access() {
            self.world.held[self.index][level].fetch_sub(bytes, SeqCst);
        }
    }

    fn fits_among_reserves(&self, bytes: u64, claimed: u64) -> Option<bool> {
        let case = self.world.case;
        if case.reserves.is_empty() {
            return None;
        }
        if case.skips_second_look && claimed > 0 {
            return Some(true);
        }
        let holder = |member| {
            let own = if member == self.index { claimed } else { 0 };
            (PATHS[member], self.held_in(member, 0).saturating_sub(own))
        };
        let tree = Tree {
            holders: (0..3).map(holder).collect(),
            reserves: case.reserves.iter().copied().collect(),
            ..Tree::default()
        };
        let mut ceilings = Ceilings {
            root: CEILINGS[0],
            ..Ceilings::NONE
        };
        (0..self.count() - 1).for_each(|level| ceilings.groups[level] = self.ceiling(level));
        let held_in = |level| self.sum(level).saturating_sub(claimed);
        Some(tree.standing(PATHS[self.index], ceilings, held_in).room >= bytes)
    }
}

fn explore(scheduler: impl Scheduler + 'static, case: Case) -> Option<&'static str> {
    let violation = Arc::new(Mutex::new(None));
    let shared = Arc::clone(&violation);
    Runner::new(scheduler, shuttle::Config::new()).run(move || {
        let world = Arc::new(World {
            case,
            violation: Arc::clone(&shared),
            ..World::default()
        });
        let start = |index| {
            let world = Arc::clone(&world);
            thread::spawn(move || {
                let world = &world;
                Process { world, index }.follow_script();
            })
        };
        for member in [0, 1, 2].map(start) {
            member.join().unwrap();
        }
    });
    *violation.lock().unwrap()
}

const RESERVES: [&[(u64, u64)]; 3] = [&[], &[(3, 4), (4, 4)], &[(TEAM, 8), (3, 4)]];

#[test]
fn no_budget_is_passed_and_no_reserve_is_broken_wherever_a_member_stops() {
    for reserves in RESERVES {
        for stops_after in (0..60).map(Some).chain([None]) {
            let case = Case {
                reserves,
                stops_after,
                ..Case::default()
            };
            let seed = stops_after.unwrap_or(99) as u64;
            let found = explore(RandomScheduler::new_from_seed(seed, 25), case)
                .or(explore(PctScheduler::new_from_seed(seed, 4, 25), case));
            assert_eq!(found, None, "{reserves:?}, stopped after {stops_after:?}");
        }
    }
}

#[test]
fn leaving_out_the_second_look_is_caught() {
    for reserves in RESERVES {
        let case = Case {
            reserves,
            skips_second_look: true,
            ..Case::default()
        };
        let found = explore(RandomScheduler::new_from_seed(1, 500), case);
        assert_eq!(found, Some("a budget was passed"), "{reserves:?}");
    }
}
