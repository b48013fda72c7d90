//! When a running job steps aside: once the plan has said so for long enough.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use vramcap_core::group::{Entry, Standing};

use super::plan::Decision;
use super::ticket::Ticket;

/// How long a waiter must have needed a job's memory. That outlasts a stale reading of the card.
const WAITER_LASTS: Duration = Duration::from_millis(700);
/// How long other programs must have eaten into its headroom.
const SQUEEZE_LASTS: Duration = Duration::from_secs(3);

/// What one start of the command has met.
#[derive(Default)]
pub struct Pressure {
    /// The least that others have held, by the card's index in the root.
    least_outside: BTreeMap<usize, u64>,
    /// Since when the plan has had the job step aside, and whether for other programs.
    since: Option<(Instant, bool)>,
}

impl Pressure {
    /// Takes the plan's latest word for the job, and gives it back if it is time to act on it.
    pub fn follow(&mut self, ticket: &Ticket, decision: Option<Decision>) -> Option<Decision> {
        let grown = self.cards_on_which_others_grew(ticket);
        let (is_squeezed, lasts) = match decision {
            Some(Decision::StepAside(_)) => (false, WAITER_LASTS),
            // The job's own code may have eaten into the headroom, and would again after a restart.
            Some(Decision::GiveBack(card)) if grown.contains(&card) => (true, SQUEEZE_LASTS),
            _ => {
                self.since = None;
                return None;
            }
        };
        self.since.take_if(|it| it.1 != is_squeezed);
        let (since, _) = self.since.get_or_insert((Instant::now(), is_squeezed));
        decision.filter(|_| since.elapsed() >= lasts)
    }

    pub fn is_from_other_programs(&self) -> bool {
        matches!(self.since, Some((_, true)))
    }

    /// Since the job started. Others are the user's other jobs too.
    fn cards_on_which_others_grew(&mut self, ticket: &Ticket) -> Vec<usize> {
        let (queue, mut grown) = (ticket.place.queue, Vec::new());
        for card in queue.cards() {
            let standing = queue.standing(card);
            let held: u64 = standing.processes.iter().map(|it| it.2).sum();
            let outside = card.real_total().saturating_sub(standing.capacity);
            let others = outside.saturating_add(held - own_use(&ticket.entry, &standing));
            let least = self.least_outside.entry(card.id.index()).or_insert(others);
            *least = others.min(*least);
            grown.extend((others > *least).then_some(card.id.index()));
        }
        grown
    }
}

/// What the processes of a preemptible job hold on a card.
pub fn own_use(job: &Entry, card: &Standing) -> u64 {
    let own = card.processes.iter().filter(|it| it.0 == job.id);
    own.map(|it| it.2).sum()
}
