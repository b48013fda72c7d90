//! Notices when a process gets what it was just refused, as after flushing a cache, and when it
//! works on without it.

use std::sync::{Mutex, PoisonError};

use super::Membership;
use crate::history::records::Refuser;
use crate::history::{RECOVERY_US, Refusal, RefusalId, Refusals, Work};
use crate::os;

const MOST_AWAITED: usize = 256;
/// More work than this after a refusal proves nothing further.
pub const MOST_LATER_WORK: u64 = 64;

#[derive(Default)]
pub struct Recoveries {
    awaited: Mutex<Vec<Awaited>>,
    /// The process's last refusal, and how much work after it is still to be counted.
    last: Mutex<(Vec<RefusalId>, u64)>,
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
    }

    pub fn refused(&self, ids: Vec<RefusalId>, refusal: &Refusal) {
        *self.last.lock().unwrap_or_else(PoisonError::into_inner) = (ids.clone(), MOST_LATER_WORK);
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

    pub fn worked(&self, member: &Membership, work: Work) {
        let (ids, left) = &mut *self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if *left > 0 {
            *left -= 1;
            member
                .ledgers()
                .zip(ids)
                .for_each(|(ledger, id)| Refusals(ledger).outlive(*id, work));
        }
    }

    /// A grant makes good the recent refusals of up to its size.
    pub fn granted(&self, member: &Membership, size: u64, pinned: bool) {
        self.among_the_awaited(|awaited, _| {
            for refusal in awaited.extract_if(.., |it| it.size <= size && it.pinned == pinned) {
                for (ledger, id) in member.ledgers().zip(refusal.ids) {
                    Refusals(ledger).recover(id, refusal.count);
                }
            }
        });
    }
}
