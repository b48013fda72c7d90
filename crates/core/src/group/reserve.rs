//! Asking for a group's reserve. To the rule that is a request like any other, for what the group
//! does not weigh yet.

use std::fmt;

use super::{Queue, Want};
use crate::history::LimitHistory;
use crate::ledger::{CardId, Ceilings, Chain, Levels, Link, Question, Role, Unseen};
use crate::rule::{self, Bound, Room};
use crate::settings::{Budget, Limits, Settings, UNLIMITED};
use crate::store::StoreError;
use crate::units::{Human, Identity, PerDevice};

/// A reserve that is asked for on one card.
#[derive(Clone, Debug)]
pub struct Ask {
    pub card: Identity,
    pub bytes: u64,
    /// The index in the chain of the group that it is for.
    pub link: usize,
}

impl Ask {
    /// One for each card that `sizes` covers.
    pub fn each<'a>(
        link: usize,
        sizes: &PerDevice,
        cards: impl IntoIterator<Item = &'a Identity>,
    ) -> Vec<Self> {
        let ask = |card: &Identity| Self {
            bytes: sizes.bytes(card).unwrap_or(0),
            card: card.clone(),
            link,
        };
        let covered = cards.into_iter().filter(|card| sizes.covers(card));
        covered.map(ask).collect()
    }

    /// The group's reserve on that card; none if nobody has settled it.
    pub fn present(&self, chain: &Chain) -> Option<u64> {
        let root = &chain.root()?.ledger;
        let card = root.cards().register(&self.card).ok()?;
        let group = chain.links[self.link].ledger.id();
        root.reserves().of(group, card.id)
    }
}

/// The reserves that the settings ask for, each with the index of its link, outermost first: the
/// declared ones, but for the process's own group the one that it was given, if it was.
pub fn wanted_reserves<'a>(chain: &Chain, settings: &'a Settings) -> Vec<(usize, &'a PerDevice)> {
    let wanted = |(index, link): (usize, &Link)| {
        let given = Some(&settings.reserve).filter(|it| index == 0 && **it != <_>::default());
        let declared = || Some(&settings.declared.get(link.ledger.name()?)?.reserve);
        let reserve = given
            .or_else(declared)
            .filter(|it| **it != <_>::default())?;
        Some((index, &reserve.0))
    };
    let links = chain.links.iter().enumerate();
    links.rev().filter_map(wanted).collect()
}

impl fmt::Display for Ask {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, device) = (Human(self.bytes), self.card.index);
        write!(out, "a reserve of {size} on device {device}")
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReserveError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("a reserve needs a state_dir that can be written")]
    NoRoot,
    #[error("reserve {size} is above the limit of {1} on device {index}", size = Human(.0.bytes), index = .0.card.index)]
    AboveLimit(Ask, Human),
    #[error("--gpus {0} asks for more cards than the {1} that the reserve names")]
    TooFewCards(usize, usize),
    #[error("{0} can never fit: {1} has {2} in all")]
    Never(Ask, String, Human),
    #[error("{0}: {1} has {2} that is neither used nor reserved")]
    NoRoom(Ask, String, Human),
    #[error("{0}: {1} {jobs} ahead in the queue", jobs = if *.1 == 1 { "job is" } else { "jobs are" })]
    Behind(Ask, usize),
}

impl ReserveError {
    /// Whether waiting may help.
    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::NoRoom(..) | Self::Behind(..))
    }

    /// The whole sentence, for somebody who will not wait.
    pub fn as_refusal(&self) -> String {
        match self.is_temporary() {
            true => format!("cannot have {self}"),
            false => self.to_string(),
        }
    }
}

/// The part of a bid that is for one card, with all that the rule needs to judge it.
struct CardBid<'a> {
    ask: &'a Ask,
    levels: Levels<'a>,
    ceilings: Ceilings,
    headroom: u64,
    in_root: CardId,
}

