//! A job's wait for one group's reserve: it follows the plan, bids, and says what it waits for.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use vramcap_core::group::{Ask, Stage};

use super::describe::{self, ROOM_LASTS};
use super::flags::QueueFlags;
use super::plan::Decision;
use super::reserve::refused;
use super::ticket::Ticket;
use crate::stderr::say;

const POLL: Duration = Duration::from_millis(300);
/// For a job that is next to start.
const QUICK_POLL: Duration = Duration::from_millis(20);
/// For one with many ahead of it. A look reads every entry, so a long queue must not look often.
const SLOW_POLL: Duration = Duration::from_millis(700);
const MANY_AHEAD: usize = 8;
/// A job that does not wait tries again if a rival took its room, since another card may have some.
const TRIES: usize = 4;
/// How often a waiter reads the card again, to say in `status` how much room it lacks.
const FIGURE_LASTS: Duration = Duration::from_secs(2);

/// False, after saying why, if the job cannot have `asks`. `--queue-timeout` counts from `started`.
pub fn wait_for(
    ticket: &mut Ticket,
    asks: &[Ask],
    last_held: &BTreeMap<usize, u64>,
    flags: &QueueFlags,
    started: Instant,
) -> Result<bool> {
    let (mut generation, mut room_since, mut lost_bids) = (None, None, 0);
    let mut told: Option<(Decision, Instant)> = None;
    loop {
        // `vramcap set` may have changed a limit.
        if generation.replace(ticket.chain.generation()) != generation
            && let Err(why) = ticket.work_out_wants(asks, last_held)
        {
            return refused(why).map(|()| false);
        }
        let decision = ticket.look().context("the queue has lost this job")?;
        let is_soon = match &decision {
            Decision::Start(_) if ticket.entry.stage == Stage::Resting => {
                if room_since.get_or_insert_with(Instant::now).elapsed() >= ROOM_LASTS {
                    ticket.entry.stage = Stage::Waiting;
                    continue;
                }
                false
            }
            Decision::Start(cards) => match ticket.bid(asks, cards) {
                Ok(()) => return Ok(true),
                Err(why) if !why.is_temporary() => return refused(why).map(|()| false),
                Err(_) => {
                    lost_bids += 1;
                    lost_bids < TRIES
                }
            },
            other => {
                room_since = None;
                *other == Decision::Next
            }
        };
        if is_soon {
            std::thread::sleep(QUICK_POLL);
            continue;
        }
        let timeout = flags.queue_timeout;
        if !flags.waits() || timeout.is_some_and(|most| started.elapsed() >= most) {
            let (_, why) = describe::wait(ticket, asks, &decision);
            match flags.waits() {
                true => say(format_args!("gave up waiting for {why}")),
                false => say(format_args!("cannot have {why}; --queue waits for it")),
            }
            return Ok(false);
        }
        let is_told = told.as_ref().is_some_and(|(earlier, at)| {
            let has_a_figure = matches!(decision, Decision::NoRoom(_));
            *earlier == decision && !(has_a_figure && at.elapsed() >= FIGURE_LASTS)
        });
        if !is_told {
            let (awaited, why) = describe::wait(ticket, asks, &decision);
            ticket.place.say_what_it_waits_for(awaited, &why);
            if told.replace((decision.clone(), Instant::now())).is_none() {
                say(format_args!("waiting for {why}"));
            }
        }
        std::thread::sleep(match decision {
            Decision::Behind(MANY_AHEAD..) => SLOW_POLL,
            _ => POLL,
        });
    }
}
