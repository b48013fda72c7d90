//! Who asked for memory, and in which phase: the names that a report shows.

use std::sync::Mutex;

use vramcap_core::ledger::{Ledger, NameId};
use vramcap_core::size::MIB;

use super::base::lock;
use crate::guest::caller;

pub struct Attribution {
    ledger: &'static Ledger,
    program: String,
    phase: Mutex<NameId>,
}

impl Attribution {
    pub fn new(ledger: &'static Ledger, program: String) -> Self {
        Self {
            ledger,
            program,
            phase: Mutex::default(),
        }
    }

    /// The library behind a block of `size`. Small blocks are too many to walk the stack for.
    pub fn holder(&self, size: u64) -> NameId {
        if size >= MIB {
            self.caller()
        } else {
            NameId::UNKNOWN
        }
    }

    /// The library that made this call, if a report will want to know.
    pub fn caller(&self) -> NameId {
        if !self.ledger.is_reporting() {
            return NameId::UNKNOWN;
        }
        let intern = |file: &[u8]| match file {
            [] => self.ledger.intern(&self.program),
            file => self.ledger.intern(&String::from_utf8_lossy(file)),
        };
        caller::library(intern).unwrap_or_default()
    }

    /// Begins a phase, or with no name ends one.
    pub fn mark_phase(&self, name: Option<&str>) {
        let phase = name.map_or(NameId::UNKNOWN, |name| self.ledger.intern(name));
        *lock(&self.phase) = phase;
        self.ledger.mark_phase(phase);
    }

    pub fn phase(&self) -> NameId {
        *lock(&self.phase)
    }
}
