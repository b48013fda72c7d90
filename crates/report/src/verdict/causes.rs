//! Chooses the cause of a shortage, and the steps that go with it.

use crate::{Neighbour, Refuser};
use vramcap_core::units::{GIB, Human, Kind, MIB, TIB};

use super::asker::Asker;
use super::leak::Growth;
use super::levels::{Obstacle, Owner};
use super::shortage::{NOISE, Shortage};
use super::text::{OUT_OF_MEMORY, holder, refuser};
use super::{Cause, Step, Verdict};

/// A context or a module that fails with more than this free did not fail for lack of room.
const LARGEST_LOAD: u64 = GIB;
/// No machine has this much memory of any kind.
const ABSURD: u64 = 128 * TIB;
/// What expandable segments can leave unused: a part of a page at each end of a few gaps.
const GAPS_THAT_STAY: u64 = 64 * MIB;

type Finding = (Cause, String, Vec<Step>);

impl Shortage<'_> {
    pub fn verdict(&self) -> Verdict {
        let (cause, reason, mut steps) = match &self.growth {
            _ if self.size >= ABSURD => return self.bad_size(),
            _ if self.refusal.by == Refuser::PinnedHost => return self.pinned_host(),
            _ if self.size == 0 && self.refusal.by == Refuser::Driver => return self.failed_load(),
            _ if self.had_room() => return self.unexplained(),
            _ if self.is_of_kind(Kind::Managed) && self.refusal.by == Refuser::Vramcap => {
                self.managed()
            }
            _ if self.is_too_large() => self.too_large(),
            _ if self.is_crowded() => self.crowded(),
            _ if self.is_kept_out_by_reserves() => self.reserved(),
            Some(growth) => self.grew(growth),
            None if self.others_are_to_blame() => self.crowded_out(),
            None if self.is_fragmented() => self.fragmented(),
            None if self.had_filled_what_it_saw() => self.filled(),
            None if self.is_size_unknown() => self.unknown_size(),
            None => self.missed(),
        };
        steps.sort_by_key(|step| !step.sure);
        let mut facts = self.facts(cause);
        if !steps.iter().any(|step| step.sure) {
            facts.push("No setting is sure to help.".into());
        }
        self.out_of_memory(cause, &reason, facts, steps)
    }

    fn out_of_memory(
        &self,
        cause: Cause,
        reason: &str,
        facts: Vec<String>,
        steps: Vec<Step>,
    ) -> Verdict {
        let headline = format!("Out of memory on GPU {}: {reason}.", self.device.index);
        Verdict {
            cause,
            device: Some(self.device.index),
            headline,
            facts,
            steps,
        }
    }

    fn had_room(&self) -> bool {
        self.refusal.by == Refuser::Driver && self.need.saturating_add(NOISE) <= self.card_room
    }

    /// Within 1% of the card counts as well: a context takes that much.
    fn is_too_large(&self) -> bool {
        let card = self.device.real_total;
        self.size > card / 100 * 99 && self.need > card
    }

    /// Whether the job's other processes hold what this one lacked, while another card has room.
    fn is_crowded(&self) -> bool {
        self.refusal.sharing.is_some_and(|it| {
            let theirs = self.refusal.used.saturating_sub(it.own);
            theirs >= self.shortfall().max(self.refusal.used / 4)
                && !self.cards_with_room().is_empty()
        })
    }

    fn is_kept_out_by_reserves(&self) -> bool {
        let (room, asked) = (
            self.levels.room(),
            self.need.saturating_sub(self.refusal.used),
        );
        room.is_cut_by_reserves && room.tightest.used.saturating_add(asked) <= room.tightest.limit
    }

    fn others_are_to_blame(&self) -> bool {
        let fits_alone = self.need <= self.device.real_total.min(self.refusal.limit);
        let was_shown_theirs = self.refusal.total >= self.card_room.saturating_add(NOISE);
        let hold_much = self.others >= self.device.real_total / 10;
        let is_theirs_enough = was_shown_theirs && (hold_much || !self.had_filled_what_it_saw());
        self.others >= NOISE
            && fits_alone
            && self.need > self.card_room
            && (is_theirs_enough || self.orphans().next().is_some())
    }

    /// What PyTorch kept in its segments and could not give back.
    fn cached(&self) -> u64 {
        self.failure
            .filter(|_| self.is_by_segments())
            .map_or(0, |(_, moment)| moment.cached)
    }

    /// Every cache has some gaps, and a job that fills its room with tensors is not cured of them.
    fn is_fragmented(&self) -> bool {
        let usable = self
            .cached()
            .saturating_sub(GAPS_THAT_STAY.max(self.cached() / 8));
        self.cached() >= self.refusal.used / 8 && usable >= self.shortfall()
    }

    fn had_filled_what_it_saw(&self) -> bool {
        let (size, used) = (self.size, self.refusal.used);
        // PyTorch's handles are its tensors, where another program's are one buffer in pieces.
        let is_one_buffer = self.asker != Asker::PyTorch
            && (self.refusal.at_least || (self.held_as(Kind::Vmm) > used / 2 && size <= NOISE));
        used >= self.shown() / 5 * 4
            && self.held_as(Kind::Overhead) <= used / 2
            && size <= used / 4
            && !is_one_buffer
    }

    fn bad_size(&self) -> Verdict {
        let origin = match self.size.cast_signed() {
            negative @ ..0 => {
                format!("As a signed number it is {negative}: a negative size has wrapped around.")
            }
            _ => "It may be a product that overflowed, or a value that was never set.".into(),
        };
        let place = if self.failure.is_some() {
            ""
        } else {
            "; in Python, `--trace` names the line"
        };
        Verdict {
            cause: Cause::BadSize,
            device: Some(self.device.index),
            headline: format!(
                "A request for {} bytes is a fault in the program, and no shortage of memory.",
                self.size
            ),
            facts: [format!("{}.", self.request()), origin]
                .into_iter()
                .chain(self.requesting_line())
                .collect(),
            steps: vec![Step::advice(format!(
                "No setting helps. Check how the size is computed{place}."
            ))],
        }
    }

    fn too_large(&self) -> Finding {
        let (size, card, spill) = (self.size, self.device.real_total, self.spill());
        let relation = if size > card { "more than" } else { "nearly" };
        let so = if spill.is_some() {
            "it can only be spilled"
        } else {
            "no setting fits it on this card"
        };
        let reason = format!(
            "one request of {} is {relation} the whole card ({}), so {so}",
            Human(size),
            Human(card)
        );
        (
            Cause::TooLarge,
            reason,
            spill.into_iter().chain([self.asker.need_less()]).collect(),
        )
    }

    fn crowded(&self) -> Finding {
        let sharing = self.refusal.sharing.unwrap_or_default();
        let reason = format!(
            "the job's other processes held {} on this card, while {}",
            Human(self.refusal.used.saturating_sub(sharing.own)),
            self.cards_with_room().join(" and ")
        );
        let how = match self.asker {
            Asker::PyTorch => {
                "call `torch.cuda.set_device(local_rank)` first, and give `torch.load` a `map_location`"
            }
            _ => {
                "choose the device before the first allocation, or give each its own CUDA_VISIBLE_DEVICES"
            }
        };
        // More room would only let the next rank load here too.
        (
            Cause::Crowded,
            reason,
            vec![Step::advice(format!(
                "Keep each rank on its own card: {how}."
            ))],
        )
    }

    fn reserved(&self) -> Finding {
        let reason = format!("other groups' reserves left it {}", Human(self.room));
        let steps = self.more_room().into_iter().chain([self.own_reserve()]);
        (Cause::Reserved, reason, steps.collect())
    }

    fn grew(&self, growth: &Growth) -> Finding {
        let took_a_share = self.refusal.used.saturating_sub(growth.bytes) >= self.shown() / 2;
        let mut steps = match self.has_looked() && took_a_share {
            true => self.more_slack(growth.bytes),
            false => self.more_room().into_iter().take(1).collect(),
        };
        let find = match (&growth.line, self.report.group_lives_on) {
            (Some(line), _) => format!("free what {line} allocates, or stop keeping it"),
            (None, true) => "restart it when `vramcap health` fails for its group; in Python, `--trace` names the line".into(),
            (None, false) => "run it with `--group NAME`, and restart it when `vramcap health NAME` fails; in Python, `--trace` names the line".into(),
        };
        steps.push(Step::advice(format!(
            "If it never levels off it is a leak, which outgrows any setting: {find}."
        )));
        (Cause::Growth, growth.describe(), steps)
    }

    pub fn orphans(&self) -> impl Iterator<Item = &Neighbour> {
        self.device
            .neighbours
            .iter()
            .filter(|it| it.is_orphaned && it.used >= NOISE)
    }

    fn crowded_out(&self) -> Finding {
        let orphans: Vec<_> = self.orphans().flat_map(|it| &it.members).collect();
        let theirs = orphans
            .iter()
            .map(|it| it.bytes)
            .fold(0, u64::saturating_add);
        let known = self.device.neighbours.iter().flat_map(|it| &it.members);
        let (who, held) = match known.max_by_key(|it| it.bytes) {
            Some(largest) if orphans.contains(&largest) => (
                format!("{}, left running by an earlier run,", holder(largest)),
                largest.bytes,
            ),
            Some(largest) if largest.bytes > self.others / 2 => (holder(largest), largest.bytes),
            _ => ("other programs".into(), self.others),
        };
        let reason = format!(
            "{who} held {} of the {} that it was shown",
            Human(held),
            Human(self.refusal.total)
        );
        let back = Human(self.shortfall());
        let pids: Vec<String> = orphans
            .iter()
            .filter_map(|it| Some(it.pid?.to_string()))
            .collect();
        let mut steps = Vec::from_iter(self.share_the_card());
        if pids.is_empty() {
            steps.push(Step::advice(format!("Or close them (`nvidia-smi` lists those it can see): it needs at least {back} back.")));
        } else {
            let text = format!(
                "if `vramcap status` still lists that and nobody needs it, this gives {} back.",
                Human(theirs)
            );
            let mut end = Step::advice(text).sure_if(
                theirs >= self.shortfall() && self.fits_its_limits() && !self.is_size_unknown(),
            );
            end.add_command(format!("kill {}", pids.join(" ")));
            steps.insert(0, end);
        }
        (Cause::Others, reason, steps)
    }

    fn fragmented(&self) -> Finding {
        let reason = format!(
            "PyTorch's cache is fragmented; it had {} unused, but in no piece of {}",
            Human(self.cached()),
            Human(self.size)
        );
        let step = self
            .expandable_segments("PyTorch can then give the gaps back, and use them for any size.");
        (
            Cause::Fragmented,
            reason,
            [step.sure_if(true)]
                .into_iter()
                .chain(self.more_room())
                .collect(),
        )
    }

    fn filled(&self) -> Finding {
        let share = self.refusal.used as f64 / self.shown().max(1) as f64;
        let reason = format!(
            "it filled {:.0}% of the {} that it was shown, then needed more",
            (share * 100.0).floor().min(100.0),
            Human(self.shown())
        );
        let wanted = self.shortfall().saturating_mul(2).max(self.size);
        let mut steps = if self.has_looked() {
            self.more_slack(wanted)
        } else {
            self.more_room()
        };
        // It never asked what is free, but a builder takes its share of the total.
        if !self.has_looked() && self.asker != Asker::PyTorch && self.refusal.total >= self.room {
            steps.extend(self.only_slack(wanted));
        }
        (Cause::Filled, reason, self.with_the_programs_part(steps))
    }

    fn missed(&self) -> Finding {
        let steps = self.more_room();
        let is_near = self
            .levels
            .raises(self.need.saturating_sub(self.refusal.used))
            != Err(Obstacle::Card)
            || self.is_within_reach_of_spill();
        let (need, room) = (Human(self.need), Human(self.room));
        let bound = match self.levels.tightest() {
            Owner::Card => format!("the card has room for {room}"),
            Owner::Job | Owner::Process => format!("the limit is {room}"),
            Owner::Group(_) | Owner::User => format!("a budget that it shares leaves it {room}"),
        };
        let reason = if self.is_piecemeal() {
            format!("{bound}, and it was still growing there")
        } else if self.may_be_fragmented() {
            let (held, size) = (Human(self.held_as(Kind::Plain)), Human(self.size));
            format!(
                "PyTorch held {held}, as tensors or as a fragmented cache, and asked for {size} more; {bound}"
            )
        } else if self.shortfall() <= self.room / 4 {
            format!("a near miss; it needs at least {need}, and {bound}")
        } else {
            format!("it needs at least {need}, and {bound}")
        };
        let cause = if is_near {
            Cause::NearMiss
        } else {
            Cause::FarMiss
        };
        (cause, reason, self.with_the_programs_part(steps))
    }

    fn unknown_size(&self) -> Finding {
        let reason = format!(
            "one request, made in pieces, outgrew the {} that there was room for; its whole size is not seen",
            Human(self.room.saturating_sub(self.refusal.used))
        );
        (
            Cause::UnknownSize,
            reason,
            self.with_the_programs_part(self.more_room()),
        )
    }

    fn managed(&self) -> Finding {
        let reason = format!(
            "managed memory counts in full, and it needs {} of {}",
            Human(self.need),
            Human(self.room)
        );
        let text = "it is then not counted, and the driver moves what does not fit to the host, if it can (WSL's cannot).";
        let ignore = Step::setting("--managed ignore".into(), text).sure_if(!self.may_be_wsl());
        (
            Cause::Managed,
            reason,
            self.higher_limit().into_iter().chain([ignore]).collect(),
        )
    }

    /// A load cannot be spilled, so only room on the card helps.
    fn failed_load(&self) -> Verdict {
        let used = self.refusal.used;
        let free = self
            .device
            .real_total
            .saturating_sub(used.saturating_add(self.others));
        if free > LARGEST_LOAD {
            return self.unexplained();
        }
        let (cause, holder, step) = if self.others >= used {
            let close =
                "Close them (`nvidia-smi` lists those it can see), or give each a `--limit`.";
            let holder = format!("other programs held {}", Human(self.others));
            (Cause::Others, holder, Step::advice(close))
        } else {
            let step = self
                .only_slack(LARGEST_LOAD)
                .unwrap_or(self.asker.need_less());
            (
                Cause::Filled,
                format!("it held {} itself", Human(used)),
                step,
            )
        };
        let fact = format!(
            "{} with {} free; the driver refused, and does not say how much that takes.",
            self.request(),
            Human(free)
        );
        let facts = [fact].into_iter().chain(self.neighbours()).collect();
        self.out_of_memory(
            cause,
            &format!("{holder}, which left no room to load"),
            facts,
            vec![step],
        )
    }

    fn pinned_host(&self) -> Verdict {
        Verdict {
            cause: Cause::PinnedHost,
            device: None,
            headline: "Out of pinned host memory, not of GPU memory.".into(),
            facts: vec![format!("{} of it; the driver refused.", self.request())],
            steps: vec![Step::advice(
                "No setting of vramcap gives more. Pin less (PyTorch: pin_memory=False), or give \
                 the host or container more memory; WSL allows little to be pinned.",
            )],
        }
    }

    fn unexplained(&self) -> Verdict {
        let guess = if self.refusal.code == OUT_OF_MEMORY {
            "Another program may have held the memory for a moment, or a cgroup or MPS limit is in \
             force: `vramcap doctor` shows those."
        } else {
            "WSL can report a full card this way, and so can a fault in the driver or in an earlier \
             kernel: see `dmesg` and `vramcap doctor`."
        };
        Verdict {
            cause: Cause::Unknown,
            device: Some(self.device.index),
            headline: format!(
                "The driver failed a request that GPU {} had room for; vramcap cannot tell why.",
                self.device.index
            ),
            facts: vec![format!(
                "{} with {} free; {} refused.",
                self.request(),
                Human(self.card_room.saturating_sub(self.refusal.used)),
                refuser(self.refusal)
            )],
            steps: vec![Step::advice(guess)],
        }
    }
}
