//! What a job waits for, or steps aside for, in words.

use std::time::Duration;

use vramcap_core::group::{Ask, Stage, Waiter};
use vramcap_core::units::Human;

use super::plan::Decision;
use super::ticket::Ticket;

/// How long the room must have been back, after other programs took it.
pub const ROOM_LASTS: Duration = Duration::from_secs(10);

/// What the job waits for, in a word and in the rest of a sentence.
pub fn wait(ticket: &Ticket, asks: &[Ask], decision: &Decision) -> (&'static str, String) {
    let wish = wish(ticket, asks);
    let jobs = |count| format!("{count} {}", if count == 1 { "job is" } else { "jobs are" });
    match decision {
        Decision::Behind(count) => {
            let why = format!("{wish}: {} ahead in the queue", jobs(*count));
            ("earlier_jobs", why)
        }
        Decision::MakingWay(count) => {
            let why = format!("{wish}: {} stepping aside", jobs(*count));
            ("step_aside", why)
        }
        Decision::Start(_) if ticket.entry.stage == Stage::Resting => {
            let why = format!("{wish}: there is room, which must last {ROOM_LASTS:?}");
            ("steady_room", why)
        }
        Decision::HeldByOthers(cards) => {
            let why = lack(ticket, asks, cards) + ", and only other programs can make more";
            ("other_programs", why)
        }
        Decision::NoRoom(cards) | Decision::Start(cards) => ("room", lack(ticket, asks, cards)),
        _ => ("room", wish),
    }
}

fn wish(ticket: &Ticket, asks: &[Ask]) -> String {
    let largest = asks.iter().max_by_key(|it| it.bytes);
    match (largest.filter(|it| it.bytes > 0), ticket.entry.gpus) {
        (Some(ask), Some(count)) => {
            format!("a reserve of {} on {count} of the cards", Human(ask.bytes))
        }
        (Some(ask), None) => ask.to_string(),
        (None, _) => "as much room as it had".into(),
    }
}

/// The wish, and what `cards` lack for it.
fn lack(ticket: &Ticket, asks: &[Ask], cards: &[usize]) -> String {
    let wish = wish(ticket, asks);
    if ticket.entry.gpus.is_some() {
        return format!("{wish}: too few have the room");
    }
    match ticket.check(asks, cards) {
        Err(why) => why.to_string(),
        // The plan counts the reserves of jobs that are about to start, and the rule does not.
        Ok(()) => format!("{wish}: other jobs hold the room, or are about to take it"),
    }
}

/// Whom the job steps aside for.
pub fn step_aside(ticket: &Ticket, decision: &Decision) -> String {
    if let Decision::GiveBack(index) = *decision {
        let device = ticket.card(index).map_or(0, |it| it.index);
        return format!(
            "for other programs, which have eaten into its headroom on device {device}"
        );
    }
    let mut waiters = ticket.place.queue.waiters().into_iter();
    match waiters.find(|it| *decision == Decision::StepAside(it.entry.id)) {
        Some(Waiter {
            label,
            pid,
            reserve,
            ..
        }) => {
            format!(
                "for {label} (pid {pid}), which waited for {}",
                Human(reserve)
            )
        }
        None => "for a job that waited".into(),
    }
}
