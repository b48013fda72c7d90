//! A reserve that is asked for, and why it may be refused.

use std::fmt;

use crate::ledger::{Chain, Link};
use crate::settings::Settings;
use crate::store::StoreError;
use crate::units::{Human, Identity, PerDevice};

/// A reserve that is asked for on one card.
#[derive(Clone, Debug, PartialEq)]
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
    #[error("{0} can never fit: the card has {1} beside the reserves of other users")]
    NeverBesideOthers(Ask, Human),
    #[error("{0}: the card's free memory cannot be read")]
    Unread(Ask),
    #[error("{0}: {1} has {2} that is neither used nor reserved")]
    NoRoom(Ask, String, Human),
    #[error("{0}: {1} {jobs} ahead in the queue", jobs = if *.1 == 1 { "job is" } else { "jobs are" })]
    Behind(Ask, usize),
}

impl ReserveError {
    /// Whether waiting may help.
    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::NoRoom(..) | Self::Behind(..) | Self::Unread(_))
    }

    /// Whether it is for lack of room, now or ever, and not for a fault.
    pub fn is_for_lack_of_room(&self) -> bool {
        self.is_temporary() || matches!(self, Self::Never(..) | Self::NeverBesideOthers(..))
    }

    /// The whole sentence, for somebody who will not wait.
    pub fn as_refusal(&self) -> String {
        match self.is_temporary() {
            true => format!("cannot have {self}"),
            false => self.to_string(),
        }
    }
}
