//! Notices when a process gets what it was just refused, as after flushing a cache.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use super::history::Refuser;
use super::refusals::RECOVERY_US;
use super::{Member, Refusal, RefusalId};
use crate::os;

const MOST_AWAITED: usize = 256;

#[derive(Default)]
pub struct Recoveries {
    /// Spares each grant the lock and the clock while there is nothing to recover.
    is_any_awaited: AtomicBool,
    awaited: Mutex<Vec<Awaited>>,
}

struct Awaited {
    ids: Vec<RefusalId>,
    size: u64,
    pinned: bool,
    count: u64,
    until_us: u64,
}

impl Recoveries {
    fn among_the_awaited(&self, work: impl FnOnce(&mut Vec<Awaited>, u64)) {
        let now = os::now_us();
        let mut awaited = self.awaited.lock().unwrap_or_else(PoisonError::into_inner);
        awaited.retain(|refusal| refusal.until_us >= now);
        work(&mut awaited, now + RECOVERY_US);
        self.is_any_awaited.store(!awaited.is_empty(), Relaxed);
    }

    pub fn refused(&self, ids: Vec<RefusalId>, refusal: &Refusal) {
        self.among_the_awaited(|awaited, until_us| {
            if let Some(earlier) = awaited.iter_mut().find(|earlier| earlier.ids == ids) {
                (earlier.count, earlier.until_us) = (earlier.count + 1, until_us);
            } else if awaited.len() < MOST_AWAITED {
                awaited.push(Awaited {
                    ids,
                    size: refusal.size,
                    pinned: refusal.refuser == Refuser::PinnedHost,
                    count: 1,
                    until_us,
                });
            }
        });
    }

    /// A grant makes good the recent refusals of up to its size.
    pub fn granted(&self, member: &Member, size: u64, pinned: bool) {
        if !self.is_any_awaited.load(Relaxed) {
            return;
        }
        self.among_the_awaited(|awaited, _| {
            for refusal in awaited.extract_if(.., |it| it.size <= size && it.pinned == pinned) {
                for (ledger, id) in member.ledgers().zip(refusal.ids) {
                    ledger.recover(id, refusal.count);
                }
            }
        });
    }
}
