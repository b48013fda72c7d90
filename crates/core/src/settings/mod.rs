//! Settings from flags, variables and a file, strongest first. A bad one is an error, never a
//! default: a mistyped limit must not mean no limit.

mod file;
mod key;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};

pub use key::Key;

use crate::budget::Budget;
use crate::group;
use crate::os;
use crate::per_device::PerDevice;
use crate::text::{abridged, printable};

/// Carries the budgets of the enclosing `vramcap run`s, outermost first, so that an inner one
/// can only tighten them, even where the group has to be made anew.
pub const ENCLOSING_VARIABLE: &str = "VRAMCAP_ENCLOSING";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogLevel {
    Off,
    Error,
    #[default]
    Warn,
    Info,
    Debug,
    Trace,
}

const LOG_LEVELS: [(&str, LogLevel); 6] = [
    ("off", LogLevel::Off),
    ("error", LogLevel::Error),
    ("warn", LogLevel::Warn),
    ("info", LogLevel::Info),
    ("debug", LogLevel::Debug),
    ("trace", LogLevel::Trace),
];
const MANAGED_MODES: [(&str, bool); 2] = [("charge", false), ("ignore", true)];

/// Where a setting came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Flag,
    Variable,
    File(PathBuf),
}

impl Origin {
    /// The place as the user wrote it: `--limit`, `VRAMCAP_LIMIT` or the file's path.
    pub fn describe(&self, key: Key) -> String {
        match self {
            Origin::Flag => format!("--{}", key.flag()),
            Origin::Variable => key.variable(),
            Origin::File(path) => printable(&path.to_string_lossy()),
        }
    }
}

/// One line that names the setting and the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingsError(String);

impl fmt::Display for SettingsError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&printable(&self.0))
    }
}

impl std::error::Error for SettingsError {}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub budget: Budget,
    /// See [`ENCLOSING_VARIABLE`].
    pub enclosing: Vec<Budget>,
    /// No size means `auto`.
    pub overhead: PerDevice,
    pub ignore_managed: bool,
    pub group: Option<String>,
    pub state_dir: PathBuf,
    pub report: Option<PathBuf>,
    pub log: LogLevel,
    pub log_file: Option<PathBuf>,
    /// The file that was read, if any.
    pub config: Option<PathBuf>,
    /// The strongest source of each setting that is not at its default.
    pub origins: BTreeMap<Key, Origin>,
}

impl Settings {
    /// This process's settings, with `flags` on top.
    pub fn load(flags: &[(Key, OsString)]) -> Result<Self, SettingsError> {
        // A setuid program must not be steered by whoever starts it.
        let trusted = !os::is_secure_exec();
        Self::from_sources(flags, &std::env::vars_os().filter(|_| trusted).collect())
    }

