//! One job's dealings with the queue: it publishes, looks and bids. When to do which is for the
//! job's state to say.

use anyhow::{Result, ensure};
use vramcap_core::group::{Ask, Bid, Place, ReserveError, Scene, wanted_reserves};
use vramcap_core::ledger::{Chain, Entry, Head, Stage};
use vramcap_core::os;
use vramcap_core::settings::{RUN_VARIABLE, Settings, warnings};
use vramcap_core::store::card_key;
use vramcap_core::units::Identity;

use super::asks;
use super::describe::Situation;
use super::flags::QueueFlags;
use super::footing::{Footing, Rooms};
use super::plan::{Decision, part_of};
use super::survey::{Survey, Surveyed};
use crate::cards::Reader;
use crate::process::tree;
use crate::stderr::say;

const FIRST_READING_US: u64 = 3_000_000;

/// How a bid went.
pub enum Bidding {
    Won,
    /// A rival took the room.
    Lost,
    /// The driver did not answer, or this process was stopped meanwhile.
    Void,
}

pub struct QueuedJob<'a> {
    chain: &'a Chain,
    settings: &'a Settings,
    place: Place<'a>,
    entry: Entry,
    arrival_us: u64,
    survey: Survey<'a>,
    surveyed: Option<Surveyed<'a>>,
    asks: Vec<Ask>,
    /// That of the budgets, when the entry's wishes were worked out from the asks.
    generation: Option<u64>,
    /// As of the last look.
    scene: Scene,
    footing: Footing,
    rooms: Rooms,
}

impl<'a> QueuedJob<'a> {
    /// None for a job that asks nothing of the queue. For a run inside another, `within` is as in
    /// [`Head`].
    pub fn new(
        flags: &QueueFlags,
        chain: &'a Chain,
        settings: &'a Settings,
        reader: &'a Reader,
        within: Option<u64>,
    ) -> Result<Option<Self>> {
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
        let head = Head {
            id: if flags.preemptible {
                settings.from_run.job
            } else {
                settings.from_run.run
            },
            since_us: os::now_us(),
            within: within.unwrap_or(0),
            priority: flags.priority.unwrap_or(0),
            gpus: flags.gpus.unwrap_or(0),
            stage: if flags.waits() {
                Stage::Waiting
            } else {
                Stage::Asking
            },
            is_preemptible: flags.preemptible,
            is_nested: within.is_some(),
        };
        let entry = Entry {
            head,
            user: place.machine.user(),
            path: chain.path(),
            ..Entry::default()
        };
        place.leave();
        // In line from now on: starting the driver takes longer for some than for others.
        place.publish(&entry);
        Ok(Some(Self {
            chain,
            settings,
            place,
            entry,
            arrival_us: head.since_us,
            survey: Survey::begin(reader, flags.gpus),
            surveyed: None,
            asks: Vec::new(),
            generation: None,
            scene: Scene::default(),
            footing: Footing::default(),
            rooms: Rooms::default(),
        }))
    }

    /// Whether what it has won is still its own.
    pub fn keeps_reserves(&self) -> bool {
        self.place.keeps_reserves()
    }

    pub fn is_preemptible(&self) -> bool {
        self.entry.head.is_preemptible
    }

    /// The plan's word for a job that has yet to start. A [`ReserveError`] is one that no waiting
    /// would cure.
    pub fn look_while_waiting(&mut self, stage: Stage) -> Result<Decision> {
        self.entry.head.stage = stage;
        if self.surveyed.is_none() {
            self.place.publish(&self.entry);
            self.surveyed = self.survey.poll(self.place, &self.settings.reserve.0)?;
        }
        let Some(Surveyed { readings, .. }) = &mut self.surveyed else {
            return Ok(Decision::Unread);
        };
        readings.keep_fresh();
        let is_read = readings.are_sound();
        self.work_out_wishes()?;
        if !is_read {
            // It cannot bid, so nobody should wait or step aside for it. A first reading takes a
            // moment, and must not cost it its place.
            if os::now_us() - self.arrival_us > FIRST_READING_US {
                self.entry.head.stage = Stage::Resting;
            }
            self.place.publish(&self.entry);
            return Ok(Decision::Unread);
        }
        Ok(self.look(|_, _| ()).unwrap_or(Decision::Next))
    }

