//! What the driver takes for itself: contexts, modules, stacks.
//!
//! Where NVML's figure for the process can be trusted, overhead is that figure less all else that
//! we charge. Elsewhere it is the drop in free memory around each load, which others can disturb:
//! so that is bounded, taken again when it looks wrong, and lowered when the card disproves it.

mod gate;
mod probe;

use std::sync::{Mutex, MutexGuard};

use tracing::debug;
use vramcap_core::ledger::{Charge, Kind, OverheadMethod};
use vramcap_core::overhead::{Crowd, Measurements, OwnEntry, Reading, Schedule, context_cost};
use vramcap_core::settings;
use vramcap_core::size::{Human, MIB};

pub use probe::Probe;

use super::base::lock;
use super::device::{Card, Context, ContextId, PerCard};
use crate::driver::{Outcome, nvml};

/// How far NVML's figures for a process and for the card may disagree.
const TOLERANCE: u64 = 16 * MIB;

pub struct Overhead {
    setting: settings::Overhead,
    probe: Probe,
    states: PerCard<Mutex<State>>,
    schedules: PerCard<Schedule>,
}

struct State {
    charge: Charge,
    fixed: Option<u64>,
    entry: OwnEntry,
    has_own_figure: bool,
    measured: Measurements<ContextId>,
    /// Other members were starting contexts, or allocating, while ours was measured.
    was_crowded: bool,
    /// A context has come or gone since the last check at a quiet moment. Our other threads'
    /// blocks may have been measured as its cost.
    is_unconfirmed: bool,
}

impl State {
    fn method(&self) -> Option<OverheadMethod> {
        match (self.fixed, self.has_own_figure) {
            _ if self.measured.contexts() == 0 => None,
            (Some(_), _) => Some(OverheadMethod::Fixed),
            (None, true) => Some(OverheadMethod::PerProcess),
            (None, false) => Some(OverheadMethod::Measured),
        }
    }
}

impl Overhead {
    pub fn new(setting: settings::Overhead, probe: Probe) -> Self {
        Self {
            setting,
            probe,
            states: PerCard::default(),
            schedules: PerCard::default(),
        }
    }

    fn state(&self, card: &'static Card) -> MutexGuard<'_, State> {
        lock(self.states.of(card, || {
            Mutex::new(State {
                charge: Charge::empty(&card.account, Kind::Overhead),
                fixed: self.setting.0.bytes(&card.identity()),
                entry: OwnEntry::default(),
                has_own_figure: false,
                measured: Measurements::default(),
                was_crowded: false,
                is_unconfirmed: false,
            })
        }))
    }

    fn schedule(&self, card: &Card) -> &Schedule {
        self.schedules.of(card, Schedule::default)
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
        let pass = gate::admit(self.probe.admission, card, fixed)?;
        let is_unlisted = fixed.is_none() && !self.state(card).entry.is_known();
        let listed = || card.nvml.and_then(nvml::Device::processes);
        let listed_before = is_unlisted.then(listed).flatten();
        let ledger = card.ledger;
        ledger.sweep_if_due();
        let events = ledger.context_events(card.id);
        let others_are_starting = ledger.contexts_starting(card.id) > 0;
        let fellows = card.account.held_by_fellows();
        let before = self.probe.unexplained(card);
        let cost = card.account.while_starting_context(|| {
            let context = make()?;
            let crowded = others_are_starting || ledger.context_events(card.id) != events + 1;
            if let Some((before, after)) = listed_before.and_then(|it| Some((it, listed()?))) {
                self.state(card)
                    .entry
                    .appeared(&before, &after, std::process::id());
            }
            let repeat = |taken| {
                let is_needed = !crowded && !self.state(card).entry.is_known();
                is_needed.then(|| self.probe.scratch_context(card, taken))?
            };
            let measure = || context_cost(before, self.probe.unexplained(card), repeat);
            let bytes = fixed.unwrap_or_else(measure);
            debug!("a context took {}", Human(bytes));
            // A block that the driver has granted, and its member not yet recorded, looks like ours.
            let were_busy = fellows.0 != fellows.1 || card.account.held_by_fellows() != fellows;
            let mut state = self.state(card);
            state.measured.add_context(context, bytes);
            state.was_crowded |= crowded || were_busy;
            // What was set aside stays charged until the check below has a better figure.
            state.charge.restore(pass.reserved);
            Outcome::Ok(Some(bytes).filter(|_| fixed.is_none() && !crowded && !were_busy))
        })?;
        self.contexts_changed(card);
        if let Some(cost) = cost {
            let state = self.state(card);
            let cost = cost.min(state.charge.bytes() / state.measured.contexts().max(1) as u64);
            card.account
                .in_each_ledger()
                .for_each(|(ledger, id)| ledger.note_context_cost(id, cost));
        }
        Ok(())
    }

    /// The runtime can start the primary context through tables that no hook sees.
    pub fn charge_unseen_context(&self, card: &'static Card) {
        let listed = card
            .nvml
            .and_then(nvml::Device::processes)
            .unwrap_or_default();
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
        let mut state = self.state(card);
        state.is_unconfirmed = true;
        card.account.set_contexts(state.measured.contexts());
        drop(state);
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
            state.measured.add_load(load, context.id, before, after);
        }
        self.check_early(card, is_measured);
        Ok(())
    }

