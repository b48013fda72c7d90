//! The machine's policy: a budget for all of a user's processes, which no other setting can change.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use super::file::{self, FileError, SYSTEM_FILE};
use super::{Budget, Declared, Key, Reserve, SettingsError};
use crate::os;
use crate::units::{Identity, abridged};

const EVERYBODY: &str = "*";
/// How often a process that follows the policy looks whether its file has changed.
const LOOK_US: u64 = 1_000_000;
/// A file that changed more recently than this may be half written.
const SETTLING_MS: u64 = 200;

/// Tells one version of the file from the next: its inode, and when that last changed, in ms.
type Version = Option<(u64, u64)>;

fn version() -> Version {
    let found = std::fs::metadata(SYSTEM_FILE).ok()?;
    let changed_ms = found.ctime() * 1000 + found.ctime_nsec() / 1_000_000;
    Some((found.ino(), changed_ms as u64))
}

/// What the machine's policy gives this user, and the others.
#[derive(Clone, Debug, Default)]
pub struct UserBudget {
    /// The user's name, or their number where the machine has no policy.
    pub user: String,
    pub budget: Budget,
    /// The users that have a table of their own, each with their number if they exist.
    pub named: BTreeMap<String, Option<u32>>,
    everybody: Budget,
    /// By the user's number, laid over everybody's.
    tables: BTreeMap<u32, Declared>,
    version: Version,
}

impl UserBudget {
    /// It may load libraries, to look users up.
    pub fn load() -> Result<Self, SettingsError> {
        Self::default().load_anew()
    }

    /// Looks up only the users that this version does not know.
    fn load_anew(&self) -> Result<Self, SettingsError> {
        let (version, id) = (version(), os::outer_user_id());
        let mut found = read().map_err(|cause| SettingsError::File(SYSTEM_FILE.into(), cause))?;
        let user = match found.len() {
            0 => id.to_string(),
            _ if self.user.is_empty() || self.user == id.to_string() => os::user_name(id),
            _ => self.user.clone(),
        };
        let everybody = found.remove(EVERYBODY).unwrap_or_default().budget;
        let (mut named, mut tables) = (BTreeMap::new(), BTreeMap::new());
        // A table under a user's number comes first, so the one under their name wins.
        for (name, table) in found {
            let known = self.named.get(&name).copied().flatten();
            let number = known.or_else(|| os::find_user(&name));
            named.insert(name, number);
            let Some(number) = number else { continue };
            let own = tables.entry(number).or_insert_with(|| Declared {
                budget: everybody.clone(),
                ..Declared::default()
            });
            own.budget.overlay(table.budget);
            own.reserve.0.overlay(table.reserve.0);
        }
        let budget = tables.get(&id).map_or(&everybody, |it| &it.budget).clone();
        Ok(Self {
            user,
            budget,
            named,
            everybody,
            tables,
            version,
        })
    }

    pub fn budget_of(&self, user: u32) -> &Budget {
        let table = self.tables.get(&user);
        table.map_or(&self.everybody, |it| &it.budget)
    }

    /// Each user who has a reserve on the card, with its size.
    pub fn reserves(&self, card: &Identity) -> impl Iterator<Item = (u32, u64)> {
        let sizes = self.tables.iter();
        sizes.filter_map(|(user, it)| Some((*user, it.reserve.0.bytes(card).filter(|it| *it > 0)?)))
    }

    /// Whether any user has a reserve on any card.
    pub fn has_reserves(&self) -> bool {
        let mut tables = self.tables.values();
        tables.any(|it| it.reserve != Reserve::default())
    }

    /// A user's settings, with their reserve.
    pub fn spelled(&self, user: u32) -> BTreeMap<String, String> {
        let reserve = self.tables.get(&user).map(|it| &it.reserve);
        let reserve = reserve.filter(|it| **it != Reserve::default());
        let mut all = self.budget_of(user).spelled();
        all.extend(reserve.map(|it| (Key::Reserve.name().into(), it.to_string())));
        all
    }

    pub fn is_set(&self) -> bool {
        !self.budget.is_empty()
    }
}

/// The policy as it is now, for a process that lives through edits of it.
#[derive(Default)]
pub struct FollowedPolicy {
    current: Mutex<Arc<UserBudget>>,
    edits: AtomicU64,
    looked_us: AtomicU64,
    /// The last version that could not be read, so that this is said once.
    faulty: Mutex<Version>,
}

impl FollowedPolicy {
    pub fn new(policy: UserBudget) -> Self {
        Self {
            current: Arc::new(policy).into(),
            ..Self::default()
        }
    }

    pub fn get(&self) -> Arc<UserBudget> {
        let current = self.current.lock();
        current.unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Moves whenever the policy changes.
    pub fn generation(&self) -> u64 {
        self.edits.load(Relaxed)
    }

    /// Takes in an edit, and says whether there was one. After an error, the last good policy stands.
    /// It may load libraries, if the edit names a new user.
    pub fn follow(&self) -> Result<bool, SettingsError> {
        let now = os::now_us();
        if now.abs_diff(self.looked_us.load(Relaxed)) < LOOK_US {
            return Ok(false);
        }
        // Other threads go on with the policy that they have.
        let Ok(mut faulty) = self.faulty.try_lock() else {
            return Ok(false);
        };
        self.looked_us.store(now, Relaxed);
        let (known, found) = (self.get(), version());
        let is_fresh = found.is_some_and(|(_, at)| os::unix_ms().abs_diff(at) < SETTLING_MS);
        if found == known.version || is_fresh {
            return Ok(false);
        }
        match known.load_anew() {
            Ok(policy) => {
                *self.current.lock().unwrap_or_else(PoisonError::into_inner) = policy.into();
                self.edits.fetch_add(1, Relaxed);
                Ok(true)
            }
            Err(_) if std::mem::replace(&mut *faulty, found) == found => Ok(false),
            Err(error) => Err(error),
        }
    }
}

fn read() -> Result<BTreeMap<String, Declared>, FileError> {
    let mut table = file::read_system()?;
    let users = table.remove("user").unwrap_or(toml::Table::new().into());
    // What is left may be a mistyped policy. A user with a file of their own would never hear of it.
    file::take_groups(&mut table);
    file::settings_in(table)?;
    let of_user = |(name, table): (&String, &toml::Value)| {
        let (table, mut declared) = (
            table.as_table().ok_or(FileError::UserShape)?,
            Declared::default(),
        );
        let under = |cause| FileError::Under("user", abridged(name), Box::new(cause));
        declared
            .overlay(table, &[Key::Limit, Key::Headroom])
            .map_err(under)?;
        match name == EVERYBODY && declared.reserve != <_>::default() {
            true => Err(under(FileError::ReserveForAll)),
            false => Ok((name.clone(), declared)),
        }
    };
    let users = users.as_table().ok_or(FileError::UserShape)?;
    users.iter().map(of_user).collect()
}
