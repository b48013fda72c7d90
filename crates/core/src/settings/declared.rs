//! `[group.NAME]` tables: the settings that a group gets whenever it is made.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use super::file::{self, FileError, SYSTEM_FILE};
use super::{Budget, Key, Reserve, SettingsError, Value};
use crate::units::{ValueError, abridged, check_group_name};

/// Carries the tables of a group and its parents to where the file is not found, as in a service.
pub const DECLARED_VARIABLE: &str = "VRAMCAP_DECLARED";

/// What a table gives a group, or a user.
#[derive(Clone, Debug, Default)]
pub struct Declared {
    pub budget: Budget,
    pub reserve: Reserve,
}

impl Declared {
    /// Lays a table's settings over these. It may hold `keys`, and `reserve`.
    pub(super) fn overlay(
        &mut self,
        table: &toml::Table,
        keys: &'static [Key],
    ) -> Result<(), FileError> {
        for (key, value) in file::settings_in(table.clone())? {
            let set = match key {
                Key::Reserve => self.reserve.assign(value.as_ref()),
                _ if keys.contains(&key) => self.budget.set(key, &value),
                _ => return Err(FileError::NotHere(key.name(), keys)),
            };
            set.map_err(|cause| FileError::Invalid(key.name(), abridged(&value), cause))?;
        }
        Ok(())
    }
}

/// `team=limit=8GiB:reserve=1GiB@team/job=limit=2GiB@`, which no shell needs quotes for.
pub(super) fn spell<'a>(groups: impl Iterator<Item = (&'a String, &'a Declared)>) -> String {
    let of_group = |(name, table): (&String, &Declared)| {
        let mut settings = table.budget.spelled();
        if table.reserve != Reserve::default() {
            settings.insert(Key::Reserve.name().into(), table.reserve.to_string());
        }
        let settings: Vec<_> = settings
            .iter()
            .map(|(key, it)| format!("{key}={it}"))
            .collect();
        format!("{name}={}@", settings.join(":"))
    };
    groups.map(of_group).collect()
}

fn parse(mut text: &str) -> Result<BTreeMap<String, Declared>, ValueError> {
    let mut groups = BTreeMap::<String, Declared>::new();
    while !text.is_empty() {
        let (name, rest) = text.split_once('=').ok_or(ValueError::GroupName)?;
        let (settings, rest) = rest.split_once('@').unwrap_or((rest, ""));
        let table = groups.entry(check_group_name(name)?.into()).or_default();
        for setting in settings.split_terminator(':') {
            let (key, value) = setting.split_once('=').unwrap_or((setting, ""));
            match Key::named(key).ok_or_else(|| ValueError::NotOfGroup(abridged(key)))? {
                Key::Reserve => table.reserve.assign(value.as_ref())?,
                key => table.budget.set(key, value)?,
            }
        }
        text = rest;
    }
    Ok(groups)
}

/// The groups that the variable has `carried`, over them those of the user's `own` file, and over
/// all those of the machine's.
pub(super) fn read(
    carried: Option<&OsString>,
    own: Option<(&Path, toml::Table)>,
) -> Result<BTreeMap<String, Declared>, SettingsError> {
    let system = Path::new(SYSTEM_FILE);
    let is_read = own.as_ref().is_some_and(|(path, _)| *path == system);
    let mut files = Vec::from_iter(own);
    if !is_read {
        let mut table =
            file::read_system().map_err(|cause| SettingsError::File(system.into(), cause))?;
        files.push((system, file::take_groups(&mut table)));
    }
    let carried = carried.map(|it| it.to_string_lossy()).unwrap_or_default();
    let mut groups = parse(&carried).map_err(SettingsError::Declared)?;
    for (path, tables) in files {
        for (name, table) in tables {
            let mut declare = || {
                check_group_name(&name)?;
                let table = table.as_table().ok_or(FileError::GroupShape)?;
                groups
                    .entry(name.clone())
                    .or_default()
                    .overlay(table, Key::OF_GROUP)
            };
            let under = |cause| FileError::Under("group", abridged(&name), Box::new(cause));
            declare().map_err(|cause| SettingsError::File(path.into(), under(cause)))?;
        }
    }
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_come_back_as_they_were_spelled() {
        let text = "a@b:c=limit=6GiB,1=50%:reserve=1GiB@a@b:c/empty=@";
        let groups = parse(text).unwrap();
        assert_eq!(Vec::from_iter(groups.keys()), ["a@b:c", "a@b:c/empty"]);
        assert_eq!(spell(groups.iter()), text);
        for damaged in [
            "team",
            "team=limt=1GiB",
            "team=limit=8",
            "team=log=off",
            "=@",
        ] {
            assert!(parse(damaged).is_err(), "{damaged}");
        }
    }
}
