//! Everything that one process knows, from its first CUDA call on.

use std::ffi::OsStr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};

use tracing::{error, info};
use vramcap_core::group;
use vramcap_core::ledger::{Account, Ledger, Member};
use vramcap_core::report::Report;
use vramcap_core::settings::Settings;

use super::blocks::FreeInFlight;
use super::books::Books;
use super::brief_lock::{BriefGuard, BriefLock};
use super::card::Cards;
use super::contexts::Contexts;
use super::control::Control;
use super::graphs::Graphs;
use super::page_gate::PageGate;
use super::pools::Pools;
use super::refusal::Refusals;
use super::spill::Spills;
use crate::guest::log;

pub struct Process {
    pub(super) settings: Settings,
    pub(super) name: String,
    pub(super) member: &'static Member,
    pub(super) host: &'static Account<'static>,
    pub(super) has_nvml: OnceLock<bool>,
    pub(super) control: Control,
    pub(super) cards: Cards,
    pub(super) contexts: Contexts,
    pub(super) pools: Pools,
    pub(super) graphs: Graphs,
    pub(super) spills: Spills,
    pub(super) refusals: Refusals,
    pub(super) frees_in_flight: Mutex<Vec<FreeInFlight>>,
    pub(super) has_frees_in_flight: AtomicBool,
    /// Calls in progress that give memory back before the books say so.
    pub(super) unsettled: AtomicU64,
    pub(super) page_gate: PageGate,
    books: BriefLock<Books>,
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
        let member: &'static Member = Box::leak(Box::new(
            join(&settings, &name).map_err(|error| error.to_string())?,
        ));
        if settings.report.is_some() {
            member.ledger().start_reporting();
        }
        info!(
            "{name} started, in group {}",
            member.ledger().group().unwrap_or("(none)")
        );
        Ok(Self {
            control: Control::new(&settings, member.ledger())?,
            settings,
            name,
            member,
            host: Box::leak(Box::new(member.host_account())),
            has_nvml: OnceLock::new(),
            cards: Cards::default(),
            contexts: Contexts::default(),
            pools: Pools::default(),
            graphs: Graphs::default(),
            spills: Spills::default(),
            refusals: Refusals::default(),
            frees_in_flight: Mutex::default(),
            has_frees_in_flight: AtomicBool::new(false),
            unsettled: AtomicU64::new(0),
            page_gate: PageGate::default(),
            books: BriefLock::default(),
        })
    }

    #[inline]
    pub(super) fn ledger(&self) -> &'static Ledger {
        self.member.ledger()
    }

    #[inline]
    pub(super) fn books(&self) -> BriefGuard<'_, Books> {
        self.books.lock()
    }

    /// Runs `work`, during which the driver's figures and our books may disagree.
    pub(super) fn settling<T>(&self, work: impl FnOnce() -> T) -> T {
        self.unsettled.fetch_add(1, SeqCst);
        let result = work();
        self.unsettled.fetch_sub(1, SeqCst);
        result
    }

    pub fn writes_report(&self) -> bool {
        self.settings.report.is_some()
    }

    /// Writes the ledger as it stands. An enclosing `vramcap run` has the last word.
    pub fn write_report(&self) {
        let Some(path) = &self.settings.report else {
            return;
        };
        if let Err(cause) = Report::of(self.ledger()).and_then(|report| report.write(path)) {
            error!("cannot write the report to {path:?}: {cause}");
        }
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
        .unwrap_or(OsStr::new(vramcap_core::report::UNKNOWN))
        .to_string_lossy()
        .into()
}