/// One try for one group's reserves, on all their cards together.
pub struct Bid<'a> {
    chain: &'a Chain,
    root: &'a Link,
    parts: Vec<CardBid<'a>>,
}

impl<'a> Bid<'a> {
    /// `budgets` has one for each link. An error is one that no waiting would cure.
    pub fn new(
        chain: &'a Chain,
        budgets: &[Budget],
        asks: &'a [Ask],
    ) -> Result<Self, ReserveError> {
        let root = chain.root().ok_or(ReserveError::NoRoot)?;
        let part = |ask: &'a Ask| {
            let in_force = chain.in_force(budgets, &[], &ask.card);
            let own_limit = in_force.links[ask.link].map_or(UNLIMITED, |it| it.limit);
            if ask.bytes > own_limit {
                return Err(ReserveError::AboveLimit(ask.clone(), Human(own_limit)));
            }
            let (own, links) = (UNLIMITED, in_force.each(Limits::ceiling).links);
            let bounds = (0..)
                .map(Bound::Ledger)
                .zip(links)
                .skip(ask.link)
                .filter(|it| it.1 < ask.card.real_total);
            let tightest = bounds.min_by_key(|(_, most)| *most);
            let (bound, most) = tightest.unwrap_or((Bound::Card, ask.card.real_total));
            if ask.bytes > most {
                return Err(ReserveError::Never(
                    ask.clone(),
                    name(chain, bound),
                    Human(most),
                ));
            }
            Ok(CardBid {
                ask,
                levels: Levels::new(chain, &ask.card, false)?.starting_at(ask.link),
                ceilings: Ceilings { own, links },
                headroom: in_force.own.headroom,
                in_root: root.ledger.cards().register(&ask.card)?.id,
            })
        };
        let parts = asks.iter().map(part).collect::<Result<_, _>>()?;
        Ok(Self { chain, root, parts })
    }

    /// What the queue needs to know to judge each ask.
    pub fn wants(&self) -> Vec<Want> {
        let want = |part: &CardBid| {
            let rungs = part.levels.rungs.iter();
            let groups = rungs.clone().filter(|it| it.link.role == Role::Group).rev();
            let root = rungs.filter(|it| it.link.is_root()).take(1);
            let mut limits = root.chain(groups).map(|it| part.ceilings.links[it.index]);
            Want {
                card: part.in_root.index(),
                bytes: part.ask.bytes,
                headroom: part.headroom,
                limits: std::array::from_fn(|_| limits.next().unwrap_or(UNLIMITED)),
            }
        };
        self.parts.iter().map(want).collect()
    }

    /// Giving back needs no room, and never waits.
    fn growing(&self) -> impl Iterator<Item = &CardBid<'a>> {
        self.parts
            .iter()
            .filter(|it| it.ask.bytes > it.ask.present(self.chain).unwrap_or(0))
    }

    /// For a caller that has no place in the queue: fails if a waiter needs the room.
    pub fn behind_the_queue(self) -> Result<Self, ReserveError> {
        // What comes out of a parent's reserve is of no use to a job that waits outside that parent.
        let is_new =
            |it: &&CardBid| matches!(it.look(None), (needed, room) if needed > room.reserved);
        let ahead = |part: &CardBid| {
            let ahead = Queue(&self.root.ledger).ahead_on(1 << part.in_root.index());
            (ahead > 0).then(|| ReserveError::Behind(part.ask.clone(), ahead))
        };
        let behind = self.growing().filter(is_new).find_map(ahead);
        behind.map_or(Ok(self), Err)
    }

    /// Whether the reserves all fit now.
    pub fn check(
        &self,
        mut real_free: impl FnMut(&Identity) -> Option<u64>,
    ) -> Result<(), ReserveError> {
        for part in self.growing() {
            if let Some((bound, available)) = part.shortfall(&mut real_free) {
                let (ask, level) = (part.ask.clone(), name(self.chain, bound));
                return Err(ReserveError::NoRoom(ask, level, Human(available)));
            }
        }
        Ok(())
    }

    /// Makes the group's reserves what is asked, if they all fit.
    pub fn place(
        &self,
        mut real_free: impl FnMut(&Identity) -> Option<u64>,
    ) -> Result<(), ReserveError> {
        let own = self.root.own().ok_or(ReserveError::NoRoot)?;
        let Some(first) = self.parts.first() else {
            return Ok(());
        };
        let group = self.chain.links[first.ask.link].ledger.id();
        let reserves = self.root.ledger.reserves();
        self.chain.sweep();
        // As with a claim, looking first keeps a doomed bid from standing in anybody's way, and the
        // look that counts comes once others can see the bid.
        self.check(&mut real_free)?;
        reserves.make_entry(group)?;
        let wanted = self.parts.iter().map(|it| (it.in_root, it.ask.bytes));
        reserves.while_bidding(own, wanted, || {
            self.check(real_free).inspect(|()| {
                for part in &self.parts {
                    reserves.set(group, part.in_root, part.ask.bytes);
                    LimitHistory(part.levels.rungs[0].entry).note_reserve(part.ask.bytes);
                }
            })
        })?;
        Ok(note_limits(self.chain)?)
    }
}

