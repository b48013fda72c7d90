//! When a running job steps aside, and how it gets back into the queue.

use std::time::{Duration, Instant};

use vramcap_core::group::{Stage, Standing, Waiter};
use vramcap_core::history::LimitHistory;
use vramcap_core::units::Human;

use super::QueuedJob;
use crate::queue::plan::Decision;
use crate::stderr::say;

/// How long a waiter must have needed a job's memory. That outlasts a stale reading of the card.
const WAITER_LASTS: Duration = Duration::from_millis(700);
/// How long other programs must have eaten into its headroom.
const SQUEEZE_LASTS: Duration = Duration::from_secs(3);

impl QueuedJob<'_> {
    /// Shows that this `run` is alive, and says whether the job must step aside now.
    pub fn tick(&mut self) -> bool {
        if !self.flags.preemptible || self.entry.stage != Stage::Running {
            self.place.publish(&self.entry);
            return false;
        }
        let decision = self.look();
        let grown = self.cards_on_which_others_grew();
        let (is_squeezed, lasts) = match decision {
            Some(Decision::StepAside(_)) => (false, WAITER_LASTS),
            // The job's own code may have eaten into the headroom, and would again after a restart.
            Some(Decision::GiveBack(card)) if grown.contains(&card) => (true, SQUEEZE_LASTS),
            _ => {
                self.pressed = None;
                return false;
            }
        };
        self.pressed.take_if(|it| it.1 != is_squeezed);
        let (since, _) = self.pressed.get_or_insert((Instant::now(), is_squeezed));
        let due = decision.filter(|_| since.elapsed() >= lasts);
        due.inspect(|it| self.begin_to_step_aside(it)).is_some()
    }

    fn own_use(&self, card: &Standing) -> u64 {
        let own = card.processes.iter().filter(|it| it.0 == self.entry.id);
        own.map(|it| it.2).sum()
    }

    /// Since the job started. Others are the user's other jobs too.
    fn cards_on_which_others_grew(&mut self) -> Vec<usize> {
        let (queue, mut grown) = (self.place.queue, Vec::new());
        for card in queue.cards() {
            let standing = queue.standing(card);
            let held: u64 = standing.processes.iter().map(|it| it.2).sum();
            let outside = card.real_total().saturating_sub(standing.capacity);
            let others = outside.saturating_add(held - self.own_use(&standing));
            let least = self.least_outside.entry(card.id.index()).or_insert(others);
            *least = others.min(*least);
            grown.extend((others > *least).then_some(card.id.index()));
        }
        grown
    }

    fn reason(&self, decision: &Decision) -> String {
        if let Decision::GiveBack(index) = *decision {
            let device = self.card(index).map_or(0, |it| it.index);
            return format!(
                "for other programs, which have eaten into its headroom on device {device}"
            );
        }
        let mut waiters = self.place.queue.waiters().into_iter();
        match waiters.find(|it| *decision == Decision::StepAside(it.entry.id)) {
            Some(Waiter {
                label,
                pid,
                reserve,
                ..
            }) => {
                format!(
                    "for {label} (pid {pid}), which waited for {}",
                    Human(reserve)
                )
            }
            None => "for a job that waited".into(),
        }
    }

    fn begin_to_step_aside(&mut self, decision: &Decision) {
        let reason = self.reason(decision);
        say(format_args!("stepping aside {reason}"));
        let is_for_others = matches!(decision, Decision::GiveBack(_));
        self.place
            .note_step_aside(&self.entry, is_for_others, &reason);
        let held = |(index, card)| (index, self.own_use(&card));
        self.last_held = self.standings().into_iter().map(held).collect();
        self.entry.stage = Stage::SteppingAside;
        self.place.publish(&self.entry);
    }

    /// The job's processes have ended. It goes back to where it stood in the queue.
    pub fn stepped_aside(&mut self) {
        self.chain.sweep();
        if self.place.queue.release(&self.entry) {
            for card in self.chain.own_group().cards().all() {
                LimitHistory(card).note_reserve(0);
            }
        }
        self.entry.command.1 = 0;
        self.entry.stage = match self.pressed {
            Some((_, true)) => Stage::Resting,
            _ => Stage::Waiting,
        };
    }
}
