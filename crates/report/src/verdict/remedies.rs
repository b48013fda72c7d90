//! The settings that would have covered a shortage. Each is offered only where it can work, and is
//! marked as sure only where the evidence leaves nothing open.

use crate::OverheadMethod;
use vramcap_core::settings::{Budget, Key, SYSTEM_FILE};
use vramcap_core::units::{GIB, Human, Kind, MIB, Size, check_group_name};

use super::Step;
use super::asker::Asker;
use super::levels::{Obstacle, Owner};
use super::shortage::{POOL_CHUNK, Shortage};

/// Leaves a desktop room to open a window, and the driver room to load a kernel.
pub const HEADROOM: u64 = 256 * MIB;
/// The bound on spill where the overflow is not known. It is only a bound, and costs nothing unused.
pub const AMPLE_SPILL: u64 = 4 * GIB;
/// Pools, and cards with no host VMM, move a block whole. That is allowed for up to this size.
const LARGEST_WHOLE_BLOCK: u64 = 8 * GIB;

/// Suggested sizes are multiples of this, which is 1 to 3% of them.
fn step_for(bytes: u64) -> u64 {
    (1 << (bytes / 32).checked_ilog2().unwrap_or(0)).clamp(2 * MIB, GIB)
}

fn round_down(bytes: u64) -> u64 {
    bytes - bytes % step_for(bytes)
}

fn round_up(bytes: u64, step: u64) -> u64 {
    bytes.checked_next_multiple_of(step).unwrap_or(bytes)
}

