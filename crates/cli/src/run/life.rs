//! The loop that takes a job through its states. It finds the events and does the actions, and decides
//! nothing. No step waits long for the driver or for stderr, so signals are always answered.

use std::io::{self, ErrorKind};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::attempt::Attempt;
use super::lookout::Lookout;
use super::state::{Action, End, Event, Manner, State};
use crate::cards::Reader;
use crate::job::{CardVariables, Job};
use crate::process::{HeldSignals, Supervisor, descriptors};
use crate::queue::plan::Decision;
use crate::queue::{Bidding, QueuedJob};
use crate::stderr::say;

const TICK: Duration = Duration::from_millis(250);
/// While processes are being ended, or the job is about to start.
const QUICK_TICK: Duration = Duration::from_millis(20);
/// For a job with many ahead of it. A look reads every entry, so a long queue must not look often.
const SLOW_TICK: Duration = Duration::from_millis(800);
const MANY_AHEAD: usize = 8;
/// How often a waiter works out anew what it says in `status`, while the plan's word is the same.
const SENTENCE_LASTS: Duration = Duration::from_secs(2);

/// Why the command could not be executed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct CannotStart(pub io::Error);

pub struct Life<'a> {
    job: &'a Job,
    manner: Manner,
    reader: Arc<Reader>,
    queued: Option<QueuedJob<'a>>,
    command: Box<dyn Fn(CardVariables) -> Result<Command> + 'a>,
    /// Called at the first start. Threads that it makes get none of the job's signals.
    on_start: Option<Box<dyn FnOnce() + 'a>>,
    state: State,
    born: Instant,
    /// It must end before the signals that it widens are let go.
    attempt: Option<Attempt<'a>>,
    signals: HeldSignals,
    /// What it last said that it waits for, and when.
    said: Option<(Decision, Instant)>,
    strays: Vec<String>,
}

