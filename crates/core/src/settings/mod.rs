//! Settings from flags, variables and a file, strongest first. A bad one is an error, never a
//! default: a mistyped limit must not mean no limit.

mod budget;
mod declared;
mod file;
mod from_run;
mod key;
mod limits;
mod user_budget;
mod value;
pub mod warnings;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

pub use budget::Budget;
pub use declared::{DECLARED_VARIABLE, Declared};
pub use file::{FileError, SYSTEM_FILE};
pub use from_run::{FromRun, RUN_VARIABLE};
pub use key::Key;
use key::with_settings;
pub use limits::{Limits, UNLIMITED};
pub use user_budget::{FollowedPolicy, UserBudget};
use value::Value;
pub use value::{LogLevel, Managed, Overhead, Reserve, SpillOn, Vmm};

use crate::os::{self, HOST_FILE, Host};
use crate::units::{Label, ValueError, abridged, lineage, printable};

/// Carries the budgets of the enclosing `vramcap run`s, outermost first, so that an inner one
/// can only tighten them, even where the group has to be made anew.
pub const ENCLOSING_VARIABLE: &str = "VRAMCAP_ENCLOSING";

/// What `vramcap env` sets after an error. A shell ignores its exit status, and would go on uncapped.
pub const ENV_FAILED_VARIABLE: &str = "VRAMCAP_ENV_FAILED";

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
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("config file {0:?}: {cause}", cause = printable(&.1.to_string()))]
    File(PathBuf, FileError),
    #[error("invalid {} {value:?} (from {}): {cause}", .key.name(), .origin.describe(*.key))]
    Invalid {
        key: Key,
        value: String,
        origin: Origin,
        cause: ValueError,
    },
    #[error(
        "`vramcap env` failed, so there is no cap to run under: correct that command and apply it \
         again, or unset {ENV_FAILED_VARIABLE}"
    )]
    EnvFailed,
    #[error("unknown variable {0}; did you mean {1}?")]
    Misspelt(String, String),
    #[error("invalid {ENCLOSING_VARIABLE}: {0}")]
    Enclosing(ValueError),
    #[error("invalid {DECLARED_VARIABLE}: {0}")]
    Declared(ValueError),
    #[error("cannot read {HOST_FILE}, which holds this container's settings: {0}")]
    Host(&'static std::io::Error),
    #[error("invalid {RUN_VARIABLE}: {0}")]
    FromRun(serde_json::Error),
}

/// Where a user's groups live unless `state_dir` says otherwise.
pub fn default_state_dir(user: u32) -> PathBuf {
    let around = match Host::is_out_of_reach() {
        true => os::SHARED_MEMORY.as_ref(),
        false => os::shared_memory(),
    };
    around.join(format!("vramcap-{user}"))
}

