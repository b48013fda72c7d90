//! Finds out by trying what holds on this machine.

mod experiments;
mod probe;
mod prospect;
pub mod text;

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use vramcap_core::os::{self, host_memory};
use vramcap_core::settings::{
    Key, SYSTEM_FILE, Settings, SettingsError, UserBudget, default_state_dir,
};
use vramcap_core::units::{GIB, Human, Size};
use vramcap_report::OverheadMethod;
use vramcap_report::{Refuser, Report};

use crate::cards::{Card, Survey};
use crate::job::Simulate;
use crate::monitor::versions::other_versions;
use experiments::{Answer, Experiments};
pub use probe::Probe;
use probe::{CAP, Route, RouteAnswer, SpillKind};
use prospect::Prospect;
use vramcap_report::verdict::HEADROOM;
use vramcap_report::verdict::text::OUT_OF_MEMORY;

const MPS_LIMIT: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";

#[derive(Default, Serialize)]
pub struct Findings {
    /// What is wrong; empty when the cap can be relied on here.
    pub problems: Vec<String>,
    /// What a job with these settings would be told.
    warnings: Vec<String>,
    driver: Option<Driver>,
    devices: Vec<Device>,
    mps_limit: Option<String>,
    routes: Vec<RouteFinding>,
    spill: Vec<SpillFinding>,
    settings: Vec<Setting>,
    /// None where the machine sets no budget for this user.
    policy: Option<PolicyFinding>,
    /// A sentence for each other version of the library that living members use.
    other_versions: Vec<String>,
}

#[derive(Serialize)]
struct PolicyFinding {
    user: String,
    settings: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct Driver {
    library: Option<String>,
    version: Option<String>,
    cuda_version: String,
    simulated: bool,
    wsl: bool,
}

#[derive(Serialize)]
struct Device {
    #[serde(flatten)]
    card: Card,
    suggested_headroom: Option<u64>,
    /// What the settings in force come to: enforced, and shown.
    limit: Option<u64>,
    shown: Option<u64>,
    /// Whether NVML's figure for a process can be trusted; none if no context could be made.
    per_process_figure: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Holds,
    Escapes,
    Failed,
    NotTried,
}

#[derive(Serialize)]
struct RouteFinding {
    route: Route,
    status: Status,
    detail: Option<String>,
}

#[derive(Serialize)]
struct SpillFinding {
    kind: SpillKind,
    largest: u64,
    tried_up_to: u64,
    error: Option<String>,
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    value: Option<String>,
    /// A flag, a variable, a file's path, or `default`.
    origin: String,
}

impl Findings {
    pub fn gather(
        settings: Result<Settings, SettingsError>,
        simulate: &Simulate,
        timeout: Duration,
    ) -> Result<Self> {
        let mut found = Self {
            mps_limit: env::var(MPS_LIMIT).ok().filter(|limit| !limit.is_empty()),
            ..Self::default()
        };
        let settings = settings.map_err(|error| found.problems.push(error.to_string()));
        let settings = settings.ok();
        found.settings = settings.iter().flat_map(in_force).collect();
        let policy = found.read_policy();
        let state_dir = settings.as_ref().map(|settings| settings.state_dir.clone());
        let state_dir = state_dir.unwrap_or_else(|| default_state_dir(os::outer_user_id()));
        found.other_versions = other_versions(&state_dir);
        let experiments = Experiments::new(simulate, state_dir, timeout);
        match experiments.without_preload::<Survey>(&["survey"])? {
            Err(why) => found.problems.push(format!("No usable GPU: {why}")),
            Ok(survey) => {
                if let Err(error) = found.examine(&experiments, survey, settings.as_ref(), &policy)
                {
                    found.problems.push(format!("{error:#}"));
                }
            }
        }
        Ok(found)
    }

    fn read_policy(&mut self) -> UserBudget {
        let policy = UserBudget::load().map_err(|error| self.problems.push(error.to_string()));
        let policy = policy.unwrap_or_default();
        for (name, _) in policy.named.iter().filter(|it| it.1.is_none()) {
            self.problems.push(format!(
                "{SYSTEM_FILE} has a table for user {name:?}, and there is no such user"
            ));
        }
        self.problems.dedup();
        self.policy = Some(PolicyFinding {
            user: policy.user.clone(),
            settings: policy.spelled(os::outer_user_id()),
        })
        .filter(|it| !it.settings.is_empty());
        policy
    }

    fn examine(
        &mut self,
        experiments: &Experiments,
        survey: Survey,
        settings: Option<&Settings>,
        policy: &UserBudget,
    ) -> Result<()> {
        let prospect = settings.and_then(|settings| {
            let found = Prospect::of(settings, policy, &survey);
            let tell = |error| format!("What a job would get cannot be told: {error:#}");
            found.map_err(|it| self.warnings.push(tell(it))).ok()
        });
        self.driver = Some(Driver {
            library: survey.library,
            version: survey.version,
            cuda_version: survey.cuda_version,
            simulated: survey.simulated,
            wsl: survey.wsl,
        });
        let describe = |card| Device::of(card, survey.wsl, prospect.as_ref());
        self.devices = survey.cards.into_iter().map(describe).collect();
        if let Some(prospect) = prospect {
            if prospect.names_a_card() && self.devices.iter().all(|it| it.limit.is_none()) {
                self.problems.push(
                    "These settings name a device, and cap none of the GPUs that CUDA can see"
                        .into(),
                );
            }
            self.warnings = prospect.warnings;
        }
        for Device { card, .. } in &self.devices {
            let identity = card.identity();
            let sum = policy
                .reserves(&identity)
                .map(|it| it.1)
                .fold(0, u64::saturating_add);
            if sum > card.total {
                let (sum, total, index) = (Human(sum), Human(card.total), card.index);
                self.problems.push(format!(
                    "The users' reserves in {SYSTEM_FILE} add up to {sum}, and GPU {index} has only {total}"
                ));
            }
        }
        for (ordinal, device) in self.devices.iter_mut().enumerate() {
            match experiments.under(&[], &["context", &ordinal.to_string()])? {
                (Ok(()), report) => device.per_process_figure = Some(has_own_figure(&report)),
                (Err(why), _) => {
                    let index = device.card.index;
                    self.problems
                        .push(format!("GPU {index} cannot be used: {why}"));
                }
            }
        }
        let first = self.devices.first();
        let Some(first) = first.filter(|device| device.per_process_figure.is_some()) else {
            return Ok(());
        };
        let most = (!first.card.integrated).then(|| spill_to_try(&first.card, settings));
        self.try_routes(experiments)?;
        most.map_or(Ok(()), |most| self.try_spill(experiments, most))
    }

