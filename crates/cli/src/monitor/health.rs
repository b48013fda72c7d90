//! When a group counts as unhealthy. Nothing is remembered, so health comes back by itself.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vramcap_core::history::{LONGEST_WINDOW_S, Refusals, grower};
use vramcap_core::ledger::{CardEntry, Ledger};
use vramcap_core::units::Human;
use vramcap_report::verdict::final_refusals;
use vramcap_report::{RefusalGroup, Report, Snapshot};

use super::above::Above;
use super::forecast;
use super::reach::{Around, Reach};
use super::snapshot::Group;
use crate::flags::durations::{self, parse_timeout};
use vramcap_report::verdict::text::{Span, asked, holder, member};

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Health")]
pub struct Rule {
    /// Unhealthy once this many different seconds of the window have an unrecovered refusal
    #[arg(long, value_name = "COUNT", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=LONGEST_WINDOW_S as i64))]
    refusals: u16,
    /// How far back to look: 90, 90s, 5m or 1h
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_window)]
    window: u64,
    /// Also unhealthy while a device's use is above this share of what the group can have
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    above: Option<f64>,
    /// Also unhealthy when steady growth would use up the room this soon: 90s, 10m or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    full_within: Option<Duration>,
}

fn parse_window(text: &str) -> Result<u64, String> {
    let whole = durations::parse(text)
        .ok()
        .filter(|it| it.subsec_nanos() == 0);
    // A refusal has a second in which to be recovered, so a shorter window would never see one.
    whole
        .map(|it| it.as_secs())
        .filter(|seconds| (2..=LONGEST_WINDOW_S).contains(seconds))
        .ok_or_else(|| format!("expected 2 to {LONGEST_WINDOW_S} seconds, as in 90s or 5m"))
}

fn parse_percent(text: &str) -> Result<f64, String> {
    match text.strip_suffix('%').unwrap_or(text).parse() {
        Ok(share) if 0.0 < share && share < 1.0 && !text.ends_with('%') => {
            Err("a fraction is ambiguous: write 90 or 90% for nine tenths".into())
        }
        Ok(percent) if (0.0..=100.0).contains(&percent) => Ok(percent),
        _ => Err("expected a percentage from 0 to 100".into()),
    }
}

/// A group's figures, with what the rule makes of them.
#[derive(Serialize, Deserialize)]
pub struct Checkup {
    #[serde(flatten)]
    pub group: Group,
    pub healthy: bool,
    pub unrecovered_seconds: usize,
    /// Why it is unhealthy.
    pub complaint: Option<String>,
    /// The member that ended straight after a refusal, until another takes its place.
    #[serde(default)]
    pub lost_worker: Option<String>,
    /// Under `--all-users`, the folder that it was found in, unless that is the default one.
    #[serde(skip)]
    pub state_dir: String,
}

impl Checkup {
    /// Whoever names a group expects something to run in it. In a list of all groups, one that is
    /// between two jobs is no fault.
    pub fn expect_a_worker(&mut self) {
        if self.group.workers_have_ended {
            self.healthy = false;
            self.complaint = Some("every process that used the GPU has ended".into());
        } else if let Some(lost) = self.lost_worker.as_ref().filter(|_| self.healthy) {
            self.healthy = false;
            self.complaint = Some(format!("{lost}, and no process has taken its place"));
        }
    }
}

impl Rule {
    /// Refuses a rule that could never fail.
    pub fn checked(self) -> anyhow::Result<Self> {
        let Self {
            refusals, window, ..
        } = self;
        anyhow::ensure!(
            u64::from(refusals) <= window,
            "--refusals {refusals} counts different seconds, and --window has only {window}"
        );
        Ok(self)
    }

    /// The flags that give this rule.
    pub fn flags(&self) -> Vec<OsString> {
        let flags = [
            format!("--refusals={}", self.refusals),
            format!("--window={}", self.window),
        ];
        let above = self.above.map(|percent| format!("--above={percent}%"));
        let full_within = self
            .full_within
            .map(|it| format!("--full-within={}", it.as_secs_f64()));
        flags
            .into_iter()
            .chain(above)
            .chain(full_within)
            .map(OsString::from)
            .collect()
    }

