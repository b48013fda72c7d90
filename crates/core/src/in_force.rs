//! The limits that bind one process on one card, level by level.

use crate::budget::{Budget, Limits};
use crate::ledger::Ceilings;
use crate::ledger::protocol::MAX_BYTES;
use crate::per_device::Identity;
use crate::settings::{Key, Policy};

pub struct InForce {
    /// All the levels together, and what the process has asked for on top.
    pub own: Limits,
    /// Its own group's, and then those of each one above that.
    pub groups: Vec<Limits>,
    pub user: Limits,
}

impl InForce {
    /// `groups` are in the order of [`Self::groups`]. Also gives each setting in `asked` that has
    /// no effect, with its text.
    pub fn of(
        groups: &[Budget],
        policy: &Policy,
        asked: &[Budget],
        card: &Identity,
    ) -> (Self, Vec<(Key, String)>) {
        let all = [groups, std::slice::from_ref(&policy.budget)].concat();
        let (mut own, mut ignored) = (Limits::within(&all, card), Vec::new());
        for asked in asked {
            let looser = own.loosened_by(asked, card).into_iter();
            ignored.extend(looser.map(|key| (key, asked.spell(key))));
            own = own.tightened(asked, card);
        }
        ignored.dedup();
        let in_force = Self {
            own,
            groups: groups.iter().map(|budget| budget.limits(card)).collect(),
            user: policy.budget.limits(card),
        };
        (in_force, ignored)
    }

    /// One figure of each level.
    pub fn each(&self, figure: impl Fn(&Limits) -> u64) -> Ceilings {
        let group = |level: usize| self.groups.get(level).map_or(MAX_BYTES, &figure);
        Ceilings {
            own: figure(&self.own),
            groups: std::array::from_fn(group),
            root: if self.user.is_capped() {
                figure(&self.user)
            } else {
                MAX_BYTES
            },
        }
    }

    /// What is enforced.
    pub fn ceilings(&self) -> Ceilings {
        if self.own.is_capped() {
            self.each(Limits::ceiling)
        } else {
            Ceilings::NONE
        }
    }

    /// The bounds on host memory.
    pub fn spill_ceilings(&self) -> Ceilings {
        let ceilings = self.each(|level| {
            if level.spill == 0 {
                MAX_BYTES
            } else {
                level.spill
            }
        });
        Ceilings {
            own: self.own.spill,
            ..ceilings
        }
    }
}
