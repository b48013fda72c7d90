//! How a ledger is stored: its file, where its records lie, and who is alive in it.

mod budget;
mod default_folder;
mod file;
mod folder;
mod handover;
pub mod layout;
pub(crate) mod notice;
mod open_files;
mod record;
mod slots;
mod word;

use std::io;
use std::path::PathBuf;

pub use budget::StoredBudget;
use file::{LedgerFile, Preamble};
pub use folder::{FENCE, NEST_PREFIX, ROOT, StateDir, state_dirs_of_all_users};
pub use handover::{HANDOVER_NAME, Handover};
use layout::{Block, FORMAT_VERSION, MAX_CARDS, MAX_MEMBERS, MAX_RESERVES};
pub use notice::{read_steadily, tidy_notices};
pub(crate) use record::{Record, record};
pub(crate) use slots::Seat;
pub use word::ORDERING;
pub(crate) use word::{Kinds, LabelText, Maybe, Text, Word, from_words, key_of, to_words};

use crate::os::{self, Mapping};
use crate::settings::Budget;
use crate::units::{Human, Identity, ValueError, printable, uuid_digits};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Name(ValueError),
    #[error("{0:?} {1}; choose another group or state_dir ({remedy})", remedy = .1.remedy())]
    Untrusted(PathBuf, Flaw),
    /// With the names and PIDs of those of its processes that can be seen.
    #[error(
        "processes of an older vramcap are in it, and cannot share a budget with this version; \
         restart them under this version{}",
        listed(.0)
    )]
    OlderFormat(Vec<(String, u32)>),
    #[error("its settings are damaged: {0}")]
    Damaged(ValueError),
    #[error("that is not a folder")]
    NotAFolder,
    #[error("`ulimit -f` is below the {0} that it needs")]
    FileSizeLimit(Human),
    #[error("it is full: a group holds at most {MAX_MEMBERS} members")]
    TooManyMembers,
    #[error("a group holds at most {MAX_CARDS} devices")]
    TooManyCards,
    #[error("a user can have at most {MAX_RESERVES} reserves at once")]
    TooManyReserves,
    #[error("the settings name too many devices")]
    BudgetTooLong,
    #[error("another change is still in progress")]
    Busy,
    #[error("it keeps being replaced")]
    Contested,
    #[error("group {0:?} in state_dir {1:?}: {2}")]
    InGroup(String, PathBuf, Box<StoreError>),
    #[error("state_dir {0:?}: {1}")]
    InStateDir(PathBuf, Box<StoreError>),
}

pub type Result<T> = std::result::Result<T, StoreError>;

fn listed(processes: &[(String, u32)]) -> String {
    const MOST: usize = 8;
    let each = processes.iter().take(MOST);
    let mut each: Vec<_> = each
        .map(|(name, pid)| format!("{} (pid {pid})", printable(name)))
        .collect();
    match processes.len() {
        0 => return String::new(),
        count if count > MOST => each.push(format!("and {} more", count - MOST)),
        _ => {}
    }
    format!(": {}", each.join(", "))
}

/// Why stored state is not trusted.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Flaw {
    #[error("is a symlink")]
    Symlink,
    #[error("is not a regular file")]
    NotAFile,
    #[error("is not a group's folder")]
    NotAFolder,
    #[error("belongs to another user")]
    AnotherUsers,
    #[error("can be written by other users")]
    OpenToOthers,
    #[error("is damaged, or not vramcap's")]
    Damaged,
    #[error("is truncated or damaged")]
    Truncated,
    #[error("has format version {0}, and this vramcap reads version {FORMAT_VERSION}")]
    Version(u64),
    #[error("holds files that are not vramcap's")]
    ForeignFiles,
}

impl Flaw {
    fn remedy(&self) -> &'static str {
        match self {
            Self::AnotherUsers => "root can look at it with --all-users or --user",
            _ => "once nothing runs in it, it may be removed",
        }
    }
}

record! {
    struct Header in HEADER {
        preamble: Preamble,
        started_us: Word,
        started_unix_ms: Word,
    }
}

/// One ledger's memory.
pub struct Store {
    memory: Mapping<record::Memory>,
    /// Tells the ledger from all others, an earlier one of its name too.
    pub(crate) id: u64,
    /// None for a ledger that one process keeps to itself.
    file: Option<Box<LedgerFile>>,
}

impl Store {
    /// A ledger for this process alone.
    pub fn private(budget: &Budget) -> Result<Self> {
        let store = Self {
            memory: Mapping::private()?,
            id: key_of(os::unique_suffix().bytes()),
            file: None,
        };
        store.initialise(budget).map(|()| store)
    }

    fn initialise(&self, budget: &Budget) -> Result<()> {
        let header: &Header = self.only();
        header.started_us.set(os::now_us());
        header.started_unix_ms.set(os::unix_ms());
        StoredBudget::of(self).found(budget)
    }

    fn preamble(&self) -> &Preamble {
        &self.only::<Header>().preamble
    }

    pub(crate) fn started_unix_ms(&self) -> u64 {
        self.only::<Header>().started_unix_ms.get()
    }

    pub(crate) fn elapsed_us(&self) -> u64 {
        os::now_us().saturating_sub(self.only::<Header>().started_us.get())
    }

    /// The group's name; none for a private ledger.
    pub fn name(&self) -> Option<&str> {
        Some(&self.file.as_ref()?.name)
    }

    /// Backs one block with pages, before its first use.
    pub(crate) fn allocate(&self, blocks: Block, index: usize) -> io::Result<()> {
        // Where the file is out of reach, its pages are taken as they are touched.
        let allocate = |file: &LedgerFile| file.with(|it| os::allocate(it, blocks.bytes(index)));
        self.file.as_deref().and_then(allocate).unwrap_or(Ok(()))
    }
}

/// What a card is known by, in every ledger and notice.
pub fn card_key(card: &Identity) -> u64 {
    key_of(uuid_digits(&card.uuid).unwrap_or(&card.uuid).bytes())
}
