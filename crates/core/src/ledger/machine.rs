//! A process's view of the whole machine: what its own root tells the others, and what they tell it.
//!
//! Whoever wants memory posts that first, and reads the others' pages after. So of two rivals, at
//! least one sees the other.

use std::fs::File;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::page::{Page, standing_of};
use super::peers::{Detail, LIST_LASTS_US, Peers};
use super::posting::Posting;
use super::presence::Attendance;
use super::{CardEntry, Member, relay};
use crate::os;
use crate::settings::FollowedPolicy;
use crate::standing::Standing;

/// How far a process's dealings with the other roots go.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Reach {
    /// Its cards are simulated, and nobody else's.
    #[default]
    Private,
    /// Its root is another user's, whose notice it cannot write.
    Reads,
    Posts,
}

/// What a process keeps of all that.
#[derive(Default)]
pub struct Outlook {
    /// Whose root it is at home in.
    user: u32,
    reach: Reach,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    posting: Option<Posting>,
    peers: Peers,
}

impl Outlook {
    pub fn new(user: u32, reach: Reach) -> Self {
        let (posting, peers) = (None, Peers::new());
        let state = State { posting, peers }.into();
        Self { user, reach, state }
    }
}

#[derive(Clone, Copy)]
pub struct Machine<'a> {
    pub(super) outlook: &'a Outlook,
    pub policy: &'a FollowedPolicy,
    /// This process, in the root that its reserves are promised in.
    pub(crate) own: Option<Member<'a>>,
}

impl<'a> Machine<'a> {
    pub fn user(self) -> u32 {
        self.outlook.user
    }

    fn state(self) -> MutexGuard<'a, State> {
        let state = self.outlook.state.lock();
        state.unwrap_or_else(PoisonError::into_inner)
    }

    fn poster(self) -> Option<Member<'a>> {
        self.own.filter(|_| self.outlook.reach == Reach::Posts)
    }

    /// Writes this process's rows, or with `is_all` every member's. An error is why others cannot
    /// see them.
    fn post_in(self, state: &mut State, is_all: bool) -> io::Result<()> {
        let Some(own) = self.poster() else {
            return Ok(());
        };
        let posting = match state.posting.take().filter(Posting::is_there) {
            Some(posting) => posting,
            None => Posting::begin(own)?,
        };
        let posting = state.posting.insert(posting);
        let slots = match is_all {
            true => 0..own.ledger.store.slots_used(),
            false => own.slot..own.slot + 1,
        };
        let mut cards = own.ledger.cards().all().into_iter();
        cards.try_for_each(|card| posting.post(own, card, slots.clone()))
    }

    /// Whoever has a reserve to lose by a failure hears of it from [`Self::post_all`].
    pub(crate) fn post_own(self) {
        let _ = self.post_in(&mut self.state(), false);
    }

    /// After a change to a reserve, which is in the row of each member that keeps it.
    pub fn post_all(self) -> io::Result<()> {
        self.post_in(&mut self.state(), true)
    }

    /// After a change to what this process holds on a card of its root.
    pub(crate) fn post_use(self, card: CardEntry) {
        if let Some((own, posting)) = self.poster().zip(self.state().posting.as_mut()) {
            posting.post_use(own, card);
        }
    }

    /// A `run`'s duty, which is due a few times a second: takes the dead off the notice, and posts
    /// for the members that cannot.
    pub fn tend(self) {
        let state = &mut self.state();
        let is_due = state.posting.as_ref().is_none_or(Posting::is_tending_due);
        if let Some(own) = self.poster().filter(|_| is_due) {
            own.ledger.members().sweep();
            let _ = self.post_in(state, true);
        }
    }

    /// Copies the other roots' pages into `file`, for the containers of this process's job.
    pub fn relay(self, file: &File) -> io::Result<()> {
        relay::write(file, &self.with_peers(Peers::all_pages))
    }

    /// Makes this process keep its groups' reserves.
    pub fn arrive(self) {
        let own = self.own.map(Attendance);
        own.inspect(|it| it.arrive(|| self.post_own()));
    }

    /// Ends that. A reserve that nobody else keeps is over.
    pub fn leave(self) {
        if let Some(own) = self.own {
            Attendance(own).leave();
            own.ledger.reserves().free_lapsed();
            self.post_own();
        }
    }

    /// Waits until every other process's list of notices has this one's page for a card of its root.
    /// With no card, that holds of all the pages that any root has now. Says whether it waited.
    pub(crate) fn wait_to_be_seen(self, card: Option<CardEntry>) -> bool {
        let since_us = match card {
            _ if self.outlook.reach == Reach::Private => return false,
            Some(card) => self
                .state()
                .posting
                .as_ref()
                .map_or(0, |it| it.since_us(card)),
            None => os::now_us(),
        };
        let left = (since_us + LIST_LASTS_US).saturating_sub(os::now_us());
        std::thread::sleep(Duration::from_micros(left.min(LIST_LASTS_US)));
        left > 0
    }

    fn with_peers<T: Default>(self, work: impl FnOnce(&mut Peers) -> T) -> T {
        if self.outlook.reach == Reach::Private {
            return T::default();
        }
        let state = &mut self.state();
        if state.peers.refresh(self.own.map(|it| it.ledger.id())) {
            // That also notices a notice which has been deleted.
            let _ = self.post_in(state, false);
        }
        work(&mut state.peers)
    }

    /// The other roots' pages for the card with this key.
    pub(crate) fn others(self, card: u64, detail: Detail) -> Vec<Page> {
        self.with_peers(|it| it.pages(card, detail))
    }

    /// Every page of the machine, with the jobs in the queue.
    pub(crate) fn pages(self) -> Vec<Page> {
        let mut pages = self.with_peers(Peers::all_pages);
        let cards = self.own.iter().flat_map(|it| it.ledger.cards().all());
        pages.extend(cards.map(|it| Page::of(self.user(), it, true)));
        pages
    }

    /// A card of this process's root, if no program outside vramcap holds any of it.
    pub fn standing(self, card: CardEntry) -> Standing {
        let mut pages = self.others(card.key(), Detail::Swept);
        pages.push(Page::of(self.user(), card, false));
        standing_of(&card.identity(), &pages, &self.policy.get())
    }
}
