//! The limits in force: those of each level, with whatever this process has asked for on top.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use tracing::{error, info, warn};
use vramcap_core::budget::{Budget, Limits};
use vramcap_core::in_force::InForce;
use vramcap_core::ledger::{Ceilings, Ledger, Member};
use vramcap_core::settings::{Key, Policy, Settings};
use vramcap_core::size::Human;
use vramcap_core::warnings;

use super::base::lock;
use super::device::{Card, Contexts};
use crate::driver::context;

/// What a card's limits were worked out from.
#[derive(Clone, Copy, PartialEq)]
struct Version {
    card: usize,
    real_total: u64,
    sets: u64,
    edits: u64,
}

thread_local! {
    /// What this thread found last, so that threads do not queue for the lock at every request.
    static LATEST: Cell<Option<(Version, (Limits, Ceilings))>> = const { Cell::new(None) };
}

pub struct Budgets {
    pub policy: Policy,
    member: &'static Member,
    contexts: &'static Contexts,
    /// Stands in for a group's budget if that is damaged.
    fallback: Budget,
    /// What this process's settings ask for beyond those that its groups were made with.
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
    known: FxHashMap<usize, (Version, Arc<InForce>)>,
}

impl Budgets {
    pub fn new(
        settings: &Settings,
        policy: Policy,
        member: &'static Member,
        contexts: &'static Contexts,
    ) -> Result<Self, String> {
        let mut asked = [&settings.enclosing, &[settings.budget.clone()][..]].concat();
        for group in &member.chain().groups {
            let founding = group.founding_budget()?;
            asked = asked.iter().map(|it| it.beyond(&founding)).collect();
        }
        Ok(Self {
            policy,
            member,
            contexts,
            fallback: settings.founding_budget().clone(),
            asked,
            edits: AtomicU64::new(0),
            state: Mutex::default(),
        })
    }

    fn version(&self, card: &Card) -> Version {
        let generations = self.member.chain().groups.iter().map(Ledger::generation);
        Version {
            card: &raw const *card as usize,
            real_total: card.real_total(),
            sets: generations.fold(0, u64::wrapping_add),
            edits: self.edits.load(SeqCst),
        }
    }

    /// This process's own limits, and what is enforced at each level.
    pub fn enforced(&self, card: &Card) -> (Limits, Ceilings) {
        let version = self.version(card);
        let latest = LATEST.get().filter(|(known, _)| *known == version);
        latest.map_or_else(|| self.refresh(card, version), |(_, enforced)| enforced)
    }

    #[cold]
    fn refresh(&self, card: &Card, version: Version) -> (Limits, Ceilings) {
        let in_force = self.in_force(card);
        let enforced = (in_force.own, in_force.ceilings());
        LATEST.set(Some((version, enforced)));
        enforced
    }

    pub fn own(&self, card: &Card) -> Limits {
        self.enforced(card).0
    }

    pub fn in_force(&self, card: &Card) -> Arc<InForce> {
        let (state, version) = (lock(&self.state), self.version(card));
        let earlier = match state.known.get(&card.id.index()) {
            Some((known, in_force)) if *known == version => return in_force.clone(),
            earlier => earlier.cloned(),
        };
        let asked = self.asked.iter().chain(state.lowered.values());
        let asked: Vec<Budget> = asked.cloned().collect();
        drop(state);
        let in_force = Arc::new(self.work_out(card, &asked, earlier.is_none()));
        let (index, ceiling) = (card.identity().index, in_force.own.ceiling());
        match earlier {
            Some((known, before))
                if known.sets != version.sets && before.own.ceiling() != ceiling =>
            {
                let (before, now) = (Human(before.own.ceiling()), Human(ceiling));
                warn!(
                    "`vramcap set` has changed the limit on device {index} from {before} to {now}"
                );
            }
            _ => info!(
                "device {index}: ceiling {} of {}",
                Human(ceiling),
                Human(card.real_total())
            ),
        }
        let known = (version, in_force.clone());
        lock(&self.state).known.insert(card.id.index(), known);
        in_force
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
        totals.groups[0] = in_force.groups[0].total(card.others());
        totals
    }

    /// The budget of each group, from this process's own upwards.
    fn of_groups(&self) -> Vec<Budget> {
        let budget = |group: &Ledger| {
            group.budget().unwrap_or_else(|cause| {
                error!(
                    "the group's state is damaged ({cause}); keeping to this process's own settings"
                );
                self.fallback.clone()
            })
        };
        self.member.chain().groups.iter().map(budget).collect()
    }

    /// Every budget that binds this process from its start.
    pub fn all(&self) -> Vec<Budget> {
        [
            self.of_groups(),
            self.asked.clone(),
            vec![self.policy.budget.clone()],
        ]
        .concat()
    }

    /// Each is said once for the whole group.
    pub fn warn(&self, warnings: Vec<String>) {
        let is_heard = |_: &_| tracing::enabled!(tracing::Level::WARN);
        for warning in warnings.into_iter().filter(is_heard) {
            if self.member.ledger().is_first_to_say(&warning) {
                warn!("{warning}");
            }
        }
    }

    pub fn card_is_used(&self, card: &Card) {
        self.warn(warnings::on_card(
            &self.all(),
            &self.own(card),
            &card.identity(),
        ));
    }

    fn work_out(&self, card: &Card, asked: &[Budget], is_first: bool) -> InForce {
        let (groups, identity) = (self.of_groups(), card.identity());
        let (in_force, ignored) = InForce::of(&groups, &self.policy, asked, &identity);
        for (key, value) in ignored.iter().filter(|_| is_first) {
            let key = key.name();
            warn!(
                "{key} {value} has no effect: the group's is stricter, and only `vramcap set` can loosen that"
            );
        }
        for (level, (ledger, id)) in card.account.in_each_ledger().enumerate() {
            // A nested run's tree lies below all the groups.
            let above = groups.get(level + 1..).unwrap_or(&groups);
            ledger.note_limits_above(id, &InForce::of(above, &self.policy, &[], &identity).0.own);
        }
        in_force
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
