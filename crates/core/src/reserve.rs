//! Asking for a group's reserve, and saying why it cannot be had.

use std::io;

use crate::budget::Limits;
use crate::in_force::InForce;
use crate::ledger::{Ask, Chain, Shortfall};
use crate::per_device::{Identity, PerDevice};
use crate::settings::Policy;
use crate::size::Human;

/// What to ask for on each card that `sizes` covers, unless the group's present reserve there
/// `is_kept` in place of that size.
pub fn wanted(
    chain: &Chain,
    sizes: &PerDevice,
    cards: impl Iterator<Item = Identity>,
    is_kept: impl Fn(Option<u64>, u64) -> bool,
) -> Vec<(Identity, u64)> {
    let size_on = |card: Identity| {
        let bytes = sizes.bytes(&card).unwrap_or(0);
        let promised = chain.place.as_ref().and_then(|place| place.reserve(&card));
        (sizes.covers(&card) && !is_kept(promised, bytes)).then_some((card, bytes))
    };
    cards.filter_map(size_on).collect()
}

/// Reserves that a group asks for, one for each card.
pub struct Asks<'a> {
    chain: &'a Chain,
    policy: &'a Policy,
    asks: Vec<Ask>,
}

impl<'a> Asks<'a> {
    /// An error is a reserve above the group's own limit, or damaged state.
    pub fn new(
        chain: &'a Chain,
        policy: &'a Policy,
        sizes: Vec<(Identity, u64)>,
    ) -> Result<Self, String> {
        let budgets = chain.groups.iter().map(|ledger| ledger.budget());
        let budgets = budgets.collect::<Result<Vec<_>, _>>()?;
        let ask = |(card, bytes): (Identity, u64)| {
            let (in_force, _) = InForce::of(&budgets, policy, &[], &card);
            if bytes > in_force.groups[0].limit {
                let (reserve, limit) = (Human(bytes), Human(in_force.groups[0].limit));
                return Err(format!(
                    "reserve {reserve} is above the limit of {limit} on device {}",
                    card.index
                ));
            }
            let ceilings = in_force.each(Limits::ceiling);
            Ok(Ask {
                card,
                bytes,
                ceilings,
            })
        };
        let asks = sizes.into_iter().map(ask).collect::<Result<_, _>>()?;
        Ok(Self {
            chain,
            policy,
            asks,
        })
    }

    /// Why no amount of waiting would help, if none would.
    pub fn why_never(&self) -> Option<String> {
        self.asks.iter().find_map(|ask| {
            let groups = self
                .chain
                .groups
                .iter()
                .map(|ledger| ledger.id())
                .zip(ask.ceilings.groups);
            let root = (0, ask.ceilings.root.min(ask.card.real_total));
            let (within, most) = [root]
                .into_iter()
                .chain(groups)
                .min_by_key(|(_, most)| *most)?;
            (ask.bytes > most).then(|| {
                let (wanted, level) = (describe(ask), self.level(within));
                format!("{wanted} can never fit: {level} has {} in all", Human(most))
            })
        })
    }

    /// Promises them if they fit now. Otherwise the answer says what is missing.
    pub fn promise(
        &self,
        mut real_free: impl FnMut(&Identity) -> Option<u64>,
    ) -> io::Result<Result<(), String>> {
        let place = self.chain.place.as_ref();
        let place = place
            .ok_or_else(|| io::Error::other("a reserve needs a state_dir that can be written"))?;
        let own = &self.chain.groups[0];
        let outcome = place.promise(&self.asks, |index| real_free(&self.asks[index].card))?;
        Ok(match outcome {
            Ok(()) => {
                for ask in &self.asks {
                    own.note_reserve(own.register(&ask.card)?, ask.bytes);
                }
                Ok(())
            }
            Err(Shortfall::Room {
                ask,
                available,
                within,
            }) => Err(format!(
                "{}: {} has {} that is neither used nor reserved",
                describe(&self.asks[ask]),
                self.level(within),
                Human(available)
            )),
            Err(Shortfall::Queue { ahead }) => Err(format!(
                "{}: {ahead} {} ahead in the queue",
                describe(&self.asks[0]),
                if ahead == 1 { "job is" } else { "jobs are" }
            )),
        })
    }

    fn level(&self, id: u64) -> String {
        let ledger = self.chain.groups.iter().find(|ledger| ledger.id() == id);
        match ledger.and_then(|ledger| ledger.group()) {
            Some(name) => format!("group {name:?}"),
            None if self.policy.is_set() => format!("the budget of user {}", self.policy.user),
            None => "the card".into(),
        }
    }
}

fn describe(ask: &Ask) -> String {
    format!(
        "a reserve of {} on device {}",
        Human(ask.bytes),
        ask.card.index
    )
}
