//! What the driver takes for itself: contexts, modules, stacks.
//!
//! Where NVML's figure for the process can be trusted, overhead is that figure less all else that
//! we charge. Elsewhere it is the drop in free memory around each load, which others can disturb:
//! so that is bounded, taken again when it looks wrong, and lowered when the card disproves it.
//! Launches cannot be measured there, and are charged an allowance.

mod gate;
mod probe;
mod reading;
mod state;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use tracing::debug;
use vramcap_core::ledger::Ceilings;
use vramcap_core::os::now_us;
use vramcap_core::overhead::{
    CONTEXT_BOUND, Findings, Look, Occasion, Processes, Reason, context_cost,
};
use vramcap_core::settings;
use vramcap_core::units::Human;
use vramcap_report::OverheadMethod;

pub use probe::Probe;
use probe::{books, listed};
use reading::{LazyList, Reading};
use state::State;

use super::base::lock;
use super::device::{Card, Context, ContextId, PerCard};
use crate::driver::Outcome;

/// For a caller that wants fresh figures, and has no room to tell of.
const FRESH: Occasion = Occasion::Query { room: u64::MAX };

pub struct Overhead {
    setting: settings::Overhead,
    probe: Probe,
    states: PerCard<Mutex<State>>,
    /// Whether the process has loaded any code, without which it can launch nothing.
    has_code: AtomicBool,
}

impl Overhead {
    pub fn new(setting: settings::Overhead, probe: Probe) -> Self {
        Self {
            setting,
            probe,
            states: PerCard::default(),
            has_code: AtomicBool::new(false),
        }
    }

    fn cell(&self, card: &'static Card) -> &Mutex<State> {
        let fixed = || self.setting.0.bytes(&card.identity());
        self.states
            .of(card, || Mutex::new(State::new(card, fixed())))
    }

