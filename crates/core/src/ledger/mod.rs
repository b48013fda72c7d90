//! A ledger: who holds what on each card, for one process, a group, a nest or a user.
//!
//! It is used through parts, each of which borrows it. Nothing here waits for another process.

mod cards;
mod chain;
mod entry;
mod levels;
mod machine;
mod members;
mod names;
mod page;
mod peers;
mod posting;
mod presence;
pub mod protocol;
mod relay;
mod reserves;
mod unseen;

pub use cards::{CardEntry, CardId, Cards};
pub use chain::{Ceilings, Chain, InForce, Link, MAX_LINKS, Role};
pub(crate) use entry::EntryOf;
pub use entry::{Entry, Head, HoldsUp, Stage, Wish};
pub use levels::ReallyFree;
pub(crate) use levels::{Levels, Question, Rung};
pub use machine::{Machine, Outlook, Reach};
pub(crate) use members::{HOST, Holding};
pub use members::{Member, Members};
pub use names::{NameId, Names, UNKNOWN};
pub use page::Readings;
pub(crate) use page::{Page, standing_of};
pub(crate) use peers::{Detail, Peers};
pub(crate) use presence::{Attendance, Origin};
pub use relay::RELAY_NAME;
pub(crate) use reserves::Reserves;
pub use unseen::Unseen;

use crate::store::{Store, StoredBudget};

pub struct Ledger {
    pub(crate) store: Store,
}

impl From<Store> for Ledger {
    fn from(store: Store) -> Self {
        Self { store }
    }
}

impl Ledger {
    /// The group's name; none for a private ledger.
    pub fn name(&self) -> Option<&str> {
        self.store.name()
    }

    /// Tells the group from all others, an earlier one of its name too.
    pub fn id(&self) -> u64 {
        self.store.id
    }

    pub fn members(&self) -> Members<'_> {
        Members(self)
    }

    pub fn cards(&self) -> Cards<'_> {
        Cards(self)
    }

    pub fn budget(&self) -> StoredBudget<'_> {
        StoredBudget::of(&self.store)
    }

    pub fn names(&self) -> Names<'_> {
        Names(&self.store)
    }

    /// Only a root has any.
    pub(crate) fn reserves(&self) -> Reserves<'_> {
        Reserves(self)
    }
}