impl<'a> Life<'a> {
    /// From now on, a signal that asks to end is the job's to answer.
    pub fn new(
        job: &'a Job,
        manner: Manner,
        (reader, queued): (Arc<Reader>, Option<QueuedJob<'a>>),
        command: impl Fn(CardVariables) -> Result<Command> + 'a,
        on_start: impl FnOnce() + 'a,
    ) -> Self {
        Self {
            job,
            manner,
            reader,
            queued,
            command: Box::new(command),
            on_start: Some(Box::new(on_start)),
            state: State::first(),
            born: Instant::now(),
            attempt: None,
            signals: HeldSignals::hold_those_that_end(),
            said: None,
            strays: Vec::new(),
        }
    }

    /// Also gives a sentence for each descendant that escaped the cap.
    pub fn see_through(mut self) -> Result<(End, Vec<String>)> {
        let mut pause = Duration::ZERO;
        loop {
            self.take_signal(pause)?;
            self.follow_processes()?;
            if let State::Ended(end) = self.state {
                self.end_attempt();
                return Ok((end, self.strays));
            }
            let decision = self.look()?;
            self.handle(Event::Planned(decision.clone()))?;
            self.job.chain().machine().tend();
            pause = match (self.state, decision) {
                (State::Ended(_), _) => Duration::ZERO,
                (State::Clearing { .. } | State::SteppingAside { .. }, _) => QUICK_TICK,
                (State::Waiting(_), Some(Decision::Start(_) | Decision::Next)) => QUICK_TICK,
                (State::Waiting(_), Some(Decision::Unread)) if self.said.is_none() => QUICK_TICK,
                (State::Waiting(_), Some(Decision::Behind(MANY_AHEAD..))) => SLOW_TICK,
                _ => TICK,
            };
        }
    }

    fn take_signal(&mut self, time: Duration) -> Result<()> {
        let signal = match &mut self.attempt {
            Some(attempt) => attempt.next_signal(time),
            None => self.signals.next_number(time),
        };
        signal.map_or(Ok(()), |it| self.handle(Event::ToldToEnd(it)))
    }

    fn follow_processes(&mut self) -> Result<()> {
        if let Some(exit) = self.attempt.as_mut().and_then(Attempt::reap) {
            self.handle(Event::CommandEnded(exit))?;
        }
        // The end of the orphans may be the end of the wait for descendants too.
        while let Some(attempt) = &mut self.attempt {
            let crash = match self.state {
                State::Lingering(..) => attempt.end_of_all(),
                State::Clearing { .. } | State::SteppingAside { .. } => {
                    attempt.is_none_left().then_some(None)
                }
                _ => None,
            };
            let Some(crash) = crash else { break };
            self.handle(Event::NoneLeft(crash))?;
        }
        Ok(())
    }

    fn look(&mut self) -> Result<Option<Decision>> {
        let stage = self.state.stage(&self.manner);
        Ok(match (&mut self.queued, &self.attempt) {
            (None, None) => Some(Decision::Start(Vec::new())),
            (None, Some(_)) => None,
            (Some(queued), None) => Some(queued.look_while_waiting(stage)?),
            (Some(queued), Some(attempt)) => {
                queued.look_while_running(stage, |card| attempt.lookout.doubt_on(&card.uuid))
            }
        })
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        let (state, actions) = self.state.after(event, self.born.elapsed(), &self.manner);
        self.state = state;
        actions.into_iter().try_for_each(|it| self.perform(it))
    }

    fn perform(&mut self, action: Action) -> Result<()> {
        match (action, &mut self.queued, &mut self.attempt) {
            (Action::Start(cards), ..) => {
                let event = self.start(cards)?;
                return self.handle(event);
            }
            (Action::SayWaiting(decision), ..) => self.say_waiting(decision),
            (Action::SayGivingUp(decision), Some(queued), _) => {
                let why = queued.note_wait(&decision);
                match self.manner.queues {
                    true => say(format_args!("gave up waiting for {why}")),
                    false => say(format_args!("cannot have {why}; --queue waits for it")),
                }
            }
            (Action::SaySteppingAside(decision), Some(queued), _) => {
                say(format_args!(
                    "stepping aside {}",
                    queued.note_step_aside(&decision)
                ));
            }
            (Action::GoBack, Some(queued), _) => {
                queued.go_back();
                self.end_attempt();
            }
            (Action::PassOn, _, Some(attempt)) => attempt.pass_on(),
            (Action::PassToAll, _, Some(attempt)) => attempt.pass_to_all(),
            (Action::NameOrphans, _, Some(attempt)) => attempt.name_orphans(&self.manner),
            (Action::TerminateOrphans, _, Some(attempt)) => {
                attempt.terminate(false, self.manner.grace)
            }
            (Action::Terminate, _, Some(attempt)) => attempt.terminate(true, self.manner.grace),
            (Action::Kill, _, Some(attempt)) => attempt.kill(),
            _ => {}
        }
        Ok(())
    }

    fn start(&mut self, cards: Vec<u64>) -> Result<Event> {
        let (mut variables, mut shown) = (Vec::new(), None);
        if let Some(queued) = &mut self.queued {
            match queued.bid(&cards)? {
                Bidding::Won => {}
                Bidding::Lost => return Ok(Event::Outbid(cards)),
                Bidding::Void => return Ok(Event::Postponed),
            }
            variables = queued.variables(&cards)?;
            shown = queued.shown(&cards);
        }
        let command = (self.command)(&variables)?;
        // This process may have been stopped since its bid.
        let may_start = || self.queued.as_ref().is_none_or(QueuedJob::keeps_reserves);
        let supervisor = match Supervisor::stand_in_for(command, &self.signals, may_start) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {
                self.queued.iter_mut().for_each(QueuedJob::go_back);
                return Ok(Event::Postponed);
            }
            started => started.map_err(CannotStart)?,
        };
        let lookout = Lookout::start(self.job, self.reader.clone(), shown);
        let attempt = self
            .attempt
            .insert(Attempt::new(self.job, supervisor, lookout));
        if let Some(queued) = &mut self.queued {
            queued.started(&cards, attempt.command());
        }
        self.on_start.take().into_iter().for_each(|it| it());
        if !self
            .queued
            .as_ref()
            .is_some_and(|it| it.is_preemptible() && self.manner.queues)
        {
            // The verdict is still to be said.
            descriptors::release_all_but(libc::STDERR_FILENO);
        }
        self.said = None;
        Ok(Event::Started)
    }

    fn end_attempt(&mut self) {
        self.strays
            .extend(self.attempt.take().into_iter().flat_map(Attempt::finish));
    }

    /// Says it on stderr once in a wait, and again only when the driver stops or starts answering.
    fn say_waiting(&mut self, decision: Decision) {
        let is_current =
            |(said, at): &(Decision, Instant)| *said == decision && at.elapsed() < SENTENCE_LASTS;
        let Some(queued) = self
            .queued
            .as_ref()
            .filter(|_| !self.said.as_ref().is_some_and(is_current))
        else {
            return;
        };
        let (why, is_unread) = (queued.note_wait(&decision), decision == Decision::Unread);
        let earlier = self.said.replace((decision, Instant::now()));
        if earlier.is_none_or(|(it, _)| (it == Decision::Unread) != is_unread) {
            say(format_args!("waiting for {why}"));
        }
    }
}
