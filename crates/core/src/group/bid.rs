//! One try for a job's reserves, for all of its groups and cards together.

use std::time::Duration;

use super::{Ask, ReserveError, Scene};
use crate::history::LimitHistory;
use crate::ledger::{CardEntry, Chain, Entry, HoldsUp, Machine, Member, Role, Stage, Wish};
use crate::os;
use crate::rule::{self, Bound};
use crate::settings::{Budget, Limits, UNLIMITED};
use crate::standing::{Fit, Standing, Want};
use crate::store::StoreError;
use crate::units::{Human, Identity};

/// Rivals see each other's bids, and may all back off. Each tries again after a pause of its own.
const ROUNDS: u64 = 6;
const PAUSE_US: u64 = 60_000;

/// The card has a figure for its free memory, and that cannot be had now.
pub struct Unread;

/// The part of a bid that is for one card.
struct Part<'a> {
    /// In the root.
    card: CardEntry<'a>,
    asks: Vec<&'a Ask>,
    want: Want,
}

pub struct Bid<'a> {
    chain: &'a Chain,
    machine: Machine<'a>,
    own: Member<'a>,
    parts: Vec<Part<'a>>,
}

impl<'a> Bid<'a> {
    /// `budgets` has one for each link. An error is one that no waiting would cure.
    pub fn new(
        chain: &'a Chain,
        budgets: &[Budget],
        asks: impl IntoIterator<Item = &'a Ask>,
    ) -> Result<Self, ReserveError> {
        let machine = chain.machine();
        let own = machine.own.ok_or(ReserveError::NoRoot)?;
        let (depth, mut parts) = (rule::depth(chain.path()), Vec::<Part>::new());
        for ask in asks {
            let mut want = limits_for(chain, budgets, ask)?;
            for link in chain.links.iter().filter(|it| !it.is_root()) {
                link.ledger.cards().register(&ask.card)?;
            }
            let card = own.ledger.cards().register(&ask.card)?;
            let known = parts.iter().position(|it| it.card.id == card.id);
            let (reserves, mut asks) = known
                .map(|index| parts.remove(index))
                .map_or_else(<_>::default, |it| (it.want.reserves, it.asks));
            asks.push(ask);
            want.reserves = reserves;
            want.reserves[depth - 1 - ask.link] = ask.bytes;
            parts.push(Part { card, asks, want });
        }
        Ok(Self {
            chain,
            machine,
            own,
            parts,
        })
    }

    /// What the queue needs to know to judge it.
    pub fn wishes(&self) -> Vec<Wish> {
        let wish = |part: &Part| Wish {
            card: part.card.key(),
            want: part.want,
            ..Wish::default()
        };
        self.parts.iter().map(wish).collect()
    }

