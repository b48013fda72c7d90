//! What a verdict says of a shortage besides its cause.

use crate::{BudgetLevel, Device, Holder, Source};
use vramcap_core::units::{Human, Kind};

use super::Cause;
use super::levels::Owner;
use super::shortage::{NOISE, Shortage};
use super::text::{
    asked, asker, counted, file_and_line, holder, largest_lines, neighbour, refuser,
};

const MOST_NAMED: usize = 3;

impl Shortage<'_> {
    pub fn facts(&self, cause: Cause) -> Vec<String> {
        let least = if self.is_size_unknown() || self.size == 0 {
            "at least "
        } else {
            ""
        };
        let mut facts = vec![format!(
            "{} with {} in use, and fell {least}{} short; {} refused.",
            self.request(),
            Human(self.refusal.used),
            Human(self.shortfall()),
            refuser(self.refusal)
        )];
        facts.extend(self.requesting_line());
        if let Some((trace, moment)) = self.failure {
            facts.extend(largest_lines(moment));
            if trace.source == Source::Pytorch {
                let (live, cached) = (Human(moment.live), Human(moment.cached));
                facts.push(format!(
                    "PyTorch held {live} in tensors, and {cached} more in its cache."
                ));
            }
        }
        facts.extend(
            [self.budget(), self.sharers(), self.grower()]
                .into_iter()
                .flatten(),
        );
        if cause != Cause::Others && self.others >= NOISE && self.need > self.card_room {
            facts.push(format!("Other programs held {}.", Human(self.others)));
        }
        facts.extend(self.neighbours());
        let overhead = self.held_as(Kind::Overhead);
        if overhead > self.refusal.used / 2 {
            facts.push(format!(
                "Contexts and modules alone took {}.",
                Human(overhead)
            ));
        }
        facts.extend(self.why_spill_did_not_help());
        facts
    }

    pub fn request(&self) -> String {
        let phase = self.refusal.phase.as_ref();
        let phase = phase.map_or(String::new(), |name| format!(", in phase \"{name}\","));
        let size = match self.size == self.refusal.size {
            true => asked(self.refusal),
            false => Human(self.size).to_string(),
        };
        format!("{}{phase} asked for {size}", asker(self.refusal))
    }

    pub fn requesting_line(&self) -> Option<String> {
        let line = self
            .failure?
            .1
            .request
            .as_ref()
            .filter(|it| !it.file.is_empty())?;
        Some(format!("That request came from {}.", file_and_line(line)))
    }

    /// Names a budget that is not the job's own.
    fn budget(&self) -> Option<String> {
        let hit = self.refusal.budget.as_ref()?;
        let what = match hit.level {
            BudgetLevel::Parent => "group",
            BudgetLevel::User => "user",
            _ => return None,
        };
        let (name, used, limit) = (&hit.name, Human(hit.used), Human(hit.limit));
        Some(format!(
            "The budget of {what} {name} was hit: {used} of {limit} in use."
        ))
    }

    /// The group's other processes on this card, by name where they outlived the refused one.
    fn sharers(&self) -> Option<String> {
        let sharing = self.refusal.sharing.filter(|it| it.processes > 1)?;
        let is_another = |it: &&Holder| it.pid != Some(self.refusal.pid) && it.bytes >= NOISE;
        let living = self
            .device
            .holders
            .iter()
            .filter(is_another)
            .take(MOST_NAMED);
        let living = living.map(|it| format!("; {} still holds {}", holder(it), Human(it.bytes)));
        Some(format!(
            "{} processes of its group were on this card, and the one that asked held {}{}.",
            sharing.processes,
            Human(sharing.own),
            living.collect::<String>()
        ))
    }

    fn grower(&self) -> Option<String> {
        let grower = self
            .refusal
            .grower
            .as_ref()
            .filter(|_| self.report.processes > 1)?;
        Some(format!(
            "{} had grown the most before that, by {}.",
            holder(grower),
            Human(grower.bytes)
        ))
    }

    /// The other groups that stood in its way, if more than its own limit did.
    pub fn neighbours(&self) -> Vec<String> {
        let is_shared =
            self.need > self.card_room || self.size == 0 || *self.levels.tightest() != Owner::Job;
        let large = self
            .device
            .neighbours
            .iter()
            .filter(|it| is_shared && it.used.max(it.reserve) >= NOISE);
        large.take(MOST_NAMED).map(neighbour).collect()
    }

    /// A phrase for each kind of card that could have taken this process with its request.
    pub fn cards_with_room(&self) -> Vec<String> {
        let sharing = self.refusal.sharing.unwrap_or_default();
        let has_room = |it: &&Device| {
            let taken = it.peak.saturating_add(it.others.unwrap_or(0));
            it.uuid != self.device.uuid && taken.saturating_add(self.size) <= it.limit
        };
        let roomy = self.report.devices.iter().filter(has_room);
        let roomy: Vec<String> = roomy.map(|it| it.index.to_string()).collect();
        let unused = sharing
            .cards
            .saturating_sub(self.report.devices.len() as u64);
        let roomy = match roomy.len() {
            0 => None,
            1 => Some(format!("GPU {} had room", roomy[0])),
            _ => Some(format!("GPUs {} had room", roomy.join(", "))),
        };
        // With fewer cards than processes, some have to share.
        let unused = (unused > 0 && sharing.cards >= sharing.processes)
            .then(|| format!("it left {} unused", counted(unused, "other card")));
        roomy.into_iter().chain(unused).collect()
    }
}
