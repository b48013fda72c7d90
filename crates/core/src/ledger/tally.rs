//! Puts reservations on record, and takes them off it again.

use super::layout::Word;
use super::{Account, CardId, Kind, NameId, Reservation};

/// The right to write a member's records. A process keeps one, behind its lock, which is why
/// these figures need no atomic arithmetic.
#[derive(Default)]
pub struct Tally {
    changes: u64,
}

#[inline]
fn shift(word: &Word, by: i64) {
    word.set(word.get().saturating_add_signed(by));
}

impl Tally {
    /// Moves with every change.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Keeps the reserved bytes, as memory of `kind` that `library` asked for.
    #[inline(always)]
    pub fn commit(&mut self, reservation: Reservation<'_>, kind: Kind, library: NameId) {
        let (account, bytes) = (reservation.account, reservation.keep());
        self.shift(account, kind, library, bytes as i64);
        account.note_growth();
    }

    /// Turns recorded bytes back into a reservation: drop it once the driver has freed them, or
    /// commit it again if the driver would not.
    #[inline(always)]
    pub fn withdraw<'a>(
        &mut self,
        account: &'a Account<'a>,
        bytes: u64,
        kind: Kind,
        library: NameId,
    ) -> Reservation<'a> {
        self.shift(account, kind, library, -(bytes as i64));
        account.resume(bytes)
    }

    #[inline(always)]
    fn shift(&mut self, account: &Account<'_>, kind: Kind, library: NameId, by: i64) {
        self.changes += 1;
        shift(&account.holding.kinds[kind as usize], by);
        if account.ledger().is_reporting() {
            Self::report(account, library, by);
        }
    }

    #[cold]
    fn report(account: &Account<'_>, library: NameId, by: i64) {
        let Some(card) = account.card else { return };
        account.ledger().follow(card);
        if library == NameId::UNKNOWN {
            return;
        }
        let key = library_key(card, library);
        let mut entries = account.member.slot().libraries.iter();
        // Entries are never given up, so that a library is counted either always or never.
        if let Some([entry, bytes]) = entries.find(|[entry, _]| [0, key].contains(&entry.get())) {
            entry.set(key);
            shift(bytes, by);
        }
    }

    /// Keeps a reservation on the host, as memory that stands in for `card`'s.
    pub fn commit_spill(&mut self, reservation: Reservation<'_>, card: CardId) {
        let (member, bytes) = (reservation.account.member, reservation.keep());
        shift(&member.slot().holdings[card.index()].spilled, bytes as i64);
        member.ledger.sweep_if_due();
        member
            .ledger
            .card(card)
            .spilled_peak
            .raise(member.ledger.spilled(card));
    }

    /// The reverse of [`Self::commit_spill`].
    pub fn withdraw_spill<'a>(
        &mut self,
        host: &'a Account<'a>,
        bytes: u64,
        card: CardId,
    ) -> Reservation<'a> {
        shift(
            &host.member.slot().holdings[card.index()].spilled,
            -(bytes as i64),
        );
        host.resume(bytes)
    }
}

pub(super) fn library_key(card: CardId, library: NameId) -> u64 {
    ((card.index() as u64) << 16) | u64::from(library.0)
}
