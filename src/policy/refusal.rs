//! Says no: records it, logs it once, and notices when the program recovers.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{debug, warn};
use vramcap_core::ledger::{NameId, RECOVERY_US, Refusal, RefusalId};
use vramcap_core::os;
use vramcap_core::report::Refuser;
use vramcap_core::size::{Asked, Human, MIB};

use super::card::Card;
use super::{Process, lock};
use crate::driver::abi::*;
use crate::driver::stream::is_capture_error;
use crate::guest::caller;

/// Allocators probe by failing, so only this many different refusals are said aloud.
const SAID_ALOUD: usize = 5;
const MAX_RECOVERABLE: usize = 256;

#[derive(Default)]
pub(super) struct Refusals {
    any_recoverable: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    said: Vec<u64>,
    recoverable: Vec<Recoverable>,
}

struct Recoverable {
    id: RefusalId,
    size: u64,
    pinned: bool,
    count: u64,
    until_us: u64,
}

/// Why a request was not granted.
#[derive(Clone, Copy)]
pub(super) enum Denial {
    Ours,
    Drivers(CUresult),
}

impl Denial {
    /// What is left of it after a spill has failed too.
    pub fn as_out_of_memory(self) -> Self {
        match self {
            Self::Ours => Self::Ours,
            Self::Drivers(_) => Self::Drivers(CUDA_ERROR_OUT_OF_MEMORY),
        }
    }

    /// Whether host memory might make up for it. WSL says "not ready" when the card is full.
    pub fn is_for_lack_of_room(self) -> bool {
        matches!(
            self,
            Self::Ours | Self::Drivers(CUDA_ERROR_OUT_OF_MEMORY | CUDA_ERROR_NOT_READY)
        )
    }
}

/// Failures that are about the call, and would come on any card.
fn is_misuse(code: CUresult) -> bool {
    is_capture_error(code)
        || [
            CUDA_ERROR_INVALID_VALUE,
            CUDA_ERROR_DEINITIALIZED,
            CUDA_ERROR_NOT_PERMITTED,
            CUDA_ERROR_NOT_SUPPORTED,
        ]
        .contains(&code)
}

impl Process {
    /// The library behind a block of `size`, where a report will want to know.
    #[inline]
    pub(super) fn attribute(&self, size: u64) -> NameId {
        if size >= MIB && self.ledger().is_reporting() {
            self.calling_library()
        } else {
            NameId::UNKNOWN
        }
    }

    #[cold]
    fn calling_library(&self) -> NameId {
        let intern = |file: &[u8]| match file {
            [] => self.ledger().intern(&self.name),
            file => self.ledger().intern(&String::from_utf8_lossy(file)),
        };
        caller::library(intern).unwrap_or_default()
    }

    /// Records the denial, and gives the code for the program.
    #[cold]
    pub(super) fn refuse(&self, card: &Card, size: u64, denial: Denial) -> CUresult {
        match denial {
            Denial::Ours => {
                self.record_refusal(card, size, Refuser::Vramcap, CUDA_ERROR_OUT_OF_MEMORY)
            }
            Denial::Drivers(code) => self.record_refusal(card, size, Refuser::Driver, code),
        }
    }

    /// A context or a module that does not fit is a refusal too, of a size that nobody knows.
    pub(super) fn load_failed(&self, card: &Card, code: CUresult) {
        if code == CUDA_ERROR_OUT_OF_MEMORY {
            self.refuse(card, 0, Denial::Drivers(code));
        }
    }

    /// To the user, running out of pinned memory looks like a full card.
    pub fn pinning_ended(&self, size: u64, result: Result<(), CUresult>) {
        match result {
            Ok(()) => self.recover(size, true),
            Err(code) => {
                if let Ok(Some((_, card))) = self.current_context() {
                    self.record_refusal(card, size, Refuser::PinnedHost, code);
                }
            }
        }
    }

