//! Counting calls, and failing or stopping them on request. Lock-free, so it works in any state.

use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use vramcap_sim_api::Text;
use vramcap_sim_card::complain;

use crate::exports::EXPORTS;

/// A count of calls, and the range of it in which they fail.
pub struct Probe {
    calls: AtomicU64,
    fail_from: AtomicU64,
    fail_until: AtomicU64,
    code: AtomicI32,
    barrier: AtomicU8,
}

/// The states of a barrier, which stops one call so that a test can stage a race around it.
const OPEN: u8 = 0;
const CLOSED: u8 = 1;
const HOLDING: u8 = 2;

pub static ANY_CALL: Probe = Probe::new();

impl Probe {
    pub const fn new() -> Self {
        Self {
            calls: AtomicU64::new(0),
            fail_from: AtomicU64::new(0),
            fail_until: AtomicU64::new(0),
            code: AtomicI32::new(0),
            barrier: AtomicU8::new(OPEN),
        }
    }

    /// Counts a call of this export, and gives the code with which it must fail.
    pub fn enter(&self) -> Option<i32> {
        self.wait_at_barrier();
        self.count().or(ANY_CALL.count())
    }

    fn wait_at_barrier(&self) {
        let barrier = &self.barrier;
        if barrier.compare_exchange(CLOSED, HOLDING, SeqCst, SeqCst) == Ok(CLOSED) {
            while barrier.load(SeqCst) == HOLDING {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(SeqCst)
    }

    fn count(&self) -> Option<i32> {
        let call = self.calls.fetch_add(1, SeqCst);
        let fails = call < self.fail_until.load(SeqCst) && call >= self.fail_from.load(SeqCst);
        fails.then(|| self.code.load(SeqCst))
    }
}

fn probe(name: &Text) -> Option<&'static Probe> {
    match name.get().ok()? {
        "*" => Some(&ANY_CALL),
        name => EXPORTS
            .iter()
            .find(|export| export.name == name)
            .map(|export| export.probe),
    }
}

pub fn inject(name: Text, skip: u64, times: u64, code: i32) {
    let Some(probe) = probe(&name) else {
        return complain(&format!(
            "vramcapSimFail: no export {:?}",
            name.get().unwrap_or("")
        ));
    };
    let from = probe.calls().saturating_add(skip);
    probe.fail_until.store(0, SeqCst);
    probe.code.store(code, SeqCst);
    probe.fail_from.store(from, SeqCst);
    probe.fail_until.store(from.saturating_add(times), SeqCst);
}

pub fn calls_of(name: Text) -> u64 {
    probe(&name).map_or(u64::MAX, Probe::calls)
}

/// The next call of the export stops before it does anything. Later ones pass it.
pub fn hold(name: Text) {
    probe(&name).inspect(|it| it.barrier.store(CLOSED, SeqCst));
}

/// 1 once a call has stopped, and otherwise 0.
pub fn is_held(name: Text) -> u64 {
    probe(&name).map_or(0, |it| (it.barrier.load(SeqCst) == HOLDING).into())
}

pub fn let_go(name: Text) {
    probe(&name).inspect(|it| it.barrier.store(OPEN, SeqCst));
}
