//! One job's way through the queue: it publishes its entry, and follows its own part of the plan.

mod aside;
mod describe;
mod wait;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use vramcap_core::group::{
    Ask, Bid, Entry, OtherUsers, Place, ReserveError, Stage, wanted_reserves,
};
use vramcap_core::ledger::Chain;
use vramcap_core::os;
use vramcap_core::settings::{Key, Origin, UserBudget};
use vramcap_core::units::{Human, Identity, PerDevice};

use super::plan::{Cards, Decision, plan};
use super::readings::Readings;
use super::{QueueFlags, visible};
use crate::cards::Watcher;
use crate::job::Job;
use crate::process::tree;
use crate::stderr::say;

pub struct QueuedJob<'a> {
    flags: &'a QueueFlags,
    job: &'a Job,
    chain: &'a Chain,
    place: Place<'a>,
    /// None once a job that cannot step aside has started.
    readings: Option<Readings<'a>>,
    cards: Vec<Identity>,
    entry: Entry,
    arrival_us: u64,
    /// By card in the root: what it held when it stepped aside, which it needs if it has no reserve.
    last_held: BTreeMap<usize, u64>,
    /// The least that others have held since the start, by card in the root.
    least_outside: BTreeMap<usize, u64>,
    /// Since when the plan has had it step aside, and whether for other programs.
    pressed: Option<(Instant, bool)>,
}

impl<'a> QueuedJob<'a> {
    /// None for a job that asks nothing of the queue. `within` is as in [`Entry`].
    pub fn new(flags: &'a QueueFlags, job: &'a Job, within: Option<u64>) -> Result<Option<Self>> {
        let (chain, settings) = (&**job.chain(), &job.settings);
        let has_reserve = !wanted_reserves(chain, settings).is_empty();
        flags.check(has_reserve)?;
        if !has_reserve && !flags.preemptible && flags.gpus.is_none() {
            return Ok(None);
        }
        ensure!(
            !flags.preemptible || tree::can_list(),
            "--preemptible needs /proc, to find the job's processes"
        );
        let place = Place::of(chain).ok_or(ReserveError::NoRoot)?;
        let entry = Entry {
            id: if flags.preemptible {
                settings.from_run.job
            } else {
                os::unique_number()
            },
            stage: if flags.waits() {
                Stage::Waiting
            } else {
                Stage::Asking
            },
            path: chain.path_to(0),
            priority: flags.priority.unwrap_or(0),
            is_preemptible: flags.preemptible,
            within,
            since_us: os::now_us(),
            command: (os::pid_namespace(), 0),
            ..Entry::default()
        };
        // In line from now on: starting the driver takes longer for some than for others.
        place.publish(&entry);
        let mut watcher = Watcher::start(&job.card_variables)?;
        let cards = visible(&mut watcher, &settings.reserve.0)?;
        let (gpus, seen) = (usize::from(flags.gpus.unwrap_or(0)), cards.len());
        ensure!(
            gpus <= seen,
            "--gpus {gpus} asks for more cards than the {seen} that CUDA can see"
        );
        let in_root = cards.iter().map(|it| place.queue.0.cards().register(it));
        let mut readings = Readings {
            queue: place.queue,
            watcher,
            other_users: OtherUsers::of(&UserBudget::load()?),
            cards: in_root.collect::<Result<_, _>>()?,
        };
        readings.take();
        let (readings, arrival_us) = (Some(readings), entry.since_us);
        let (last_held, least_outside, pressed) = <_>::default();
        Ok(Some(Self {
            flags,
            job,
            chain,
            place,
            readings,
            cards,
            entry,
            arrival_us,
            last_held,
            least_outside,
            pressed,
        }))
    }

    /// Gets the job its cards and reserves. False, after saying why, if it cannot have them.
    ///
    /// It keeps its place until its command has started, so that the next one does not start first.
    pub fn wait(&mut self) -> Result<bool> {
        let (settings, started) = (&self.job.settings, Instant::now());
        let wanted = wanted_reserves(self.chain, settings);
        for (link, sizes) in wanted.iter().filter(|(link, _)| *link > 0) {
            let mut asks = Ask::each(*link, sizes, &self.cards);
            asks.retain(|it| it.present(self.chain).is_none());
            if !asks.is_empty() && !self.wait_for(&asks, None, started)? {
                return Ok(false);
            }
        }
        let own = wanted.iter().find(|(link, _)| *link == 0);
        let asks = self.own_asks(own.map(|(_, sizes)| *sizes));
        self.wait_for(&asks, self.flags.gpus.map(usize::from), started)
    }

    /// One for each card that it may use, whether or not it wants a reserve there.
    fn own_asks(&self, sizes: Option<&PerDevice>) -> Vec<Ask> {
        let (settings, nothing) = (&self.job.settings, PerDevice::everywhere(0));
        let mut asks = Ask::each(0, sizes.unwrap_or(&nothing), &self.cards);
        if self.flags.gpus.is_none() {
            let is_left_out = |card: &&Identity| sizes.is_some_and(|it| !it.covers(card));
            let others = self.cards.iter().filter(is_left_out);
            asks.extend(Ask::each(0, &nothing, others));
        }
        let is_declared = settings.reserve == <_>::default();
        if !is_declared {
            self.say_if_shared(&asks);
        } else if self.last_held.is_empty() {
            // What `set` has made of a declared reserve stands.
            for ask in asks.iter_mut().filter(|it| it.bytes > 0) {
                ask.bytes = ask.present(self.chain).unwrap_or(ask.bytes);
            }
        }
        asks
    }

