//! The one sequence behind every request: claim, call the driver, then commit or refuse.
//!
//! It knows no kind of memory. The caller says what the request costs, and commits the claim
//! to its own record; what can be given back to make room is behind [`Reclaim`].

use std::sync::OnceLock;

use vramcap_core::account::Claim;
use vramcap_core::history::Work;
use vramcap_core::ledger::{Ceilings, NameId};
use vramcap_core::settings::Limits;
use vramcap_core::units::Kind;
use vramcap_core::units::MIB;

use super::attribution::Attribution;
use super::device::{Card, Contexts};
use super::limits::Budgets;
use super::refusals::{Denial, Refusals, Wanted};
use crate::driver::Outcome;
use crate::driver::abi::CUDA_ERROR_OUT_OF_MEMORY;

/// With spill on, this much is kept for what the driver takes by itself, which cannot spill.
pub const DRIVER_MARGIN: u64 = 256 * MIB;

pub trait Reclaim: Sync {
    /// The card's use is about to grow by `bytes`: a chance to correct stale charges first.
    fn before_growth(&self, card: &'static Card, bytes: u64, ceilings: &Ceilings);
    /// Gives back all that is idle, and drops charges that have gone stale.
    fn give_back_idle(&self, card: &'static Card);
    /// The driver has run out. Says whether there was anything to give back to it.
    fn relieve_driver(&self, card: &'static Card) -> bool;
}

pub struct Admission {
    pub(super) contexts: &'static Contexts,
    pub(super) budgets: &'static Budgets,
    pub(super) attribution: &'static Attribution,
    pub(super) refusals: &'static Refusals,
    /// Set last, because what is reclaimed from needs admission in its turn.
    pub(super) reclaim: OnceLock<&'static dyn Reclaim>,
}

#[derive(Clone, Copy)]
pub struct Request {
    admission: &'static Admission,
    pub card: &'static Card,
    pub size: u64,
    pub kind: Kind,
    /// What earlier pieces of the same request have been granted.
    pub granted: u64,
    /// This process's own limits when the request came.
    pub limits: Limits,
    pub ceilings: Ceilings,
    /// What it must leave really free.
    pub margin: u64,
}

impl Admission {
    pub fn request(&'static self, card: &'static Card, size: u64, kind: Kind) -> Request {
        let in_force = self.budgets.in_force(card);
        let (limits, ceilings) = (in_force.own, in_force.ceilings());
        Request {
            admission: self,
            card,
            size,
            kind,
            granted: 0,
            limits,
            ceilings,
            margin: limits.headroom,
        }
    }
}

impl Request {
    /// Claims `cost` and makes the program's call. Giving back what is idle can change the cost.
    pub fn place<T>(
        &self,
        cost: impl Fn() -> u64,
        call: impl Fn() -> Outcome<T>,
    ) -> Result<(T, Claim<'static>), Denial> {
        let (card, reclaim, bytes) = (self.card, self.admission.reclaim.wait(), cost());
        reclaim.before_growth(card, bytes, &self.ceilings);
        let claim = self.claim(bytes).or_else(|| {
            reclaim.give_back_idle(card);
            // The first try has swept the dead away.
            self.if_really_free(
                card.account
                    .claim_without_sweeping(cost(), &self.ceilings)?,
            )
        });
        let claim = claim.ok_or(Denial::Ours)?;
        // A process that only watches must not change what happens.
        let is_relieved = || self.limits.is_capped() && reclaim.relieve_driver(card);
        let made = match call() {
            Err(CUDA_ERROR_OUT_OF_MEMORY) if is_relieved() => call(),
            made => made,
        };
        Ok((made.map_err(Denial::Drivers)?, claim))
    }

    /// The same request under other bounds.
    pub fn within(&self, ceilings: Ceilings, margin: u64) -> Self {
        Self {
            ceilings,
            margin,
            ..*self
        }
    }

    /// For what the driver takes by itself: `cost` if that is known, and else any room at all.
    pub fn admit_overhead(&self, cost: Option<u64>) -> Outcome<Claim<'static>> {
        // Spill fills the card to its ceiling, and is no reason to fail a load.
        let allowance = if self.limits.spill > 0 {
            DRIVER_MARGIN
        } else {
            0
        };
        let margin = if cost.is_some() && allowance == 0 {
            self.margin
        } else {
            0
        };
        let request = self.within(self.ceilings.raised_by(allowance), margin);
        let placed = request.place(|| cost.unwrap_or(1), || Ok(()));
        let ((), mut claim) = placed.or_else(|denial| self.answer(Err(denial)))?;
        if cost.is_none() {
            claim.resize(0);
        }
        Ok(claim)
    }

    /// Records how the request ended, and gives the program's answer.
    pub fn answer<T>(&self, ending: Result<T, Denial>) -> Outcome<T> {
        let refusals = self.admission.refusals;
        let wanted = Wanted {
            granted: self.granted,
            ..Wanted::of(self.size, Some(self.kind))
        };
        ending
            .inspect(|_| refusals.granted(self.size, false))
            // A handle may be one piece of a request, which counts once it is mapped.
            .inspect(|_| {
                if ![Kind::Vmm, Kind::Overhead].contains(&self.kind) {
                    refusals.worked(Work::Grant)
                }
            })
            .map_err(|denial| refusals.refuse(self.card, wanted, denial))
    }

    /// The library to name as the holder of `bytes` that this request takes.
    pub fn holder(&self, bytes: u64) -> NameId {
        self.admission.attribution.holder(bytes)
    }

    pub fn real_free(&self) -> Option<u64> {
        self.admission.contexts.real_free(self.card)
    }

    /// Sets `bytes` aside if they fit as things stand.
    pub fn claim(&self, bytes: u64) -> Option<Claim<'static>> {
        self.if_really_free(self.card.account.claim(bytes, &self.ceilings)?)
    }

    /// The most that could be claimed now.
    pub fn room(&self) -> u64 {
        let (account, ceilings) = (&self.card.account, &self.ceilings);
        let around = account.surroundings(ceilings);
        let free = around.really_free(self.margin, || self.real_free());
        account.room(ceilings, free).bytes
    }

    fn if_really_free(&self, claim: Claim<'static>) -> Option<Claim<'static>> {
        match claim.bytes() {
            0 => Some(claim),
            _ => claim.if_the_card_has_it(&self.ceilings, self.margin, || self.real_free()),
        }
    }

    /// Whether use is more than `allowance` past what may be used, even with all that is idle gone.
    pub fn is_past(&self, allowance: u64) -> bool {
        let least_free = self.margin.saturating_sub(allowance);
        let is_past = || {
            self.card.account.is_above(&self.ceilings, allowance)
                || (least_free > 0 && self.real_free().is_some_and(|free| free < least_free))
        };
        is_past() && {
            self.card.account.sweep(&self.ceilings);
            self.admission.reclaim.wait().give_back_idle(self.card);
            is_past()
        }
    }
}
