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
use super::base::Unsettled;
use super::device::{Cards, Contexts};
use super::lifecycle::Lifecycle;
use super::limits::Budgets;
use super::memory::{Arrays, Blocks, Graphs, Pools, Segments, Vmm};
use super::overhead::{Overhead, Probe};
use super::reclaim::Reclaimer;
use super::refusals::Refusals;
use super::requests::Requests;
use super::shown::View;
use super::spill::{Host, Spill, SpilledBlocks, Splitter};
use crate::guest::log;

/// The components that hooks and the C API call.
pub struct Process {
    pub settings: Settings,
    pub ledger: &'static Ledger,
    pub cards: &'static Cards,
    pub budgets: &'static Budgets,
    pub attribution: &'static Attribution,
    pub pools: &'static Pools,
    pub graphs: &'static Graphs,
    pub vmm: &'static Vmm,
    pub segments: &'static Segments,
    pub spill: &'static Spill,
    pub spilled: &'static SpilledBlocks,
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
        let unsettled = keep(Unsettled::default());
        let cards = keep(Cards::new(member));
        let contexts = keep(Contexts::default());
        let budgets = keep(Budgets::new(&settings, ledger, contexts)?);
        let attribution = keep(Attribution::new(ledger, name));
        let refusals = keep(Refusals::new(member, contexts, budgets, attribution));
        let admission = keep(Admission::new(contexts, budgets, refusals));

        let blocks = keep(Blocks::new(admission, attribution, unsettled));
        let arrays = keep(Arrays::new(admission, blocks));
        let pools = keep(Pools::new(admission, attribution, unsettled));
        let graphs = keep(Graphs::new(cards, admission, attribution, unsettled));
        let vmm = keep(Vmm::new(admission, attribution, unsettled));
        let segments = keep(Segments::default());

        let probe = Probe {
            contexts,
            admission,
            pools,
            unsettled,
        };
        let overhead = keep(Overhead::new(settings.overhead.clone(), probe));
        let host = keep(Host::new(budgets, pools));
        let splitter = Splitter {
            contexts,
            admission,
            attribution,
            host,
        };
        let spilled = keep(SpilledBlocks::new(unsettled));
        let spill = keep(Spill::new(splitter, spilled, vmm));

        let reclaimer = keep(Reclaimer {
            blocks,
            pools,
            graphs,
            spilled,
            overhead,
        });
        admission.reclaim_with(reclaimer);
        let lifecycle = keep(Lifecycle {
            cards,
            contexts,
            refusals,
            unsettled,
            blocks,
            arrays,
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
                blocks,
                arrays,
                pools,
                vmm,
                segments,
                spill,
                spilled,
            },
            view: View {
                cards,
                contexts,
                budgets,
                pools,
                segments,
                overhead,
                lifecycle,
                reclaimer,
            },
            settings,
            ledger,
            cards,
            budgets,
            attribution,
            pools,
            graphs,
            vmm,
            segments,
            spill,
            spilled,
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
