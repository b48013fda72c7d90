//! Puts what an account was granted or refused on record, and tells each ledger's history.

use super::Account;
use crate::history::{History, Peaks, Phases, Refusal, RefusalId, Refusals, Timeline};
use crate::ledger::{CardEntry, HOST, Member, NameId, Readings, Rung};
use crate::units::Kind;

impl Account<'_> {
    /// Changes what the member has on record of `kind`, which `library` asked for.
    pub(super) fn record(&self, by: i64, kind: Kind, library: NameId) {
        for (rung, own, share) in self.each() {
            let holding = own.holding(rung.entry.id.index());
            if rung.column == HOST {
                holding.shift_spilled(by);
                Peaks(rung.entry).look_at_spill();
                continue;
            }
            holding.shift_on_record(kind, by);
            if rung.link.is_root() {
                continue;
            }
            if History(rung.entry.ledger).is_reporting() {
                self.follow_for_the_report(rung, own, by, library);
            }
            if by > 0 {
                self.follow_growth(rung, own, share.cached_total());
            }
        }
        self.post();
    }

    fn follow_for_the_report(&self, rung: &Rung, own: Member, by: i64, library: NameId) {
        let card = rung.entry;
        Timeline(card).follow();
        Phases(card.ledger).raise_peak(self.membership.phase(rung.index), || card.used());
        match self.name_in(card, library) {
            NameId::UNKNOWN => {}
            library => Peaks(card).attribute(own, library, by),
        }
    }

    /// The cached `total` only hints at a peak: it also counts the dead, and claims.
    fn follow_growth(&self, rung: &Rung, own: Member, total: u64) {
        let card = rung.entry;
        Timeline(card).note_growth(total);
        if total > Peaks(card).recent() || !self.unseen().is_empty() {
            Peaks(card).look(&self.unseen(), Some(own));
            self.recount(|it| it.index == rung.index && total > card.held());
        }
    }

    /// Records it in each of [`Membership::ledgers`](super::Membership::ledgers).
    pub fn record_refusal(&self, refusal: &Refusal) -> Vec<RefusalId> {
        if let Some(card) = self.home() {
            Readings(card).count_refusal();
            self.membership.chain().machine().post_own();
        }
        let record = |(card, own): (CardEntry, &Member)| {
            let caller = self.name_in(card, refusal.caller);
            Refusals(card.ledger).record((card, *own), caller, refusal)
        };
        self.entries().zip(&self.own).map(record).collect()
    }

    /// That ledger's id for what the member's own group calls `name`.
    fn name_in(&self, card: CardEntry, name: NameId) -> NameId {
        let own = self.entry().ledger.names();
        card.ledger.names().translate(name, &own)
    }
}
