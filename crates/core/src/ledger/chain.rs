//! The ledgers that one process is charged to, and the limits that they come to.

use super::{Ledger, Machine, Member, Outlook};
use crate::os::Host;
use crate::rule::Path;
use crate::settings::{Budget, FollowedPolicy, Key, Limits, Settings, SettingsError, UNLIMITED};
use crate::store::{Result, Seat, Store};
use crate::units::{Identity, Label};

pub const MAX_LINKS: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Group,
    /// Holds a nested run's process tree to that run's own settings.
    Nest,
    Root {
        /// The user's name. It is looked up beforehand, since that can block.
        user: String,
        /// Whether it lies beside the process's groups. The reserves of one that does not are kept
        /// only under a budget, which binds all of a user's groups wherever they lie.
        is_local: bool,
        /// Whether the machine's policy for this process's user binds it.
        is_users: bool,
    },
}

pub struct Link {
    pub ledger: Ledger,
    pub role: Role,
    seat: Option<Seat>,
    /// The [fence](crate::store::FENCE) beside a root.
    fence: Option<Store>,
}

impl Link {
    pub fn new(ledger: impl Into<Ledger>, role: Role) -> Self {
        Self {
            ledger: ledger.into(),
            role,
            seat: None,
            fence: None,
        }
    }

    pub(crate) fn keep_alive(&mut self, fence: Store) {
        self.fence = Some(fence);
    }

    pub fn is_root(&self) -> bool {
        matches!(self.role, Role::Root { .. })
    }

    /// Whether a process that left this root out could pass a budget, or take a reserve.
    pub(crate) fn has_anything_to_keep(&self) -> bool {
        let budget = self.ledger.budget().in_force();
        let has_budget = !budget.is_ok_and(|it| it.is_empty());
        let is_local = matches!(self.role, Role::Root { is_local: true, .. });
        has_budget || (is_local && self.ledger.reserves().is_any())
    }

    /// Writes the user's budget into their root, for the members that began under another.
    pub(crate) fn put_policy(&self, budget: &Budget) -> Result<()> {
        let stored = self.ledger.budget();
        match self.role {
            // A container from before there was a policy must not take the host's away.
            _ if !Host::is_policy_in_sight() => Ok(()),
            Role::Root { is_users: true, .. } if stored.in_force()? != *budget => {
                stored.change(|it| it.clone_from(budget), |_| Ok(()))
            }
            _ => Ok(()),
        }
    }

    /// Makes this process a member, unless it is one.
    pub(crate) fn take_seat(&mut self, program: &str, label: &Label, path: Path) -> Result<()> {
        if self.seat.is_none() {
            self.seat = Some(self.ledger.members().join(program, label, path)?);
        }
        Ok(())
    }

    /// This process, if it is a member here.
    pub fn own(&self) -> Option<Member<'_>> {
        Some(self.ledger.members().at(self.seat.as_ref()?.index))
    }
}

/// The ledgers live at least as long as this does.
pub struct Chain {
    /// The process's own group and each one above it, then the nests, and then the roots. Reserves
    /// are promised in the first root.
    pub links: Vec<Link>,
    pub policy: FollowedPolicy,
    pub outlook: Outlook,
}

impl Chain {
    /// With no policy, and no dealings with other roots.
    pub fn of(links: Vec<Link>) -> Self {
        let (policy, outlook) = <_>::default();
        Self {
            links,
            policy,
            outlook,
        }
    }

