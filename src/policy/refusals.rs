//! Says no: records it, logs it once, and notices when the program recovers.

use std::sync::Mutex;

use tracing::{debug, warn};
use vramcap_core::ledger::{Member, Recoveries, Refusal};
use vramcap_core::report::Refuser;
use vramcap_core::size::{Asked, Human};

use super::attribution::Attribution;
use super::base::lock;
use super::device::{Card, Contexts};
use super::limits::Budgets;
use crate::driver::abi::*;
use crate::driver::stream::is_capture_error;

/// Allocators probe by failing, so only this many different refusals are said aloud.
const SAID_ALOUD: usize = 5;

pub struct Refusals {
    member: &'static Member,
    contexts: &'static Contexts,
    budgets: &'static Budgets,
    attribution: &'static Attribution,
    recoveries: Recoveries,
    sizes_said: Mutex<Vec<u64>>,
}

/// Why a request was not granted.
#[derive(Clone, Copy)]
pub enum Denial {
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

impl Refusals {
    pub fn new(
        member: &'static Member,
        contexts: &'static Contexts,
        budgets: &'static Budgets,
        attribution: &'static Attribution,
    ) -> Self {
        Self {
            member,
            contexts,
            budgets,
            attribution,
            recoveries: Recoveries::default(),
            sizes_said: Mutex::default(),
        }
    }

    /// Records the denial, and gives the code for the program. A size of 0 is one that nobody knows.
    pub fn refuse(&self, card: &Card, size: u64, denial: Denial) -> CUresult {
        let (refuser, code) = match denial {
            Denial::Ours => (Refuser::Vramcap, CUDA_ERROR_OUT_OF_MEMORY),
            Denial::Drivers(code) => (Refuser::Driver, code),
        };
        self.record(card, size, refuser, code);
        code
    }

    /// A grant of device memory, or of `pinned` host memory.
    pub fn granted(&self, size: u64, pinned: bool) {
        self.recoveries.granted(self.member, size, pinned);
    }

    /// To the user, running out of pinned memory looks like a full card.
    pub fn pinning_failed(&self, card: &Card, size: u64, code: CUresult) {
        self.record(card, size, Refuser::PinnedHost, code);
    }

    fn record(&self, card: &Card, size: u64, refuser: Refuser, code: CUresult) {
        if is_misuse(code) {
            return;
        }
        card.ledger.sweep_if_due();
        let refusal = Refusal {
            card: card.id,
            size,
            at_least: false,
            caller: self.attribution.caller(),
            phase: self.attribution.phase(),
            refuser,
            code,
            limit: self.budgets.own(card).ceiling(),
            total: self.budgets.totals(card).1,
            real_free: self.contexts.real_free(card),
        };
        let id = self.member.record_refusal(&refusal);
        self.recoveries.refused(id, &refusal);
        self.log(card, &refusal);
    }

    fn log(&self, card: &Card, refusal: &Refusal) {
        let mut said = lock(&self.sizes_said);
        // The driver's own refusals are no news of ours.
        let aloud = refusal.refuser == Refuser::Vramcap
            && said.len() < SAID_ALOUD
            && !said.contains(&refusal.size);
        said.extend(aloud.then_some(refusal.size));
        let more = match said.len() {
            SAID_ALOUD => "; further refusals are logged at debug",
            _ => "",
        };
        drop(said);
        if aloud {
            warn!("{}{more}", self.describe(card, refusal));
        } else {
            debug!("{}", self.describe(card, refusal));
        }
    }

    fn describe(&self, card: &Card, refusal: &Refusal) -> String {
        let (size, device) = (Asked(refusal.size), card.ledger.identity(card.id).index);
        if refusal.refuser != Refuser::Vramcap {
            let code = refusal.code;
            return format!("the driver failed {size} on device {device} with error {code}");
        }
        let (group, own) = self.budgets.group_and_own(card);
        let own_binds = card.account.held().saturating_add(refusal.size) > own.ceiling()
            && own.ceiling() < group.ceiling();
        let (used, limit) = if own_binds {
            (Human(card.account.held()), Human(own.ceiling()))
        } else {
            (Human(card.ledger.used(card.id)), Human(group.ceiling()))
        };
        let mut line = format!("refused {size} on device {device}: {used} of {limit} in use");
        let wanted_free = refusal.size.saturating_add(own.headroom);
        if let Some(free) = refusal.real_free.filter(|free| *free < wanted_free) {
            line += &format!(", {} really free", Human(free));
            if own.headroom > 0 {
                line += &format!(", {} of headroom to keep", Human(own.headroom));
            }
        }
        line
    }
}