    fn state(&self, card: &'static Card) -> MutexGuard<'_, State> {
        lock(self.cell(card))
    }

    pub fn method(&self, card: &'static Card) -> Option<OverheadMethod> {
        self.state(card).method()
    }

    pub fn has_primary(&self, card: &'static Card) -> bool {
        self.state(card).measured.has_primary()
    }

    /// `make` makes a context, and gives none for the primary one. It is not charged unless it still
    /// `is_new` at its turn, since threads may all ask for the primary one at once.
    pub fn charge_new_context(
        &self,
        card: &'static Card,
        is_new: impl Fn() -> bool,
        make: impl Fn() -> Outcome<Option<ContextId>>,
    ) -> Outcome {
        let fixed = self.state(card).fixed;
        let is_made = gate::admit(&self.probe, card, fixed, is_new, |claim, known| {
            let charged = self.state(card).charge.bytes();
            let bytes = card.account.while_starting_context(|| {
                let (context, bytes) = match fixed {
                    Some(bytes) => (make()?, bytes),
                    None => self.measure(card, known, &make)?,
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
            let has_figure = state.has_own_figure();
            let cost = if has_figure { grown } else { bytes.min(grown) };
            if fixed.is_none() && !state.is_unconfirmed && (has_figure || known.is_none()) {
                card.account
                    .entries_and_root()
                    .for_each(|it| it.note_context_cost(cost));
            }
            Ok(())
        })?;
        if is_made { Ok(()) } else { make().map(drop) }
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
        self.check(card, Occasion::Context);
    }

    /// A module or a library has loaded, or a kernel was looked up. Any context may launch from now on.
    pub fn code_was_loaded(&self) {
        self.has_code.store(true, Relaxed);
        self.states
            .all()
            .for_each(|it| lock(it).watch.code_was_loaded());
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
            let spare = card.account.room(ceilings, None).bytes.checked_sub(bytes);
            self.check(card, Occasion::Request { spare });
        } else if is_due {
            self.check(card, Occasion::Routine);
        }
    }

    /// The program is to be told what is free, which idle members' growth has a say in too.
    pub fn check_every_member(&self, card: &'static Card, ceilings: &Ceilings) {
        let room = card.account.room(ceilings, None).bytes;
        self.check(card, Occasion::Query { room });
    }

    /// Code that has loaded since the last request was part of the peak.
    pub fn before_shrinking(&self) {
        for state in self.states.all() {
            let mut state = lock(state);
            let (card, is_due) = (state.card, state.schedule.is_due_before_free());
            drop(state);
            if is_due {
                self.check(card, Occasion::Routine);
            }
        }
    }

    /// A context or the process is about to end, and with it the last chance to see its peak.
    pub fn check_all(&self) {
        for state in self.states.all() {
            let card = lock(state).card;
            self.check(card, FRESH);
        }
    }

    /// A charge that is too high must not be the cause of a refusal.
    pub fn before_refusal(&self, card: &'static Card) {
        let mut state = self.state(card);
        let is_unconfirmed = state.is_unconfirmed;
        if state.charge.bytes() > 0 && (is_unconfirmed || state.schedule.may_check_early()) {
            drop(state);
            self.check(
                card,
                if is_unconfirmed {
                    Occasion::Context
                } else {
                    FRESH
                },
            );
        }
    }

    /// Checks if the schedule allows, or regardless if it `must`.
    pub fn check_early(&self, card: &'static Card, must: bool) {
        if must || self.state(card).schedule.may_check_early() {
            self.check(card, Occasion::Routine);
        }
    }

    /// Brings this process's charge, and what is counted for idle members, into line with the card.
    fn check(&self, card: &'static Card, occasion: Occasion) {
        let Some((look, reason)) = self.reason_to_list(card, occasion) else {
            if !self.state(card).has_own_figure() {
                self.check_own(card, None);
            }
            return;
        };
        // One list serves both. Each notes how its members stand before it is read, and this
        // process's charge is put right before the survey looks for a peak.
        let (list, mut is_own_settled) = (LazyList::new(), None);
        let are_others_settled = card.account.survey(|| {
            is_own_settled = Some(self.check_own(card, Some(&list)));
            list.get_or_init(|| listed(card)).clone()
        });
        let found = Findings {
            is_own_settled: is_own_settled.unwrap_or_else(|| self.check_own(card, Some(&list))),
            are_others_settled,
            was_listed: list.get().is_some(),
            books: books(card),
        };
        let watch = &mut self.state(card).watch;
        watch.was_read((look, occasion, reason), found, now_us());
    }

    fn reason_to_list(&self, card: &'static Card, occasion: Occasion) -> Option<(Look, Reason)> {
        if !self.state(card).is_list_of_use(occasion) {
            return None;
        }
        let ask = || {
            let look = self.probe.look(card);
            Some((look, self.state(card).reason_to_list(&look, occasion)?))
        };
        ask()?;
        // A pool that has shrunk, or a member that has died, may be all there is to explain.
        self.probe.quiet_moment(card);
        card.account.sweep_if_due();
        ask()
    }

    /// False if this process did not stand still for it.
    fn check_own(&self, card: &'static Card, list: Option<&LazyList>) -> bool {
        let is_automatic = self.state(card).is_automatic();
        let take = || Reading::take(&self.probe, card, self.cell(card), list);
        let reading = is_automatic.then(take).flatten();
        let sound = reading.as_ref().filter(|it| it.is_possible());
        let mut state = self.state(card);
        match sound {
            Some(reading) => state.learn_from(reading, list.and_then(LazyList::get)),
            None => state.is_unconfirmed &= is_automatic,
        }
        let by_figure = sound.and_then(|it| it.by_figure);
        state.update_charge(by_figure, self.has_code.load(Relaxed));
        reading.is_some() || !is_automatic
    }
}

/// Only there are our PIDs sure to be the ones that the driver knows.
fn is_in_first_pid_namespace() -> bool {
    std::fs::read_link("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.as_os_str() == "pid:[4026531836]")
}
