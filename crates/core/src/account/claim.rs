//! Bytes that are held but not on record: a call in flight.

use super::{Account, Surroundings};
use crate::ledger::protocol::MAX_BYTES;
use crate::ledger::{Ceilings, Detail, NameId, ReallyFree};
use crate::units::Kind;

/// Dropping it gives the bytes back.
#[must_use]
pub struct Claim<'a> {
    account: &'a Account<'a>,
    bytes: u64,
    is_announced: bool,
}

impl<'a> Claim<'a> {
    /// For `bytes` that `account` already holds.
    pub(super) fn of(account: &'a Account<'a>, bytes: u64) -> Self {
        let (bytes, is_announced) = (bytes.min(MAX_BYTES), false);
        Self {
            account,
            bytes,
            is_announced,
        }
    }

    pub fn account(&self) -> &'a Account<'a> {
        self.account
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The claim, if the card has it beside `margin`, the reserves and all that others have
    /// announced. It is announced in its turn, until it is committed, changed or dropped.
    pub fn if_the_card_has_it(
        mut self,
        ceilings: &Ceilings,
        margin: u64,
        real_free: impl Fn() -> Option<u64>,
    ) -> Option<Self> {
        self.announce(true);
        let (account, first) = (self.account, self.account.surroundings(ceilings));
        // With nothing to keep free, the driver can say for itself that it is full.
        if margin == 0 && !first.have_reserves() {
            return Some(self);
        }
        let mut first = Some(first.once_seen());
        self.if_it_fits_in(ceilings, || {
            // The dead are swept away before anybody is refused for them.
            let swept = || {
                account.sweep_roots();
                Surroundings::of(account, ceilings, Detail::Swept)
            };
            let look = first.take().unwrap_or_else(swept);
            look.really_free(margin, &real_free)
        })
    }

    /// The claim, if it fits in what `really_free` gives, beside all that others have announced.
    pub fn if_it_fits_in(
        mut self,
        ceilings: &Ceilings,
        mut really_free: impl FnMut() -> Option<ReallyFree>,
    ) -> Option<Self> {
        self.announce(true);
        // Another request that the driver grants between our two readings is counted twice: as
        // arriving, and as no longer free. So a shortage that this could explain is read again.
        for _ in 0..3 {
            let Some(free) = really_free() else {
                return Some(self);
            };
            if free.bytes < self.bytes {
                break;
            }
            let room = self.account.room_beside(self.bytes, ceilings, Some(free));
            if room.bytes >= self.bytes {
                return Some(self);
            }
            std::thread::yield_now();
        }
        None
    }

    fn announce(&mut self, is_announced: bool) {
        if std::mem::replace(&mut self.is_announced, is_announced) != is_announced {
            let sign = if is_announced { 1 } else { -1 };
            self.account.shift_arriving(sign * self.bytes as i64);
        }
    }

    /// Keeps the bytes, as memory of `kind` that `library` asked for.
    pub fn commit(mut self, kind: Kind, library: NameId) {
        self.announce(false);
        let bytes = std::mem::take(&mut self.bytes);
        self.account.record(bytes as i64, kind, library);
    }

    /// Takes over the bytes of another claim on the same account.
    pub fn absorb(&mut self, mut other: Self) {
        self.announce(false);
        other.announce(false);
        self.bytes = MAX_BYTES.min(self.bytes + std::mem::take(&mut other.bytes));
    }

    /// Gives back the excess over `bytes`, or takes the shortfall whatever the ceiling.
    pub fn resize(&mut self, bytes: u64) {
        self.announce(false);
        let (shares, bytes) = (self.account.shares.iter(), bytes.min(MAX_BYTES));
        if bytes > self.bytes {
            shares.for_each(|it| _ = it.raise(bytes - self.bytes));
        } else if bytes < self.bytes {
            shares.for_each(|it| it.lower(self.bytes - bytes));
        }
        self.bytes = bytes;
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.resize(0);
    }
}