    fn record_refusal(&self, card: &Card, size: u64, refuser: Refuser, code: CUresult) -> CUresult {
        if is_misuse(code) {
            return code;
        }
        let ledger = self.ledger();
        ledger.sweep_if_due();
        let refusal = Refusal {
            card: card.id,
            size,
            caller: if ledger.is_reporting() {
                self.calling_library()
            } else {
                NameId::UNKNOWN
            },
            phase: self.phase(),
            refuser,
            code,
            limit: self.limits(card).own.ceiling(),
            total: self.totals(card).1,
            real_free: self.real_free(card),
        };
        let id = self.member.record_refusal(&refusal);
        let now = os::now_us();
        let mut state = lock(&self.refusals.state);
        state.recoverable.retain(|earlier| earlier.until_us >= now);
        if let Some(earlier) = state
            .recoverable
            .iter_mut()
            .find(|earlier| earlier.id == id)
        {
            (earlier.count, earlier.until_us) = (earlier.count + 1, now + RECOVERY_US);
        } else if state.recoverable.len() < MAX_RECOVERABLE {
            let pinned = refuser == Refuser::PinnedHost;
            state.recoverable.push(Recoverable {
                id,
                size,
                pinned,
                count: 1,
                until_us: now + RECOVERY_US,
            });
        }
        self.refusals.any_recoverable.store(true, Relaxed);
        // The driver's own refusals are no news of ours.
        let aloud = refuser == Refuser::Vramcap
            && state.said.len() < SAID_ALOUD
            && !state.said.contains(&size);
        state.said.extend(aloud.then_some(size));
        let last_aloud = state.said.len() == SAID_ALOUD;
        drop(state);
        if aloud {
            let more = if last_aloud {
                "; further refusals are logged at debug"
            } else {
                ""
            };
            warn!("{}{more}", self.describe(card, &refusal));
        } else {
            debug!("{}", self.describe(card, &refusal));
        }
        code
    }

    fn describe(&self, card: &Card, refusal: &Refusal) -> String {
        let (size, device) = (Asked(refusal.size), self.ledger().identity(card.id).index);
        if refusal.refuser != Refuser::Vramcap {
            return format!(
                "the driver failed {size} on device {device} with error {}",
                refusal.code
            );
        }
        let (used, limits) = (self.ledger().used(card.id), self.limits(card));
        let own_binds = card.account.held().saturating_add(refusal.size) > limits.own.ceiling()
            && limits.own.ceiling() < limits.group.ceiling();
        let (used, limit) = if own_binds {
            (card.account.held(), limits.own.ceiling())
        } else {
            (used, limits.group.ceiling())
        };
        let mut line = format!(
            "refused {size} on device {device}: {} of {} in use",
            Human(used),
            Human(limit)
        );
        if let Some(free) = refusal
            .real_free
            .filter(|free| *free < refusal.size.saturating_add(limits.own.headroom))
        {
            line += &format!(", {} really free", Human(free));
            if limits.own.headroom > 0 {
                line += &format!(", {} of headroom to keep", Human(limits.own.headroom));
            }
        }
        line
    }

    /// A grant makes good the recent refusals of up to its size.
    #[inline]
    pub(super) fn granted(&self, size: u64) {
        self.recover(size, false);
    }

    #[inline]
    fn recover(&self, size: u64, pinned: bool) {
        if self.refusals.any_recoverable.load(Relaxed) {
            self.recover_recent(size, pinned);
        }
    }

    #[cold]
    fn recover_recent(&self, size: u64, pinned: bool) {
        let now = os::now_us();
        let mut state = lock(&self.refusals.state);
        state.recoverable.retain(|refusal| refusal.until_us >= now);
        for refusal in state.recoverable.extract_if(.., |refusal| {
            refusal.size <= size && refusal.pinned == pinned
        }) {
            self.ledger().recover(refusal.id, refusal.count);
        }
        self.refusals
            .any_recoverable
            .store(!state.recoverable.is_empty(), Relaxed);
    }
}