    /// `vramcap set` or an edit of the policy may have changed what it can ask for.
    fn work_out_wishes(&mut self) -> Result<(), ReserveError> {
        let (chain, settings, head) = (self.chain, self.settings, self.entry.head);
        let cards = self.surveyed.as_ref().map_or(&[][..], |it| &it.cards);
        let asks = asks::of(chain, settings, cards, (head.gpus > 0, head.is_nested));
        if self.asks.is_empty() && !asks::is_inherited(settings, head.is_nested) {
            asks::warning_if_shared(chain, settings, &asks).inspect(|it| say(it));
        }
        if self.generation.replace(chain.generation()) != self.generation || asks != self.asks {
            self.entry.wishes = asks::wishes(chain, &asks, self.entry.gpus())?;
            self.rooms.ask_for(&mut self.entry);
            self.asks = asks;
        }
        Ok(())
    }

    /// The plan's word for a job that has started, if it has one. `doubt` is as in
    /// [`Footing::follow`].
    pub fn look_while_running(
        &mut self,
        stage: Stage,
        doubt: impl Fn(&Identity) -> u64,
    ) -> Option<Decision> {
        self.entry.head.stage = stage;
        if !self.entry.head.is_preemptible || stage != Stage::Running {
            self.place.publish(&self.entry);
            return None;
        }
        self.surveyed.as_mut()?.readings.keep_fresh();
        if self.generation.replace(self.chain.generation()) != self.generation {
            self.follow_headroom();
        }
        let mut footing = std::mem::take(&mut self.footing);
        let decision = self.look(|scene, entry| footing.follow(scene, entry, doubt));
        self.footing = footing;
        decision
    }

    fn follow_headroom(&mut self) {
        let chain = self.chain;
        let Ok(budgets) = chain.budgets() else { return };
        for card in self.surveyed.iter().flat_map(|it| &it.cards) {
            let mut wishes = self.entry.wishes.iter_mut();
            if let Some(wish) = wishes.find(|it| it.card == card_key(card)) {
                wish.want.headroom = chain.in_force(&budgets, &[], card).own.headroom;
            }
        }
    }

    /// `learn` may change what the entry says from the next look on.
    fn look(&mut self, learn: impl FnOnce(&Scene, &mut Entry)) -> Option<Decision> {
        self.place.publish(&self.entry);
        self.scene = self.place.look(&self.entry);
        let (mut part, published) = (part_of(&self.scene, self.entry.id()), self.entry.clone());
        learn(&self.scene, &mut self.entry);
        for wish in &mut self.entry.wishes {
            wish.holds_up = part.holds_up.remove(&wish.card).unwrap_or_default();
        }
        if self.entry != published {
            self.place.publish(&self.entry);
        }
        part.decision
    }

    /// Takes the job's reserves on these cards, if the rule grants them.
    pub fn bid(&mut self, cards: &[u64]) -> Result<Bidding, ReserveError> {
        let (chain, machine) = (self.chain, self.place.machine);
        let Some(Surveyed { readings, .. }) = &mut self.surveyed else {
            return Ok(Bidding::Void);
        };
        self.place.publish(&self.entry);
        machine.arrive();
        let is_picked = |ask: &&Ask| cards.contains(&card_key(&ask.card));
        let reserves = || self.asks.iter().filter(is_picked).filter(|it| it.bytes > 0);
        let missing = reserves().filter(|it| it.bytes > it.present(chain).unwrap_or(0));
        let bid = Bid::new(chain, &chain.budgets()?, missing)?;
        let bidding = match bid.place(|card| readings.free_now(card)) {
            Ok(()) if self.place.keeps_reserves() => Bidding::Won,
            Ok(()) | Err(ReserveError::Unread(_)) => Bidding::Void,
            Err(why) if why.is_temporary() => Bidding::Lost,
            Err(why) => return Err(why),
        };
        match bidding {
            Bidding::Won if reserves().next().is_some() => {
                warnings::on_notice(machine.post_all()).iter().for_each(say);
            }
            Bidding::Won => {}
            _ => self.place.leave(),
        }
        Ok(bidding)
    }

