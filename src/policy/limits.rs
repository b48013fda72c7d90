//! The limits in force: those of each level, with whatever this process has asked for on top.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use tracing::{error, info, warn};
use vramcap_core::account::Membership;
use vramcap_core::history::{History, LimitHistory};
use vramcap_core::ledger::{Ceilings, InForce, Link};
use vramcap_core::overhead::PLAUSIBLE;
use vramcap_core::rule::Room;
use vramcap_core::settings::{Budget, FromRun, Key, Limits, Settings, warnings};
use vramcap_core::store::StoreError;
use vramcap_core::units::{Human, ValueError};

use super::base::lock;
use super::device::{Card, Contexts};
use crate::driver::context;

/// What a card's limits were worked out from.
#[derive(Clone, Copy, PartialEq)]
struct Version {
    real_total: u64,
    sets: u64,
    edits: u64,
}

pub struct Budgets {
    from_run: &'static FromRun,
    member: &'static Membership,
    contexts: &'static Contexts,
    /// Stands in for a group's budget if that is damaged.
    fallback: Budget,
    /// What this process's settings ask for beyond those that its groups were made with.
    asked: Vec<Budget>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Limits lowered through the C API, by token.
    lowered: BTreeMap<u64, Budget>,
    /// Counts the changes to those.
    edits: u64,
    /// By card. Budgets are stored as text, which is too slow to parse for each request.
    known: FxHashMap<usize, (Version, Arc<InForce>)>,
}

impl Budgets {
    pub fn new(
        settings: &'static Settings,
        member: &'static Membership,
        contexts: &'static Contexts,
    ) -> Result<Self, StoreError> {
        let asked = member.chain().asked_by(settings)?;
        Ok(Self {
            from_run: &settings.from_run,
            member,
            contexts,
            fallback: settings.founding_budget().clone(),
            asked,
            state: Mutex::default(),
        })
    }

    pub fn own(&self, card: &Card) -> Limits {
        self.in_force(card).own
    }

    pub fn in_force(&self, card: &Card) -> Arc<InForce> {
        if let Err(cause) = self.member.chain().follow_policy() {
            warn!("keeping to the machine's policy as it was: {cause}");
        }
        let state = lock(&self.state);
        let version = Version {
            real_total: card.real_total(),
            sets: self.member.chain().generation(),
            edits: state.edits,
        };
        let earlier = match state.known.get(&card.id.index()) {
            Some((known, in_force)) if *known == version => return in_force.clone(),
            earlier => earlier.cloned(),
        };
        let asked = self.asked.iter().chain(state.lowered.values());
        let asked: Vec<Budget> = asked.cloned().collect();
        drop(state);
        let in_force = Arc::new(self.work_out(card, &asked, earlier.is_none()));
        let (index, now) = (card.identity().index, Human(in_force.own.ceiling()));
        match earlier.map(|(known, it)| (known.sets, Human(it.own.ceiling()))) {
            Some((sets, before)) if sets != version.sets && before.0 != now.0 => warn!(
                "`vramcap set` or the machine's policy has changed the limit on device {index} from {before} to {now}"
            ),
            _ => info!(
                "device {index}: ceiling {now} of {}",
                Human(card.real_total())
            ),
        }
        let known = (version, in_force.clone());
        lock(&self.state).known.insert(card.id.index(), known);
        in_force
    }

    /// What the rule would grant within `ceilings`, leaving `margin` and all reserves really free.
    pub fn room(
        &self,
        card: &Card,
        (ceilings, margin): (&Ceilings, u64),
        real_free: impl FnOnce() -> Option<u64>,
    ) -> Room {
        let around = card.account.surroundings(&self.in_force(card).ceilings());
        card.account
            .room(ceilings, around.really_free(margin, real_free))
    }

    /// The same as [`Self::totals`], for showing to the program. With headroom, WSL's driver must have
    /// its say first, in a context that is made for the purpose if the budget has room for one.
    pub fn totals_to_show(&self, card: &Card) -> Ceilings {
        let in_force = self.in_force(card);
        let borrow = || {
            let cost = card.account.widest().context_cost().unwrap_or(PLAUSIBLE);
            let _room = card.account.claim(cost, &in_force.ceilings())?;
            let measure = || Ok(card.measure_what_nvml_misses());
            let within = || context::within_primary(card.device(), measure);
            card.account.while_starting_context(within).ok()?
        };
        if in_force.own.headroom > 0 {
            card.ask_what_nvml_misses(|| self.contexts.missed_by_nvml(card).or_else(borrow));
        }
        self.totals(card)
    }

    /// The total that is shown, and each level's. A parent's `others` would include its own members.
    pub fn totals(&self, card: &Card) -> Ceilings {
        let in_force = self.in_force(card);
        if in_force.own.headroom > 0 {
            // With neither NVML nor a context, only a context of our own can tell.
            let borrow = || context::within_primary(card.device(), context::free_memory).ok();
            card.take_first_look(|| self.contexts.real_free(card).or_else(borrow));
        }
        let mut totals = in_force.each(|level| level.total(0));
        totals.own = in_force.own.total(card.others());
        totals.links[0] = in_force.each(|level| level.total(card.others())).links[0];
        totals
    }

    /// One for each link of the chain.
    pub fn of_links(&self) -> Vec<Budget> {
        let budget = |link: &Link| {
            link.ledger.budget().in_force().unwrap_or_else(|cause| {
                error!(
                    "the group's state is damaged ({cause}); keeping to this process's own settings"
                );
                self.fallback.clone()
            })
        };
        self.member.chain().links.iter().map(budget).collect()
    }

    /// Every budget that binds this process from its start.
    pub fn all(&self) -> Vec<Budget> {
        [self.of_links(), self.asked.clone()].concat()
    }

    /// Each is said once for the whole group.
    pub fn warn(&self, warnings: Vec<String>) {
        let is_heard = |_: &_| tracing::enabled!(tracing::Level::WARN);
        for warning in warnings.into_iter().filter(is_heard) {
            if History(self.member.ledger()).is_first_to_say(&warning) {
                warn!("{warning}");
            }
        }
    }

    pub fn card_is_used(&self, card: &Card) {
        card.account.note_context();
        self.warn(warnings::on_leaving_its_cards(
            self.from_run,
            &card.identity(),
        ));
        self.warn(warnings::on_card(
            &self.all(),
            &self.own(card),
            &card.identity(),
        ));
    }

    fn work_out(&self, card: &Card, asked: &[Budget], is_first: bool) -> InForce {
        let in_force = self
            .member
            .chain()
            .in_force(&self.of_links(), asked, &card.identity());
        for (key, value) in in_force.ignored.iter().filter(|_| is_first) {
            warn!("{}", warnings::on_ignored(*key, value));
        }
        for (entry, above) in card.account.entries().zip(&in_force.above) {
            LimitHistory(entry).note_limits_above(above);
        }
        in_force
    }

    /// Binds this process to `limit` until the returned token is restored.
    pub fn lower(&self, limit: &str) -> Result<u64, ValueError> {
        let mut budget = Budget::default();
        budget.set(Key::Limit, limit)?;
        let mut state = lock(&self.state);
        state.edits += 1;
        let token = state.edits;
        state.lowered.insert(token, budget);
        Ok(token)
    }

    /// False if there is no such token.
    pub fn restore(&self, token: u64) -> bool {
        let mut state = lock(&self.state);
        state.edits += 1;
        state.lowered.remove(&token).is_some()
    }
}
