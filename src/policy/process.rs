//! Joins the group, and wires the components together. They live until the process ends, so that
//! frees from exit handlers find them intact.

use std::ffi::OsStr;

use tracing::{info, warn};
use vramcap_core::label::Label;
use vramcap_core::ledger::{Ledger, Member};
use vramcap_core::per_device::Identity;
use vramcap_core::report::{Report, UNKNOWN};
use vramcap_core::reserve::Asks;
use vramcap_core::settings::{Policy, Settings};
use vramcap_core::{group, join};

use super::admit::Admission;
use super::attribution::Attribution;
use super::device::{Card, Cards, Contexts};
use super::lifecycle::Lifecycle;
use super::limits::Budgets;
use super::memory::{Graphs, Memory};
use super::overhead::{Overhead, Probe};
use super::reclaim::Reclaimer;
use super::refusals::Refusals;
use super::requests::Requests;
use super::shown::View;
use super::spill::Spill;
use super::unsettled;
use super::warnings;
use crate::driver::device;
use crate::guest::log;

/// The components that hooks and the C API call.
pub struct Process {
    pub settings: Settings,
    pub member: &'static Member,
    pub cards: &'static Cards,
    pub budgets: &'static Budgets,
    pub attribution: &'static Attribution,
    pub memory: &'static Memory,
    pub graphs: &'static Graphs,
    pub spill: &'static Spill,
    pub lifecycle: &'static Lifecycle,
    pub reclaimer: &'static Reclaimer,
    pub requests: Requests,
    pub view: View,
}

fn keep<T>(component: T) -> &'static T {
    Box::leak(Box::new(component))
}

impl Process {
    /// An error is one line for the user: CUDA must then not start.
    pub fn start(settings: Settings, policy: Policy) -> Result<Self, String> {
        log::start(&settings);
        if let Some(path) = &settings.report {
            Report::check_writable(path)?;
        }
        let name = program_name();
        let member = keep(join(&settings, &policy, &name).map_err(|error| error.to_string())?);
        let ledger = member.ledger();
        if settings.show_spill {
            member.ledgers().for_each(Ledger::note_spill_is_shown);
        }
        if let Some(path) = &settings.report {
            ledger.start_reporting();
            // If this process is killed, an earlier run's report must not pass for its own.
            let written = Report::of(ledger).and_then(|report| report.write(path));
            written.map_err(|cause| format!("cannot write the report to {path:?}: {cause}"))?;
        }
        info!(
            "{name} started, in group {}",
            ledger.group().unwrap_or("(none)")
        );
        Self::wire(settings, policy, member, name)
    }

    /// After each `cuInit`. An error is why the group's reserve cannot be had.
    pub fn cuda_started(&self) -> Result<(), String> {
        warnings::when_cuda_starts(
            &self.settings,
            self.budgets,
            self.cards,
            self.member.ledger(),
        );
        if self.settings.reserve == <_>::default() {
            return Ok(());
        }
        let cards = device::all().filter_map(|device| self.cards.of_device(device).ok()?);
        let (cards, chain): (Vec<_>, _) = (cards.collect(), self.member.chain());
        // A `run`, an earlier member or a `set` may have settled it.
        let unsettled = |card: &&Card| {
            let identity = card.identity();
            let settled = chain
                .place
                .as_ref()
                .and_then(|place| place.reserve(&identity));
            let bytes = self
                .settings
                .reserve
                .0
                .bytes(&identity)
                .filter(|it| *it > 0 && settled.is_none())?;
            Some((identity, bytes))
        };
        let sizes: Vec<_> = cards.iter().filter_map(unsettled).collect();
        if sizes.is_empty() || join::host(&self.settings).is_some() {
            return Ok(());
        }
        let real_free = |wanted: &Identity| {
            cards
                .iter()
                .find(|it| it.identity() == *wanted)?
                .lower_with_nvml(None)
        };
        let promised = Asks::new(chain, &self.budgets.policy, sizes)?.promise(real_free);
        promised
            .map_err(|error| error.to_string())?
            .map_err(|why| format!("cannot have {why}"))
    }

    fn wire(
        settings: Settings,
        policy: Policy,
        member: &'static Member,
        name: String,
    ) -> Result<Self, String> {
        unsettled::start_afresh();
        let cards = keep(Cards::new(member));
        let contexts = keep(Contexts::new());
        let budgets = keep(Budgets::new(&settings, policy, member, contexts)?);
        let attribution = keep(Attribution::new(member, name));
        let refusals = keep(Refusals::new(member, contexts, budgets, attribution));
        let admission = keep(Admission {
            contexts,
            budgets,
            attribution,
            refusals,
            reclaim: <_>::default(),
        });
        let memory = keep(Memory::default());
        let graphs = keep(Graphs::new(cards, admission));
        let probe = Probe {
            contexts,
            admission,
            memory,
        };
        let overhead = keep(Overhead::new(settings.overhead.clone(), probe));
        let spill = keep(Spill::new(settings.spill_on, budgets, memory));
        let reclaimer = keep(Reclaimer {
            memory,
            graphs,
            spill,
            overhead,
        });
        admission.reclaim.get_or_init(|| reclaimer);
        let lifecycle = keep(Lifecycle {
            cards,
            contexts,
            budgets,
            admission,
            memory,
            spilled: &spill.blocks,
            overhead,
            used: <_>::default(),
        });
        Ok(Self {
            requests: Requests {
                managed: settings.managed,
                cards,
                graphs,
                refusals,
                admission,
                lifecycle,
                memory,
                spill,
            },
            view: View {
                shows_spill: settings.show_spill,
                cards,
                contexts,
                budgets,
                memory,
                overhead,
                lifecycle,
                reclaimer,
            },
            settings,
            member,
            cards,
            budgets,
            attribution,
            memory,
            graphs,
            spill,
            lifecycle,
            reclaimer,
        })
    }
}

fn join(settings: &Settings, policy: &Policy, name: &str) -> std::io::Result<Member> {
    let by_default = || Label::of_command(name, std::env::args_os().skip(1));
    let label = settings.label.clone().unwrap_or_else(by_default);
    let (chain, warnings) = join::enter(settings, policy, &label)?;
    warnings.iter().for_each(|warning| warn!("{warning}"));
    Member::new(chain, name, &label).map_err(|error| match &settings.group {
        Some(group) => group::in_group(group, &settings.state_dir, &error),
        None => error,
    })
}

fn program_name() -> String {
    let program = std::env::current_exe().unwrap_or_default();
    program
        .file_name()
        .unwrap_or(OsStr::new(UNKNOWN))
        .to_string_lossy()
        .into()
}
