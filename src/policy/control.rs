//! The limits in force: the group's, with whatever this process has asked for on top.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use tracing::{error, info, warn};
use vramcap_core::budget::{Budget, Limits};
use vramcap_core::ledger::{Ceilings, Ledger, NameId};
use vramcap_core::per_device::Identity;
use vramcap_core::settings::{Key, Settings};
use vramcap_core::size::Human;

use super::card::Card;
use super::{Process, lock};

pub(super) struct Control {
    /// What this process's settings ask for beyond those that its group was made with.
    asked: Vec<Budget>,
    /// Limits lowered through the C API, by token.
    lowered: Mutex<Vec<(u64, Budget)>>,
    generation: AtomicU64,
    phase: Mutex<NameId>,
}

impl Control {
    pub(super) fn new(settings: &Settings, ledger: &Ledger) -> Result<Self, String> {
        let founding = ledger.founding_budget()?;
        let budgets = settings.enclosing.iter().chain([&settings.budget]);
        Ok(Self {
            asked: budgets.map(|budget| budget.beyond(&founding)).collect(),
            lowered: Mutex::default(),
            generation: AtomicU64::new(1),
            phase: Mutex::default(),
        })
    }
}

/// The group's limits bind what all members hold; this process's own bind what it holds.
#[derive(Clone, Copy)]
pub(super) struct InForce {
    pub group: Limits,
    pub own: Limits,
}

impl InForce {
    pub(super) fn ceilings(&self) -> Ceilings {
        // With spill on, a driver that grants more than the card has must not get the chance.
        if !self.own.is_capped() && self.own.spill == 0 {
            return Ceilings::NONE;
        }
        Ceilings {
            group: self.group.ceiling(),
            own: self.own.ceiling(),
        }
    }
}

/// What every allocation needs of the limits.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub ceilings: Ceilings,
    pub headroom: u64,
    pub spills: bool,
}

impl Terms {
    /// Whether growth has to be checked against what is really free.
    #[inline]
    pub(super) fn minds_real_free(&self) -> bool {
        self.headroom > 0 || self.spills
    }
}

/// A card's limits, worked out again whenever a generation has moved.
#[derive(Default)]
pub(super) struct LimitCache {
    generation: AtomicU64,
    in_force: Mutex<Option<InForce>>,
    // Copies that the steady path reads with no lock.
    group_ceiling: AtomicU64,
    own_ceiling: AtomicU64,
    headroom: AtomicU64,
    spills: AtomicBool,
}

impl Process {
    #[inline]
    fn generation(&self) -> u64 {
        self.ledger()
            .generation()
            .wrapping_add(self.control.generation.load(Acquire))
    }

    /// Returns a number that no other change has had.
    pub(super) fn limits_changed(&self) -> u64 {
        self.control.generation.fetch_add(1, Release)
    }

    #[inline]
    pub(super) fn terms(&self, card: &Card) -> Terms {
        let cache = &card.limits;
        if cache.generation.load(Acquire) != self.generation() {
            self.limits(card);
        }
        Terms {
            ceilings: Ceilings {
                group: cache.group_ceiling.load(Relaxed),
                own: cache.own_ceiling.load(Relaxed),
            },
            headroom: cache.headroom.load(Relaxed),
            spills: cache.spills.load(Relaxed),
        }
    }

    pub(super) fn limits(&self, card: &Card) -> InForce {
        let cache = &card.limits;
        let mut cached = lock(&cache.in_force);
        let generation = self.generation();
        if let Some(in_force) = cached.filter(|_| cache.generation.load(Relaxed) == generation) {
            return in_force;
        }
        let in_force = self.work_out(&self.ledger().identity(card.id), cached.is_none());
        let ceilings = in_force.ceilings();
        cache.group_ceiling.store(ceilings.group, Relaxed);
        cache.own_ceiling.store(ceilings.own, Relaxed);
        cache.headroom.store(in_force.own.headroom, Relaxed);
        cache.spills.store(in_force.own.spill > 0, Relaxed);
        cache.generation.store(generation, Release);
        *cached.insert(in_force)
    }

    #[cold]
    fn work_out(&self, card: &Identity, first_time: bool) -> InForce {
        let budget = self.ledger().budget().unwrap_or_else(|cause| {
            error!(
                "the group's state is damaged ({cause}); keeping to this process's own settings"
            );
            self.settings.founding_budget().clone()
        });
        let group = budget.limits(card);
        let mut own = group;
        let mut ignored = Vec::new();
        for asked in self
            .control
            .asked
            .iter()
            .chain(lock(&self.control.lowered).iter().map(|(_, budget)| budget))
        {
            ignored.extend(
                own.loosened_by(asked, card)
                    .into_iter()
                    .map(|key| (key.name(), asked.spell(key))),
            );
            own = own.tightened(asked, card);
        }
        ignored.dedup();
        for (key, value) in ignored.iter().filter(|_| first_time) {
            warn!(
                "{key} {value} has no effect: the group's is stricter, and only `vramcap set` can loosen that"
            );
        }
        if own.ceiling() == 0 {
            warn!(
                "headroom {} leaves nothing of device {}",
                Human(own.headroom),
                card.index
            );
        }
        info!(
            "device {} ({}): ceiling {} of {}",
            card.index,
            card.uuid,
            Human(own.ceiling()),
            Human(card.real_total)
        );
        InForce { group, own }
    }

    /// Binds this process to `limit` until the returned token is restored.
    pub fn lower_limit(&self, limit: &str) -> Result<u64, String> {
        let mut budget = Budget::default();
        budget
            .set(Key::Limit, limit)
            .map_err(|cause| format!("invalid limit {limit:?}: {cause}"))?;
        let mut lowered = lock(&self.control.lowered);
        let token = self.limits_changed();
        lowered.push((token, budget));
        Ok(token)
    }

    /// False if there is no such token.
    pub fn restore_limit(&self, token: u64) -> bool {
        let mut lowered = lock(&self.control.lowered);
        self.limits_changed();
        lowered.extract_if(.., |(given, _)| *given == token).count() > 0
    }

    pub fn reset_peak(&self) {
        self.ledger()
            .cards()
            .into_iter()
            .for_each(|card| self.ledger().reset_recent_peak(card));
    }

    /// Begins a phase, or with no name ends one.
    pub fn mark_phase(&self, name: Option<&str>) {
        let phase = name.map_or(NameId::UNKNOWN, |name| self.ledger().intern(name));
        *lock(&self.control.phase) = phase;
        self.ledger().mark_phase(phase);
    }

    pub(super) fn phase(&self) -> NameId {
        *lock(&self.control.phase)
    }
}
