//! The simulated machine: its cards, its reserves, and its jobs' commands. Sizes are in 100 MB.
//!
//! It checks by its own arithmetic that nothing is promised twice, and that a job which was told to
//! end is never started again.

use std::collections::BTreeMap;
use std::time::Duration;

use libc::{SIGKILL, SIGTERM};
use vramcap_core::group::{Scene, SceneCard};
use vramcap_core::ledger::{Entry, Head, Wish};
use vramcap_core::rule;
use vramcap_core::settings::UNLIMITED;
use vramcap_core::standing::{Holder, Standing, Want};
use vramcap_core::units::Identity;
use vramcap_report::Exit;

use crate::queue::footing::{Footing, Rooms};
use crate::queue::plan::{self, Decision};
use crate::run::state::{Action, Event, Manner, State, Wait};

pub const TICK: Duration = Duration::from_millis(250);
const SILENCE: Duration = Duration::from_secs(3);
const CARDS: [u64; 2] = [0, 1];
const TOTAL: u64 = 120;
/// The machine's policy, by user: a budget and a reserve.
const POLICY: [(u64, u64); 3] = [(UNLIMITED, 0), (80, 0), (UNLIMITED, 20)];
/// Each user has a group whose jobs share a reserve, and a parent with a declared one.
const SHARED: (u64, u64) = (1000, 60);
const DECLARED: (u64, u64) = (2000, 50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Told,
    Killed,
}

#[derive(Clone, Debug)]
struct Command {
    /// On each of its cards.
    held: u64,
    /// When it will have saved and ended, once it has had SIGTERM.
    saved_at: Option<Duration>,
    exit: Option<Exit>,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub manner: Manner,
    pub state: State,
    pub mishap: Option<Mishap>,
    pub work_left: Duration,
    pub starts: u32,
    pub steps_aside: u32,
    /// As it came, and as it is published.
    submitted: Entry,
    entry: Entry,
    takes_to_save: Duration,
    command: Option<Command>,
    stopped_since: Option<Duration>,
    is_signal_pending: bool,
    footing: Footing,
    rooms: Rooms,
    /// What it last planned by.
    scene: Scene,
}

impl Job {
    pub fn is_over(&self) -> bool {
        self.mishap == Some(Mishap::Killed) || matches!(self.state, State::Ended(_))
    }

    pub fn headroom(&self) -> u64 {
        self.entry.wishes[0].want.headroom
    }

    fn is_silent(&self, now: Duration) -> bool {
        self.stopped_since.is_some_and(|it| now - it >= SILENCE)
    }

    fn held_on(&self, card: u64) -> u64 {
        let running = self.command.as_ref().filter(|it| it.exit.is_none());
        running
            .filter(|_| self.entry.wish(card).is_some())
            .map_or(0, |it| it.held)
    }

    fn keeps_reserves(&self, now: Duration) -> bool {
        let is_kept = |it: &Command| it.exit.is_none() || !self.is_silent(now);
        !self.is_over() && self.command.as_ref().is_some_and(is_kept)
    }
}

