//! Wires the components together. They live until the process ends, so that frees from exit
//! handlers find them intact.

use tracing::{info, warn};
use vramcap_core::join;
use vramcap_core::ledger::Member;
use vramcap_core::settings::{Policy, Settings};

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

/// The components that hooks and the C API call.
pub struct Process {
    pub settings: &'static Settings,
    pub member: &'static Member,
    pub budgets: &'static Budgets,
    pub attribution: &'static Attribution,
    pub memory: &'static Memory,
    pub graphs: &'static Graphs,
    pub spill: &'static Spill,
    pub lifecycle: &'static Lifecycle,
    pub reclaimer: &'static Reclaimer,
    pub start: Start,
    pub requests: Requests,
    pub view: View,
}

fn keep<T>(component: T) -> &'static T {
    Box::leak(Box::new(component))
}

impl Process {
    /// An error is one line for the user: CUDA must then not start.
    pub fn start(settings: Settings, policy: Policy) -> Result<Self, String> {
        let settings = keep(settings);
        log::start(settings);
        let name = join::program_name();
        let member = keep(join::as_member(settings, &policy, &name, |it| {
            warn!("{it}")
        })?);
        let group = member.ledger().group().unwrap_or("(none)");
        info!("{name} started, in group {group}");
        unsettled::start_afresh();
        let cards = keep(Cards::new(member));
        let contexts = keep(Contexts::new());
        let budgets = keep(Budgets::new(settings, policy, member, contexts)?);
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
            start: Start {
                settings,
                member,
                cards,
                budgets,
            },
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