macro_rules! settings {
    (
        group { $($shared:ident $size:ident $rules:tt $about:literal)* }
        process { $($own:ident $field:ident ($type:ty, $value_name:literal) $help:literal)* }
    ) => {
        #[derive(Clone, Debug, Default)]
        pub struct Settings {
            pub budget: Budget,
            /// See [`ENCLOSING_VARIABLE`].
            pub enclosing: Vec<Budget>,
            pub from_run: FromRun,
            /// By the group's name.
            pub declared: BTreeMap<String, Declared>,
            $(#[doc = $help] pub $field: $type,)*
            /// The strongest source of each setting that is not at its default.
            pub origins: BTreeMap<Key, Origin>,
        }

        impl Settings {
            fn assign(&mut self, key: Key, text: &OsStr) -> Result<(), ValueError> {
                match key {
                    $(Key::$shared)|* => self.budget.set(key, &text.to_string_lossy()),
                    $(Key::$own => self.$field.assign(text),)*
                }
            }

            /// The value in force, as it would be written; none where there is no value.
            pub fn value(&self, key: Key) -> Option<OsString> {
                let text = match key {
                    $(Key::$shared)|* => self.budget.spell(key).into(),
                    $(Key::$own => self.$field.spell(),)*
                };
                (!text.is_empty()).then_some(text)
            }
        }
    };
}
with_settings!(settings);

impl Settings {
    /// This process's settings, with `flags` on top.
    pub fn load(flags: &[(Key, OsString)]) -> Result<Self, SettingsError> {
        Self::load_over(flags, &[])
    }

    /// The same, with `fallback` for the variables that are not set.
    pub fn load_over(
        flags: &[(Key, OsString)],
        fallback: &[(OsString, OsString)],
    ) -> Result<Self, SettingsError> {
        // A setuid program must not be steered by whoever starts it.
        let trusted = !os::is_secure_exec();
        let host = Host::checked().map_err(SettingsError::Host)?;
        let carried = host.iter().flat_map(|it| &it.variables);
        let carried = carried.map(|(name, value)| (name.into(), value.into()));
        // Any other folder would be a way out of the groups that the container was put in.
        let pinned = host
            .filter(|it| it.is_shared)
            .map(|_| Key::StateDir.variable());
        let own = fallback.iter().cloned().chain(std::env::vars_os());
        let own = own.filter(|(name, _)| trusted && pinned.as_ref().is_none_or(|it| name != &**it));
        let mut settings = Self::from_sources(flags, &carried.chain(own).collect())?;
        if Host::is_out_of_reach() {
            settings.state_dir = default_state_dir(os::outer_user_id());
        }
        Ok(settings)
    }

    pub fn from_sources(
        flags: &[(Key, OsString)],
        environment: &BTreeMap<OsString, OsString>,
    ) -> Result<Self, SettingsError> {
        let variable = |name: &str| {
            let value = environment.get(OsStr::new(name))?;
            (!value.as_encoded_bytes().trim_ascii().is_empty()).then_some(value)
        };
        if variable(ENV_FAILED_VARIABLE).is_some() {
            return Err(SettingsError::EnvFailed);
        }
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
            state_dir: default_state_dir(os::outer_user_id()),
            ..Self::default()
        };
        let named = given.iter().rev().find(|(key, ..)| *key == Key::Config);
        let user_dir = variable("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(variable("HOME")?).join(".config")));
        settings.config = named.map(|(_, path, _)| PathBuf::from(path)).or_else(|| {
            let own = user_dir.map(|folder| folder.join("vramcap/config.toml"));
            own.into_iter()
                .chain([SYSTEM_FILE.into()])
                .find(|path| !file::is_absent(path))
        });
        let (path, mut groups) = (settings.config.clone(), None);
        if let Some(path) = &path {
            let (entries, tables) =
                file::read(path).map_err(|cause| SettingsError::File(path.clone(), cause))?;
            for (key, value) in entries {
                settings.set(key, value.as_ref(), Origin::File(path.clone()))?;
            }
            groups = Some((&**path, tables));
        }
        settings.declared = declared::read(variable(DECLARED_VARIABLE), groups)?;
        // A group's own table says more about it than the top of the file does.
        let group = given.iter().rfind(|(key, ..)| *key == Key::Group);
        let group = group.and_then(|(_, name, _)| settings.declared.get(name.to_str()?));
        if let Some(declared) = group.cloned() {
            settings.budget.overlay(declared.budget);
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
            settings.enclosing = budgets.map_err(SettingsError::Enclosing)?;
        }
        if let Some(text) = variable(RUN_VARIABLE) {
            settings.from_run =
                serde_json::from_slice(text.as_encoded_bytes()).map_err(SettingsError::FromRun)?;
        }
        let written_by_run = settings.from_run.report.as_deref();
        let is_inherited = settings.origins.get(&Key::Report) != Some(&Origin::Flag);
        settings
            .report
            .take_if(|path| is_inherited && Some(&*path.to_string_lossy()) == written_by_run);
        Ok(settings)
    }

    pub fn set(&mut self, key: Key, value: &OsStr, origin: Origin) -> Result<(), SettingsError> {
        let invalid = |cause| SettingsError::Invalid {
            key,
            value: abridged(&value.to_string_lossy()),
            origin: origin.clone(),
            cause,
        };
        self.assign(key, value).map_err(invalid)?;
        self.origins.insert(key, origin);
        Ok(())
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
        let groups = self.group.iter().flat_map(|it| lineage(it));
        let declared = declared::spell(groups.filter_map(|it| self.declared.get_key_value(it)));
        let declared = (!declared.is_empty()).then(|| (DECLARED_VARIABLE.into(), declared.into()));
        given.chain(enclosing).chain(declared).collect()
    }

    /// The same for a process that may not find the config file, whose values are all among them.
    pub fn variables_for_elsewhere(&self) -> Vec<(String, OsString)> {
        let mut variables = self.variables();
        variables.retain(|(name, file)| *name != Key::Config.variable() || file == "/dev/null");
        variables
    }

    /// The budget without what only a group's table gives, which an edit of the table may change.
    pub fn given_budget(&self) -> Budget {
        let mut given = self.budget.clone();
        given.retain(|key| self.origins.contains_key(&key));
        given
    }

    /// The user whose group it is, if this process has become another since `run` started it.
    pub fn former_user(&self) -> Option<u32> {
        self.from_run
            .user
            .filter(|user| *user != os::outer_user_id() || Host::is_out_of_reach())
    }

    /// The budget that a group gets if this process is the one to make it.
    pub fn founding_budget(&self) -> &Budget {
        self.enclosing.first().unwrap_or(&self.budget)
    }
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
            return Err(SettingsError::Misspelt(printable(name), key.variable()));
        }
    }
    Ok(())
}
