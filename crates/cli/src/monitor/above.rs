//! The budgets above a group, as they are now.
//!
//! A group's ledger has only what its members last noted of them, and an idle member notes nothing.

use vramcap_core::ledger::Ledger;
use vramcap_core::os::Host;
use vramcap_core::settings::{Budget, UserBudget};
use vramcap_core::store::StateDir;
use vramcap_core::units::lineage;

pub struct Above {
    /// The nearest first.
    pub parents: Vec<(Ledger, Budget)>,
    /// What the machine's policy gives the user. None if that cannot be read from here.
    pub of_user: Option<Budget>,
    has_every_parent: bool,
}

impl Above {
    pub fn of(folder: &StateDir, name: &str, policy: Option<&UserBudget>) -> Self {
        let open = |name| {
            let ledger = Ledger::from(folder.open(name).ok()??);
            let budget = ledger.budget().in_force().ok()?;
            Some((ledger, budget))
        };
        let parents: Vec<_> = lineage(name).skip(1).filter_map(open).collect();
        let policy = policy.filter(|_| Host::is_policy_in_sight());
        Self {
            has_every_parent: parents.len() + 1 == lineage(name).count(),
            parents,
            of_user: policy.map(|it| it.budget.clone()),
        }
    }

    /// None unless all of them could be read. The members' note is then the best that is known.
    pub fn budgets(&self) -> Option<Vec<&Budget>> {
        let of_user = self.of_user.as_ref().filter(|_| self.has_every_parent)?;
        let of_parents = self.parents.iter().map(|(_, budget)| budget);
        Some(of_parents.chain([of_user]).collect())
    }
}
