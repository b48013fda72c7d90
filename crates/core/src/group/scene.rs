//! The machine's cards and its line of jobs, put together from every root's pages.

use std::collections::{BTreeMap, BTreeSet};

use crate::ledger::{Entry, Ledger, Machine, Page, Peers, standing_of};
use crate::os;
use crate::settings::UserBudget;
use crate::standing::{JobId, Standing};
use crate::units::Identity;

/// A root's own reading of a card is trusted above another's for this long.
const READING_LASTS_US: u64 = 2_000_000;

#[derive(Clone, Debug, Default)]
pub struct SceneCard {
    pub identity: Identity,
    /// Without the bids that are open, which are over in a moment.
    pub standing: Standing,
    /// By user, since the first of their living processes began.
    pub refusals: BTreeMap<u32, u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Scene {
    /// By the card's key.
    pub cards: BTreeMap<u64, SceneCard>,
    /// Those that have seen their cards.
    pub entries: Vec<Entry>,
}

impl Scene {
    /// As a member sees it.
    pub fn of(machine: Machine) -> Self {
        let own_root = machine.own.map(|it| it.ledger.id());
        Self::of_pages(machine.pages(), own_root, &machine.policy.get())
    }

    /// As an onlooker sees it, who may have a `root` of their own.
    pub fn from_outside(root: Option<&Ledger>, policy: &UserBudget) -> Self {
        let (mut peers, own_root) = (Peers::new(), root.map(Ledger::id));
        peers.refresh(own_root);
        let mut pages = peers.all_pages();
        let cards = root.iter().flat_map(|it| it.cards().all());
        pages.extend(cards.map(|it| Page::of(os::outer_user_id(), it, true)));
        Self::of_pages(pages, own_root, policy)
    }

    fn of_pages(mut pages: Vec<Page>, own_root: Option<u64>, policy: &UserBudget) -> Self {
        let (now, mut entries) = (os::now_us(), BTreeMap::<JobId, Entry>::new());
        for entry in pages.iter().flat_map(Page::entries) {
            match entries.get_mut(&entry.id()) {
                Some(known) if known.wish(entry.wishes[0].card).is_some() => {}
                Some(known) => known.wishes.extend(entry.wishes),
                None => _ = entries.insert(entry.id(), entry),
            }
        }
        pages.sort_by_key(|it| (it.card.key, Some(it.root) != own_root, it.root));
        let card = |pages: &[Page]| {
            let (identity, mut refusals) = (pages[0].card.identity(), BTreeMap::<u32, u64>::new());
            let mut standing = standing_of(&identity, pages, policy);
            let age = |it: &&Page| now.abs_diff(it.card.read_us);
            let own = pages.iter().find(|it| Some(it.root) == own_root);
            let reader = own.filter(|it| age(it) < READING_LASTS_US);
            let reader = reader.or(pages.iter().min_by_key(age));
            standing.capacity = identity
                .real_total
                .saturating_sub(reader.map_or(0, |it| it.card.outside));
            standing
                .tenants
                .values_mut()
                .for_each(|it| it.promises.bids.clear());
            for page in pages {
                let count = refusals.entry(page.user).or_default();
                *count = count.saturating_add(page.card.refusals);
            }
            let found = SceneCard {
                identity,
                standing,
                refusals,
            };
            (pages[0].card.key, found)
        };
        Self {
            cards: pages
                .chunk_by(|a, b| a.card.key == b.card.key)
                .map(card)
                .collect(),
            entries: entries.into_values().collect(),
        }
    }

    /// Leaves only the cards that `is_wanted`, and the jobs that have business with one of them.
    pub fn keep(&mut self, is_wanted: impl Fn(u64, &Identity) -> bool) {
        self.cards.retain(|key, it| is_wanted(*key, &it.identity));
        let is_here = |entry: &Entry| {
            entry
                .wishes
                .iter()
                .any(|it| self.cards.contains_key(&it.card))
        };
        self.entries.retain(is_here);
    }

    /// Leaves only what can matter to a job on `cards`: those, and the cards of any job on them.
    pub fn narrow_to(&mut self, mut cards: BTreeSet<u64>) {
        let mut known = 0;
        while std::mem::replace(&mut known, cards.len()) < cards.len() {
            for entry in &self.entries {
                if entry.wishes.iter().any(|it| cards.contains(&it.card)) {
                    cards.extend(entry.wishes.iter().map(|it| it.card));
                }
            }
        }
        self.keep(|key, _| cards.contains(&key));
    }
}
