//! One card in each ledger of a chain, read into the levels that the rule takes.

use super::protocol::MAX_BYTES;
use super::{CardEntry, Ceilings, Chain, HOST, Holding, Link, Member, Role, Unseen};
use crate::rule::{self, Bound, Level, Room, Tree};
use crate::settings::UNLIMITED;
use crate::store::Result;
use crate::units::Identity;

/// One card, in one link of the chain.
pub struct Rung<'a> {
    pub index: usize,
    pub link: &'a Link,
    pub entry: CardEntry<'a>,
    /// Which of a member's holdings is meant: the card's, or the host's.
    pub column: usize,
}

impl Rung<'_> {
    pub fn sum(&self, figure: impl Fn(&Holding) -> u64) -> u64 {
        let members = self.entry.ledger.members();
        members.sum(|it| figure(it.holding(self.column)))
    }

    pub fn held(&self, unseen: &Unseen) -> u64 {
        let held = |it: Member| it.holding(self.column).held.get();
        let members = self.entry.ledger.members();
        // In this order, what a member charges between the two is in one of them at least.
        members.sum(|it| unseen.of(it, self.column).saturating_add(held(it)))
    }

    /// For a root.
    pub fn tree(&self, question: Question) -> Tree {
        let (reserves, own) = (self.entry.ledger.reserves(), self.link.own());
        reserves.tree(self.entry.id, own, question.claimed, question.unseen)
    }

    fn keeps_reserves(&self, ceilings: &Ceilings) -> bool {
        let has_budget = ceilings.links[self.index] != UNLIMITED;
        matches!(self.link.role, Role::Root { is_local, .. } if is_local || has_budget)
    }

    /// Whether what others hold here can keep a request from being granted.
    pub fn binds(&self, ceilings: &Ceilings) -> bool {
        ceilings.links[self.index] != UNLIMITED || self.has_reserves(ceilings)
    }

    fn has_reserves(&self, ceilings: &Ceilings) -> bool {
        self.keeps_reserves(ceilings) && self.entry.ledger.reserves().is_any()
    }
}

/// What the card itself has for a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReallyFree {
    /// What is free, less what must stay so.
    pub bytes: u64,
    /// How much of that has been promised in other roots, or by the machine's policy.
    pub kept: u64,
    /// Whether some of that is another user's.
    pub is_kept_for_other_users: bool,
}

impl From<u64> for ReallyFree {
    fn from(bytes: u64) -> Self {
        Self {
            bytes,
            ..Self::default()
        }
    }
}

/// What the rule is asked about, beside what the ledgers hold.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub ceilings: &'a Ceilings,
    /// What this process has claimed already for the request in question.
    pub claimed: u64,
    /// None leaves that to the driver.
    pub really_free: Option<ReallyFree>,
    pub unseen: &'a Unseen,
}

impl<'a> Question<'a> {
    pub fn of(ceilings: &'a Ceilings, unseen: &'a Unseen) -> Self {
        let (claimed, really_free) = (0, None);
        Self {
            ceilings,
            claimed,
            really_free,
            unseen,
        }
    }
}

pub struct Levels<'a> {
    chain: &'a Chain,
    pub rungs: Vec<Rung<'a>>,
}

impl<'a> Levels<'a> {
    /// With `is_host`, they are of the host memory that stands in for every card's.
    pub fn new(chain: &'a Chain, card: &Identity, is_host: bool) -> Result<Self> {
        let mut rungs = Vec::new();
        let links = chain.links.iter().enumerate();
        for (index, link) in links.filter(|(_, it)| !(is_host && it.is_root())) {
            let entry = match link.ledger.cards().register(card) {
                // A root that has no room for the card, and promises nothing, can be done without.
                Err(_) if link.is_root() && !link.has_anything_to_keep() => continue,
                entry => entry?,
            };
            let column = if is_host { HOST } else { entry.id.index() };
            rungs.push(Rung {
                index,
                link,
                entry,
                column,
            });
        }
        Ok(Self { chain, rungs })
    }

    /// Whether any reserve may have a say.
    pub fn has_reserves(&self, ceilings: &Ceilings) -> bool {
        self.rungs.iter().any(|it| it.has_reserves(ceilings))
    }

