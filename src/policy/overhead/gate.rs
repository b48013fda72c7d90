//! Lets a new context in: like a block where its cost is known, and else while there is any room.

use std::time::{Duration, Instant};

use vramcap_core::account::Claim;
use vramcap_core::overhead::CONTEXT_BOUND;
use vramcap_core::units::Kind;

use super::Probe;
use crate::driver::Outcome;
use crate::policy::device::Card;

/// A member that is stopped or killed in its turn holds the others up for this long.
const TURN_US: u64 = 3_000_000;
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Runs `make` with what is set aside for the context, and its cost if that is known. False, with
/// nothing made, once the context is no longer `is_needed`.
///
/// Contexts are made one at a time while the cost is unknown, or they would be measured together and
/// pass the ceiling together. So they are in a container, where a member finds its entry in NVML's
/// list as the one that has just appeared.
pub fn admit(
    probe: &Probe,
    card: &'static Card,
    fixed: Option<u64>,
    is_needed: impl Fn() -> bool,
    make: impl FnOnce(Claim<'static>, Option<u64>) -> Outcome,
) -> Outcome<bool> {
    let measured = || {
        card.account
            .entries_and_root()
            .find_map(|it| it.context_cost())
    };
    let (known, widest) = (|| fixed.or_else(measured), card.account.widest());
    let has_aliases = || {
        widest
            .ledger
            .members()
            .iter()
            .any(|it| it.is_listed_under_an_alias())
    };
    let may_overlap = || fixed.is_some() || (known().is_some() && !has_aliases());
    let (started, mut end_turn) = (Instant::now(), None);
    let must_wait = || is_needed() && !may_overlap() && started.elapsed() < LONGEST_WAIT;
    while end_turn.is_none() && must_wait() {
        end_turn = widest.take_turn(TURN_US);
        if end_turn.is_none() {
            std::thread::sleep(Duration::from_millis(1) + started.elapsed() / 20);
        }
    }
    let made = is_needed().then(|| {
        let cost = known().or_else(|| cost_beside_reserves(probe, card));
        let request = probe
            .admission
            .request(card, cost.unwrap_or(0), Kind::Overhead);
        make(request.admit_overhead(cost)?, cost)
    });
    end_turn.into_iter().for_each(|end| end());
    made.transpose().map(|made| made.is_some())
}

/// A first context may pass its own limit, but must not stay in what another group has reserved.
fn cost_beside_reserves(probe: &Probe, card: &'static Card) -> Option<u64> {
    let request = probe.admission.request(card, 0, Kind::Overhead);
    let room = card.account.room(&request.ceilings, None);
    let is_at_risk = room.is_cut_by_reserves && (1..CONTEXT_BOUND).contains(&room.bytes);
    let [came, went] = is_at_risk.then(|| probe.scratch_context(card))??;
    Some(came.min(went))
}