    pub fn examine(
        &self,
        ledger: &Ledger,
        above: &Above,
        around: &Around,
    ) -> anyhow::Result<Checkup> {
        let group = Group::of(ledger, above)?;
        let unrecovered_seconds = Refusals(ledger).unrecovered_seconds(self.window);
        let complaint = if unrecovered_seconds >= self.refusals.into() {
            Some(format!(
                "unrecovered refusals in {unrecovered_seconds} of the last {} seconds{}",
                self.window,
                latest_refusal(ledger).unwrap_or_default()
            ))
        } else {
            self.short_of_room(ledger, &group, above, around)
        };
        let grower = grower(ledger).filter(|_| group.members.len() > 1);
        let complaint = complaint.map(|reason| match grower {
            Some(grower) => format!(
                "{reason}; {} grew the most lately, by {}",
                holder(&grower),
                Human(grower.bytes)
            ),
            None => reason,
        });
        Ok(Checkup {
            group,
            healthy: complaint.is_none(),
            unrecovered_seconds,
            complaint,
            lost_worker: lost_worker(ledger),
            state_dir: String::new(),
        })
    }

    /// Whether it asks how much room is left, which takes a look at the cards.
    pub fn weighs_room(&self) -> bool {
        self.above.is_some() || self.full_within.is_some()
    }

    fn filling(&self, card: CardEntry, device: &Snapshot, reach: &Reach) -> Option<String> {
        let (within, rate) = (self.full_within?, forecast::rate(card)?);
        let seconds = reach.bytes.saturating_sub(device.used) as f64 / rate;
        let end = match &reach.place {
            Some(place) => format!("the {} that is left for it {place},", Human(reach.bytes)),
            None => format!("the limit of {}", Human(reach.bytes)),
        };
        (seconds <= within.as_secs_f64()).then(|| {
            format!(
                "use grows by {} a second, and will reach {end} on device {} in {}",
                Human(rate as u64),
                device.index,
                Span((1000.0 * seconds) as u64)
            )
        })
    }

    fn overfull(&self, device: &Snapshot, reach: &Reach) -> Option<String> {
        let above = self.above?;
        let (percent, why) = match &reach.place {
            Some(place) => (
                100.0 * device.used as f64 / reach.bytes.max(1) as f64,
                format!(", which is all that is left for it {place}"),
            ),
            None => (device.percent_used(), String::new()),
        };
        (percent > above).then(|| {
            format!(
                "use is above {above}%: {} of {} on device {}{why}",
                Human(device.used),
                Human(reach.bytes),
                device.index
            )
        })
    }

    fn short_of_room(
        &self,
        ledger: &Ledger,
        group: &Group,
        above: &Above,
        around: &Around,
    ) -> Option<String> {
        let cards = self.weighs_room().then(|| ledger.cards().all())?;
        cards.into_iter().find_map(|card| {
            let uuid = card.identity().uuid;
            let device = group.devices.iter().find(|it| it.uuid == uuid)?;
            let reach = around.reach(card, device, above);
            self.overfull(device, &reach)
                .or_else(|| self.filling(card, device, &reach))
        })
    }
}

fn lost_worker(ledger: &Ledger) -> Option<String> {
    let members = ledger.members();
    let has_ended = |it: &RefusalGroup| {
        it.last_ms >= members.newest_worker_ms() && members.iter().all(|one| one.pid() != it.pid)
    };
    // Most groups have no such refusal, and a report is dear.
    let cards = ledger.cards().all().into_iter();
    cards
        .flat_map(|it| Refusals(ledger).groups(it.id))
        .find(has_ended)?;
    let report = Report::of(ledger).ok()?;
    let refusal = final_refusals(&report).find(|it| has_ended(it))?;
    Some(format!(
        "{} ended after it was refused {}",
        member(refusal),
        asked(refusal)
    ))
}

fn latest_refusal(ledger: &Ledger) -> Option<String> {
    let on_card = |card: CardEntry| {
        let (refusals, index) = (Refusals(ledger).groups(card.id), card.identity().index);
        refusals.into_iter().map(move |refusal| (index, refusal))
    };
    let (index, refusal) = ledger
        .cards()
        .all()
        .into_iter()
        .flat_map(on_card)
        .filter(|(_, refusal)| refusal.count > refusal.recovered)
        .max_by_key(|(_, refusal)| refusal.last_ms)?;
    Some(format!(
        "; {} last asked for {} on device {}, with {} of {} in use",
        member(&refusal),
        asked(&refusal),
        index,
        Human(refusal.used),
        Human(refusal.limit)
    ))
}
