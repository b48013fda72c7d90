//! A job's life, as one function from a state and an event to the next state and what to do.
//!
//! It reads no clock, process or card, so a simulation can run it. Times count from any moment.

#[cfg(test)]
mod simulation;

use std::time::Duration;

use libc::{SIGKILL, SIGTERM, c_int};
use vramcap_core::ledger::Stage;
use vramcap_report::Exit;

use crate::process::LONGEST_KILL;
use crate::queue::plan::Decision;

const SUCCESS: Exit = Exit::Code(0);
/// How long a waiter must have needed a job's memory. That outlasts a stale reading of the card.
const WAITER_LASTS: Duration = Duration::from_millis(700);
/// How long other programs must have eaten into its headroom.
const SQUEEZE_LASTS: Duration = Duration::from_secs(3);
/// How long the room must have been back, after other programs took it.
const ROOM_LASTS: Duration = Duration::from_secs(10);
/// The driver may take this long with no word from us, whatever `--queue-timeout` says.
const DRIVER_TAKES: Duration = Duration::from_secs(3);
/// A job that does not wait tries again if a rival took its room, since another card may have some.
const TRIES: u32 = 4;

/// Whether to wait for descendants once the command has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    No,
    /// For the sake of a report or a gate, which must not make the job harder to end.
    UntilSignalled,
    /// The descendants are the job, and get to shut down in their own time.
    Yes,
}

/// What the flags ask for.
#[derive(Clone, Copy, Debug)]
pub struct Manner {
    pub wait: Wait,
    /// Between SIGTERM and SIGKILL.
    pub grace: Duration,
    pub kills_orphans: bool,
    /// Whether it waits for room, also after stepping aside.
    pub queues: bool,
    pub queue_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Waiting(Waiting),
    /// Other programs took its room, which must be back for a while before it waits in line.
    Resting {
        since: Duration,
        room_since: Option<Duration>,
    },
    /// It bids, and starts its command.
    Starting(Waiting),
    Running(Running),
    /// The command has ended so, and the orphans that hold GPU memory are being ended.
    Clearing {
        exit: Exit,
        since: Duration,
        is_over: bool,
        run: Running,
    },
    /// The command has ended so, and its descendants are waited for.
    Lingering(Exit, Running),
    SteppingAside {
        since: Duration,
        exit: Option<Exit>,
        sequel: Sequel,
    },
    Ended(End),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Waiting {
    since: Duration,
    lost_bids: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Running {
    /// The last signal that asked it to end, and when that came.
    told: Option<(c_int, Duration)>,
    /// Since when the plan has had it step aside, and whether for other programs.
    pressed: Option<(Duration, bool)>,
}

/// What follows once a job has stepped aside.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sequel {
    Wait,
    Rest,
    /// It has no `--queue`, or was once told to end.
    Leave,
    /// It was ending already, and was given time to.
    EndAsItself,
    /// It was told to end while it stepped aside.
    EndBy(c_int),
}

/// How a job came to its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Exited(Exit),
    SteppedAside(Exit),
    NoRoom,
    /// By this signal, while it waited.
    Cancelled(c_int),
}

#[derive(Clone, Debug)]
pub enum Event {
    /// By this signal.
    ToldToEnd(c_int),
    /// The plan's word for the job. It comes several times a second, and so also tells the time.
    Planned(Option<Decision>),
    Started,
    /// A rival took the room on these cards.
    Outbid(Vec<u64>),
    /// It could not start just now, for a reason that says nothing of the room.
    Postponed,
    CommandEnded(Exit),
    /// None of the processes that the state waits for is left. With the first crash among them.
    NoneLeft(Option<Exit>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Bid for these cards and start the command. An event says how that went.
    Start(Vec<u64>),
    SayWaiting(Decision),
    SayGivingUp(Decision),
    SaySteppingAside(Decision),
    /// Give the last signal that asked to end to the command, or after its end to its orphans.
    PassOn,
    /// Give it to every descendant that has not had it.
    PassToAll,
    NameOrphans,
    /// Send SIGTERM to the orphans that hold GPU memory, or to the whole job.
    TerminateOrphans,
    Terminate,
    /// Send SIGKILL to those.
    Kill,
    /// Give the reserves back.
    GoBack,
}

type Step = (State, Vec<Action>);

impl State {
    pub fn first() -> Self {
        Self::Waiting(Waiting::default())
    }