    pub fn from_sources(
        flags: &[(Key, OsString)],
        environment: &BTreeMap<OsString, OsString>,
    ) -> Result<Self, SettingsError> {
        let variable = |name: &str| {
            let value = environment.get(OsStr::new(name))?;
            (!value.as_encoded_bytes().trim_ascii().is_empty()).then_some(value)
        };
        refuse_misspelt_variables(
            environment
                .keys()
                .filter_map(|name| name.to_str().filter(|name| variable(name).is_some())),
        )?;
        let variables = Key::ALL
            .iter()
            .filter_map(|key| Some((*key, variable(&key.variable())?, Origin::Variable)));
        let given: Vec<_> = variables
            .chain(flags.iter().map(|(key, value)| (*key, value, Origin::Flag)))
            .collect();

        let mut settings = Self {
            state_dir: group::default_state_dir(),
            ..Self::default()
        };
        let named = given.iter().rev().find(|(key, ..)| *key == Key::Config);
        let user_dir = variable("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(variable("HOME")?).join(".config")));
        settings.config = named.map(|(_, path, _)| PathBuf::from(path)).or_else(|| {
            let folders = user_dir.into_iter().chain([PathBuf::from("/etc")]);
            folders
                .map(|folder| folder.join("vramcap/config.toml"))
                .find(|path| path.exists())
        });
        if let Some(path) = settings.config.clone() {
            let entries = file::read(&path)
                .map_err(|cause| SettingsError(format!("config file {path:?}: {cause}")))?;
            for (key, value) in entries {
                settings.set(key, value.as_ref(), Origin::File(path.clone()))?;
            }
        }
        for (key, value, origin) in given {
            settings.set(key, value, origin)?;
        }
        if let Some(text) = variable(ENCLOSING_VARIABLE) {
            let budgets = text
                .to_string_lossy()
                .split('|')
                .map(str::parse)
                .collect::<Result<_, _>>();
            settings.enclosing = budgets
                .map_err(|cause| SettingsError(format!("invalid {ENCLOSING_VARIABLE}: {cause}")))?;
        }
        Ok(settings)
    }

    fn set(&mut self, key: Key, value: &OsStr, origin: Origin) -> Result<(), SettingsError> {
        self.assign(key, value).map_err(|cause| {
            let place = origin.describe(key);
            let value = abridged(&value.to_string_lossy());
            SettingsError(format!(
                "invalid {} {value:?} (from {place}): {cause}",
                key.name()
            ))
        })?;
        self.origins.insert(key, origin);
        Ok(())
    }

    fn assign(&mut self, key: Key, value: &OsStr) -> Result<(), String> {
        let text = value.to_string_lossy();
        let path = || absolute_path(value);
        match key {
            Key::Overhead => self
                .overhead
                .overlay(PerDevice::parse(&text, key.grammar())?),
            Key::Managed => self.ignore_managed = choose(&text, &MANAGED_MODES)?,
            Key::Group => self.group = Some(group::check_name(&text)?.to_owned()),
            Key::StateDir => self.state_dir = path()?,
            Key::Report => self.report = Some(path()?),
            Key::Log => self.log = choose(&text, &LOG_LEVELS)?,
            Key::LogFile => self.log_file = Some(path()?),
            Key::Config => self.config = Some(path()?),
            _ => self.budget.set(key, &text)?,
        }
        Ok(())
    }

    /// The value in force, as it would be written; none where there is no value.
    pub fn value(&self, key: Key) -> Option<OsString> {
        let value: OsString = match key {
            Key::Overhead => self.overhead.spell(key.grammar()).into(),
            Key::Managed => word_for(self.ignore_managed, &MANAGED_MODES)?.into(),
            Key::Group => self.group.clone()?.into(),
            Key::StateDir => self.state_dir.clone().into(),
            Key::Report => self.report.clone()?.into(),
            Key::Log => word_for(self.log, &LOG_LEVELS)?.into(),
            Key::LogFile => self.log_file.clone()?.into(),
            Key::Config => self.config.clone()?.into(),
            _ => self.budget.spell(key).into(),
        };
        (!value.is_empty()).then_some(value)
    }

    /// The variables that give another process these settings.
    pub fn variables(&self) -> Vec<(String, OsString)> {
        let given = self
            .origins
            .keys()
            .filter_map(|key| Some((key.variable(), self.value(*key)?)));
        let budgets: Vec<String> = self.enclosing.iter().map(Budget::to_string).collect();
        let enclosing = (!budgets.is_empty())
            .then(|| (ENCLOSING_VARIABLE.to_owned(), budgets.join("|").into()));
        given.chain(enclosing).collect()
    }

    /// The budget that a group gets if this process is the one to make it.
    pub fn founding_budget(&self) -> &Budget {
        self.enclosing.first().unwrap_or(&self.budget)
    }
}

/// Absolute, because the program may change its working directory.
fn absolute_path(value: &OsStr) -> Result<PathBuf, String> {
    if value.as_encoded_bytes().contains(&0) {
        return Err("a path cannot hold a NUL character".into());
    }
    if Path::new(value).starts_with("~") {
        return Err("only a shell expands ~: write the whole path".into());
    }
    std::path::absolute(value).map_err(|error| error.to_string())
}

/// `VRAMCAP_LIMT` would leave a program uncapped. Names far from any setting are someone else's.
fn refuse_misspelt_variables<'a>(
    names: impl Iterator<Item = &'a str>,
) -> Result<(), SettingsError> {
    for name in names {
        let Some(suffix) = name.strip_prefix("VRAMCAP_") else {
            continue;
        };
        let (key, distance) = Key::nearest(suffix);
        if distance <= 1 && name != key.variable() {
            let nearest = key.variable();
            return Err(SettingsError(format!(
                "unknown variable {name}; did you mean {nearest}?"
            )));
        }
    }
    Ok(())
}

fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices
        .iter()
        .find(|(word, _)| text.trim().eq_ignore_ascii_case(word));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
        format!("expected one of {}", words.join(", "))
    })
}

fn word_for<T: PartialEq>(value: T, choices: &[(&'static str, T)]) -> Option<&'static str> {
    choices
        .iter()
        .find(|(_, choice)| *choice == value)
        .map(|(word, _)| *word)
}
