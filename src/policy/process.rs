//! Wires the components together. They live until the process ends, so that frees from exit
//! handlers find them intact.

use std::error::Error;

use tracing::{info, warn};
use vramcap_core::account::Membership;
use vramcap_core::group::{self};
use vramcap_core::settings::{Settings, UserBudget};
use vramcap_report::Report;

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
use super::spill::Spill;
use super::start::Start;
use super::unsettled;
use crate::guest::log;
use crate::trace::Trace;

/// The components that hooks and the C API call.
pub struct Process {
    pub settings: &'static Settings,
    pub member: &'static Membership,
    pub budgets: &'static Budgets,
    pub attribution: &'static Attribution,
    pub memory: &'static Memory,
    pub graphs: &'static Graphs,
    pub spill: &'static Spill,
    pub lifecycle: &'static Lifecycle,
    pub reclaimer: &'static Reclaimer,
    overhead: &'static Overhead,
    refusals: &'static Refusals,
    pub start: Start,
    pub requests: Requests,
    pub view: View,
    pub trace: Trace,
}

fn keep<T>(component: T) -> &'static T {
    Box::leak(Box::new(component))
}

impl Process {
    /// After an error, CUDA must not start.
    pub fn start(settings: Settings, policy: UserBudget) -> Result<Self, Box<dyn Error>> {
        let settings = keep(settings);
        log::start(settings);
        let name = group::program_name();
        let report = settings.report.as_deref();
        report.map_or(Ok(()), Report::check_writable)?;
        let member = keep(group::become_member(settings, &policy, &name, |it| {
            warn!("{it}")
        })?);
        // If this process is killed, an earlier run's report must not pass for its own.
        report.map_or(Ok(()), |path| Report::save(member.ledger(), path))?;
        let group = member.ledger().name().unwrap_or("(none)");
        info!("{name} started, in group {group}");
        unsettled::start_afresh();
        let cards = keep(Cards::new(member));
        let contexts = keep(Contexts::default());
        let budgets = keep(Budgets::new(settings, member, contexts)?);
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
            trace: Trace::default(),
            start: Start {
                settings,
                member,
                cards,
                budgets,
            },
            requests: Requests {
                managed: settings.managed,
                policy: &member.chain().policy,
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
                refusals,
                lifecycle,
                reclaimer,
            },
            settings,
            member,
            budgets,
            attribution,
            memory,
            graphs,
            spill,
            lifecycle,
            reclaimer,
            overhead,
            refusals,
        })
    }

    /// Brings the ledger up to date as the process exits.
    pub fn finish(&self) {
        self.overhead.check_all();
        self.refusals.count_unrepeated();
    }
}