    /// Those of the cards that it can see which have these keys, in CUDA's order.
    fn picked(&self, cards: &[u64]) -> impl Iterator<Item = &Identity> {
        let visible = self.surveyed.iter().flat_map(|it| &it.cards);
        visible.filter(|it| cards.contains(&card_key(it)))
    }

    /// The UUIDs of those, for a job that is shown no others.
    pub fn shown(&self, cards: &[u64]) -> Option<Vec<String>> {
        let uuids = self.picked(cards).map(|it| it.uuid.clone());
        self.entry.gpus().map(|_| uuids.collect())
    }

    /// The variables that tell the command which cards it has.
    pub fn variables(&self, cards: &[u64]) -> Result<Vec<(&'static str, String)>> {
        let (settings, mut variables) = (self.settings, Vec::new());
        let numbering = self.surveyed.as_ref().and_then(|it| it.numbering.as_ref());
        if let Some((numbering, shown)) = numbering.zip(self.shown(cards)) {
            variables.extend(numbering.showing(&shown));
        }
        let has_own_reserve = self.asks.iter().any(|it| it.bytes > 0)
            && !asks::is_inherited(settings, self.entry.head.is_nested);
        if has_own_reserve || numbering.is_some() {
            let mut from_run = settings.from_run.clone();
            from_run.cards = self
                .picked(cards)
                .map(|it| (it.uuid.clone(), it.index))
                .collect();
            variables.push((RUN_VARIABLE, serde_json::to_string(&from_run)?));
        }
        Ok(variables)
    }

    /// Its command is running on these cards.
    pub fn started(&mut self, cards: &[u64], command: i32) {
        let entry = &mut self.entry;
        entry.wishes.retain(|it| cards.contains(&it.card));
        (entry.head.stage, entry.head.since_us) = (Stage::Running, os::now_us());
        self.footing = Footing::default();
        self.footing.follow(&self.scene, entry, |_| 0);
        self.place.note_start(command as u32);
        self.place.publish(entry);
    }

    /// Gives its reserves back, and goes to where it stood in the queue.
    pub fn go_back(&mut self) {
        self.place.leave();
        (self.entry.head.since_us, self.generation) = (self.arrival_us, None);
    }

    fn situation(&self) -> Situation<'_> {
        Situation {
            chain: self.chain,
            place: self.place,
            scene: &self.scene,
            entry: &self.entry,
            asks: &self.asks,
        }
    }

    /// Says in `status` what it waits for, and gives that as the rest of a sentence.
    pub fn note_wait(&self, decision: &Decision) -> String {
        let (awaited, why) = self.situation().wait(decision);
        self.place.say_what_it_waits_for(awaited, &why);
        why
    }

    /// The same for whom it steps aside for.
    pub fn note_step_aside(&mut self, decision: &Decision) -> String {
        let reason = self.situation().step_aside(decision);
        let is_for_other_programs = matches!(decision, Decision::GiveBack(_));
        self.place
            .note_step_aside(&self.entry, is_for_other_programs, &reason);
        self.rooms = self.footing.room_to_wait_for(&self.scene, &self.entry);
        self.entry.head.stage = Stage::SteppingAside;
        self.place.publish(&self.entry);
        reason
    }
}
