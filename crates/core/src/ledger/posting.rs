//! Keeps a root's notice a true copy of the root.
//!
//! Each member writes its own rows before it reads anybody else's. A `run` also writes those of the
//! members that cannot: one that has changed user, one in a container, or an idle one whose notice
//! was deleted at a logout.

use std::io;

use bytemuck::Zeroable;

use super::page::{CardRow, EntryRow, MemberRow, Use};
use super::presence::Attendance;
use super::protocol::copy;
use super::{CardEntry, Member};
use crate::os;
use crate::store::layout::MAX_CARDS;
use crate::store::notice::{Notice, Page, Row};
use crate::store::to_words;

/// How often some `run` of the root brings every row up to date.
const TENDING_US: u64 = 200_000;

/// One member's part in that.
pub(super) struct Posting {
    notice: Notice,
    ticket: u64,
    /// When this member first wrote to each page; 0 before that.
    since_us: [u64; MAX_CARDS],
}

impl Posting {
    pub fn begin(own: Member) -> io::Result<Self> {
        let ticket = own.ledger.store.ticket_in(own.slot);
        let ticket = ticket.ok_or(io::ErrorKind::NotFound)?;
        let notice = Notice::join(own.ledger.id(), ticket)?;
        Attendance(own).note_notice(notice.identity);
        Ok(Self {
            notice,
            ticket,
            since_us: [0; MAX_CARDS],
        })
    }

    pub fn is_there(&self) -> bool {
        self.notice.is_there()
    }

    pub fn since_us(&self, card: CardEntry) -> u64 {
        self.since_us[card.id.index()]
    }

    /// Whether it is this process's turn to write every row. Of several that ask, one is told so.
    pub fn is_tending_due(&self) -> bool {
        let (tended_us, now) = (self.notice.tended_us(), os::now_us());
        let last = tended_us.get();
        now.abs_diff(last) >= TENDING_US && tended_us.compare_and_swap(last, now)
    }

    /// What `own` holds on the card, and is asking for.
    pub fn post_use(&mut self, own: Member, card: CardEntry) {
        if self.since_us(card) == 0 {
            let _ = self.post(own, card, [own.slot]);
        } else if let Ok(page) = self.notice.page(card.id.index(), card.key()) {
            copy(&page.members[own.slot], || {
                to_words::<_, 2>(&Use::of(own, card))
            });
        }
    }

    /// The card, and the rows of these slots.
    pub fn post(
        &mut self,
        own: Member,
        card: CardEntry,
        slots: impl IntoIterator<Item = usize>,
    ) -> io::Result<()> {
        let page = self.notice.page(card.id.index(), card.key())?;
        copy(&page.card, || -> Row { to_words(&CardRow::of(card)) });
        for slot in slots {
            page.rows_used.raise(slot as u64 + 1);
            self.post_rows(page, own, own.ledger.members().at(slot), card);
        }
        if self.since_us(card) == 0 {
            self.since_us[card.id.index()] = os::now_us();
        }
        Ok(())
    }

    fn post_rows(&self, page: &Page, own: Member, member: Member, card: CardEntry) {
        let attendance = Attendance(member);
        let posts_itself = || attendance.posts_in() == self.notice.identity;
        // Only a `run` comes back to a row that it wrote for another, to clear it when that one ends.
        let is_deputy = Attendance(own).origin().is_run != 0;
        let ticket = || {
            let its_own = member.ledger.store.ticket_in(member.slot);
            its_own.filter(|_| attendance.is_home())
        };
        if ticket().is_some() && !posts_itself() && !is_deputy {
            return;
        }
        copy(&page.entries[member.slot], || {
            let row = ticket().and_then(|_| EntryRow::of(member, card));
            row.as_ref().map_or(Row::zeroed(), to_words)
        });
        copy(&page.members[member.slot], || {
            let ticket = ticket().map(|it| if posts_itself() { it } else { self.ticket });
            let row = ticket.map(|it| MemberRow::of(member, card, it));
            row.as_ref().map_or(Row::zeroed(), to_words)
        });
    }
}
