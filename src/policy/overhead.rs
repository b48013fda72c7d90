//! What the driver takes for itself: contexts, modules, stacks.
//!
//! Where NVML's figure for the process can be trusted, overhead is that figure less all else that
//! we charge. Elsewhere it is the drop in free memory around each load, which others can disturb:
//! so that is bounded, taken again when it looks wrong, and lowered when the card disproves it.

use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashMap;
use tracing::debug;
use vramcap_core::ledger::{Kind, OverheadMethod};
use vramcap_core::size::{GIB, Human, MIB};

use super::card::Card;
use super::contexts::Origin;
use super::gauge::{Gauge, Place};
use super::{Process, lock};
use crate::driver::abi::CUcontext;
use crate::driver::{Outcome, context, nvml};

/// Contexts are known to cost up to about this much. A larger measurement is taken again.
const PLAUSIBLE: u64 = 512 * MIB;
const CONTEXT_BOUND: u64 = GIB;
/// What NVML may list for a process that has no context yet.
const BEFORE_ANY_CONTEXT: u64 = 16 * MIB;

/// A context's handle; none for the primary one.
type Owner = Option<CUcontext>;

pub(super) struct Overhead {
    charge: Gauge,
    fixed: Option<u64>,
    /// Whether NVML's entry with our PID is ours; unset before the first context.
    pid_is_ours: Option<bool>,
    has_own_figure: bool,
    contexts: FxHashMap<Owner, u64>,
    /// The cost of each module, library or raised limit, and the context that it was loaded in.
    loads: FxHashMap<usize, (u64, CUcontext)>,
    /// Other members were starting contexts, or allocating, while ours was measured.
    crowded: bool,
    /// A context has come or gone since the last check at a quiet moment. Our other threads'
    /// blocks may have been measured as its cost.
    pub is_unconfirmed: bool,
}

impl Overhead {
    pub fn new(fixed: Option<u64>) -> Self {
        Self {
            charge: Gauge::default(),
            fixed,
            pid_is_ours: None,
            has_own_figure: false,
            contexts: FxHashMap::default(),
            loads: FxHashMap::default(),
            crowded: false,
            is_unconfirmed: false,
        }
    }

    pub fn method(&self) -> Option<OverheadMethod> {
        match (self.fixed, self.has_own_figure) {
            _ if self.contexts.is_empty() => None,
            (Some(_), _) => Some(OverheadMethod::Fixed),
            (None, true) => Some(OverheadMethod::PerProcess),
            (None, false) => Some(OverheadMethod::Measured),
        }
    }

    /// Cuts the measurements down to `most` in all.
    fn cap_measurements(&mut self, mut most: u64) {
        for bytes in self
            .contexts
            .values_mut()
            .chain(self.loads.values_mut().map(|(bytes, _)| bytes))
        {
            *bytes = most.min(*bytes);
            most -= *bytes;
        }
    }
}

impl Process {
    /// What is taken on the card that the group has not charged as blocks.
    fn unexplained(&self, card: &Card) -> Option<u64> {
        let blocks = || {
            let kinds = self.ledger().by_kind(card.id);
            kinds.sum() - kinds.of(Kind::Overhead)
        };
        // One source throughout, because the driver's and NVML's figures may differ.
        let before = blocks();
        let free = card
            .nvml
            .and_then(nvml::Device::free)
            .or_else(|| self.real_free(card))?;
        Some(
            self.limits(card)
                .own
                .real_total
                .saturating_sub(free)
                .saturating_sub(before.min(blocks())),
        )
    }