    pub fn discharge_load(&self, card: &'static Card, load: usize) {
        let was_measured = self.state(card).measured.remove_load(load).is_some();
        self.check_early(card, was_measured);
    }

    pub fn before_growth(&self, card: &'static Card, bytes: u64) {
        if self.schedule(card).is_due(bytes) {
            self.check(card);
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
        if must || self.schedule(card).may_check_early() {
            self.check(card);
        }
    }

    /// Brings the charge into line with the best figure to be had.
    fn check(&self, card: &'static Card) {
        let is_auto = self
            .method(card)
            .is_some_and(|it| it != OverheadMethod::Fixed);
        let moment = is_auto.then(|| self.probe.quiet_moment(card)).flatten();
        let list = || card.nvml.filter(|_| is_auto)?.processes();
        let (listed, kinds) = (list(), card.account.by_kind());
        // NVML leaves managed memory out.
        let blocks = kinds.sum() - kinds.of(Kind::Overhead) - kinds.of(Kind::Managed);
        let is_still = || moment.is_some() && self.probe.quiet_moment(card) == moment;
        if let Some(listed) = listed.as_ref().filter(|_| is_still()) {
            self.state(card).entry.observe(listed, blocks);
        }
        let figure_in = |listed: Option<&_>| self.state(card).entry.figure(listed?);
        let figure = figure_in(listed.as_ref());
        let by_figure = figure.map(|figure| figure.saturating_sub(blocks));
        let is_a_rise = by_figure.is_some_and(|bytes| bytes > kinds.of(Kind::Overhead));
        if is_a_rise {
            card.ledger.sweep();
        }
        let unexplained =
            (is_auto && (figure.is_none() || is_a_rise)).then(|| self.probe.unexplained(card));
        // An entry that holds more than the card has to explain is some other member's.
        let is_possible = by_figure
            .zip(unexplained.flatten())
            .is_none_or(|(ours, all)| ours <= all + TOLERANCE);
        // Another thread can make a pool shrink just before NVML is read, and grow back just after,
        // with no trace in our record. So a figure that would change the charge is read again.
        let is_confirmed = || {
            by_figure.is_none_or(|bytes| bytes == kinds.of(Kind::Overhead))
                || (figure_in(list().as_ref()) == figure && is_still())
        };
        let is_quiet = is_possible && is_still() && is_confirmed();

        let mut state = self.state(card);
        state.is_unconfirmed &= is_auto && !is_quiet;
        state.has_own_figure &= !(is_quiet && listed.is_some() && figure.is_none());
        let bytes = if let Some(bytes) = by_figure.filter(|_| is_quiet) {
            state.has_own_figure = true;
            bytes
        } else if state.method() == Some(OverheadMethod::PerProcess) {
            return;
        } else {
            let reading = unexplained
                .flatten()
                .filter(|_| is_quiet)
                .map(|unexplained| Reading {
                    unexplained,
                    crowd: state.was_crowded.then(|| Crowd {
                        others: card.ledger.others_at_first(card.id).unwrap_or(0),
                        contexts: card.ledger.contexts(card.id),
                    }),
                });
            reading.inspect(|reading| state.measured.lower_to(*reading));
            state.measured.estimate(reading)
        };
        state.charge.follow(bytes);
        // With no blocks and no cost, a missing figure says nothing of whether there can be one.
        let has_no_figure = figure.is_none() && blocks + bytes > 0;
        if let Some(method) = state.method()
            && (method != OverheadMethod::Measured || has_no_figure)
        {
            for (ledger, id) in card.account.in_each_ledger() {
                ledger.note_overhead_method(id, method);
            }
        }
    }
}

/// Only there are our PIDs sure to be the ones that the driver knows.
fn is_in_first_pid_namespace() -> bool {
    std::fs::read_link("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.as_os_str() == "pid:[4026531836]")
}