#[derive(Clone)]
pub struct World {
    pub seed: u64,
    pub now: Duration,
    pub jobs: Vec<Job>,
    /// No command gets on with its work, and no plan is stale.
    pub is_frozen: bool,
    dice: fastrand::Rng,
    desktops: [u64; 2],
    /// By the user, the group and the card.
    reserves: BTreeMap<(u32, u64, u64), u64>,
    turns_us: [u64; 3],
    /// When something last happened that the plan could not foresee.
    disturbed: Duration,
    first_fits_since: Option<(u64, Duration)>,
    stepping_aside: Vec<(usize, Decision)>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            now: Duration::ZERO,
            jobs: Vec::new(),
            is_frozen: false,
            dice: fastrand::Rng::with_seed(seed),
            desktops: [4, 0],
            reserves: BTreeMap::new(),
            turns_us: [0; 3],
            disturbed: Duration::ZERO,
            first_fits_since: None,
            stepping_aside: Vec::new(),
        }
    }

    pub fn let_something_happen(&mut self) {
        let (roll, index) = (
            self.dice.u32(..100),
            self.dice.usize(..self.jobs.len().max(1)),
        );
        let job = self.jobs.get_mut(index).filter(|it| !it.is_over());
        match (roll, job) {
            (0..9, _) => return self.submit(),
            (9..11, _) => {
                let card = self.dice.usize(..2);
                let free = self.standing(card as u64).free();
                self.desktops[card] = if self.desktops[card] > 10 {
                    6
                } else {
                    self.desktops[card] + free * 9 / 10
                };
            }
            (11..15, Some(job)) => job.is_signal_pending = true,
            (15..16, Some(job)) => (job.mishap, job.command) = (Some(Mishap::Killed), None),
            (16..18, Some(job)) => _ = job.stopped_since.get_or_insert(self.now),
            (18..50, Some(job)) if job.stopped_since.is_some() => job.stopped_since = None,
            _ => return,
        }
        self.disturbed = self.now;
    }

    /// The games end, and the stopped go on. The desktops stay a little larger than they began.
    pub fn calm_down(&mut self) {
        (self.desktops, self.disturbed) = ([6, 2], self.now);
        self.jobs.iter_mut().for_each(|it| it.stopped_since = None);
    }

    /// Whether every `run` knows how things stand, and can act.
    pub fn is_calm(&self) -> bool {
        let is_able =
            |it: &Job| it.is_over() || (it.stopped_since.is_none() && !it.is_signal_pending);
        self.now - self.disturbed > 2 * TICK && self.jobs.iter().all(is_able)
    }

    pub fn living(&self) -> Vec<(State, &Entry)> {
        let living = self.jobs.iter().filter(|it| !it.is_over());
        living.map(|it| (it.state, &it.entry)).collect()
    }

    fn submit(&mut self) {
        let (dice, id) = (&mut self.dice, self.jobs.len() as u64 + 1);
        let (is_preemptible, size) = (dice.bool(), dice.u64(1..=7) * 10);
        let (path, reserves) = match dice.u8(..6) {
            0 => ([SHARED.0, 0, 0, 0], [SHARED.1, 0, 0, 0]),
            1 => ([DECLARED.0, id, 0, 0], [DECLARED.1, size / 2, 0, 0]),
            // It takes all that it is shown.
            2 if is_preemptible => ([id, 0, 0, 0], [0; 4]),
            _ => ([id, 0, 0, 0], [size, 0, 0, 0]),
        };
        let headroom = if is_preemptible && dice.bool() { 10 } else { 0 };
        let want = Want {
            reserves,
            headroom,
            ..Want::default()
        };
        let (cards, gpus) = [
            (&CARDS[..], 1),
            (&CARDS[..], 0),
            (&CARDS[..1], 0),
            (&CARDS[1..], 0),
        ][dice.usize(..4)];
        let manner = Manner {
            wait: [Wait::No, Wait::Yes][dice.usize(..2)],
            grace: Duration::from_secs(3),
            kills_orphans: false,
            queues: dice.u8(..8) > 0,
            queue_timeout: None,
        };
        let entry = Entry {
            head: Head {
                id,
                since_us: self.now.as_micros() as u64,
                priority: dice.i32(-1..=1),
                gpus,
                stage: State::first().stage(&manner),
                is_preemptible,
                ..Head::default()
            },
            wishes: cards
                .iter()
                .map(|card| Wish {
                    card: *card,
                    want,
                    ..Wish::default()
                })
                .collect(),
            user: dice.u32(..3),
            path,
            ..Entry::default()
        };
        self.jobs.push(Job {
            manner,
            state: State::first(),
            mishap: None,
            work_left: TICK * dice.u32(4..60),
            starts: 0,
            steps_aside: 0,
            submitted: entry.clone(),
            entry,
            // Some take longer than the grace.
            takes_to_save: TICK * dice.u32(..16),
            command: None,
            stopped_since: None,
            is_signal_pending: false,
            footing: Footing::default(),
            rooms: Rooms::default(),
            scene: Scene::default(),
        });
        self.disturbed = self.now;
    }

    fn standing(&self, card: u64) -> Standing {
        let mut standing = Standing {
            capacity: TOTAL - self.desktops[card as usize],
            ..Standing::default()
        };
        for (user, (budget, reserve)) in (0..).zip(POLICY) {
            let tenant = standing.tenants.entry(user).or_default();
            (tenant.budget, tenant.reserve) = (budget, reserve);
            let own = self.jobs.iter().filter(|it| it.entry.user == user);
            tenant.holders.extend(
                own.filter(|it| it.keeps_reserves(self.now))
                    .map(|it| Holder {
                        job: it.entry.head.id * u64::from(it.entry.head.is_preemptible),
                        path: it.entry.path,
                        on_record: it.held_on(card),
                        ..Holder::default()
                    }),
            );
            let own = self
                .reserves
                .iter()
                .filter(|(it, _)| (it.0, it.2) == (user, card));
            tenant
                .promises
                .reserves
                .extend(own.map(|(it, bytes)| (it.1, *bytes)));
        }
        standing
    }

    fn scene(&self) -> Scene {
        let card = |key: u64| SceneCard {
            identity: Identity {
                index: key as u32,
                real_total: TOTAL,
                ..Identity::default()
            },
            standing: self.standing(key),
            ..SceneCard::default()
        };
        let entry = |job: &Job| Entry {
            is_silent: job.is_silent(self.now),
            turn_us: self.turns_us[job.entry.user as usize],
            ..job.entry.clone()
        };
        Scene {
            cards: CARDS.map(|key| (key, card(key))).into(),
            entries: self
                .jobs
                .iter()
                .filter(|it| !it.is_over())
                .map(entry)
                .collect(),
        }
    }

    /// What each user weighs on the card, worked out without the rule's code.
    fn weights(&self, card: u64) -> [u64; 3] {
        [0, 1, 2].map(|user| {
            let own = || {
                self.jobs
                    .iter()
                    .filter(|it| it.entry.user == user && !it.is_over())
            };
            let reserve = |group| {
                self.reserves
                    .get(&(user, group, card))
                    .copied()
                    .unwrap_or(0)
            };
            let mut inside = BTreeMap::<u64, u64>::new();
            for job in own() {
                let [outer, inner, ..] = job.entry.path;
                *inside.entry(outer).or_default() += job.held_on(card).max(reserve(inner));
            }
            inside
                .into_iter()
                .map(|(group, bytes)| bytes.max(reserve(group)))
                .sum()
        })
    }

    /// What is held or promised on the card, to users as well as to groups.
    fn spoken_for(&self, card: u64) -> u64 {
        let each = self.weights(card).into_iter().zip(POLICY);
        each.map(|(weight, (_, reserve))| weight.max(reserve)).sum()
    }

    pub fn free_when_last_planned(&self, job: usize, card: u64) -> u64 {
        self.jobs[job].scene.cards[&card].standing.free()
    }

    /// For how long the same job has been first in line, with room, and able to start.
    pub fn first_in_line_fits_for(&mut self) -> Duration {
        let scene = self.scene();
        let fits = |entry: &&Entry| {
            let fits = |it: &&Wish| {
                scene.cards[&it.card]
                    .standing
                    .fit(entry.user, entry.path, &it.want)
                    .fits()
            };
            let job = &self.jobs[entry.head.id as usize - 1];
            let is_able = job.stopped_since.is_none() && matches!(job.state, State::Waiting(_));
            let is_anybody_leaving = self
                .jobs
                .iter()
                .any(|it| !it.is_over() && matches!(it.state, State::SteppingAside { .. }));
            is_able
                && !is_anybody_leaving
                && entry.wishes.iter().filter(fits).count()
                    >= entry.gpus().unwrap_or(entry.wishes.len())
        };
        let first = plan::line(&scene)
            .first()
            .copied()
            .filter(fits)
            .map(|it| it.head.id);
        let earlier = self.first_fits_since.filter(|it| Some(it.0) == first);
        self.first_fits_since = earlier.or(first.map(|id| (id, self.now)));
        self.first_fits_since
            .map_or(Duration::ZERO, |it| self.now - it.1)
    }

    /// Gives the jobs that have begun to step aside, and why.
    pub fn tick(&mut self) -> Vec<(usize, Decision)> {
        self.now += TICK;
        let stale = self.scene();
        let mut order: Vec<usize> = (0..self.jobs.len())
            .filter(|it| !self.jobs[*it].is_over())
            .collect();
        self.dice.shuffle(&mut order);
        for index in order {
            self.run_command(index);
            self.end_reserves_that_nobody_keeps();
            if self.jobs[index].stopped_since.is_none() {
                let is_stale = !self.is_frozen && self.dice.u8(..4) == 0;
                self.run_run(index, is_stale.then_some(&stale));
            }
        }
        for card in CARDS {
            let mut budgets = self.weights(card).into_iter().zip(POLICY);
            assert!(
                budgets.all(|(weight, (budget, _))| weight <= budget),
                "seed {}: past a budget",
                self.seed
            );
            assert!(
                self.spoken_for(card) <= TOTAL,
                "seed {}: promised twice",
                self.seed
            );
        }
        std::mem::take(&mut self.stepping_aside)
    }

    fn end_reserves_that_nobody_keeps(&mut self) {
        let keepers: Vec<&Job> = self
            .jobs
            .iter()
            .filter(|it| it.keeps_reserves(self.now))
            .collect();
        let is_kept = |user, group| {
            keepers
                .iter()
                .any(|it| it.entry.user == user && it.entry.path.contains(&group))
        };
        self.reserves
            .retain(|(user, group, _), _| is_kept(*user, *group));
    }

    fn run_command(&mut self, index: usize) {
        let job = &mut self.jobs[index];
        let Some(command) = job.command.as_mut().filter(|it| it.exit.is_none()) else {
            return;
        };
        if command.saved_at.is_none() && !self.is_frozen {
            job.work_left = job.work_left.saturating_sub(TICK);
        }
        let has_saved = command.saved_at.is_some_and(|it| it <= self.now);
        command.exit = (has_saved || job.work_left.is_zero()).then_some(Exit::Code(0));
    }

    /// One round of the loop in `life.rs`.
    fn run_run(&mut self, index: usize, stale: Option<&Scene>) {
        if std::mem::take(&mut self.jobs[index].is_signal_pending) {
            self.jobs[index].mishap = Some(Mishap::Told);
            self.handle(index, Event::ToldToEnd(SIGTERM));
        }
        if let Some(exit) = self.jobs[index].command.as_ref().and_then(|it| it.exit) {
            self.handle(index, Event::CommandEnded(exit));
            self.handle(index, Event::NoneLeft(None));
        }
        if self.jobs[index].is_over() {
            return;
        }
        let mut scene = stale.cloned().unwrap_or_else(|| self.scene());
        let job = &mut self.jobs[index];
        scene.entries.retain(|it| it.id() != job.entry.id());
        let turn_us = self.turns_us[job.entry.user as usize];
        scene.entries.push(Entry {
            turn_us,
            ..job.entry.clone()
        });
        let decision = plan::part_of(&scene, job.entry.id()).decision;
        if job.command.is_some() && stale.is_none() {
            job.footing.follow(&scene, &mut job.entry, |_| 0);
        }
        job.scene = scene;
        self.handle(index, Event::Planned(decision));
    }

    fn handle(&mut self, index: usize, event: Event) {
        let job = &mut self.jobs[index];
        let actions;
        (job.state, actions) = job.state.after(event, self.now, &job.manner);
        job.entry.head.stage = job.state.stage(&job.manner);
        actions.into_iter().for_each(|it| self.perform(index, it));
        self.end_reserves_that_nobody_keeps();
    }

    fn perform(&mut self, index: usize, action: Action) {
        let job = &mut self.jobs[index];
        match (action, &mut job.command) {
            (Action::Start(cards), _) => {
                let event = self.start(index, cards);
                self.handle(index, event);
            }
            (Action::SaySteppingAside(decision), _) => {
                assert!(
                    job.entry.head.is_preemptible,
                    "seed {}: it was not marked",
                    self.seed
                );
                job.rooms = job.footing.room_to_wait_for(&job.scene, &job.entry);
                job.steps_aside += 1;
                self.stepping_aside.push((index, decision));
            }
            (Action::Terminate | Action::PassOn, Some(command)) => {
                command.saved_at.get_or_insert(self.now + job.takes_to_save);
            }
            (Action::Kill, Some(command)) => _ = command.exit.get_or_insert(Exit::Signal(SIGKILL)),
            (Action::GoBack, command) => {
                *command = None;
                job.entry = job.submitted.clone();
                job.entry.head.stage = job.state.stage(&job.manner);
                job.rooms.ask_for(&mut job.entry);
            }
            _ => {}
        }
    }

    fn start(&mut self, index: usize, cards: Vec<u64>) -> Event {
        assert_eq!(
            self.jobs[index].mishap, None,
            "seed {}: it was told to end",
            self.seed
        );
        let mut entry = self.jobs[index].entry.clone();
        entry.wishes.retain(|it| cards.contains(&it.card));
        let fit = |wish: &Wish| {
            self.standing(wish.card).fit(
                entry.user,
                entry.path,
                &Want {
                    room: 0,
                    ..wish.want
                },
            )
        };
        if !entry.wishes.iter().all(|it| fit(it).fits()) {
            return Event::Outbid(cards);
        }
        let shown = entry
            .wishes
            .iter()
            .map(|it| fit(it).room)
            .min()
            .unwrap_or(0);
        let (scene, before) = (self.scene(), CARDS.map(|it| self.spoken_for(it)));
        let reserves = entry.wishes[0].want.reserves;
        for (card, (group, bytes)) in cards.iter().flat_map(|it| {
            entry
                .path
                .into_iter()
                .zip(reserves)
                .map(move |each| (*it, each))
        }) {
            if bytes > 0 {
                self.reserves.insert((entry.user, group, card), bytes);
            }
        }
        let held = match reserves[rule::depth(entry.path) - 1] {
            0 => shown,
            _ if entry.path[0] == SHARED.0 => 2,
            bytes => bytes,
        };
        let free = cards.iter().map(|it| scene.cards[it].standing.free()).min();
        entry.head.since_us = self.now.as_micros() as u64;
        self.turns_us[entry.user as usize] = entry.head.since_us;
        let job = &mut self.jobs[index];
        job.command = Some(Command {
            held: held.min(free.unwrap_or(0)),
            saved_at: None,
            exit: None,
        });
        (job.entry, job.footing, job.starts) = (entry, Footing::default(), job.starts + 1);
        job.footing.follow(&scene, &mut job.entry, |_| 0);
        for card in cards {
            let (after, desktop) = (self.spoken_for(card), self.desktops[card as usize]);
            assert!(
                after <= before[card as usize] || after + desktop <= TOTAL,
                "seed {}: promised what a game holds",
                self.seed
            );
        }
        Event::Started
    }
}