    /// What the other jobs are told.
    pub fn stage(&self, manner: &Manner) -> Stage {
        match self {
            Self::Waiting(_) | Self::Starting(_) if manner.queues => Stage::Waiting,
            Self::Waiting(_) | Self::Starting(_) => Stage::Asking,
            Self::Resting { .. } => Stage::Resting,
            Self::SteppingAside { .. } => Stage::SteppingAside,
            _ => Stage::Running,
        }
    }

    pub fn after(self, event: Event, now: Duration, manner: &Manner) -> Step {
        use {Event::*, State::*};
        match (self, event) {
            (Waiting(_) | Resting { .. } | Starting(_), ToldToEnd(signal)) => {
                (Ended(End::Cancelled(signal)), vec![])
            }
            (Waiting(wait), Planned(Some(Decision::Start(cards)))) => {
                (Starting(wait), vec![Action::Start(cards)])
            }
            (Waiting(wait), Planned(Some(decision))) => {
                go_on_waiting(self, now - wait.since, decision, manner)
            }
            (Resting { since, room_since }, Planned(Some(decision))) => {
                rest(since, room_since, decision, now, manner)
            }
            (Starting(_), Started) => (Running(<_>::default()), vec![]),
            (Starting(wait), Postponed) => {
                go_on_waiting(Waiting(wait), now - wait.since, Decision::Next, manner)
            }
            (Starting(mut wait), Outbid(cards)) => {
                wait.lost_bids += 1;
                let decision = if wait.lost_bids < TRIES {
                    Decision::Next
                } else {
                    Decision::NoRoom(cards)
                };
                go_on_waiting(Waiting(wait), now - wait.since, decision, manner)
            }

            (Running(run), ToldToEnd(signal)) => {
                (Running(run.told(signal, now)), vec![Action::PassOn])
            }
            (Running(run), Planned(decision)) => run.follow(None, decision, now, manner),
            (Running(run), CommandEnded(exit)) => command_ended(run, exit, now, manner),

            (
                Clearing {
                    exit, since, run, ..
                },
                ToldToEnd(_),
            ) => {
                let pass = if manner.wait == Wait::No {
                    Action::PassOn
                } else {
                    Action::PassToAll
                };
                (
                    Clearing {
                        exit,
                        since,
                        is_over: true,
                        run,
                    },
                    vec![pass],
                )
            }
            (Clearing { since, .. } | SteppingAside { since, .. }, Planned(_)) => match now - since
            {
                waited if waited < manner.grace => (self, vec![]),
                waited if waited - manner.grace < LONGEST_KILL => (self, vec![Action::Kill]),
                _ => self.after(NoneLeft(None), now, manner),
            },
            (
                Clearing {
                    exit, is_over, run, ..
                },
                NoneLeft(_),
            ) => (after_the_command(exit, is_over, run), vec![]),

            (Lingering(exit, run), ToldToEnd(signal)) => match manner.wait {
                Wait::Yes => (Lingering(exit, run.told(signal, now)), vec![Action::PassOn]),
                _ => (
                    ended(exit, Some(Exit::Signal(signal))),
                    vec![Action::PassToAll],
                ),
            },
            (Lingering(exit, run), Planned(decision)) => {
                run.follow(Some(exit), decision, now, manner)
            }
            (Lingering(exit, _), NoneLeft(crash)) => (ended(exit, crash), vec![]),

            (
                SteppingAside {
                    since,
                    exit,
                    sequel,
                },
                ToldToEnd(signal),
            ) => {
                let sequel = if sequel == Sequel::EndAsItself {
                    sequel
                } else {
                    Sequel::EndBy(signal)
                };
                (
                    SteppingAside {
                        since,
                        exit,
                        sequel,
                    },
                    vec![Action::PassOn],
                )
            }
            (SteppingAside { since, sequel, .. }, CommandEnded(exit)) => {
                let rest = (sequel == Sequel::EndAsItself).then_some(Action::Terminate);
                (
                    SteppingAside {
                        since,
                        exit: Some(exit),
                        sequel,
                    },
                    Vec::from_iter(rest),
                )
            }
            (SteppingAside { exit, sequel, .. }, NoneLeft(_)) => {
                sequel.follow(exit.unwrap_or(Exit::Signal(SIGKILL)), now)
            }

            _ => (self, vec![]),
        }
    }
}

fn go_on_waiting(state: State, waited: Duration, decision: Decision, manner: &Manner) -> Step {
    let is_brief = match decision {
        Decision::Next => true,
        Decision::Unread => waited < DRIVER_TAKES,
        _ => false,
    };
    let is_late = manner.queue_timeout.is_some_and(|most| waited >= most);
    let gives_up = match is_brief {
        true => is_late && waited >= DRIVER_TAKES,
        false => is_late || !(manner.queues || decision == Decision::Unread),
    };
    match (gives_up, is_brief) {
        (true, _) => (
            State::Ended(End::NoRoom),
            vec![Action::SayGivingUp(decision)],
        ),
        (false, true) => (state, vec![]),
        (false, false) => (state, vec![Action::SayWaiting(decision)]),
    }
}

fn rest(
    since: Duration,
    room_since: Option<Duration>,
    decision: Decision,
    now: Duration,
    manner: &Manner,
) -> Step {
    let room_since = matches!(decision, Decision::Start(_)).then(|| room_since.unwrap_or(now));
    if room_since.is_some_and(|it| now - it >= ROOM_LASTS) {
        return (
            State::Waiting(Waiting {
                since,
                lost_bids: 0,
            }),
            vec![],
        );
    }
    go_on_waiting(
        State::Resting { since, room_since },
        now - since,
        decision,
        manner,
    )
}

fn command_ended(run: Running, exit: Exit, now: Duration, manner: &Manner) -> Step {
    // A command that succeeds after a SIGHUP or a SIGINT has handled it, and was not ended by it.
    let was_told = run
        .told
        .is_some_and(|(signal, _)| exit != SUCCESS || signal == SIGTERM);
    let is_over = manner.wait == Wait::No || was_told || matches!(exit, Exit::Signal(_));
    let pass = (was_told && manner.wait != Wait::No).then_some(Action::PassToAll);
    let mut actions = Vec::from_iter(pass.into_iter().chain([Action::NameOrphans]));
    if !manner.kills_orphans {
        return (after_the_command(exit, is_over, run), actions);
    }
    actions.push(Action::TerminateOrphans);
    (
        State::Clearing {
            exit,
            since: now,
            is_over,
            run,
        },
        actions,
    )
}

fn after_the_command(exit: Exit, is_over: bool, run: Running) -> State {
    match is_over {
        true => ended(exit, None),
        false => State::Lingering(exit, run),
    }
}

/// The command's own failure comes before a descendant's.
fn ended(exit: Exit, later_failure: Option<Exit>) -> State {
    State::Ended(End::Exited(
        later_failure.filter(|_| exit == SUCCESS).unwrap_or(exit),
    ))
}

impl Running {
    fn told(self, signal: c_int, now: Duration) -> Self {
        let told = Some((signal, now));
        Self { told, ..self }
    }

