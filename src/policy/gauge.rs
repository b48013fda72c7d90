//! A charge that follows a figure of the driver's, such as a pool's reserve.

use vramcap_core::ledger::{Kind, NameId, Reservation};

use super::Process;
use super::card::Card;

#[derive(Default)]
pub(super) struct Gauge {
    bytes: u64,
    /// Whoever made it grow from nothing is credited with all of it.
    library: NameId,
}

/// Where a gauge's bytes lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Card(Kind),
    Host,
}

impl Gauge {
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Moves the charge to `bytes`, whatever the ceiling. Growth is paid from `reserved` first.
    pub fn set(
        &mut self,
        process: &Process,
        card: &'static Card,
        place: Place,
        bytes: u64,
        reserved: Option<Reservation<'static>>,
    ) {
        if bytes > self.bytes {
            let account = if place == Place::Host {
                process.host
            } else {
                &card.account
            };
            if self.bytes == 0 && reserved.is_some() {
                self.library = process.attribute(bytes);
            }
            let mut growth = reserved.unwrap_or_else(|| account.force(0));
            growth.resize(bytes - self.bytes);
            process.commit(card, place, growth, self.library);
        } else if bytes < self.bytes {
            drop(process.withdraw(card, place, self.bytes - bytes, self.library));
        }
        self.bytes = bytes;
    }
}

impl Process {
    #[inline]
    pub(super) fn commit(
        &self,
        card: &Card,
        place: Place,
        reservation: Reservation<'_>,
        library: NameId,
    ) {
        match place {
            Place::Card(kind) => self.books().tally.commit(reservation, kind, library),
            Place::Host => self.books().tally.commit_spill(reservation, card.id),
        }
    }

    #[inline]
    pub(super) fn withdraw(
        &self,
        card: &'static Card,
        place: Place,
        bytes: u64,
        library: NameId,
    ) -> Reservation<'static> {
        match place {
            Place::Card(kind) => self
                .books()
                .tally
                .withdraw(&card.account, bytes, kind, library),
            Place::Host => self.books().tally.withdraw_spill(self.host, bytes, card.id),
        }
    }
}
