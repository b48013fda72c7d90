//! What the driver takes for itself: contexts, modules, stacks.
//!
//! Where NVML's figure for the process can be trusted, overhead is that figure less all else that
//! we charge. Elsewhere it is the drop in free memory around each load, which others can disturb:
//! so that is bounded, taken again when it looks wrong, and lowered when the card disproves it.

mod gate;
mod probe;
mod state;

use std::sync::{Mutex, MutexGuard};

use tracing::debug;
use vramcap_core::history::Peaks;
use vramcap_core::ledger::Ceilings;
use vramcap_core::overhead::{CONTEXT_BOUND, Processes, context_cost};
use vramcap_core::settings;
use vramcap_core::units::{Human, Kind, MIB};
use vramcap_report::OverheadMethod;

pub use probe::Probe;
use probe::listed;
use state::{Reading, State};

use super::base::lock;
use super::device::{Card, Context, ContextId, PerCard};
use crate::driver::Outcome;

/// How far NVML's figures for a process and for the card may disagree.
const TOLERANCE: u64 = 16 * MIB;

pub struct Overhead {
    setting: settings::Overhead,
    probe: Probe,
    states: PerCard<Mutex<State>>,
}

impl Overhead {
    pub fn new(setting: settings::Overhead, probe: Probe) -> Self {
        Self {
            setting,
            probe,
            states: PerCard::default(),
        }
    }

