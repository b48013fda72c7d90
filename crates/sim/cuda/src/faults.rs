//! Counting calls, and failing them on request. Lock-free, so it works in any state.

use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};

use vramcap_sim_api::Text;
use vramcap_sim_card::complain;

use crate::exports::EXPORTS;

/// A count of calls, and the range of it in which they fail.
pub struct Probe {
    calls: AtomicU64,
    fail_from: AtomicU64,
    fail_until: AtomicU64,
    code: AtomicI32,
}

pub static ANY_CALL: Probe = Probe::new();

impl Probe {
    pub const fn new() -> Self {
        Self {
            calls: AtomicU64::new(0),
            fail_from: AtomicU64::new(0),
            fail_until: AtomicU64::new(0),
            code: AtomicI32::new(0),
        }
    }

    /// Counts a call of this export, and gives the code with which it must fail.
    pub fn enter(&self) -> Option<i32> {
        self.count().or(ANY_CALL.count())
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
