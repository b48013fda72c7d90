//! Model-checks the protocol and the notices on a processor that orders memory weakly, as aarch64's do.
//!
//! Loom lets a load see any value that Rust's memory model allows. It takes a sequentially consistent
//! access for a mere acquire or release, so what holds here holds with room to spare.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed};

use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;
use vramcap_core::ledger::protocol::{self, Counter, MAX_BYTES, Share};
use vramcap_core::store::{ORDERING, read_steadily};

const CEILING: u64 = 10;

struct Word(AtomicU64, Ordering);

fn words<const COUNT: usize>(values: [u64; COUNT], ordering: Ordering) -> Arc<[Word; COUNT]> {
    Arc::new(values.map(|it| Word(AtomicU64::new(it), ordering)))
}

loom::lazy_static! {
    static ref STEPS: AtomicU64 = AtomicU64::new(0);
}

/// Loom remembers only the latest load of a word, and so skips some orders of the threads. It tries
/// them all if every step also changes one common word, which being relaxed orders nothing.
fn step() {
    STEPS.fetch_add(1, Relaxed);
}

impl Word {
    fn load(&self, ordering: Ordering) -> u64 {
        step();
        self.0.load(ordering)
    }
}

impl Counter for Word {
    fn read(&self) -> u64 {
        self.load(self.1)
    }

    fn change(&self, change: impl Fn(u64) -> u64) -> u64 {
        step();
        let changed = self.0.fetch_update(self.1, self.1, |it| Some(change(it)));
        changed.expect("the closure always gives a value")
    }
}

/// Runs `each` for the members 0 and 1 at once.
fn both<T: 'static>(each: impl Fn(usize) -> T + Clone + 'static) -> [T; 2] {
    // Making the word orders memory, so that comes before the threads.
    step();
    let other = each.clone();
    let second = thread::spawn(move || other(1));
    [each(0), second.join().unwrap()]
}

fn always(holds: impl Fn() -> bool + Send + Sync + 'static) -> bool {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    let held = Arc::new(std::sync::atomic::AtomicBool::new(true));
    let shared = held.clone();
    model.check(move || _ = shared.fetch_and(holds(), Relaxed));
    held.load(Relaxed)
}

/// A ledger is its total, and then what each of two members holds.
fn share(ledger: &[Word; 3], member: usize) -> Share<'_, Word> {
    Share {
        total: &ledger[0],
        held: &ledger[1 + member],
    }
}

fn sum(ledger: &[Word; 3]) -> u64 {
    ledger[1].read() + ledger[2].read()
}

fn rivals_keep_the_ceiling(ordering: Ordering, by_totals: [bool; 2]) -> bool {
    always(move || {
        let ledger = words([0; 3], ordering);
        let granted = both(move |member| {
            protocol::claim(
                &[share(&ledger, member)],
                6,
                |_, totals| by_totals[member] && totals[0] + 6 <= CEILING,
                |claimed| !by_totals[member] && sum(&ledger) - claimed + 6 <= CEILING,
            )
        });
        granted != [true, true]
    })
}

#[test]
fn of_two_rivals_in_a_ledger_at_most_one_is_granted() {
    for by_totals in [[true, true], [true, false], [false, false]] {
        assert!(
            rivals_keep_the_ceiling(ORDERING, by_totals),
            "{by_totals:?}"
        );
    }
    assert!(!rivals_keep_the_ceiling(Relaxed, [false, false]));
}

fn a_recount_misses_nothing(ordering: Ordering) -> bool {
    always(move || {
        let ledger = words([0; 3], ordering);
        let shared = ledger.clone();
        both(move |member| match member {
            0 => share(&shared, 0).recount(1, || sum(&shared)),
            _ => _ = share(&shared, 1).raise(6),
        });
        ledger[0].read() & MAX_BYTES >= 6
    })
}

#[test]
fn a_recount_never_leaves_the_total_too_low() {
    assert!(a_recount_misses_nothing(ORDERING));
    assert!(!a_recount_misses_nothing(Relaxed));
}

/// As the kernel copies a row for `pread`.
fn pread(row: &[Word]) -> Option<Vec<Vec<u64>>> {
    Some(vec![row.iter().map(|it| it.load(Relaxed)).collect()])
}

type Reader = fn(&[Word]) -> u64;

const SHIPPED: Reader = |row| read_steadily(fence, || pread(row)).unwrap()[0].iter().sum();
const WITH_NO_FENCE: Reader = |row| read_steadily(drop, || pread(row)).unwrap()[0].iter().sum();
const ONLY_ONCE: Reader = |row| {
    fence(ORDERING);
    pread(row).unwrap()[0].iter().sum()
};

fn one_user_sees_the_other(read: Reader) -> bool {
    always(move || {
        let notices = [words([0], ORDERING), words([0], ORDERING)];
        let seen = both(move |user| {
            protocol::copy(&*notices[user], || [6]);
            read(&*notices[1 - user])
        });
        seen != [0, 0]
    })
}

#[test]
fn of_two_users_who_claim_at_once_one_sees_the_other() {
    assert!(one_user_sees_the_other(SHIPPED));
    assert!(!one_user_sees_the_other(WITH_NO_FENCE));
}

/// A claim goes on record, or a bid becomes a reserve: an earlier word rises, and a later one falls.
fn moving_bytes_are_seen(read: Reader) -> bool {
    always(move || {
        let row = words([0, 6], ORDERING);
        let [seen, _] = both(move |user| match user {
            0 => read(&*row),
            _ => {
                protocol::copy(&*row, || [6, 0]);
                0
            }
        });
        seen >= 6
    })
}

#[test]
fn bytes_that_move_within_a_row_are_never_missed() {
    assert!(moving_bytes_are_seen(SHIPPED));
    assert!(!moving_bytes_are_seen(ONLY_ONCE));
}
