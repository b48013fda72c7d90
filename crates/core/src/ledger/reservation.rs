//! Bytes that are charged but not on record: a call in flight.

use super::protocol::MAX_BYTES;
use super::{Account, Kind, NameId};

/// A flag of its own would make a reservation too large to pass in registers, which costs each
/// allocation a seventh more.
const ANNOUNCED: u64 = MAX_BYTES + 1;

/// Dropping it gives the bytes back.
#[must_use]
pub struct Reservation<'a> {
    account: &'a Account<'a>,
    /// With [`ANNOUNCED`] on top.
    bytes: u64,
}

impl<'a> Reservation<'a> {
    /// For `bytes` that `account` already holds.
    pub(super) fn of(account: &'a Account<'a>, bytes: u64) -> Self {
        Self {
            account,
            bytes: bytes.min(MAX_BYTES),
        }
    }

    pub fn account(&self) -> &'a Account<'a> {
        self.account
    }

    pub fn bytes(&self) -> u64 {
        self.bytes & MAX_BYTES
    }

    /// Tells whoever reads the real free figure that these bytes are about to leave it.
    /// That lasts until the reservation is committed, changed or dropped.
    pub fn announce(&mut self) {
        if self.bytes < ANNOUNCED {
            self.account.shift_arriving(self.bytes as i64);
            self.bytes += ANNOUNCED;
        }
    }

    /// The reservation, if `margin` will still be really free once everything announced has arrived.
    pub fn if_it_leaves(
        mut self,
        margin: u64,
        real_free: impl Fn() -> Option<u64>,
    ) -> Option<Self> {
        self.announce();
        // Another request that the driver grants between our two readings is counted twice: as
        // arriving, and as no longer free. So a shortage that this could explain is read again.
        for _ in 0..3 {
            let (arriving, free) = (self.account.arriving(), real_free().unwrap_or(u64::MAX));
            if free >= arriving.saturating_add(margin) {
                return Some(self);
            }
            if free < self.bytes().saturating_add(margin) {
                break;
            }
            std::thread::yield_now();
        }
        None
    }

    fn retract(&mut self) {
        if self.bytes >= ANNOUNCED {
            self.bytes -= ANNOUNCED;
            self.account.shift_arriving(-(self.bytes as i64));
        }
    }

    /// Keeps the bytes, as memory of `kind` that `library` asked for.
    pub fn commit(mut self, kind: Kind, library: NameId) {
        self.retract();
        self.account
            .record(std::mem::take(&mut self.bytes) as i64, kind, library);
    }

    /// Takes over the bytes of another reservation on the same account.
    pub fn absorb(&mut self, mut other: Self) {
        self.retract();
        other.retract();
        self.bytes = MAX_BYTES.min(self.bytes + std::mem::take(&mut other.bytes));
    }

    /// Gives back the excess over `bytes`, or charges the shortfall whatever the ceiling.
    pub fn resize(&mut self, bytes: u64) {
        self.retract();
        let bytes = bytes.min(MAX_BYTES);
        if bytes > self.bytes {
            self.account.hold(bytes - self.bytes);
        } else if bytes < self.bytes {
            self.account.release(self.bytes - bytes);
        }
        self.bytes = bytes;
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.resize(0);
        }
    }
}
