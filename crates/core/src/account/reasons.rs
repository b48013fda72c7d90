//! Why a request was refused, in the rule's own terms, for the log and the report.

use super::Account;
use crate::history::records::{BudgetHit, BudgetLevel, LevelOwner};
use crate::history::{OwnedLevel, Weighing};
use crate::ledger::protocol::MAX_BYTES;
use crate::ledger::{Ceilings, InForce, Question, ReallyFree, Role};
use crate::rule::{Bound, Level};
use crate::settings::UNLIMITED;

impl Account<'_> {
    /// The budget that keeps `bytes` from fitting. None where only the card itself does.
    pub fn budget_hit(&self, ceilings: &Ceilings, bytes: u64) -> Option<BudgetHit> {
        let room = Some(self.room(ceilings, None)).filter(|room| room.bytes < bytes)?;
        let (mut limit, mut used) = (room.tightest.limit, room.tightest.used);
        let (level, name) = match room.tightest.bound {
            _ if room.is_cut_by_reserves => {
                used = self.entry().held();
                limit = used.saturating_add(room.bytes);
                (BudgetLevel::Reserves, None)
            }
            Bound::Card => return None,
            Bound::Process => (BudgetLevel::Process, None),
            Bound::Ledger(index) => {
                let link = &self.membership.chain().links[index];
                match &link.role {
                    Role::Group if index == 0 => (BudgetLevel::Group, link.ledger.name()),
                    Role::Group => (BudgetLevel::Parent, link.ledger.name()),
                    Role::Nest => (BudgetLevel::Process, None),
                    Role::Root { user, .. } => (BudgetLevel::User, Some(user.as_str())),
                }
            }
        };
        let name = name.unwrap_or_default().into();
        Some(BudgetHit {
            level,
            name,
            limit,
            used,
        })
    }

    /// Every level that the rule weighs, as it stood before the `granted` pieces of a request.
    /// `really_free` is what the card has free, less what must stay so.
    ///
    /// Each level has the limit that its owner set, not the ceiling that they all come to, so that
    /// a reader can tell which of them would have to rise.
    pub fn weigh(
        &self,
        in_force: &InForce,
        granted: u64,
        really_free: Option<ReallyFree>,
    ) -> Weighing {
        let links = &self.membership.chain().links;
        let mut ceilings = in_force.each(|it| it.limit);
        // A nested run's limit is among what the process asks for, but is its nest's to change.
        let mut limits = links.iter().zip(ceilings.links);
        let is_a_nests =
            limits.any(|(it, limit)| it.role == Role::Nest && limit == in_force.asked.limit);
        ceilings.own = if is_a_nests {
            UNLIMITED
        } else {
            in_force.asked.limit
        };
        // The levels leave out a ledger with no limit at all.
        for (link, limit) in links.iter().zip(&mut ceilings.links) {
            *limit = if link.is_root() {
                *limit
            } else {
                MAX_BYTES.min(*limit)
            };
        }
        let unseen = &self.unseen();
        let question = Question {
            ceilings: &ceilings,
            claimed: granted,
            really_free: really_free.map(|it| ReallyFree {
                bytes: it.bytes.saturating_add(granted),
                ..it
            }),
            unseen,
        };
        let mut levels = self.levels.read(question, self.levels.weighed(question));
        let free = really_free.and_then(|_| levels.pop());
        let card = in_force
            .own
            .real_total
            .saturating_sub(in_force.own.headroom);
        let held = self.levels.rungs[0].held(unseen).saturating_sub(granted);
        levels.push(Level::plain(Bound::Card, card, held));

        let owned = |level: Level| {
            let link = match level.bound {
                Bound::Ledger(index) => Some(&links[index]),
                _ => None,
            };
            let (owner, name) = match link.map(|it| (&it.role, it.ledger.name())) {
                Some((Role::Group, name)) => (LevelOwner::Group, name),
                Some((Role::Nest, _)) => (LevelOwner::Nest, None),
                Some((Role::Root { .. }, _)) => (LevelOwner::User, None),
                None if level.bound == Bound::Process => (LevelOwner::Process, None),
                None => (LevelOwner::Card, None),
            };
            OwnedLevel {
                owner,
                ledger: link.map(|it| it.ledger.id()),
                name_length: name.map_or(0, str::len),
                // What is on record still has the pieces in it.
                level: Level {
                    used: level.used.min(level.inside),
                    ..level
                },
            }
        };
        let free = free.map(|it| OwnedLevel {
            owner: LevelOwner::Free,
            ..owned(it)
        });
        Weighing {
            group: links[0].ledger.name().unwrap_or_default().into(),
            levels: levels.into_iter().map(owned).chain(free).collect(),
        }
    }
}