impl CardBid<'_> {
    /// How much more than now the group would weigh at the least, and the room that there is for that.
    fn look(&self, really_free: Option<u64>) -> (u64, Room) {
        let unseen = Unseen::default();
        let question = Question {
            really_free,
            ..Question::of(&self.ceilings, &unseen)
        };
        let weighed = self.levels.root().map(|it| (it, it.tree(question)));
        let levels = self.levels.read(question, weighed);
        let own = Bound::Ledger(self.ask.link);
        let inside = levels.iter().find(|it| it.bound == own).map(|it| it.inside);
        let needed = self.ask.bytes.saturating_sub(inside.unwrap_or(0));
        (needed, rule::room(levels))
    }

    /// The level that has too little, and the largest reserve that it has room for.
    fn shortfall(
        &self,
        mut real_free: impl FnMut(&Identity) -> Option<u64>,
    ) -> Option<(Bound, u64)> {
        let (mut needed, mut room) = self.look(None);
        // The driver is asked last, because that is slow.
        if needed <= room.bytes && needed > room.reserved {
            let free = real_free(&self.ask.card).map(|it| it.saturating_sub(self.headroom));
            (needed, room) = self.look(free);
        }
        // A group with no limit is as large as the card, and is not what stands in the way.
        let is_own_limit = room.tightest.limit < self.ask.card.real_total;
        let bound = if is_own_limit {
            room.tightest.bound
        } else {
            Bound::Card
        };
        (needed > room.bytes).then(|| (bound, self.ask.bytes - needed + room.bytes))
    }
}

/// Tells the roots the limits of the chain's groups, up to which their reserves count.
pub(super) fn note_limits(chain: &Chain) -> Result<(), StoreError> {
    // A `set` may come between our reading a limit and our noting it.
    let mut noted = None;
    while noted.replace(chain.generation()) != noted {
        let budgets = chain.budgets()?;
        let roots = chain.links.iter().filter(|it| it.is_root());
        for root in roots.map(|it| &it.ledger) {
            for card in root.cards().all() {
                root.reserves().note_limits(card.id, |group| {
                    let index = chain.links.iter().position(|it| it.ledger.id() == group)?;
                    Some(budgets[index].limits(&card.identity()).limit)
                });
            }
        }
    }
    Ok(())
}

fn name(chain: &Chain, bound: Bound) -> String {
    let link = match bound {
        Bound::Ledger(index) => chain.links.get(index),
        _ => None,
    };
    match link.map(|it| (&it.role, it.ledger.name())) {
        Some((Role::Root { user, .. }, _)) => format!("the budget of user {user}"),
        Some((Role::Nest, _)) => "this run".into(),
        Some((Role::Group, Some(name))) => format!("group {name:?}"),
        _ => "the card".into(),
    }
}