    pub(super) fn charge_new_context(
        &self,
        card: &'static Card,
        origin: Origin,
        make: impl Fn() -> Outcome<Option<CUcontext>>,
    ) -> Outcome {
        let (fixed, is_first) = {
            let overhead = lock(&card.overhead);
            if origin == Origin::Primary && overhead.contexts.contains_key(&None) {
                drop(overhead);
                return make().map(drop);
            }
            (overhead.fixed, overhead.pid_is_ours.is_none())
        };
        if origin == Origin::Primary && context::is_primary_active(card.device()) == Ok(true) {
            return make().map(|_| self.charge_unseen_context(card));
        }
        if is_first && fixed.is_none() {
            // An entry that is there before our context belongs to another PID namespace.
            let listed = card
                .nvml
                .and_then(nvml::Device::held_by_our_pid)
                .unwrap_or(0);
            lock(&card.overhead)
                .pid_is_ours
                .get_or_insert(listed <= card.account.held() + BEFORE_ANY_CONTEXT);
        }
        let ledger = self.ledger();
        ledger.sweep_if_due();
        let (events, others_starting) = (
            ledger.context_events(card.id),
            ledger.contexts_starting(card.id) > 0,
        );
        let (fellows_held, fellows_used) = card.account.held_by_fellows();
        let before = self.unexplained(card);
        card.account.while_starting_context(|| {
            let handle = make().inspect_err(|code| self.load_failed(card, *code))?;
            let crowded = others_starting || ledger.context_events(card.id) != events + 1;
            let has_figure = || self.own_figure(card).is_some();
            let bytes = fixed
                .unwrap_or_else(|| self.measure_context(card, before, !crowded && !has_figure()));
            // A block that the driver has granted, and its member not yet recorded, looks like ours.
            let fellows_were_busy = fellows_held != fellows_used
                || card.account.held_by_fellows() != (fellows_held, fellows_used);
            let mut overhead = lock(&card.overhead);
            overhead
                .contexts
                .insert(handle.filter(|_| origin == Origin::Created), bytes);
            overhead.crowded |= crowded || fellows_were_busy;
            Outcome::Ok(())
        })?;
        self.contexts_changed(card);
        Ok(())
    }

    fn measure_context(&self, card: &'static Card, before: Option<u64>, may_repeat: bool) -> u64 {
        let taken = self
            .unexplained(card)
            .unwrap_or(0)
            .saturating_sub(before.unwrap_or(0));
        // With nothing to compare with, all that others hold would count as ours.
        let doubtful = taken > if before.is_some() { PLAUSIBLE } else { 0 };
        let repeated = (doubtful && may_repeat && self.limits(card).own.is_capped())
            .then(|| self.measure_scratch_context(card, taken));
        let bytes = match repeated.flatten() {
            Some(repeated) => taken.min(repeated),
            None if before.is_none() && taken > CONTEXT_BOUND => 0,
            None => taken,
        };
        debug!("a context took {}", Human(bytes));
        bytes.min(CONTEXT_BOUND)
    }

    /// Makes a second context only to measure it, twice over: as it comes and as it goes.
    fn measure_scratch_context(&self, card: &'static Card, at_most: u64) -> Option<u64> {
        let _room = self.reserve(card, self.terms(card), 2 * at_most.min(CONTEXT_BOUND))?;
        let read = || self.unexplained(card);
        let before = read()?;
        let during = context::within_scratch(card.device(), || Ok(read())).ok()??;
        Some(during.saturating_sub(before.max(read()?)))
    }

    /// The runtime can start the primary context through tables that no hook sees.
    pub(super) fn charge_unseen_context(&self, card: &'static Card) {
        if lock(&card.overhead).contexts.contains_key(&None) {
            return;
        }
        let mut overhead = lock(&card.overhead);
        overhead
            .pid_is_ours
            .get_or_insert_with(is_in_first_pid_namespace);
        let bytes = overhead.fixed.unwrap_or(0);
        overhead.contexts.insert(None, bytes);
        drop(overhead);
        self.contexts_changed(card);
    }

    pub(super) fn discharge_context(&self, card: &'static Card, owner: Owner) {
        let mut overhead = lock(&card.overhead);
        overhead.contexts.remove(&owner);
        overhead
            .loads
            .retain(|_, (_, context)| self.contexts.find(*context).is_some());
        drop(overhead);
        self.contexts_changed(card);
    }

    fn contexts_changed(&self, card: &'static Card) {
        let mut overhead = lock(&card.overhead);
        overhead.is_unconfirmed = true;
        card.account.set_contexts(overhead.contexts.len());
        drop(overhead);
        self.collect_returned_memory();
        self.check_overhead(card);
    }

    /// `call` loads a module or the like, and gives a number that stands for it.
    pub fn load(&self, call: impl Fn() -> Outcome<usize>) -> Outcome {
        let (Some((_, card)), Some(context)) = (self.current_context()?, context::current()) else {
            return call().map(drop);
        };
        let is_measured = lock(&card.overhead).method() == Some(OverheadMethod::Measured);
        let before = is_measured.then(|| self.unexplained(card)).flatten();
        let loaded = call().inspect_err(|code| self.load_failed(card, *code))?;
        if let Some((before, after)) =
            before.and_then(|before| Some((before, self.unexplained(card)?)))
        {
            // More than any module takes was somebody else's doing.
            if after.abs_diff(before) <= PLAUSIBLE {
                let mut overhead = lock(&card.overhead);
                let (bytes, _) = overhead.loads.entry(loaded).or_insert((0, context));
                *bytes = (*bytes + after).saturating_sub(before);
            }
        }
        self.loads_changed(card, is_measured);
        Ok(())
    }

