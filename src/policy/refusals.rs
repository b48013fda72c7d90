//! Says no: records it, logs it once, and notices when the program recovers.

use std::sync::Mutex;

use tracing::{debug, warn};
use vramcap_core::account::{Membership, Recoveries};
use vramcap_core::history::{LimitHistory, Refusal, Work};
use vramcap_core::ledger::ReallyFree;
use vramcap_core::units::Kind;
use vramcap_core::units::{Asked, Human};
use vramcap_report::{BudgetHit, BudgetLevel, OTHER_USERS, Refuser};

use super::attribution::Attribution;
use super::base::{ABSURD, lock};
use super::device::{Card, Contexts};
use super::limits::Budgets;
use crate::driver::abi::*;
use crate::driver::device;
use crate::driver::stream::is_capture_error;

/// Allocators probe by failing, so only this many different refusals are said aloud.
const SAID_ALOUD: usize = 5;

pub struct Refusals {
    member: &'static Membership,
    contexts: &'static Contexts,
    budgets: &'static Budgets,
    attribution: &'static Attribution,
    recoveries: Recoveries,
    sizes_said: Mutex<Vec<u64>>,
    /// Those made on purpose, each with the size asked for, until the program asks again.
    unrepeated: Mutex<Vec<(&'static Card, u64, Refusal)>>,
}

/// What a program asked for.
#[derive(Clone, Copy)]
pub struct Wanted {
    /// 0 is a size that nobody knows.
    pub size: u64,
    pub kind: Option<Kind>,
    /// What earlier pieces of the same request have been granted.
    pub granted: u64,
}

impl Wanted {
    pub fn of(size: u64, kind: Option<Kind>) -> Self {
        Self {
            size,
            kind,
            granted: 0,
        }
    }
}

/// Why a request was not granted.
#[derive(Clone, Copy)]
pub enum Denial {
    Ours,
    Drivers(CUresult),
    /// To make the program flush its cache and ask again. It is recorded only if it does not.
    OnPurpose,
}

impl Denial {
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
        member: &'static Membership,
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
            unrepeated: Mutex::default(),
        }
    }

    /// Records the denial, and gives the code for the program.
    pub fn refuse(&self, card: &'static Card, wanted: Wanted, denial: Denial) -> CUresult {
        let (refuser, code) = match denial {
            Denial::Drivers(code) if is_misuse(code) => return code,
            Denial::Drivers(code) => (Refuser::Driver, code),
            Denial::Ours | Denial::OnPurpose => (Refuser::Vramcap, CUDA_ERROR_OUT_OF_MEMORY),
        };
        self.asked_for(wanted.size);
        self.count_unrepeated();
        let refusal = self.describe_state(card, wanted, refuser, code);
        match denial {
            Denial::OnPurpose => lock(&self.unrepeated).push((card, wanted.size, refusal)),
            _ => self.record(card, &refusal),
        }
        code
    }

    /// A grant of device memory, or of `pinned` host memory.
    pub fn granted(&self, size: u64, pinned: bool) {
        self.asked_for(size);
        self.recoveries.granted(self.member, size, pinned);
    }

    /// The program has outlived what it was refused before.
    pub fn worked(&self, work: Work) {
        self.recoveries.worked(self.member, work);
    }

    fn asked_for(&self, size: u64) {
        lock(&self.unrepeated).retain(|(_, refused, _)| *refused != size);
    }

    /// The program has gone on to something else, so what it was refused on purpose was a refusal.
    pub fn count_unrepeated(&self) {
        let unrepeated = std::mem::take(&mut *lock(&self.unrepeated));
        for (card, _, refusal) in unrepeated {
            self.record(card, &refusal);
        }
    }

    /// To the user, running out of pinned memory looks like a full card.
    pub fn pinning_failed(&self, card: &Card, size: u64, code: CUresult) {
        if !is_misuse(code) {
            let wanted = Wanted::of(size, None);
            self.record(
                card,
                &self.describe_state(card, wanted, Refuser::PinnedHost, code),
            );
        }
    }

    fn record(&self, card: &Card, refusal: &Refusal) {
        if let Some(memory) = card.machine_memory() {
            let note = |entry| LimitHistory(entry).note_page_cache(memory.page_cache);
            card.account.entries().for_each(note);
        }
        self.recoveries
            .refused(card.account.record_refusal(refusal), refusal);
        self.log(card, refusal);
    }

    fn describe_state(
        &self,
        card: &Card,
        wanted: Wanted,
        refuser: Refuser,
        code: CUresult,
    ) -> Refusal {
        card.account.sweep_if_due();
        let (in_force, real_free) = (self.budgets.in_force(card), self.contexts.real_free(card));
        let around = card.account.surroundings(&in_force.ceilings());
        let within_reach = around.really_free(in_force.own.headroom, || real_free);
        Refusal {
            size: wanted.size.saturating_add(wanted.granted),
            granted: wanted.granted,
            caller: self.attribution.asker(),
            phase: self.attribution.phase(),
            kind: wanted.kind,
            can_spill: match wanted.kind {
                _ if card.identity().is_integrated => false,
                Some(Kind::Plain) => true,
                Some(Kind::Vmm) => !device::host_vmm(card.device()).is_empty(),
                Some(Kind::Pool) => !device::host_pools(card.device()).is_empty(),
                _ => false,
            },
            budget: (refuser == Refuser::Vramcap)
                .then(|| self.budget_hit(card, wanted.size, within_reach))
                .flatten(),
            weighing: card.account.weigh(&in_force, wanted.granted, within_reach),
            refuser,
            code,
            limit: in_force.own.ceiling(),
            total: self.budgets.totals(card).own,
            real_free,
            cards: device::all().len() as u64,
        }
    }

    /// None where it is the card itself that has no room.
    fn budget_hit(&self, card: &Card, size: u64, free: Option<ReallyFree>) -> Option<BudgetHit> {
        let cost = card.round_to_pages(size.clamp(1, ABSURD));
        let ceilings = self.budgets.in_force(card).ceilings();
        let by_other_roots = || {
            let (free, used) = (free.filter(|it| it.kept > 0)?, card.entry.held());
            let left = card.account.room(&ceilings, Some(free)).bytes;
            let whose = if free.is_kept_for_other_users {
                OTHER_USERS
            } else {
                ""
            };
            (left < cost && cost <= free.bytes).then(|| BudgetHit {
                level: BudgetLevel::Reserves,
                name: whose.into(),
                limit: used.saturating_add(left),
                used,
            })
        };
        card.account
            .budget_hit(&ceilings, cost)
            .or_else(by_other_roots)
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
        let (size, device) = (Asked(refusal.size), card.identity().index);
        if refusal.refuser != Refuser::Vramcap {
            let code = refusal.code;
            return format!("the driver failed {size} on device {device} with error {code}");
        }
        let own = self.budgets.own(card);
        let hit = refusal.budget.as_ref();
        let in_group = || (card.entry.used(), own.ceiling());
        let (used, limit) = hit.map_or_else(in_group, |hit| (hit.used, hit.limit));
        let (used, limit) = (Human(used.saturating_sub(refusal.granted)), Human(limit));
        let least = if refusal.granted > 0 { "at least " } else { "" };
        let mut line =
            format!("refused {least}{size} on device {device}: {used} of {limit} in use");
        line += &match hit.map(|hit| (hit.level, &hit.name)) {
            Some((BudgetLevel::Parent, name)) => format!(" in group {name}"),
            Some((BudgetLevel::User, name)) => format!(" in the budget of user {name}"),
            Some((BudgetLevel::Reserves, name)) if name == OTHER_USERS => {
                ", and the rest is reserved for other users".into()
            }
            Some((BudgetLevel::Reserves, _)) => {
                ", and the rest is reserved for other groups".into()
            }
            _ => String::new(),
        };
        let wanted_free = (refusal.size - refusal.granted).saturating_add(own.headroom);
        if let Some(free) = refusal.real_free.filter(|free| *free < wanted_free) {
            line += &format!(", {} really free", Human(free));
            if own.headroom > 0 {
                line += &format!(", {} of headroom to keep", Human(own.headroom));
            }
        }
        line
    }
}