    fn try_routes(&mut self, experiments: &Experiments) -> Result<()> {
        for &route in Route::value_variants() {
            let (answer, report) = experiments.under(&small_cap(), &["route", &names(route).0])?;
            let (status, detail) = judge(answer, &report);
            if let (Status::Escapes | Status::Failed, Some(detail)) = (status, &detail) {
                let route = names(route).1;
                self.problems.push(format!("Route \"{route}\": {detail}"));
            }
            self.routes.push(RouteFinding {
                route,
                status,
                detail,
            });
        }
        Ok(())
    }

    fn try_spill(&mut self, experiments: &Experiments, most: u64) -> Result<()> {
        let mut settings = small_cap();
        settings.push((Key::Spill, Size::Bytes(most.max(CAP)).to_string()));
        for &kind in SpillKind::value_variants() {
            let probe = ["spill", &names(kind).0, &most.to_string()];
            let (answer, report) = experiments.under::<u64>(&settings, &probe)?;
            // A block that got past the cap was granted too, but not spilled.
            let spilled = report
                .devices
                .iter()
                .map(|device| device.spilled_peak)
                .max();
            if let Err(why) = &answer {
                let kind = names(kind).1;
                self.problems.push(format!("Spill for {kind}: {why}"));
            }
            self.spill.push(SpillFinding {
                kind,
                largest: answer.clone().unwrap_or(0).min(spilled.unwrap_or(0)),
                tried_up_to: most,
                error: answer.err(),
            });
        }
        Ok(())
    }
}

impl Device {
    fn of(card: Card, wsl: bool, prospect: Option<&Prospect>) -> Self {
        let others = card.others.unwrap_or(0);
        let (limit, shown) = prospect.and_then(|it| it.on(&card)).unzip();
        Self {
            // Windows can take memory at any time, even if it holds little now.
            suggested_headroom: match card.integrated {
                true => Some((card.total / 16).next_multiple_of(GIB)),
                false => (wsl || others >= HEADROOM / 4).then_some(HEADROOM),
            },
            limit,
            shown,
            per_process_figure: None,
            card,
        }
    }
}

/// A value's name on the command line, and its description.
fn names(value: impl ValueEnum) -> (String, String) {
    let both = value.to_possible_value().map(|value| {
        let description = value.get_help().map(ToString::to_string);
        (value.get_name().into(), description.unwrap_or_default())
    });
    both.unwrap_or_default()
}

fn in_force(settings: &Settings) -> impl Iterator<Item = Setting> {
    Key::ALL.iter().map(|&key| Setting {
        name: key.name(),
        value: settings
            .value(key)
            .map(|value| value.to_string_lossy().into()),
        origin: match settings.origins.get(&key) {
            Some(origin) => origin.describe(key),
            None => "default".into(),
        },
    })
}

/// A context alone would fill so small a cap, so it is not charged.
fn small_cap() -> Vec<(Key, String)> {
    vec![
        (Key::Limit, Size::Bytes(CAP).to_string()),
        (Key::Overhead, "0".into()),
    ]
}

fn has_own_figure(report: &Report) -> bool {
    let mut devices = report.devices.iter();
    devices.any(|device| {
        device
            .overhead_methods
            .contains(&OverheadMethod::PerProcess)
    })
}

/// The user's `spill`, or else what leaves the host half of what it has.
fn spill_to_try(card: &Card, settings: Option<&Settings>) -> u64 {
    let available = host_memory::available();
    let asked = settings.and_then(|settings| settings.budget.bytes(Key::Spill, &card.identity()));
    let most = asked
        .unwrap_or(card.total.min(available / 2))
        .min(available);
    most - most % CAP
}

fn judge(answer: Answer<RouteAnswer>, report: &Report) -> (Status, Option<String>) {
    let mut refusals = report.devices.iter().flat_map(|card| &card.refusal_groups);
    let we_refused = refusals.any(|group| group.by == Refuser::Vramcap);
    let (status, detail) = match answer {
        Ok(RouteAnswer::Total(CAP)) => return (Status::Holds, None),
        Ok(RouteAnswer::Code(OUT_OF_MEMORY)) if we_refused => {
            return (Status::Holds, None);
        }
        Ok(RouteAnswer::Code(0)) => (Status::Escapes, "twice the cap was granted".into()),
        Ok(RouteAnswer::Total(total)) => (Status::Escapes, format!("it shows {}", Human(total))),
        Ok(RouteAnswer::Code(code)) => (
            Status::Failed,
            format!("the driver, and not vramcap, refused with error {code}"),
        ),
        Ok(RouteAnswer::Absent(why)) => (Status::NotTried, why),
        Err(why) => (Status::Failed, why),
    };
    (status, Some(detail))
}