    pub fn unload(&self, loaded: usize, call: impl Fn() -> Outcome) -> Outcome {
        call()?;
        for card in self.cards.all() {
            let was_measured = lock(&card.overhead).loads.remove(&loaded).is_some();
            self.loads_changed(card, was_measured);
        }
        Ok(())
    }

    fn loads_changed(&self, card: &'static Card, is_measured: bool) {
        if is_measured || card.pacing.may_check_early() {
            self.check_overhead(card);
        }
    }

    /// NVML's figure for this process, if it can be ours.
    fn own_figure(&self, card: &Card) -> Option<u64> {
        let trusted = lock(&card.overhead).pid_is_ours == Some(true);
        card.nvml.filter(|_| trusted)?.held_by_our_pid()
    }

    /// A number that stays the same for as long as the books do; none while a call is in flight.
    fn quiet_moment(&self, card: &Card) -> Option<u64> {
        let nothing_is_reserved = || card.account.held() == card.account.by_kind().sum();
        // Reading a pool would charge again what a request in flight has reserved for it.
        if nothing_is_reserved() {
            self.refresh_every_pool(card);
        }
        let books = self.books();
        let is_quiet = self.unsettled.load(SeqCst) == 0
            && self.page_gate.is_empty(&books.small_calls)
            && nothing_is_reserved();
        is_quiet.then(|| books.tally.changes())
    }

    /// Brings the charge into line with the best figure to be had.
    #[cold]
    pub(super) fn check_overhead(&self, card: &'static Card) {
        let method = lock(&card.overhead).method();
        let is_auto = matches!(
            method,
            Some(OverheadMethod::PerProcess | OverheadMethod::Measured)
        );
        let moment = is_auto.then(|| self.quiet_moment(card)).flatten();
        let figure = is_auto.then(|| self.own_figure(card)).flatten();
        let unexplained = (is_auto && figure.is_none())
            .then(|| self.unexplained(card))
            .flatten();
        let kinds = card.account.by_kind();
        // NVML leaves managed memory out.
        let blocks = kinds.sum() - kinds.of(Kind::Overhead) - kinds.of(Kind::Managed);
        // Another thread can make a pool shrink and grow back unseen, so news must be read twice.
        let is_news =
            figure.is_some_and(|figure| figure.saturating_sub(blocks) != kinds.of(Kind::Overhead));
        let is_still = || moment.is_some() && self.quiet_moment(card) == moment;
        let is_quiet = is_still() && (!is_news || (self.own_figure(card) == figure && is_still()));

        let mut overhead = lock(&card.overhead);
        overhead.is_unconfirmed &= is_auto && !is_quiet;
        let bytes = match figure {
            Some(figure) if is_quiet => {
                overhead.has_own_figure = true;
                figure.saturating_sub(blocks)
            }
            _ if overhead.method() == Some(OverheadMethod::PerProcess) => return,
            _ => self.measured_total(card, &mut overhead, unexplained.filter(|_| is_quiet)),
        };
        overhead
            .charge
            .set(self, card, Place::Card(Kind::Overhead), bytes, None);
        // With no blocks and no cost, a missing figure says nothing of whether there can be one.
        if let Some(method) = overhead.method().filter(|method| {
            *method != OverheadMethod::Measured || (figure.is_none() && blocks + bytes > 0)
        }) {
            self.ledger().note_overhead_method(card.id, method);
        }
    }

    fn measured_total(
        &self,
        card: &Card,
        overhead: &mut Overhead,
        unexplained: Option<u64>,
    ) -> u64 {
        if let Some(unexplained) = unexplained {
            overhead.cap_measurements(unexplained);
        }
        let mut contexts: u64 = overhead.contexts.values().sum();
        if let Some(unexplained) = unexplained.filter(|_| overhead.crowded) {
            // Each saw the others' contexts come too, so all share what came since the first look.
            let ledger = self.ledger();
            let arrived = unexplained.saturating_sub(ledger.others(card.id).unwrap_or(0));
            contexts = contexts
                .min(arrived / ledger.contexts(card.id).max(1) * overhead.contexts.len() as u64);
        }
        contexts + overhead.loads.values().map(|(bytes, _)| bytes).sum::<u64>()
    }
}

/// Only there are our PIDs sure to be the ones that the driver knows.
fn is_in_first_pid_namespace() -> bool {
    std::fs::read_link("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.as_os_str() == "pid:[4026531836]")
}