    /// Giving back needs no room, and never waits.
    fn growing(&self) -> impl Iterator<Item = &Part<'a>> {
        let grows = |ask: &&Ask| ask.bytes > ask.present(self.chain).unwrap_or(0);
        self.parts
            .iter()
            .filter(move |it| it.asks.iter().any(grows))
    }

    fn fit(&self, standing: &Standing, part: &Part) -> Fit {
        standing.fit(self.machine.user(), self.chain.path(), &part.want)
    }

    /// For a caller that has no place in the queue: fails if a waiter needs the room.
    pub fn behind_the_queue(self) -> Result<Self, ReserveError> {
        let ahead = |part: &Part| {
            // What comes out of a reserve above it is of no use to a job that waits outside that.
            let fit = self.fit(&self.machine.standing(part.card), part);
            let is_ahead = |it: &&Entry| {
                let holds_up = it.wish(part.card.key()).map(|it| it.holds_up);
                let is_firm = it.head.stage == Stage::Waiting && !it.head.is_preemptible;
                match holds_up.filter(|_| is_firm && !it.is_silent) {
                    None | Some(HoldsUp::Nobody) => false,
                    _ if it.user == self.machine.user() => {
                        it.head.priority >= 0 && fit.exceeds_parents_reserve
                    }
                    Some(whom) => whom == HoldsUp::Everybody && fit.exceeds_users_reserve,
                }
            };
            let ahead = Scene::of(self.machine)
                .entries
                .iter()
                .filter(is_ahead)
                .count();
            (ahead > 0).then(|| ReserveError::Behind(part.asks[0].clone(), ahead))
        };
        let behind = self.growing().find_map(ahead);
        behind.map_or(Ok(self), Err)
    }

    /// Why it does not fit on the cards as `standing` gives them.
    pub fn lack(&self, standing: impl Fn(u64) -> Option<&'a Standing>) -> Option<ReserveError> {
        let lack = |part: &Part| self.lack_on(standing(part.card.key())?, part);
        self.parts.iter().find_map(lack)
    }

    fn lack_on(&self, standing: &Standing, part: &Part) -> Option<ReserveError> {
        let (lack, depth) = (
            self.fit(standing, part).lack?,
            rule::depth(self.chain.path()),
        );
        let ask = *part.asks.iter().find(|it| it.link == depth - lack.depth)?;
        let root = self.chain.links.iter().position(|it| it.is_root());
        let link = match lack.tightest.bound {
            // A group with no limit is as large as the card, and is not what stands in the way.
            _ if lack.tightest.limit >= ask.card.real_total => None,
            Bound::Ledger(0) => root,
            Bound::Ledger(its_depth) => Some(depth - its_depth),
            _ => None,
        };
        let level = name(self.chain, link);
        Some(ReserveError::NoRoom(
            ask.clone(),
            level,
            Human(lack.available),
        ))
    }

    /// Whether the reserves all fit now, with or without the `rivals` that are bidding too.
    fn check(
        &self,
        with_rivals: bool,
        real_free: &mut impl FnMut(&Identity) -> Result<Option<u64>, Unread>,
    ) -> Result<(), ReserveError> {
        for part in self.growing() {
            let (ask, before) = (part.asks[0], self.machine.standing(part.card));
            let free = real_free(&ask.card).map_err(|_| ReserveError::Unread(ask.clone()))?;
            let mut standing = self.machine.standing(part.card);
            // A block that came or went meanwhile must not be taken for free and for on record both.
            let on_record = standing.on_record().min(before.on_record());
            let capacity = free.map_or(UNLIMITED, |it| it.saturating_add(on_record));
            standing.capacity = standing.capacity.min(capacity);
            for tenant in standing.tenants.values_mut().filter(|_| !with_rivals) {
                tenant.promises.bids.clear();
            }
            self.lack_on(&standing, part).map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Makes the groups' reserves what is asked, if they all fit. The process must be present.
    /// `real_free` gives none for a card that has no such figure.
    pub fn place(
        &self,
        mut real_free: impl FnMut(&Identity) -> Result<Option<u64>, Unread>,
    ) -> Result<(), ReserveError> {
        let mut round = 0;
        loop {
            self.chain.sweep();
            // As with a claim, looking first keeps a doomed bid from standing in anybody's way.
            self.check(false, &mut real_free)?;
            round += 1;
            match self.bid_once(&mut real_free) {
                Err(ReserveError::NoRoom(..)) if round < ROUNDS => {}
                ended => return ended.and(note_limits(self.chain).map_err(Into::into)),
            }
            std::thread::sleep(Duration::from_micros(os::unique_number() % PAUSE_US));
        }
    }

    fn bid_once(
        &self,
        real_free: &mut impl FnMut(&Identity) -> Result<Option<u64>, Unread>,
    ) -> Result<(), ReserveError> {
        let reserves = self.own.ledger.reserves();
        for ask in self.parts.iter().flat_map(|it| &it.asks) {
            reserves.make_entry(self.chain.links[ask.link].ledger.id())?;
        }
        let wanted = self.growing().map(|it| (it.card.id, it.want.reserves));
        let until_us = reserves.open_bid(self.own, wanted);
        // The look that counts comes once every process can see the bid.
        self.machine.post_own();
        if self.growing().next().is_some() {
            self.machine.wait_to_be_seen(None);
        }
        let won = self
            .check(true, real_free)
            .and_then(|()| self.settle(until_us));
        reserves.close_bid(self.own);
        self.machine.post_own();
        won
    }

    /// Writes the reserves. If the bid has lapsed by the time that others can see them, as when
    /// this process was stopped, the room may be another's, and they are taken back.
    fn settle(&self, until_us: u64) -> Result<(), ReserveError> {
        let asks = || {
            self.parts
                .iter()
                .flat_map(|part| part.asks.iter().map(|it| (part.card, *it)))
        };
        let write = |sizes: &[Option<u64>]| {
            for ((card, ask), bytes) in asks().zip(sizes) {
                let group = &self.chain.links[ask.link].ledger;
                self.own.ledger.reserves().set(group.id(), card.id, *bytes);
                if let Ok(in_group) = group.cards().register(&ask.card) {
                    LimitHistory(in_group).note_reserve(bytes.unwrap_or(0));
                }
            }
            let _ = self.machine.post_all();
        };
        let earlier: Vec<_> = asks().map(|(_, it)| it.present(self.chain)).collect();
        let growing = self.growing().next().map(|it| it.asks[0].clone());
        write(&asks().map(|(_, it)| Some(it.bytes)).collect::<Vec<_>>());
        match growing.filter(|_| os::now_us() >= until_us) {
            None => Ok(()),
            Some(ask) => {
                write(&earlier);
                Err(ReserveError::Unread(ask))
            }
        }
    }
}

/// A want with the limits that bind on the ask's card, and no reserve yet.
fn limits_for(chain: &Chain, budgets: &[Budget], ask: &Ask) -> Result<Want, ReserveError> {
    let (in_force, total) = (chain.in_force(budgets, &[], &ask.card), ask.card.real_total);
    let own_limit = in_force.links[ask.link].map_or(UNLIMITED, |it| it.limit);
    if ask.bytes > own_limit {
        return Err(ReserveError::AboveLimit(ask.clone(), Human(own_limit)));
    }
    let ceilings = in_force.each(Limits::ceiling).links;
    let above = ceilings.into_iter().enumerate().skip(ask.link);
    let tightest = above.filter(|it| it.1 < total).min_by_key(|it| it.1);
    let most = tightest.map_or(total, |it| it.1);
    if ask.bytes > most {
        let level = name(chain, tightest.map(|it| it.0));
        return Err(ReserveError::Never(ask.clone(), level, Human(most)));
    }
    let (policy, user) = (chain.policy.get(), chain.machine().user());
    let of_others = policy.reserves(&ask.card).filter(|it| it.0 != user);
    let (reach, headroom) = (
        of_others.map(|it| it.1).fold(total, u64::saturating_sub),
        in_force.own.headroom,
    );
    let own_reserve = policy.reserves(&ask.card).find(|it| it.0 == user);
    let beside = reach
        .saturating_sub(headroom)
        .max(own_reserve.map_or(0, |it| it.1));
    if ask.bytes > beside && reach < total {
        return Err(ReserveError::NeverBesideOthers(ask.clone(), Human(beside)));
    }
    let links = || chain.links.iter().zip(ceilings);
    let groups = links().filter(|(it, _)| it.role == Role::Group);
    let mut limits = groups.map(|it| it.1).collect::<Vec<_>>().into_iter().rev();
    Ok(Want {
        limits: std::array::from_fn(|_| limits.next().unwrap_or(UNLIMITED)),
        budget: links()
            .find(|(it, _)| it.is_root())
            .map_or(UNLIMITED, |it| it.1),
        headroom,
        ..Want::default()
    })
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
    let _ = chain.machine().post_all();
    Ok(())
}

/// That of the link with this index; with none, the card's.
fn name(chain: &Chain, link: Option<usize>) -> String {
    let link = link.and_then(|index| chain.links.get(index));
    match link.map(|it| (&it.role, it.ledger.name())) {
        Some((Role::Root { user, .. }, _)) => format!("the budget of user {user}"),
        Some((Role::Nest, _)) => "this run".into(),
        Some((Role::Group, Some(name))) => format!("group {name:?}"),
        _ => "the card".into(),
    }
}
