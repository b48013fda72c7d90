//! The machine's policy: a budget for all of a user's processes, which no other setting can change.

use std::collections::BTreeMap;
use std::path::Path;

use super::file::{self, SYSTEM_FILE};
use super::{Key, SettingsError};
use crate::budget::Budget;
use crate::os;
use crate::text::abridged;

const EVERYBODY: &str = "*";

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Empty where the machine has no policy.
    pub user: String,
    pub budget: Budget,
    /// The users that have a table of their own.
    pub named: Vec<String>,
}

impl Policy {
    /// This user's. It may load libraries, to look the user up.
    pub fn load() -> Result<Self, SettingsError> {
        let failure = |cause| SettingsError(format!("config file {SYSTEM_FILE:?}: {cause}"));
        let mut tables = read().map_err(failure)?;
        if tables.is_empty() {
            return Ok(Self::default());
        }
        let (id, mut budget) = (os::outer_user_id(), Budget::default());
        let user = os::user_name(id);
        for name in [EVERYBODY, &id.to_string(), &user] {
            budget.overlay(tables.get(name).cloned().unwrap_or_default());
        }
        tables.remove(EVERYBODY);
        Ok(Self {
            user,
            budget,
            named: tables.into_keys().collect(),
        })
    }

    pub fn is_set(&self) -> bool {
        self.budget != Budget::default()
    }
}

fn read() -> Result<BTreeMap<String, Budget>, String> {
    const SHAPE: &str = "user holds a table for each user, such as [user.alice] or [user.\"*\"]";
    let path = Path::new(SYSTEM_FILE);
    let table = (path.try_exists().ok() != Some(false)).then(|| file::read_table(path));
    let Some(users) = table
        .transpose()?
        .and_then(|mut table| table.remove("user"))
    else {
        return Ok(BTreeMap::new());
    };
    let budget_of = |(name, table): (&String, &toml::Value)| {
        let within = |cause| format!("under [user.{}]: {cause}", abridged(name));
        let mut budget = Budget::default();
        for (key, value) in
            file::settings_in(table.as_table().ok_or(SHAPE)?.clone()).map_err(within)?
        {
            if ![Key::Limit, Key::Headroom].contains(&key) {
                return Err(within(format!(
                    "{} cannot be set; limit and headroom can",
                    key.name()
                )));
            }
            let invalid = |cause| format!("invalid {} {:?}: {cause}", key.name(), abridged(&value));
            budget.set(key, &value).map_err(invalid).map_err(within)?;
        }
        Ok((name.clone(), budget))
    };
    users
        .as_table()
        .ok_or(SHAPE)?
        .iter()
        .map(budget_of)
        .collect()
}
