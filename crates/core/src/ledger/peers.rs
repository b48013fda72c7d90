//! Reads the other roots' notices: other users', and those of this user's other state folders.

use std::collections::{BTreeMap, BTreeSet};

use super::page::{EntryRow, MemberRow, Page};
use super::relay;
use crate::os::{self, Host};
use crate::store::from_words;
use crate::store::notice::{ListedNotice, OpenPage, Row};

/// The list of notices is never older than this. So whoever has had a page for this long is seen by
/// every process that looks.
pub const LIST_LASTS_US: u64 = 20_000;
/// Asking after a member takes a system call, so a large root's are asked after less often.
const SWEEP_PAUSE_PER_MEMBER_US: u64 = 2_000;

/// How much of a page to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// Who holds what. A member that died a moment ago may be among them.
    Quick,
    /// The same, with only the living.
    Swept,
    /// What `Quick` gives, and the jobs in the queue.
    WithEntries,
}

/// What is known of the members on one page.
#[derive(Default)]
struct Sweep {
    due_us: u64,
    /// A ticket is never given out twice.
    dead: BTreeSet<u64>,
}

#[derive(Default)]
pub struct Peers {
    /// This process's user, as seen from outside its user namespace.
    user: u32,
    notices: Vec<ListedNotice>,
    /// In a container, the pages of the roots whose notices are out of sight.
    relayed: Vec<Page>,
    listed_us: u64,
    /// By the root's id and the card's key.
    sweeps: BTreeMap<(u64, u64), Sweep>,
}

impl Peers {
    pub fn new() -> Self {
        Self {
            user: os::outer_user_id(),
            ..Self::default()
        }
    }

    /// Lists the notices anew if that is due, and says whether it was.
    pub fn refresh(&mut self, own_root: Option<u64>) -> bool {
        let now = os::now_us();
        if now.abs_diff(self.listed_us) < LIST_LASTS_US {
            return false;
        }
        self.listed_us = now;
        if let Ok(notices) = ListedNotice::all(own_root) {
            let roots: BTreeSet<u64> = notices.iter().map(|it| it.root).collect();
            self.sweeps.retain(|(root, _), _| roots.contains(root));
            self.notices = notices;
        }
        if let Some(pages) = Host::is_relayed().then(relay::read).flatten() {
            self.relayed = pages;
        }
        // With `--ipc=host` they are in sight after all.
        let is_listed = |page: &Page| self.notices.iter().any(|it| it.root == page.root);
        self.relayed.retain(|it| !is_listed(it));
        true
    }

    /// Those for every card, with the jobs in the queue.
    pub fn all_pages(&mut self) -> Vec<Page> {
        let listed = self.notices.iter().flat_map(ListedNotice::cards);
        let cards: BTreeSet<u64> = listed
            .chain(self.relayed.iter().map(|it| it.card.key))
            .collect();
        let pages = |card| self.pages(card, Detail::WithEntries);
        cards.into_iter().flat_map(pages).collect()
    }

    /// Those for the card with this key.
    pub fn pages(&mut self, card: u64, detail: Detail) -> Vec<Page> {
        let read = |notice: &ListedNotice| {
            let page = notice.open(card)?;
            let sweep = self.sweeps.entry((notice.root, card)).or_default();
            Some(Page {
                user: notice.owner.unwrap_or(self.user),
                root: notice.root,
                card: from_words(&page.card)?,
                rows: living_rows(&page, sweep, detail),
            })
        };
        let pages = self.notices.iter().filter_map(read);
        let relayed = self.relayed.iter().filter(|it| it.card.key == card);
        pages
            .filter(|it| it.card.key == card)
            .chain(relayed.cloned())
            .collect()
    }
}

fn living_rows(
    page: &OpenPage,
    sweep: &mut Sweep,
    detail: Detail,
) -> Vec<(MemberRow, Option<EntryRow>)> {
    let entries = (detail == Detail::WithEntries).then(|| page.entries());
    let entry = |index: usize| from_words(entries.as_ref()?.get(index)?);
    let row = |(index, words): (usize, &Row)| {
        let member = from_words(words).filter(|it: &MemberRow| it.ticket != 0)?;
        Some((member, entry(index)))
    };
    let mut rows: Vec<_> = page.members().iter().enumerate().filter_map(row).collect();
    let now = os::now_us();
    if detail == Detail::Swept || now >= sweep.due_us {
        // One that waits holds nothing, and is passed by when it falls silent.
        let holders = rows.iter().filter(|(it, _)| it.presence.keeps_reserves());
        let tickets: BTreeSet<u64> = holders.map(|(it, _)| it.ticket).collect();
        let is_dead = |it: &u64| sweep.dead.contains(it) || !page.is_alive(*it);
        sweep.dead = tickets.iter().copied().filter(is_dead).collect();
        sweep.due_us = now + SWEEP_PAUSE_PER_MEMBER_US * (tickets.len() as u64 + 10);
    }
    rows.retain(|(it, _)| !sweep.dead.contains(&it.ticket));
    rows
}