    /// Steps aside once the plan has said so for long enough. `exit` is the command's, if it has ended.
    fn follow(
        mut self,
        exit: Option<Exit>,
        decision: Option<Decision>,
        now: Duration,
        manner: &Manner,
    ) -> Step {
        let is_for_others = match decision {
            Some(Decision::StepAside(_)) => Some(false),
            Some(Decision::GiveBack(_)) => Some(true),
            _ => None,
        };
        let earlier = self.pressed.filter(|it| Some(it.1) == is_for_others);
        self.pressed = earlier.or(is_for_others.map(|it| (now, it)));
        let lasts = |is_for_others| {
            if is_for_others {
                SQUEEZE_LASTS
            } else {
                WAITER_LASTS
            }
        };
        let due = self
            .pressed
            .filter(|(since, it)| now - *since >= lasts(*it));
        let Some(((_, is_for_others), decision)) = due.zip(decision) else {
            let state = exit.map_or(State::Running(self), |it| State::Lingering(it, self));
            return (state, vec![]);
        };
        let sequel = match self.told {
            // A second signal could cut short the saving that the first began.
            Some((_, at)) if now - at < manner.grace => Sequel::EndAsItself,
            None if manner.queues && is_for_others => Sequel::Rest,
            None if manner.queues => Sequel::Wait,
            _ => Sequel::Leave,
        };
        let mut actions = vec![Action::SaySteppingAside(decision)];
        actions.extend((sequel != Sequel::EndAsItself).then_some(Action::Terminate));
        (
            State::SteppingAside {
                since: now,
                exit,
                sequel,
            },
            actions,
        )
    }
}

impl Sequel {
    fn follow(self, exit: Exit, since: Duration) -> Step {
        let state = match self {
            Self::Wait => State::Waiting(Waiting {
                since,
                lost_bids: 0,
            }),
            Self::Rest => State::Resting {
                since,
                room_since: None,
            },
            Self::Leave => State::Ended(End::SteppedAside(exit)),
            Self::EndAsItself => ended(exit, None),
            Self::EndBy(signal) => ended(Exit::Signal(signal), None),
        };
        (state, vec![Action::GoBack])
    }
}
