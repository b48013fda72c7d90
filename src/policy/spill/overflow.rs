//! WSL's driver grants more than the card has, and keeps the overflow in host memory by itself.
//! Nobody can tell which block that is, so it is counted as spilled until the process shrinks.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBool;
use tracing::warn;
use vramcap_core::account::{Charge, Claim};
use vramcap_core::ledger::NameId;
use vramcap_core::units::Kind;
use vramcap_core::units::MIB;

use crate::driver::memory;
use crate::policy::admit::Request;
use crate::policy::base::lock;
use crate::policy::device::{Card, PerCard};

/// How far past what is free a trial allocation goes.
const TRIAL: u64 = 64 * MIB;

struct Counted {
    card: &'static Card,
    on_host: Charge,
    /// What the process held on the card itself when the overflow last grew.
    on_card: u64,
}

#[derive(Default)]
pub struct Overflow {
    is_offered: PerCard<OnceBool>,
    counted: PerCard<Mutex<Counted>>,
    has_begun: AtomicBool,
}

impl Overflow {
    fn of(&self, card: &'static Card) -> &Mutex<Counted> {
        self.counted.of(card, || {
            let on_host = Charge::empty(&card.host, Kind::Plain);
            Mutex::new(Counted {
                card,
                on_host,
                on_card: 0,
            })
        })
    }

    pub fn bytes(&self, card: &'static Card) -> u64 {
        lock(self.of(card)).on_host.bytes()
    }

    /// Found out by asking for more than is free. Threads that race each ask, so that none waits for
    /// another's call to the driver.
    pub fn is_offered(&self, request: &Request, free: u64) -> bool {
        self.is_offered
            .of(request.card, OnceBool::new)
            .get_or_init(|| {
                let Ok(trial) = memory::allocate(free + TRIAL) else {
                    return false;
                };
                // Otherwise another program has just given memory back.
                let is_full = request.real_free() == Some(0);
                let _ = memory::free(trial);
                is_full
            })
    }

    /// Counts `bytes` more, out of `claim` first.
    pub fn grew(&self, request: &Request, bytes: u64, claim: Claim<'static>) {
        if !self.has_begun.swap(true, Relaxed) {
            let headroom = if request.limits.headroom > 0 {
                ", and headroom no longer holds"
            } else {
                ""
            };
            warn!("the driver is keeping what does not fit in host memory; this is slow{headroom}");
        }
        let mut counted = lock(self.of(request.card));
        let all = counted.on_host.bytes() + bytes;
        counted
            .on_host
            .follow_request(all, claim, || NameId::UNKNOWN);
        counted.on_card = request.card.account.held().saturating_sub(all);
    }

    /// Credits what frees have made room for.
    pub fn settle(&self) {
        for counted in self.counted.all() {
            let mut counted = lock(counted);
            let left = counted.card.account.held().saturating_sub(counted.on_card);
            let left = left.min(counted.on_host.bytes());
            counted.on_host.follow(left);
        }
    }
}