    pub fn machine(&self) -> Machine<'_> {
        Machine {
            outlook: &self.outlook,
            policy: &self.policy,
            own: self.root().and_then(Link::own),
        }
    }

    /// Takes in an edit of the machine's policy, and passes it on to the user's other processes.
    pub fn follow_policy(&self) -> std::result::Result<(), SettingsError> {
        if self.policy.follow()? {
            let budget = &self.policy.get().budget;
            // Each of the others reads the file too, so this only brings the news sooner.
            self.links.iter().for_each(|it| _ = it.put_policy(budget));
        }
        Ok(())
    }

    pub fn own_group(&self) -> &Ledger {
        &self.links[0].ledger
    }

    pub fn with_role(&self, role: Role) -> impl DoubleEndedIterator<Item = &Ledger> {
        let links = self.links.iter().filter(move |it| it.role == role);
        links.map(|it| &it.ledger)
    }

    /// Forgets the dead in every ledger.
    pub fn sweep(&self) {
        self.links.iter().for_each(|it| it.ledger.members().sweep());
    }

    pub fn root(&self) -> Option<&Link> {
        self.links.iter().find(|it| it.is_root())
    }

    pub fn path(&self) -> Path {
        let groups = self.links.iter().filter(|it| it.role == Role::Group);
        let mut ids = groups.rev().map(|it| it.ledger.id());
        std::array::from_fn(|_| ids.next().unwrap_or(0))
    }

    /// Moves whenever a budget changes.
    pub fn generation(&self) -> u64 {
        let each = self.links.iter().map(|it| it.ledger.budget().generation());
        each.fold(self.policy.generation(), u64::wrapping_add)
    }

    /// One for each link.
    pub fn budgets(&self) -> Result<Vec<Budget>> {
        let each = self.links.iter().map(|it| it.ledger.budget().in_force());
        each.collect()
    }

    /// What a process's settings ask for beyond those that its groups were made with.
    pub fn asked_by(&self, settings: &Settings) -> Result<Vec<Budget>> {
        let mut asked = [&settings.enclosing, &[settings.budget.clone()][..]].concat();
        for group in self.with_role(Role::Group) {
            let founding = group.budget().founding()?;
            asked = asked.iter().map(|it| it.beyond(&founding)).collect();
        }
        Ok(asked)
    }

    /// What `budgets`, one for each link, come to, with what the process has `asked` for on top.
    pub fn in_force(&self, budgets: &[Budget], asked: &[Budget], card: &Identity) -> InForce {
        let policy = self.policy.get();
        let of_link = |index: usize| {
            let is_users = matches!(self.links[index].role, Role::Root { is_users: true, .. });
            [&budgets[index]]
                .into_iter()
                .chain(is_users.then_some(&policy.budget))
        };
        // A nest can only tighten, and its run's settings are among those that are asked for.
        let from = |first: usize| {
            let above = (first..budgets.len()).filter(|it| self.links[*it].role != Role::Nest);
            Limits::within(above.flat_map(of_link), card)
        };
        let (mut own, mut ignored) = (from(0), Vec::new());
        for asked in asked {
            let looser = own.loosened_by(asked, card).into_iter();
            ignored.extend(looser.map(|key| (key, asked.spell(key))));
            own = own.tightened(asked, card);
        }
        ignored.dedup();
        let link = |(index, link): (usize, &Link)| {
            let limits = Limits::within(of_link(index), card);
            // A root with no budget has no limit at all, where a group has the card's size.
            let limits = Some(limits).filter(|it| !link.is_root() || it.is_capped());
            let is_nest = link.role == Role::Nest;
            (limits, from(if is_nest { 0 } else { index + 1 }))
        };
        let (links, above) = self.links.iter().enumerate().map(link).unzip();
        InForce {
            own,
            asked: Limits::within(asked, card),
            links,
            above,
            ignored,
        }
    }
}

/// The limits that bind one process on one card.
pub struct InForce {
    /// All of them together.
    pub own: Limits,
    /// What the process has asked for by itself.
    pub asked: Limits,
    /// Each link's own.
    pub links: Vec<Option<Limits>>,
    /// For each link, what those above it come to.
    pub above: Vec<Limits>,
    /// Each setting that was asked for and has no effect, with its text.
    pub ignored: Vec<(Key, String)>,
}

impl InForce {
    /// One figure of each level.
    pub fn each(&self, figure: impl Fn(&Limits) -> u64) -> Ceilings {
        let link = |index: usize| self.links.get(index)?.as_ref().map(&figure);
        Ceilings {
            own: figure(&self.own),
            links: std::array::from_fn(|index| link(index).unwrap_or(UNLIMITED)),
        }
    }

    /// What is enforced.
    pub fn ceilings(&self) -> Ceilings {
        match self.own.is_capped() {
            true => self.each(Limits::ceiling),
            false => Ceilings::NONE,
        }
    }

    /// The bounds on host memory. A level that says nothing of spill does not bound it.
    pub fn spill_ceilings(&self) -> Ceilings {
        let bound = |level: &Limits| Some(level.spill).filter(|it| *it > 0).unwrap_or(UNLIMITED);
        let (own, links) = (self.own.spill, self.each(bound).links);
        Ceilings { own, links }
    }
}

/// The most that may be held by the process, and in each link of its chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ceilings {
    pub own: u64,
    pub links: [u64; MAX_LINKS],
}

impl Ceilings {
    pub const NONE: Self = Self {
        own: UNLIMITED,
        links: [UNLIMITED; MAX_LINKS],
    };

    pub fn raised_by(self, bytes: u64) -> Self {
        Self {
            own: self.own.saturating_add(bytes),
            links: self.links.map(|it| it.saturating_add(bytes)),
        }
    }
}
