//! One job's way through the queue: it waits, runs, steps aside and waits again.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use vramcap_core::group::{Ask, Entry, Place, ReserveError, Stage, wanted_reserves};
use vramcap_core::history::LimitHistory;
use vramcap_core::os;
use vramcap_core::settings::{Key, Origin};
use vramcap_core::units::{Human, Identity, PerDevice};

use super::describe;
use super::flags::QueueFlags;
use super::plan::Decision;
use super::pressure::{Pressure, own_use};
use super::readings::Readings;
use super::reserve::visible;
use super::ticket::Ticket;
use super::wait::wait_for;
use crate::cards::Reader;
use crate::cards::visibility::Numbering;
use crate::job::Job;
use crate::process::tree;
use crate::stderr::say;

pub struct QueuedJob<'a> {
    flags: &'a QueueFlags,
    job: &'a Job,
    ticket: Ticket<'a>,
    /// Those that CUDA can see, in its order.
    cards: Vec<Identity>,
    /// Only with `--gpus`.
    numbering: Option<Numbering>,
    arrival_us: u64,
    /// What it held when it stepped aside, by the card's index in the root.
    last_held: BTreeMap<usize, u64>,
    pressure: Pressure,
}

impl<'a> QueuedJob<'a> {
    /// None for a job that asks nothing of the queue. `within` is as in [`Entry`].
    pub fn new(
        flags: &'a QueueFlags,
        job: &'a Job,
        reader: &'a Reader,
        within: Option<u64>,
    ) -> Result<Option<Self>> {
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
        let cards = visible(reader, &settings.reserve.0)?;
        let (gpus, seen) = (usize::from(flags.gpus.unwrap_or(0)), cards.len());
        ensure!(
            gpus <= seen,
            "--gpus {gpus} asks for more cards than the {seen} that CUDA can see"
        );
        let numbering = flags.gpus.map(|_| Numbering::read(reader));
        let readings = Readings::new(place.queue, reader, &cards)?;
        Ok(Some(Self {
            flags,
            job,
            arrival_us: entry.since_us,
            ticket: Ticket::new(entry, place, chain, readings),
            cards,
            numbering,
            last_held: BTreeMap::new(),
            pressure: Pressure::default(),
        }))
    }

    /// Gets the job its cards and reserves. False, after saying why, if it cannot have them.
    ///
    /// It keeps its place until its command has started, so that the next one does not start first.
    pub fn wait(&mut self) -> Result<bool> {
        let (chain, started) = (self.ticket.chain, Instant::now());
        let wanted = wanted_reserves(chain, &self.job.settings);
        for (link, sizes) in wanted.iter().filter(|(link, _)| *link > 0) {
            let mut asks = Ask::each(*link, sizes, &self.cards);
            asks.retain(|it| it.present(chain).is_none());
            if !asks.is_empty() && !self.wait_for(&asks, None, started)? {
                return Ok(false);
            }
        }
        let own = wanted.iter().find(|(link, _)| *link == 0);
        let asks = self.own_asks(own.map(|(_, sizes)| *sizes));
        self.wait_for(&asks, self.flags.gpus.map(usize::from), started)
    }

    /// For one group's `asks`, on `gpus` of their cards or on all.
    fn wait_for(&mut self, asks: &[Ask], gpus: Option<usize>, started: Instant) -> Result<bool> {
        let Ticket { entry, chain, .. } = &mut self.ticket;
        entry.path = chain.path_to(asks.first().map_or(0, |it| it.link));
        (entry.gpus, entry.since_us) = (gpus, self.arrival_us);
        wait_for(&mut self.ticket, asks, &self.last_held, self.flags, started)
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
                ask.bytes = ask.present(self.ticket.chain).unwrap_or(ask.bytes);
            }
        }
        asks
    }

    fn say_if_shared(&self, asks: &[Ask]) {
        let settings = &self.job.settings;
        let is_inherited = self.ticket.entry.within.is_some()
            && settings.origins.get(&Key::Reserve) != Some(&Origin::Flag);
        let mut asks = asks.iter().filter(|it| it.bytes > 0 && !is_inherited);
        let shared = asks.find_map(|it| it.present(self.ticket.chain).filter(|it| *it > 0));
        if let Some((size, name)) = shared.map(Human).zip(settings.group.as_ref()) {
            say(format_args!(
                "group {name:?} already has a reserve of {size}, which this job shares with all \
                 others in it; `--group {name}/NAME` gives each job its own"
            ));
        }
    }

    /// The UUIDs of the cards that `--gpus` has got, in the order in which CUDA showed them.
    pub fn picked(&self) -> Option<Vec<String>> {
        let wants = self.flags.gpus.map(|_| &self.ticket.entry.wants)?.iter();
        let got: Vec<_> = wants.filter_map(|it| self.ticket.card(it.card)).collect();
        let uuids = self.cards.iter().map(|it| it.uuid.clone());
        Some(
            uuids
                .filter(|uuid| got.iter().any(|it| it.uuid == *uuid))
                .collect(),
        )
    }

    /// The variables that show the command only those cards.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let both = self.numbering.as_ref().zip(self.picked());
        both.map_or(Vec::new(), |(numbering, picked)| {
            numbering.showing(&picked).into()
        })
    }

    pub fn started(&mut self, command: i32) {
        self.pressure = Pressure::default();
        let entry = &mut self.ticket.entry;
        (entry.stage, entry.since_us) = (Stage::Running, os::now_us());
        entry.command.1 = command as u32;
        self.ticket.publish();
    }

    /// Shows that this `run` is alive, and says whether the job must step aside now.
    pub fn tick(&mut self) -> bool {
        if !self.flags.preemptible || self.ticket.entry.stage != Stage::Running {
            self.ticket.publish();
            return false;
        }
        let decision = self.ticket.look();
        let due = self.pressure.follow(&self.ticket, decision);
        due.inspect(|it| self.begin_to_step_aside(it)).is_some()
    }

    fn begin_to_step_aside(&mut self, decision: &Decision) {
        let ticket = &mut self.ticket;
        let reason = describe::step_aside(ticket, decision);
        say(format_args!("stepping aside {reason}"));
        let is_for_others = self.pressure.is_from_other_programs();
        ticket
            .place
            .note_step_aside(&ticket.entry, is_for_others, &reason);
        let held = |(index, card)| (index, own_use(&ticket.entry, &card));
        self.last_held = ticket.standings().into_iter().map(held).collect();
        ticket.entry.stage = Stage::SteppingAside;
        ticket.publish();
    }

    /// The job's processes have ended. It goes back to where it stood in the queue.
    pub fn stepped_aside(&mut self) {
        let Ticket {
            entry,
            place,
            chain,
            ..
        } = &mut self.ticket;
        chain.sweep();
        if place.queue.release(entry) {
            for card in chain.own_group().cards().all() {
                LimitHistory(card).note_reserve(0);
            }
        }
        entry.command.1 = 0;
        entry.stage = match self.pressure.is_from_other_programs() {
            true => Stage::Resting,
            false => Stage::Waiting,
        };
    }
}
