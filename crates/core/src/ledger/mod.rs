//! The ledger: who holds what on each card, for one process or for a group.
//!
//! Nothing here waits for another process. Admission rests on [`protocol`]; peaks, refusals and
//! the timeline are kept beside it, and no decision depends on them.

mod account;
mod annex;
mod cards;
mod charge;
pub mod history;
mod kind;
pub mod layout;
mod level;
mod limits;
mod liveness;
mod members;
mod names;
mod peak;
mod phases;
mod place;
pub mod protocol;
mod recovery;
mod refusals;
mod reservation;
pub(crate) mod state_file;
mod timeline;
pub mod tree;

use std::io;
use std::sync::atomic::AtomicU64;
use std::time::{SystemTime, UNIX_EPOCH};

pub use account::Account;
pub use cards::{CardId, OverheadMethod};
pub use charge::Charge;
pub use kind::{ByKind, BytesByKind, Kind};
pub use members::{Chain, Member, MemberView};
pub use names::NameId;
pub use place::{Ask, Place, Shortfall, Waiter};
pub use recovery::Recoveries;
pub use refusals::{LONGEST_WINDOW_S, Refusal, RefusalId};
pub use reservation::Reservation;
pub use tree::Ceilings;

use crate::budget::Budget;
use crate::os::{self, Mapping};
use annex::Annex;
use layout::{BudgetText, State};
use state_file::StateFile;

pub struct Ledger {
    state: Mapping<State>,
    /// Private and empty where the group has none.
    annex: Mapping<Annex>,
    /// None for a ledger that one process keeps to itself.
    file: Option<StateFile>,
    next_sweep_us: AtomicU64,
}

impl Ledger {
    /// A ledger for this process alone.
    pub fn private(budget: &Budget) -> io::Result<Self> {
        let ledger = Self::over(Mapping::private()?, None)?;
        ledger.initialise(budget)?;
        Ok(ledger)
    }

    fn over(state: Mapping<State>, file: Option<StateFile>) -> io::Result<Self> {
        Ok(Self {
            state,
            annex: Mapping::private()?,
            file,
            next_sweep_us: AtomicU64::new(0),
        })
    }

    fn initialise(&self, budget: &Budget) -> io::Result<()> {
        let state: &State = &self.state;
        let text = budget_text(budget)?;
        state.founding_budget.set(&text);
        state.budgets[0].set(&text);
        state.started_us.set(os::now_us());
        let since_epoch = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        state.started_unix_ms.set(since_epoch.as_millis() as u64);
        state.version.set(layout::FORMAT_VERSION);
        state.magic.set(layout::MAGIC);
        Ok(())
    }

    /// The group's name; none for a private ledger.
    pub fn group(&self) -> Option<&str> {
        self.file.as_ref().map(StateFile::group)
    }

    /// Tells the group from all others, an earlier one of its name too.
    pub fn id(&self) -> u64 {
        let (file, started) = (self.file.as_ref(), self.state.started_us.get());
        let private = || {
            key_of(
                [started, std::process::id().into()]
                    .into_iter()
                    .flat_map(u64::to_le_bytes),
            )
        };
        file.map_or_else(private, StateFile::id)
    }

    /// Whether no member has given this warning before.
    pub fn is_first_to_say(&self, warning: &str) -> bool {
        let key = key_of(warning.bytes());
        for entry in &self.annex.said {
            let is_new = entry.swap(0, key);
            if entry.get() == key {
                return is_new;
            }
        }
        true
    }

    /// Moves whenever the budget changes.
    pub fn generation(&self) -> u64 {
        self.state.generation.get()
    }

    /// The budget in force. An error means that the state is damaged.
    pub fn budget(&self) -> Result<Budget, String> {
        loop {
            let generation = self.generation();
            let text = self.state.budgets[generation as usize % 2].get();
            if self.generation() == generation {
                return text.parse();
            }
        }
    }

    /// The budget that the group was made with.
    pub fn founding_budget(&self) -> Result<Budget, String> {
        self.state.founding_budget.get().parse()
    }

    /// The caller keeps other writers out.
    fn replace_budget(&self, budget: &Budget) -> io::Result<()> {
        let next = self.generation().wrapping_add(1);
        self.state.budgets[next as usize % 2].set(&budget_text(budget)?);
        self.state.generation.set(next);
        self.cards()
            .into_iter()
            .for_each(|card| self.plot_limits(card));
        Ok(())
    }

    /// From now on, members note who asked and follow use over time.
    pub fn start_reporting(&self) {
        self.state.reporting.set(1);
    }

    pub fn is_reporting(&self) -> bool {
        self.state.reporting.get() != 0
    }

    /// How many processes have ever reached a hook and joined.
    pub fn joined(&self) -> u64 {
        self.state.joined.get()
    }

    pub fn started_unix_ms(&self) -> u64 {
        self.state.started_unix_ms.get()
    }

    pub fn elapsed_ms(&self) -> u64 {
        self.elapsed_us() / 1000
    }

    fn elapsed_us(&self) -> u64 {
        os::now_us().saturating_sub(self.state.started_us.get())
    }

    /// Backs a part of a group's file before its first use.
    fn allocate(&self, bytes: std::ops::Range<usize>) -> io::Result<()> {
        self.file
            .as_ref()
            .map_or(Ok(()), |file| file.allocate(bytes))
    }

    fn allocate_in_annex(&self, bytes: std::ops::Range<usize>) -> io::Result<()> {
        self.file
            .as_ref()
            .map_or(Ok(()), |file| file.allocate_in_annex(bytes))
    }
}

fn budget_text(budget: &Budget) -> io::Result<String> {
    let text = budget.to_string();
    if text.len() > BudgetText::CAPACITY {
        return Err(io::Error::other("the settings name too many devices"));
    }
    Ok(text)
}

/// A key for the ledger's tables that is the same in every build, and never 0 (FNV-1a).
fn key_of(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step).max(1)
}
