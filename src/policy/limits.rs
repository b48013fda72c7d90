//! The limits in force: the group's, with whatever this process has asked for on top.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashMap;
use tracing::{error, info, warn};
use vramcap_core::budget::{Budget, Limits};
use vramcap_core::ledger::Ledger;
use vramcap_core::per_device::Identity;
use vramcap_core::settings::{Key, Settings};
use vramcap_core::size::Human;

use super::base::lock;
use super::device::{Card, Contexts};
use crate::driver::context;

/// What the limits on a card were worked out from, and the group's and our own.
type Known = ([u64; 4], (Limits, Limits));

thread_local! {
    /// What this thread found last, so that threads do not queue for the lock at every request.
    static LATEST: Cell<Option<Known>> = const { Cell::new(None) };
}

pub struct Budgets {
    contexts: &'static Contexts,
    /// Stands in for the group's budget if that is damaged.
    fallback: Budget,
    /// What this process's settings ask for beyond those that its group was made with.
    asked: Vec<Budget>,
    /// Counts the changes to the lowered limits.
    edits: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Limits lowered through the C API, by token.
    lowered: BTreeMap<u64, Budget>,
    /// By card.
    known: FxHashMap<usize, Known>,
}

impl Budgets {
    pub fn new(
        settings: &Settings,
        ledger: &Ledger,
        contexts: &'static Contexts,
    ) -> Result<Self, String> {
        let founding = ledger.founding_budget()?;
        let budgets = settings.enclosing.iter().chain([&settings.budget]);
        Ok(Self {
            contexts,
            fallback: settings.founding_budget().clone(),
            asked: budgets.map(|budget| budget.beyond(&founding)).collect(),
            edits: AtomicU64::new(0),
            state: Mutex::default(),
        })
    }

    /// The group's limits, which bind what all members hold, and this process's own.
    pub fn group_and_own(&self, card: &Card) -> (Limits, Limits) {
        let (address, edits) = (&raw const *card as u64, self.edits.load(SeqCst));
        let version = [address, card.ledger.generation(), card.real_total(), edits];
        let latest = LATEST.get().filter(|(known, _)| *known == version);
        let known = latest.unwrap_or_else(|| (version, self.look_up(card, version)));
        LATEST.set(Some(known));
        known.1
    }

    fn look_up(&self, card: &Card, version: [u64; 4]) -> (Limits, Limits) {
        let state = lock(&self.state);
        let is_first = match state.known.get(&card.id.index()) {
            Some((known, limits)) if *known == version => return *limits,
            known => known.is_none(),
        };
        let lowered: Vec<Budget> = state.lowered.values().cloned().collect();
        drop(state);
        let limits = self.work_out(card, &lowered, is_first);
        let mut state = lock(&self.state);
        state.known.insert(card.id.index(), (version, limits));
        limits
    }

    pub fn own(&self, card: &Card) -> Limits {
        self.group_and_own(card).1
    }

    /// The totals that are shown: the group's, and this process's own.
    pub fn totals(&self, card: &Card) -> (u64, u64) {
        let (group, own) = self.group_and_own(card);
        if own.headroom > 0 {
            // With neither NVML nor a context, only a context of our own can tell.
            let borrow = || context::within_primary(card.device(), context::free_memory).ok();
            card.take_first_look(|| self.contexts.real_free(card).or_else(borrow));
        }
        (group.total(card.others()), own.total(card.others()))
    }

    fn work_out(&self, card: &Card, lowered: &[Budget], is_first: bool) -> (Limits, Limits) {
        let budget = card.ledger.budget().unwrap_or_else(|cause| {
            error!(
                "the group's state is damaged ({cause}); keeping to this process's own settings"
            );
            self.fallback.clone()
        });
        let card = card.ledger.identity(card.id);
        let group = budget.limits(&card);
        let (mut own, mut ignored) = (group, Vec::new());
        for asked in self.asked.iter().chain(lowered) {
            let looser = own.loosened_by(asked, &card).into_iter();
            ignored.extend(looser.map(|key| (key.name(), asked.spell(key))));
            own = own.tightened(asked, &card);
        }
        ignored.dedup();
        for (key, value) in ignored.iter().filter(|_| is_first) {
            warn!(
                "{key} {value} has no effect: the group's is stricter, and only `vramcap set` can loosen that"
            );
        }
        announce(&card, &own);
        (group, own)
    }

    /// Binds this process to `limit` until the returned token is restored.
    pub fn lower(&self, limit: &str) -> Result<u64, String> {
        let mut budget = Budget::default();
        budget
            .set(Key::Limit, limit)
            .map_err(|cause| format!("invalid limit {limit:?}: {cause}"))?;
        let mut state = lock(&self.state);
        let token = self.edits.fetch_add(1, SeqCst) + 1;
        state.lowered.insert(token, budget);
        Ok(token)
    }

    /// False if there is no such token.
    pub fn restore(&self, token: u64) -> bool {
        let mut state = lock(&self.state);
        self.edits.fetch_add(1, SeqCst);
        state.lowered.remove(&token).is_some()
    }
}

fn announce(card: &Identity, limits: &Limits) {
    let (index, uuid) = (card.index, &card.uuid);
    if limits.ceiling() == 0 {
        let headroom = Human(limits.headroom);
        warn!("headroom {headroom} leaves nothing of device {index}");
    }
    let (ceiling, total) = (Human(limits.ceiling()), Human(card.real_total));
    info!("device {index} ({uuid}): ceiling {ceiling} of {total}");
}