    /// The answer where nothing is reserved, if this process holds `own` and each rung a total.
    pub fn room_by_totals(
        &self,
        ceilings: &Ceilings,
        own: u64,
        totals: impl Iterator<Item = u64>,
    ) -> u64 {
        let level = |(rung, total): (&Rung, u64)| {
            Level::plain(Bound::Ledger(rung.index), ceilings.links[rung.index], total)
        };
        let shared = self.rungs.iter().zip(totals).map(level);
        rule::room([process(ceilings, own)].into_iter().chain(shared)).bytes
    }

    /// The answer by what each living member holds.
    pub fn room(&self, question: Question) -> Room {
        rule::room(self.read(question, self.weighed(question)))
    }

    /// The card in [`Chain::root`].
    pub fn root(&self) -> Option<&Rung<'a>> {
        self.rungs.iter().find(|it| it.link.is_root())
    }

    /// The root whose reserves apply on this card, and its tree.
    pub fn weighed(&self, question: Question) -> Option<(&Rung<'a>, Tree)> {
        let rungs = self.rungs.iter();
        let roots = rungs.filter(|it| it.has_reserves(question.ceilings));
        let mut trees = roots.map(|root| (root, root.tree(question)));
        trees.find(|(_, tree)| !tree.reserves.is_empty() || !tree.bids.is_empty())
    }

    /// From the process outwards.
    pub fn read(&self, question: Question, weighed: Option<(&Rung, Tree)>) -> Vec<Level> {
        let (ceilings, claimed) = (question.ceilings, question.claimed);
        let plain = |rung: &Rung| {
            let held = rung.held(question.unseen).saturating_sub(claimed);
            Level::plain(Bound::Ledger(rung.index), ceilings.links[rung.index], held)
        };
        let is_weighed = |rung: &Rung| {
            let root = weighed.as_ref().map(|(root, _)| root.index);
            root.is_some_and(|root| rung.index == root || rung.link.role == Role::Group)
        };
        let Rung { link, column, .. } = self.rungs[0];
        let own = link.own().map(|it| it.holding(column).held.get());
        let mut levels = vec![process(ceilings, own.unwrap_or(0).saturating_sub(claimed))];
        // These come first, because no reserve makes room in them.
        let is_plain = |it: &&Rung| !is_weighed(it) && ceilings.links[it.index] != UNLIMITED;
        levels.extend(self.rungs.iter().filter(is_plain).map(plain));
        let (mut widest, mut unspent) = (&self.rungs[0], 0);
        if let Some((root, tree)) = &weighed {
            let path = self.chain.path();
            let groups = self.rungs.iter().filter(|it| it.link.role == Role::Group);
            for (rung, depth) in groups.clone().zip((1..=groups.count()).rev()) {
                // The group's own ledger has the members that the root does not know, too.
                let (load, by_ledger) = (tree.inside(&path[..depth]), plain(rung));
                levels.push(Level {
                    used: load.used.max(rung.entry.used()),
                    inside: load.weight.max(by_ledger.inside),
                    reserve: tree.reserve(path[depth - 1]),
                    ..by_ledger
                });
            }
            let load = tree.inside(&[]);
            let budget = (ceilings.links[root.index], Bound::Ledger(root.index));
            let (limit, bound) = budget.min((self.rungs[0].entry.real_total(), Bound::Card));
            let (inside, by_use) = (load.weight, Level::plain(bound, limit, load.used));
            levels.push(Level { inside, ..by_use });
            (widest, unspent) = (root, load.weight - load.held);
        }
        // Other roots, and programs outside vramcap, show only here.
        levels.extend(question.really_free.map(|free| {
            let arriving = widest.sum(|it| it.arriving.get()).saturating_sub(claimed);
            let inside = arriving.saturating_add(unspent).saturating_add(free.kept);
            Level {
                inside,
                ..Level::plain(Bound::Card, free.bytes, 0)
            }
        }));
        levels
    }
}

fn process(ceilings: &Ceilings, held: u64) -> Level {
    Level::plain(Bound::Process, ceilings.own.min(MAX_BYTES), held)
}