    fn say_if_shared(&self, asks: &[Ask]) {
        let settings = &self.job.settings;
        let is_inherited = self.entry.within.is_some()
            && settings.origins.get(&Key::Reserve) != Some(&Origin::Flag);
        let mut asks = asks.iter().filter(|it| it.bytes > 0 && !is_inherited);
        let shared = asks.find_map(|it| it.present(self.chain).filter(|it| *it > 0));
        if let Some((size, name)) = shared.map(Human).zip(settings.group.as_ref()) {
            say(format_args!(
                "group {name:?} already has a reserve of {size}, which this job shares with all \
                 others in it; `--group {name}/NAME` gives each job its own"
            ));
        }
    }

    /// A card on which the reserve can never fit is left out, if enough others remain.
    fn work_out_wants(&mut self, asks: &[Ask]) -> Result<(), ReserveError> {
        let (budgets, mut wants, mut never) = (self.chain.budgets()?, Vec::new(), None);
        for ask in asks.chunks(1) {
            match Bid::new(self.chain, &budgets, ask) {
                Ok(bid) => wants.extend(bid.wants()),
                Err(why) => never = never.or(Some(why)),
            }
        }
        for want in wants.iter_mut().filter(|it| it.bytes == 0) {
            let held = self.last_held.get(&want.card).copied().unwrap_or(0);
            want.bytes = want.limits.into_iter().fold(held, u64::min);
        }
        let needed = self.entry.gpus.unwrap_or(asks.len());
        let why = never.unwrap_or(ReserveError::TooFewCards(needed, wants.len()));
        self.entry.wants = Some(wants).filter(|it| it.len() >= needed).ok_or(why)?;
        Ok(())
    }

    /// Publishes the entry, and gives this job's part of the plan.
    fn look(&mut self) -> Option<Decision> {
        self.place.publish(&self.entry);
        let queue = self.place.queue;
        self.readings.as_mut()?.take_if_due();
        let mut entries = queue.entries();
        for stranded in entries.iter().filter(|it| is_stranded(it)) {
            queue.release(stranded);
        }
        // Those that only ask once take no part, and this job is heard however long it was stopped.
        entries.retain(|it| it.id != self.entry.id && it.stage != Stage::Asking);
        entries.push(self.entry.clone());
        let mut plan = plan(self.standings(), &entries);
        self.entry.holds_up = plan.holds_up.remove(&self.entry.id).unwrap_or(0);
        self.place.publish(&self.entry);
        plan.decisions.remove(&self.entry.id)
    }

    fn standings(&self) -> Cards {
        let queue = self.place.queue;
        let cards = queue.cards().into_iter();
        cards
            .map(|it| (it.id.index(), queue.standing(it)))
            .collect()
    }

    /// The card that the queue knows by this index.
    fn card(&self, index: usize) -> Option<Identity> {
        let mut cards = self.place.queue.cards().into_iter();
        Some(cards.find(|it| it.id.index() == index)?.identity())
    }

    /// Those of `asks` that are for these cards of the root.
    fn on(&self, asks: &[Ask], cards: &[usize]) -> Vec<Ask> {
        let cards: Vec<Identity> = cards.iter().filter_map(|it| self.card(*it)).collect();
        let is_on_one = |ask: &&Ask| cards.iter().any(|it| it.uuid == ask.card.uuid);
        asks.iter().filter(is_on_one).cloned().collect()
    }

    fn bid(&mut self, asks: &[Ask], cards: &[usize]) -> Result<(), ReserveError> {
        let mut asks = self.on(asks, cards);
        asks.retain(|it| it.bytes > it.present(self.chain).unwrap_or(0));
        let bid = Bid::new(self.chain, &self.chain.budgets()?, &asks)?;
        bid.place(|card| self.readings.as_mut()?.within_reach(card))?;
        self.entry.wants.retain(|it| cards.contains(&it.card));
        self.place.publish(&self.entry);
        Ok(())
    }

    /// The value for `CUDA_VISIBLE_DEVICES`. An index would depend on `CUDA_DEVICE_ORDER`.
    pub fn visible_devices(&self) -> Option<String> {
        let cards = self.place.queue.cards().into_iter();
        let chosen =
            cards.filter(|card| self.entry.wants.iter().any(|it| it.card == card.id.index()));
        let uuids: Vec<String> = chosen.map(|it| it.identity().uuid).collect();
        self.flags.gpus.map(|_| uuids.join(","))
    }

    /// Just before the command starts.
    pub fn prepare_to_start(&mut self) {
        self.readings.take_if(|_| !self.flags.preemptible);
        (self.least_outside, self.pressed) = <_>::default();
    }

    pub fn started(&mut self, command: u32) {
        self.entry.stage = Stage::Running;
        self.entry.since_us = os::now_us();
        self.entry.command.1 = command;
        self.place.publish(&self.entry);
    }
}

/// Whether a stopped `run` keeps a reserve for a command that is not running.
fn is_stranded(entry: &Entry) -> bool {
    let (namespace, pid) = entry.command;
    entry.is_silent && namespace == os::pid_namespace() && (pid == 0 || tree::has_ended(pid))
}
