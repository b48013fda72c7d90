//! A change to a living group, which is checked whole before any of it is written.

use super::bid::note_limits;
use super::{Ask, Bid, ReserveError, Unread};
use crate::history::LimitHistory;
use crate::ledger::{CardEntry, Chain, Role, Unseen};
use crate::settings::Budget;
use crate::units::Identity;

/// A limit that is below what is reserved in its group. The limit wins.
pub struct Cut {
    pub card: Identity,
    pub limit: u64,
    pub reserved: u64,
}

/// Lays `sizes` over the budget of the chain's own group, and makes its reserves what `asks` say.
pub fn change(
    chain: &Chain,
    sizes: &Budget,
    asks: &[Ask],
    real_free: impl FnMut(&Identity) -> Result<Option<u64>, Unread>,
) -> Result<Vec<Cut>, ReserveError> {
    let own = chain.own_group();
    // The reserves are the last thing that can fail, so the budget is written only after them.
    let check = |changed: &Budget| {
        let mut budgets = chain.budgets()?;
        budgets[0].clone_from(changed);
        match asks {
            [] => Ok(()),
            _ => Bid::new(chain, &budgets, asks)?
                .behind_the_queue()?
                .place(real_free),
        }
    };
    own.budget()
        .change(|budget| budget.overlay(sizes.clone()), check)?;
    note_limits(chain)?;
    for card in own.cards().all() {
        LimitHistory(card).plot();
    }

    let (budget, path) = (own.budget().in_force()?, chain.path());
    let cut = |card: CardEntry| {
        let reserves = card.ledger.reserves();
        let tree = reserves.tree(card.id, None, 0, &Unseen::default());
        let inside = tree.inside(&path[..chain.with_role(Role::Group).count()]);
        let reserved = inside.weight.max(tree.reserve(own.id()));
        let (limit, card) = (budget.limits(&card.identity()).limit, card.identity());
        (reserved > limit.max(inside.held)).then_some(Cut {
            card,
            limit,
            reserved,
        })
    };
    let cards = chain.root().map(|root| root.ledger.cards().all());
    Ok(cards.into_iter().flatten().filter_map(cut).collect())
}