impl Shortage<'_> {
    /// The flag that gives this card `value`, and leaves the other cards as `before` has them.
    fn flag_over(&self, key: Key, value: String, before: Option<&String>) -> String {
        let is_per_device = before.is_some_and(|text| text.contains('='));
        let value = if self.report.devices.len() > 1 || is_per_device {
            let own = format!("{}={value}", self.device.index);
            let mut budget = Budget::default();
            let merged = before
                .into_iter()
                .chain([&own])
                .try_for_each(|text| budget.set(key, text));
            merged.map_or(own.clone(), |()| budget.spell(key))
        } else {
            value
        };
        format!("--{} {value}", key.flag())
    }

    fn flag(&self, key: Key, bytes: u64) -> String {
        self.flag_over(
            key,
            Size::Bytes(bytes).to_string(),
            self.report.settings.get(key.name()),
        )
    }

    /// What would have to be granted beyond the use at the time. A context's size is not known.
    fn asked(&self) -> u64 {
        match self.size {
            0 => self.held_as(Kind::Overhead).max(HEADROOM),
            _ => self.need.saturating_sub(self.refusal.used),
        }
    }

    /// Whether only the card, and no limit, was in its way.
    pub fn fits_its_limits(&self) -> bool {
        self.levels.limits_allow(self.asked())
    }

    /// NVML has no figures by process there, and nobody knows how much host memory its driver offers.
    pub fn may_be_wsl(&self) -> bool {
        self.device
            .overhead_methods
            .contains(&OverheadMethod::Measured)
    }

    /// Higher limits, and then spill.
    pub fn more_room(&self) -> Vec<Step> {
        let mut steps: Vec<Step> = self
            .higher_limit()
            .into_iter()
            .chain(self.no_limit())
            .collect();
        // A limit just above so small a piece would only fail a moment later.
        if self.size <= self.refusal.used / 32 {
            steps.reverse();
        }
        steps.extend(self.spill());
        steps.sort_by_key(|step| !step.sure);
        steps
    }

    /// For a program that may take a share of whatever it is shown: more room, out of its sight.
    pub fn more_slack(&self, slack: u64) -> Vec<Step> {
        let mut first = self
            .more_room()
            .into_iter()
            .next()
            .filter(|it| it.flags.is_some() || it.command.is_some());
        if let Some(step) = &mut first {
            let is_spill = step
                .flags
                .as_ref()
                .is_some_and(|it| it.starts_with("--spill"));
            let (total, text) = match self.lower_total(slack).filter(|_| is_spill) {
                Some(total) => (
                    total,
                    format!(
                        "if it sizes itself from what it is shown, this keeps {} out of its sight for later; if not, {}",
                        Human(self.shown() - total),
                        step.text
                    ),
                ),
                None if is_spill => return first.into_iter().collect(),
                None => (
                    self.shown() / MIB * MIB,
                    format!("it is then shown no more than before, and {}", step.text),
                ),
            };
            let flags = [self.flag(Key::Advertise, total)]
                .into_iter()
                .chain(step.flags.take());
            (step.flags, step.text) = (Some(flags.collect::<Vec<_>>().join(" ")), text);
            if is_spill {
                return first.into_iter().collect();
            }
        }
        first.into_iter().chain(self.only_slack(slack)).collect()
    }

    pub fn only_slack(&self, slack: u64) -> Option<Step> {
        let total = self.lower_total(slack)?;
        let text = format!(
            "if it sizes itself from what it is shown, this keeps {} out of its sight for later.",
            Human(self.shown() - total)
        );
        Some(Step::setting(self.flag(Key::Advertise, total), text))
    }

    /// A total that hides at least `slack` more.
    fn lower_total(&self, slack: u64) -> Option<u64> {
        let shown = self.shown();
        Some(round_down(shown.saturating_sub(slack.max(shown / 20))))
            .filter(|total| *total > shown / 2)
    }

    /// Adds what can be changed in the program, and how to find out what a refusal does not show.
    pub fn with_the_programs_part(&self, mut steps: Vec<Step>) -> Vec<Step> {
        let is_pytorch = self.asker == Asker::PyTorch;
        if self.may_be_fragmented() && !self.is_piecemeal() {
            steps.push(self.expandable_segments(&format!(
                "if PyTorch's own error shows more than {} \"reserved but unallocated\", its cache is fragmented, and this cures that.",
                Human(self.shortfall())
            )));
        }
        if is_pytorch || !steps.iter().any(|step| step.sure) {
            steps.push(self.asker.need_less());
        }
        if is_pytorch && self.device.traces.is_empty() {
            steps.push(Step::advice(
                "To see which lines hold the memory, and whether one keeps growing, add `--trace`.",
            ));
        }
        steps
    }

    pub fn expandable_segments(&self, text: &str) -> Step {
        let environment = Some("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True".into());
        Step {
            environment,
            ..Step::advice(text)
        }
    }

    /// Raises each limit that was in the way, to what this request takes and a margin.
    pub fn higher_limit(&self) -> Option<Step> {
        let asked = self.asked();
        // The next kernel to load, or the next small block, would fail a limit that fits exactly.
        let raises = self
            .levels
            .raises(asked.saturating_add(self.need / 16))
            .or_else(|_| self.levels.raises(asked));
        let raises = match raises {
            Ok(raises) => Some(raises).filter(|it| !it.is_empty())?,
            Err(Obstacle::Card | Obstacle::Reserves) => return None,
            Err(Obstacle::Process(limit)) => {
                return Some(Step::advice(format!(
                    "That process had a limit of {} to itself, below its group's: raise it where it was set (a nested `vramcap run`, VRAMCAP_LIMIT or the C API).",
                    Human(limit)
                )));
            }
            Err(Obstacle::User(limit)) => {
                return Some(Step::advice(format!(
                    "All of the user's programs share {}: end one of them, or ask for more in {SYSTEM_FILE}.",
                    Human(limit)
                )));
            }
        };
        let is_known = !self.is_size_unknown() || self.is_piecemeal();
        let mut step = Step::advice(match (is_known, self.is_piecemeal()) {
            (false, _) => {
                "that will do if its whole need fits the card; `vramcap fit` then finds the least."
            }
            (true, true) => {
                "this covers that request. It was still growing, so it will do only if it needs little more; `vramcap fit` finds out."
            }
            (true, false) => {
                "this covers that request. If it asks for more later, `vramcap fit` finds its whole need."
            }
        });
        for (owner, least) in raises {
            // A budget that others share is not to be lifted altogether.
            let value = match is_known || owner != Owner::Job {
                true => Size::Bytes(
                    round_up(least, step_for(least)).min(self.device.real_total.max(least)),
                )
                .to_string(),
                false => "none".into(),
            };
            match owner {
                Owner::Group(name) => {
                    let flag = self.flag_over(Key::Limit, value, None);
                    check_group_name(&name).ok()?;
                    step.add_command(format!("vramcap set {name} {flag}"));
                }
                _ => {
                    step.flags = Some(self.flag_over(
                        Key::Limit,
                        value,
                        self.report.settings.get(Key::Limit.name()),
                    ))
                }
            }
        }
        Some(step.sure_if(!self.is_size_unknown() && self.size > 0))
    }

    /// For a job that was still taking small pieces, and whose need no figure can be given for.
    fn no_limit(&self) -> Option<Step> {
        let raises = self.levels.raises(self.asked()).ok()?;
        if !self.is_piecemeal() || self.growth.is_some() || !matches!(raises[..], [(Owner::Job, _)])
        {
            return None;
        }
        let mut flags = self.flag_over(
            Key::Limit,
            "none".into(),
            self.report.settings.get(Key::Limit.name()),
        );
        let mut text =
            "no refusal shows its whole need, so let it run, and read the peak off `--report`."
                .to_owned();
        // One buffer in pieces is sized for the whole card as often as not.
        if let Some(spill) = self
            .spill_flag()
            .filter(|_| self.is_of_kind(Kind::Vmm) && self.asker != Asker::PyTorch)
        {
            flags += &format!(" {spill}");
            text += " What the card has no room for goes to host memory.";
        }
        Some(Step::setting(flags, text).sure_if(!self.is_size_unknown()))
    }

    pub fn own_reserve(&self) -> Step {
        let flags = format!(
            "--reserve {} --queue",
            Size::Bytes(round_up(self.need, step_for(self.need)))
        );
        Step::setting(
            flags,
            "it then waits until that much is its own, which will do if it asks for no more.",
        )
    }

    /// Shows the program only what other programs leave it, and spills the rest.
    pub fn share_the_card(&self) -> Option<Step> {
        let is_first_try = self.device.headroom == 0;
        let left = self
            .card_room
            .saturating_sub(if is_first_try { HEADROOM } else { 0 });
        if left < HEADROOM || (self.asker == Asker::PyTorch && !self.has_looked()) {
            return self.spill();
        }
        // Headroom allows only for what others held at the start.
        let came_later = self.others > self.device.others.unwrap_or(0).saturating_add(HEADROOM);
        let mut flags = Vec::new();
        if is_first_try {
            flags.push(self.flag(Key::Headroom, HEADROOM));
        }
        if came_later || !is_first_try {
            flags.push(self.flag(Key::Advertise, round_down(left)));
        }
        let (shows, spill) = (
            format!("it is then shown only the {} that it can have", Human(left)),
            self.spill_flag(),
        );
        let text = match spill {
            Some(_) => format!(
                "{shows}, and if its size is fixed the overflow goes to host memory (where spill works)."
            ),
            None => format!("{shows}, which helps if it sizes itself from that."),
        };
        let is_sure = spill.is_some() && self.is_spill_sure();
        flags.extend(spill);
        Some(Step::setting(flags.join(" "), text).sure_if(is_sure))
    }

    /// Beyond this a job would crawl.
    pub fn is_within_reach_of_spill(&self) -> bool {
        self.shortfall() <= self.room.max(self.card_room / 2) / 2
    }

    fn is_spill_sure(&self) -> bool {
        self.refusal.can_spill == Some(true) && !self.may_be_wsl() && !self.is_size_unknown()
    }

    pub fn spill(&self) -> Option<Step> {
        if self.is_under_spill_min() {
            let step = Step::setting(
                "--spill-min 0".into(),
                "this lets a request of that size spill.",
            );
            return Some(step.sure_if(self.is_spill_sure()));
        }
        let mut text = "the overflow goes to host memory, which is slower.".to_owned();
        if self.is_size_unknown() || self.is_piecemeal() {
            text += " That will do if the whole overflow is within this.";
        }
        if self.may_be_wsl() {
            text += " It rests on this, that the driver offers that much: `vramcap doctor` tells.";
        }
        Some(Step::setting(self.spill_flag()?, text).sure_if(self.is_spill_sure()))
    }

    /// The host memory that this request needs at least, with what was spilled before it.
    fn least_spill(&self) -> u64 {
        let overflow = self.shortfall().saturating_add(HEADROOM);
        let overflow = overflow.min(self.size).max(self.shortfall());
        let uses_pools = self.is_of_kind(Kind::Pool) || self.held_as(Kind::Pool) > 0;
        let moved = overflow.max(if uses_pools { self.whole_block() } else { 0 });
        self.device.spilled_peak.saturating_add(moved)
    }

    fn whole_block(&self) -> u64 {
        match self.size <= LARGEST_WHOLE_BLOCK || self.is_of_kind(Kind::Pool) {
            true => round_up(self.size, POOL_CHUNK),
            false => 0,
        }
    }

    fn spill_flag(&self) -> Option<String> {
        let least = self.least_spill();
        let is_possible = self.refusal.can_spill != Some(false);
        if !is_possible || !self.is_within_reach_of_spill() || self.device.spill >= least {
            return None;
        }
        // Spill keeps room on the card for the driver, which may push an earlier block out too.
        let moved = least.max(self.device.spilled_peak.saturating_add(self.whole_block()));
        let is_open = self.is_piecemeal() || self.is_size_unknown();
        let wanted = moved
            .saturating_add(2 * HEADROOM)
            .max(if is_open { AMPLE_SPILL } else { 0 });
        let host = self.report.host_available.map_or(u64::MAX, round_down);
        let bound = round_up(wanted, GIB).min(host);
        (bound >= least).then(|| format!("--spill {}", Size::Bytes(bound)))
    }

    fn is_under_spill_min(&self) -> bool {
        let text = self.report.settings.get(Key::SpillMin.name());
        let least = text.and_then(|text| text.parse::<Size>().ok());
        self.device.spill >= self.least_spill()
            && least.is_some_and(|least| self.refusal.size < least.of(self.device.real_total))
    }

    pub fn why_spill_did_not_help(&self) -> Option<String> {
        let (bound, least) = (Human(self.device.spill), Human(self.least_spill()));
        Some(if self.device.spill == 0 {
            return None;
        } else if self.refusal.can_spill == Some(false) {
            "The driver offers no host memory that can stand in for this kind of request.".into()
        } else if self.is_under_spill_min() {
            "The request was below spill_min, so it was not spilled.".into()
        } else if self.device.spill < self.least_spill() {
            format!("Spill was bounded at {bound}, and this needed {least}.")
        } else {
            format!(
                "Spill was allowed {bound}, but this request could not be spilled: \
                 `vramcap doctor` shows which kinds can be here, and how much."
            )
        })
    }
}
