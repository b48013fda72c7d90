//! Lets a new context in: by its cost where that is known, and else while there is any room.

use std::time::{Duration, Instant};

use vramcap_core::ledger::{Kind, Reservation};
use vramcap_core::overhead::CONTEXT_BOUND;

use crate::driver::Outcome;
use crate::policy::admit::Admission;
use crate::policy::device::Card;

/// The longest wait for another member to find out what a context costs.
const LONGEST_TURN: Duration = Duration::from_secs(3);

/// What is set aside for a context while it is made.
pub struct Pass {
    pub reserved: Reservation<'static>,
    _turn: Option<Turn>,
}

struct Turn(&'static Card);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.ledger.end_turn_to_measure(self.0.id);
    }
}

pub fn admit(
    admission: &'static Admission,
    card: &'static Card,
    fixed: Option<u64>,
) -> Outcome<Pass> {
    let measured = || {
        card.account
            .in_each_ledger()
            .find_map(|(ledger, id)| ledger.context_cost(id))
    };
    let request = |cost: Option<u64>| admission.request(card, cost.unwrap_or(0), Kind::Overhead);
    // Where room is short, members that start together would each pass the ceiling by a context.
    let is_short = || {
        let all = CONTEXT_BOUND * card.ledger.members().count() as u64;
        card.account.room(&request(None).ceilings) < all
    };
    let (started, mut turn) = (Instant::now(), None);
    while fixed.or_else(measured).is_none() && started.elapsed() < LONGEST_TURN && is_short() {
        if card
            .ledger
            .take_turn_to_measure(card.id, LONGEST_TURN.as_micros() as u64)
        {
            turn = Some(Turn(card));
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let cost = fixed.or_else(measured);
    let reserved = request(cost).admit_overhead(cost)?;
    Ok(Pass {
        reserved,
        _turn: turn,
    })
}
