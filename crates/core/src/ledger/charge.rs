//! Bytes that are on record in the ledger for as long as a value lives.

use super::{Account, Kind, NameId, Reservation};

/// Dropping it credits the bytes.
pub struct Charge {
    account: &'static Account<'static>,
    bytes: u64,
    kind: Kind,
    library: NameId,
}

impl Charge {
    /// A charge of nothing yet.
    pub fn empty(account: &'static Account<'static>, kind: Kind) -> Self {
        Self {
            account,
            bytes: 0,
            kind,
            library: NameId::UNKNOWN,
        }
    }

    pub fn of(reserved: Reservation<'static>, kind: Kind, library: NameId) -> Self {
        let (account, bytes) = (reserved.account(), reserved.bytes());
        reserved.commit(kind, library);
        Self {
            account,
            bytes,
            kind,
            library,
        }
    }

    /// Moves the bytes to a new charge.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::empty(self.account, self.kind))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Follows a figure of the driver's, whatever the ceiling.
    pub fn follow(&mut self, bytes: u64) {
        if bytes > self.bytes {
            self.restore(self.account.force(bytes - self.bytes));
        } else if bytes < self.bytes {
            drop(self.withdraw(self.bytes - bytes));
        }
    }

    /// The same, paying for growth from `reserved` first. Whoever makes the charge grow from
    /// nothing is named as the holder of all of it.
    pub fn follow_request(
        &mut self,
        bytes: u64,
        mut reserved: Reservation<'static>,
        library: impl FnOnce() -> NameId,
    ) {
        if bytes <= self.bytes {
            return self.follow(bytes);
        }
        if self.bytes == 0 {
            self.library = library();
        }
        reserved.resize(bytes - self.bytes);
        self.restore(reserved);
    }

    /// Takes `bytes` off the record. They stay held until the reservation is dropped.
    pub fn withdraw(&mut self, bytes: u64) -> Reservation<'static> {
        self.bytes -= bytes;
        self.account.withdraw(bytes, self.kind, self.library)
    }

    pub fn withdraw_all(&mut self) -> Reservation<'static> {
        self.withdraw(self.bytes)
    }

    pub fn restore(&mut self, reserved: Reservation<'static>) {
        self.bytes += reserved.bytes();
        reserved.commit(self.kind, self.library);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.follow(0);
    }
}
