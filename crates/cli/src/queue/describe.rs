//! What a job waits for, or steps aside for, in words.

use std::sync::mpsc;
use std::time::Duration;

use vramcap_core::group::{Ask, Bid, Place, Scene};
use vramcap_core::ledger::{Chain, Entry, Member, Stage};
use vramcap_core::os;
use vramcap_core::store::card_key;
use vramcap_core::units::Human;

use super::plan::Decision;
use crate::process::spawn_thread;

const MOST_ORPHANS: usize = 3;
const NAME_PATIENCE: Duration = Duration::from_millis(500);

/// A job, and the machine as it last saw it.
pub struct Situation<'a> {
    pub chain: &'a Chain,
    pub place: Place<'a>,
    pub scene: &'a Scene,
    pub entry: &'a Entry,
    pub asks: &'a [Ask],
}

/// A directory service may take any time to give a name, and `run` must not wait for it.
fn user(number: u32) -> String {
    let (sender, name) = mpsc::channel();
    spawn_thread(move || _ = sender.send(os::user_name(number)));
    let name = name.recv_timeout(NAME_PATIENCE);
    format!("user {}", name.unwrap_or_else(|_| number.to_string()))
}

impl Situation<'_> {
    /// What the job waits for, in a word and in the rest of a sentence.
    pub fn wait(&self, decision: &Decision) -> (&'static str, String) {
        let wish = self.wish();
        let jobs = |count| format!("{count} {}", if count == 1 { "job is" } else { "jobs are" });
        match decision {
            Decision::Unread => {
                let why = "the driver, which has not said what the cards have free";
                ("driver", why.into())
            }
            Decision::Behind(count) => {
                let why = format!("{wish}: {} ahead in the queue", jobs(*count));
                ("earlier_jobs", why)
            }
            Decision::MakingWay(count) => {
                let why = format!("{wish}: {} stepping aside", jobs(*count));
                ("step_aside", why)
            }
            Decision::Start(_) if self.entry.head.stage == Stage::Resting => (
                "steady_room",
                format!("{wish}: there is room, which must last a while"),
            ),
            Decision::HeldByOthers(cards) => {
                let why = self.lack(cards) + ", and only other programs can make more";
                ("other_programs", why)
            }
            Decision::NoRoom(cards) | Decision::Start(cards) => {
                ("room", self.lack(cards) + &self.orphans())
            }
            _ => ("room", wish),
        }
    }

    fn wish(&self) -> String {
        let largest = self.asks.iter().max_by_key(|it| it.bytes);
        match (largest.filter(|it| it.bytes > 0), self.entry.gpus()) {
            (Some(ask), Some(count)) => {
                format!("a reserve of {} on {count} of the cards", Human(ask.bytes))
            }
            (Some(ask), None) => ask.to_string(),
            (None, _) => "as much room as it had".into(),
        }
    }

    /// The wish, and what `cards` lack for it.
    fn lack(&self, cards: &[u64]) -> String {
        let wish = self.wish();
        if self.entry.gpus().is_some() {
            return format!("{wish}: too few have the room");
        }
        let by_the_rule = || {
            let asks = self
                .asks
                .iter()
                .filter(|it| cards.contains(&card_key(&it.card)));
            let bid = Bid::new(self.chain, &self.chain.budgets().ok()?, asks).ok()?;
            bid.lack(|key| Some(&self.scene.cards.get(&key)?.standing))
        };
        match by_the_rule() {
            Some(why) => why.to_string(),
            None if self.asks.iter().all(|it| it.bytes == 0) => {
                format!("{wish}: {} is not free", Human(self.entry.bytes()))
            }
            // The plan counts the reserves of jobs that are about to start, and a bid does not.
            None => format!("{wish}: other jobs are about to take the room"),
        }
    }

    /// Who holds memory on the job's cards though their `run` has ended, as the end of a sentence.
    fn orphans(&self) -> String {
        let cards = self.place.queue.0.cards().all();
        let cards = || {
            cards
                .iter()
                .filter(|it| self.entry.wish(it.key()).is_some())
        };
        let held = |it: &Member| cards().map(|card| it.by_kind(card.id).sum()).sum();
        let mut own: Vec<(u64, Member)> = self
            .place
            .queue
            .orphans()
            .into_iter()
            .map(|it| (held(&it), it))
            .collect();
        own.retain(|it| it.0 > 0);
        own.sort_by_key(|it| std::cmp::Reverse(it.0));
        let name = |(bytes, it): &(u64, Member)| {
            format!("{} (pid {}) with {}", it.label(), it.pid(), Human(*bytes))
        };
        let mut named: Vec<String> = own.iter().take(MOST_ORPHANS).map(name).collect();
        named.extend(
            (own.len() > MOST_ORPHANS).then(|| format!("{} more", own.len() - MOST_ORPHANS)),
        );
        for card in cards().filter_map(|it| self.scene.cards.get(&it.key())) {
            let others = card
                .standing
                .tenants
                .iter()
                .filter(|it| *it.0 != self.entry.user);
            let held = others.map(|(number, it)| (*number, it.held_by(|it| it.is_orphan)));
            let name =
                |(number, bytes)| format!("processes of {} with {}", user(number), Human(bytes));
            named.extend(held.filter(|it| it.1 > 0).map(name));
        }
        match named.is_empty() {
            true => String::new(),
            false => format!("; orphans of ended jobs hold memory: {}", named.join(", ")),
        }
    }

    /// Whom the job steps aside for.
    pub fn step_aside(&self, decision: &Decision) -> String {
        if let Decision::GiveBack(key) = decision {
            let device = self.scene.cards.get(key).map_or(0, |it| it.identity.index);
            return format!(
                "for other programs, which have eaten into its headroom on device {device}"
            );
        }
        let is_it = |entry: &Entry| *decision == Decision::StepAside(entry.id());
        let Some(waiter) = self.scene.entries.iter().find(|it| is_it(it)) else {
            return "for a job that waited".into();
        };
        let who = match self
            .place
            .queue
            .waiters()
            .into_iter()
            .find(|it| is_it(&it.entry))
        {
            Some(own) => format!("{} (pid {})", own.label, own.pid),
            None if waiter.user == self.entry.user => "a job of yours in another state_dir".into(),
            None => format!("a job of {}", user(waiter.user)),
        };
        format!("for {who}, which waited for {}", Human(waiter.bytes()))
    }
}
