//! What a job asks for on each of its cards: its own reserve, and its parents' declared ones.

use vramcap_core::group::{Ask, Bid, ReserveError, wanted_reserves};
use vramcap_core::ledger::{Chain, Wish};
use vramcap_core::settings::{Key, Origin, Settings};
use vramcap_core::units::{Human, Identity, PerDevice};

/// Whether the reserve is only that of a run around this one.
pub fn is_inherited(settings: &Settings, is_nested: bool) -> bool {
    is_nested && settings.origins.get(&Key::Reserve) != Some(&Origin::Flag)
}

/// At least one for each card that the job may use, whether or not it wants a reserve there.
/// `picks` says that it has `--gpus`.
pub fn of(
    chain: &Chain,
    settings: &Settings,
    cards: &[Identity],
    (picks, is_nested): (bool, bool),
) -> Vec<Ask> {
    let wanted = wanted_reserves(chain, settings);
    let each = wanted
        .iter()
        .flat_map(|(link, sizes)| Ask::each(*link, sizes, cards));
    let mut asks: Vec<Ask> = each.collect();
    let is_declared = |ask: &Ask| ask.link > 0 || settings.reserve == <_>::default();
    for ask in asks.iter_mut().filter(|it| it.bytes > 0) {
        if is_inherited(settings, is_nested) && !settings.from_run.is_jobs_card(&ask.card) {
            ask.bytes = 0;
        } else if is_declared(ask) {
            // What `set` has made of a declared reserve stands.
            ask.bytes = ask.present(chain).unwrap_or(ask.bytes);
        }
    }
    // `--gpus` picks only among the cards that the job's own reserve names.
    let own = wanted.iter().find(|(link, _)| picks && *link == 0);
    let may_use = |card: &Identity| own.is_none_or(|(_, sizes)| sizes.covers(card));
    asks.retain(|it| may_use(&it.card));
    let has_none = |card: &&Identity| may_use(card) && !asks.iter().any(|it| it.card == **card);
    let rest = Ask::each(0, &PerDevice::everywhere(0), cards.iter().filter(has_none));
    [asks, rest].concat()
}

/// A card on which the reserves can never fit is left out, if `gpus` others remain.
pub fn wishes(chain: &Chain, asks: &[Ask], gpus: Option<usize>) -> Result<Vec<Wish>, ReserveError> {
    let (budgets, mut wishes, mut never) = (chain.budgets()?, Vec::new(), None);
    let mut cards: Vec<&Identity> = asks.iter().map(|it| &it.card).collect();
    cards.sort_by_key(|it| (it.index, &it.uuid));
    cards.dedup();
    for card in &cards {
        match Bid::new(chain, &budgets, asks.iter().filter(|it| it.card == **card)) {
            Ok(bid) => wishes.extend(bid.wishes()),
            Err(why) => never = never.or(Some(why)),
        }
    }
    let needed = gpus.unwrap_or(cards.len());
    let why = never.unwrap_or(ReserveError::TooFewCards(needed, wishes.len()));
    Some(wishes).filter(|it| it.len() >= needed).ok_or(why)
}

/// A warning, if the job's group has a reserve already.
pub fn warning_if_shared(chain: &Chain, settings: &Settings, asks: &[Ask]) -> Option<String> {
    let is_given = settings.reserve != <_>::default();
    let mut own = asks
        .iter()
        .filter(|it| is_given && it.link == 0 && it.bytes > 0);
    let size = Human(own.find_map(|it| it.present(chain).filter(|it| *it > 0))?);
    let name = settings.group.as_ref()?;
    Some(format!(
        "group {name:?} already has a reserve of {size}, which this job shares with all others in \
         it; `--group {name}/NAME` gives each job its own"
    ))
}