    fn state(&self, card: &'static Card) -> MutexGuard<'_, State> {
        let fixed = || self.setting.0.bytes(&card.identity());
        lock(
            self.states
                .of(card, || Mutex::new(State::new(card, fixed()))),
        )
    }

    pub fn method(&self, card: &'static Card) -> Option<OverheadMethod> {
        self.state(card).method()
    }

    pub fn has_primary(&self, card: &'static Card) -> bool {
        self.state(card).measured.has_primary()
    }

    /// `make` makes a context, and gives none for the primary one.
    pub fn charge_new_context(
        &self,
        card: &'static Card,
        make: impl FnOnce() -> Outcome<Option<ContextId>>,
    ) -> Outcome {
        let fixed = self.state(card).fixed;
        gate::admit(&self.probe, card, fixed, |claim, known| {
            let charged = self.state(card).charge.bytes();
            let bytes = card.account.while_starting_context(|| {
                let (context, bytes) = match fixed {
                    Some(bytes) => (make()?, bytes),
                    None => self.measure(card, known, make)?,
                };
                debug!("a context took {}", Human(bytes));
                let mut state = self.state(card);
                state.measured.add_context(context, bytes);
                // What was set aside stays charged until the check below has a better figure.
                state.charge.restore(claim);
                Outcome::Ok(bytes)
            })?;
            self.contexts_changed(card);
            let state = self.state(card);
            let grown = state.charge.bytes().saturating_sub(charged);
            let cost = if state.has_own_figure {
                grown
            } else {
                bytes.min(grown)
            };
            if fixed.is_none() && !state.is_unconfirmed && (state.has_own_figure || known.is_none())
            {
                card.account
                    .entries_and_root()
                    .for_each(|it| it.note_context_cost(cost));
            }
            Ok(())
        })
    }

    /// Gives what `make` does, and what that took of the card.
    fn measure<T>(
        &self,
        card: &'static Card,
        known: Option<u64>,
        make: impl FnOnce() -> Outcome<T>,
    ) -> Outcome<(T, u64)> {
        card.entry.ledger.members().sweep_if_due();
        let (listed_before, before) = (listed(card), self.probe.unexplained(card));
        let is_crowded = || card.account.widest().contexts_starting() > 1;
        let (was_crowded, made) = (is_crowded(), make()?);
        let (after, lists) = (
            self.probe.unexplained(card),
            listed_before.zip(listed(card)),
        );
        let mut taken = after
            .zip(before)
            .and_then(|(after, before)| u64::try_from(after - before).ok());
        let mut has_figure = false;
        if let Some((before, after)) = &lists {
            let entry = &mut self.state(card).entry;
            if !entry.is_known() {
                entry.appeared(before, after, std::process::id());
            }
            let own = |list: &Processes| list.held_by(entry.pid()?.0);
            has_figure = own(after).is_some();
            taken = match own(after) {
                Some(held) => taken.or(held.checked_sub(own(before).unwrap_or(0))),
                None => taken.filter(|_| !after.has_lost_any_of(before)),
            };
        }
        if let Some(known) = known.filter(|_| was_crowded || is_crowded()) {
            return Ok((made, known));
        }
        let repeat = || (!has_figure).then(|| self.probe.second_context(card, taken))?;
        Ok((made, context_cost(taken, known, repeat)))
    }

    /// The runtime can start the primary context through tables that no hook sees.
    pub fn charge_unseen_context(&self, card: &'static Card) {
        let listed = listed(card).unwrap_or_default();
        let is_listed = is_in_first_pid_namespace() && listed.has(std::process::id());
        let mut state = self.state(card);
        if !state.measured.has_primary() {
            if is_listed {
                state.entry.assume(std::process::id());
            }
            let bytes = state.fixed.unwrap_or(0);
            state.measured.add_context(None, bytes);
            drop(state);
            self.contexts_changed(card);
        }
    }

    /// `context` is none for the primary one, with which all of `ended` went.
    pub fn discharge(&self, card: &'static Card, context: Option<ContextId>, ended: &[Context]) {
        let ended: Vec<ContextId> = ended.iter().map(|context| context.id).collect();
        self.state(card).measured.remove_context(context, &ended);
        self.contexts_changed(card);
    }

    fn contexts_changed(&self, card: &'static Card) {
        self.state(card).is_unconfirmed = true;
        self.check(card);
    }

    /// `call` loads a module or the like, and gives a number that stands for it.
    pub fn charge_load(&self, context: Context, call: impl Fn() -> Outcome<usize>) -> Outcome {
        let card = context.card;
        let is_measured = self.method(card) == Some(OverheadMethod::Measured);
        let before = is_measured.then(|| self.probe.unexplained(card)).flatten();
        let load = call()?;
        if let Some(before) = before
            && let Some(after) = self.probe.unexplained(card)
        {
            let mut state = self.state(card);
            state.measured.add_load(load, context.id, after - before);
        }
        self.check_early(card, is_measured);
        Ok(())
    }

    pub fn discharge_load(&self, card: &'static Card, load: usize) {
        let was_measured = self.state(card).measured.remove_load(load).is_some();
        self.check_early(card, was_measured);
    }

    /// Near the ceiling, what the driver has taken unasked decides whether `bytes` fit.
    pub fn before_growth(&self, card: &'static Card, bytes: u64, ceilings: &Ceilings) {
        let then = card.account.held().saturating_add(bytes);
        let is_due = self.state(card).schedule.is_due_before_growth(bytes, then);
        if bytes > 0 && card.account.is_near(ceilings, bytes, CONTEXT_BOUND) {
            self.check_every_member(card, ceilings);
        } else if is_due {
            self.check(card);
        }
    }

    /// Checks this process, and looks at what idle members have grown by.
    pub fn check_every_member(&self, card: &'static Card, ceilings: &Ceilings) {
        self.check(card);
        card.account.survey(ceilings, || listed(card));
    }

    /// Code that has loaded since the last request was part of the peak.
    pub fn before_shrinking(&self) {
        for state in self.states.all() {
            let mut state = lock(state);
            let (card, is_due) = (state.card, state.schedule.is_due_before_free());
            drop(state);
            if is_due {
                self.check_every_member(card, &Ceilings::NONE);
            }
        }
    }

    /// A context or the process is about to end, and with it the last chance to see its peak.
    pub fn check_all(&self) {
        for state in self.states.all() {
            let card = lock(state).card;
            self.check_every_member(card, &Ceilings::NONE);
        }
    }

    /// A charge that is too high must not be the cause of a refusal.
    pub fn before_refusal(&self, card: &'static Card) {
        let state = self.state(card);
        let (charged, is_unconfirmed) = (state.charge.bytes(), state.is_unconfirmed);
        drop(state);
        if charged > 0 {
            self.check_early(card, is_unconfirmed);
        }
    }

    /// Checks if the schedule allows, or regardless if it `must`.
    pub fn check_early(&self, card: &'static Card, must: bool) {
        if must || self.state(card).schedule.may_check_early() {
            self.check(card);
        }
    }

    /// Brings the charge into line with the best figure to be had.
    fn check(&self, card: &'static Card) {
        let reading = match self.method(card) {
            None | Some(OverheadMethod::Fixed) => None,
            Some(_) => Some(self.read(card)),
        };
        let mut state = self.state(card);
        let has_figure = reading.as_ref().is_some_and(|it| it.by_figure.is_some());
        let bytes = match reading {
            Some(reading) if reading.is_sound => state.learn_from(&reading),
            Some(_) => state.estimate(),
            None => {
                state.is_unconfirmed = false;
                state.estimate()
            }
        };
        let Some(bytes) = bytes else { return };
        state.charge.follow(bytes);
        // With no blocks and no cost, a missing figure says nothing of whether there can be one.
        let lacks_figure = !has_figure && card.account.by_kind().blocks() + bytes > 0;
        if let Some(method) = state.method()
            && (method != OverheadMethod::Measured || lacks_figure)
        {
            card.account.entries().for_each(|it| method.note_on(it));
        }
    }

    /// The state's lock is never held while NVML is asked.
    fn read(&self, card: &'static Card) -> Reading {
        let moment = self.probe.quiet_moment(card);
        let is_still = || moment.is_some() && self.probe.quiet_moment(card) == moment;
        let (list, kinds) = (listed(card), card.account.by_kind());
        let (blocks, charged) = (kinds.blocks(), kinds.of(Kind::Overhead));
        if let Some(list) = list.as_ref().filter(|_| is_still()) {
            self.state(card).entry.observe(list, blocks);
        }
        let figure_in = |list: Option<&_>| self.state(card).entry.figure(list?);
        let figure = figure_in(list.as_ref());
        let by_figure = figure.map(|figure| figure.saturating_sub(blocks));
        let is_a_rise = by_figure.is_some_and(|bytes| bytes > charged);
        if is_a_rise {
            card.entry.ledger.members().sweep_if_due();
        }
        let mut unexplained = None;
        if figure.is_none() || is_a_rise {
            unexplained = self
                .probe
                .unexplained(card)
                .and_then(|it| it.try_into().ok());
            let has_spilled = Peaks(card.entry).spilled() > 0;
            self.state(card).has_overflowed |= unexplained.is_none() || has_spilled;
        }
        // An entry that holds more than the card has to explain is some other member's.
        let both = by_figure.zip(unexplained);
        let is_possible = both.is_none_or(|(ours, all): (u64, u64)| ours <= all + TOLERANCE);
        // Another thread can make a pool shrink just before NVML is read, and grow back just after,
        // with no trace in our record. So a figure that would change the charge is read again.
        let is_confirmed = || {
            by_figure.is_none_or(|bytes| bytes == charged)
                || (figure_in(listed(card).as_ref()) == figure && is_still())
        };
        Reading {
            is_sound: is_possible && is_still() && is_confirmed(),
            list,
            by_figure,
            unexplained,
        }
    }
}

/// Only there are our PIDs sure to be the ones that the driver knows.
fn is_in_first_pid_namespace() -> bool {
    std::fs::read_link("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.as_os_str() == "pid:[4026531836]")
}
