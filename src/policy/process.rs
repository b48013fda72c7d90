//! Joins the group, and wires the components together. They live until the process ends, so that
//! frees from exit handlers find them intact.

use std::ffi::OsStr;

use tracing::info;
use vramcap_core::group;
use vramcap_core::label::Label;
use vramcap_core::ledger::{Ledger, Member};
use vramcap_core::report::{Report, UNKNOWN};
use vramcap_core::settings::Settings;

use super::admit::Admission;
use super::attribution::Attribution;
use super::device::{Cards, Contexts};
use super::lifecycle::Lifecycle;
use super::limits::Budgets;
use super::memory::{Graphs, Memory};
use super::overhead::{Overhead, Probe};
use super::reclaim::Reclaimer;
use super::refusals::Refusals;
use super::requests::Requests;
use super::shown::View;
use super::spill::{Host, Spill};
use super::unsettled;
use crate::guest::log;

/// The components that hooks and the C API call.
pub struct Process {
    pub settings: Settings,
    pub ledger: &'static Ledger,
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
    pub fn start() -> Result<Self, String> {
        let settings = Settings::load(&[]).map_err(|error| error.to_string())?;
        log::start(&settings);
        if let Some(path) = &settings.report {
            Report::check_writable(path)?;
        }
        let name = program_name();
        let member = keep(join(&settings, &name).map_err(|error| error.to_string())?);
        let label = settings.label.clone();
        member.set_label(&label.unwrap_or_else(|| Label::of_this_process(&name)));
        if settings.report.is_some() {
            member.ledger().start_reporting();
        }
        let group = member.ledger().group().unwrap_or("(none)");
        info!("{name} started, in group {group}");
        Self::wire(settings, member, name)
    }

    fn wire(settings: Settings, member: &'static Member, name: String) -> Result<Self, String> {
        let ledger = member.ledger();
        unsettled::start_afresh();
        let cards = keep(Cards::new(member));
        let contexts = keep(Contexts::new());
        let budgets = keep(Budgets::new(&settings, ledger, contexts)?);
        let attribution = keep(Attribution::new(ledger, name));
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
        let spill = keep(Spill::new(Host::new(budgets, &memory.pools), &memory.vmm));
        let spilled = &spill.blocks;
        let reclaimer = keep(Reclaimer {
            memory,
            graphs,
            spilled,
            overhead,
        });
        admission.reclaim.get_or_init(|| reclaimer);
        let lifecycle = keep(Lifecycle {
            cards,
            contexts,
            refusals,
            memory,
            spilled,
            overhead,
        });
        Ok(Self {
            requests: Requests {
                managed: settings.managed,
                cards,
                budgets,
                refusals,
                admission,
                lifecycle,
                memory,
                spill,
            },
            view: View {
                cards,
                contexts,
                budgets,
                memory,
                overhead,
                lifecycle,
                reclaimer,
            },
            settings,
            ledger,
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

fn join(settings: &Settings, process_name: &str) -> std::io::Result<Member> {
    let budget = settings.founding_budget();
    let Some(name) = &settings.group else {
        return Member::new(Ledger::private(budget)?, process_name);
    };
    let ledger = group::join(&settings.state_dir, name, budget)?;
    Member::new(ledger, process_name)
        .map_err(|error| group::in_group(name, &settings.state_dir, &error))
}

fn program_name() -> String {
    let program = std::env::current_exe().unwrap_or_default();
    program
        .file_name()
        .unwrap_or(OsStr::new(UNKNOWN))
        .to_string_lossy()
        .into()
}
