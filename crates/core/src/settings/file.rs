//! Reads a config file into keys and their text, however an editor saved it.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::Key;
use crate::os;
use crate::units::{MIB, Selector, ValueError, abridged};

pub const SYSTEM_FILE: &str = "/etc/vramcap/config.toml";
/// Far more than a machine has; every program that uses CUDA pays for reading them.
const MAX_DEVICE_TABLES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("{0:?} is a symlink to nothing")]
    Dangling(PathBuf),
    #[error("it is larger than 1 MiB")]
    TooLarge,
    #[error("it is neither UTF-8 text, nor UTF-16 with a byte-order mark; save it as UTF-8")]
    NotText,
    #[error("line {0} ({1}): {2}")]
    Syntax(usize, String, String),
    #[error(
        "unknown table {0:?}; only [device.N], [group.NAME] and [user.NAME] tables are known, and a nested group is written [group.\"team/job\"]"
    )]
    UnknownTable(String),
    #[error("unknown key {0:?}; did you mean {nearest:?}?", nearest = Key::nearest(.0).0.name())]
    UnknownKey(String),
    #[error("one config file cannot name another")]
    NamesAnother,
    #[error("{0} must be text in quotes, not {1}")]
    NotQuoted(&'static str, &'static str),
    #[error("device holds a table for each card, such as [device.0]")]
    DeviceShape,
    #[error("it names more than {MAX_DEVICE_TABLES} devices")]
    TooManyDevices,
    #[error(transparent)]
    Device(#[from] ValueError),
    #[error("{0} cannot be set under [device.{1}]")]
    NotPerDevice(&'static str, Selector),
    #[error("{0} under [device.{1}] takes one size, with no comma")]
    ListPerDevice(&'static str, Selector),
    #[error("[user] tables are the machine's policy, and count only in {SYSTEM_FILE}")]
    UserElsewhere,
    #[error("user holds a table for each user, such as [user.alice] or [user.\"*\"]")]
    UserShape,
    #[error("a reserve is for one user; everybody's would keep the card from everybody")]
    ReserveForAll,
    #[error("a group's settings go in a table of its own, such as [group.team]")]
    GroupShape,
    #[error("{0} cannot be set; {keys} and reserve can", keys = .1.iter().map(|it| it.name()).collect::<Vec<_>>().join(", "))]
    NotHere(&'static str, &'static [Key]),
    #[error("invalid {0} {1:?}: {2}")]
    Invalid(&'static str, String, ValueError),
    #[error("under [{0}.{1}]: {2}")]
    Under(&'static str, String, Box<FileError>),
}

/// The file's settings, weakest first: a `[device.N]` table overrides the top level. Then its groups.
pub fn read(path: &Path) -> Result<(Vec<(Key, String)>, Table), FileError> {
    let mut table = read_table(path)?;
    if table.remove("user").is_some() && path != Path::new(SYSTEM_FILE) {
        return Err(FileError::UserElsewhere);
    }
    let groups = take_groups(&mut table);
    Ok((settings_in(table)?, groups))
}

/// `group` is either these tables or the setting of that name, which is left in place.
pub(super) fn take_groups(table: &mut Table) -> Table {
    let groups = table.get("group").and_then(Value::as_table).cloned();
    groups
        .inspect(|_| _ = table.remove("group"))
        .unwrap_or_default()
}

/// Whether `path`, which is `vramcap/config.toml` in one of the usual places, is sure to hold no
/// settings. In doubt it is read, so that a file which is out of reach is an error, and not no cap.
pub(super) fn is_absent(path: &Path) -> bool {
    let Err(error) = path.symlink_metadata() else {
        return false;
    };
    let Some(nearest) = nearest_existing(path) else {
        return true;
    };
    let is_above_ours = Some(nearest) != path.parent();
    match (nearest.metadata(), error.kind()) {
        (Ok(_), ErrorKind::NotFound) => true,
        (Ok(_), ErrorKind::NotADirectory) => is_above_ours,
        // A process that has changed user often keeps the other's `HOME`.
        (Ok(found), ErrorKind::PermissionDenied) => is_above_ours && found.uid() != os::user_id(),
        _ => false,
    }
}

/// The path itself or the closest folder above it that is there, if only as a symlink.
fn nearest_existing(path: &Path) -> Option<&Path> {
    path.ancestors().find(|it| it.symlink_metadata().is_ok())
}

/// Empty if the machine has no such file.
pub(super) fn read_system() -> Result<Table, FileError> {
    match is_absent(SYSTEM_FILE.as_ref()) {
        true => Ok(Table::new()),
        false => read_table(SYSTEM_FILE.as_ref()),
    }
}

fn read_table(path: &Path) -> Result<Table, FileError> {
    let file = File::open(path).map_err(|error| match nearest_existing(path) {
        Some(link) if error.kind() == ErrorKind::NotFound && !link.exists() => {
            FileError::Dangling(link.into())
        }
        _ => error.into(),
    })?;
    let mut bytes = Vec::new();
    file.take(MIB + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MIB {
        return Err(FileError::TooLarge);
    }
    parse(&decode(&bytes).ok_or(FileError::NotText)?)
}

/// A byte-order mark, if there is one, says which encoding it is.
fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.trim_start_matches('\u{feff}');
    (!is_malformed && !text.contains('\0')).then(|| text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn parse(text: &str) -> Result<Table, FileError> {
    text.parse().map_err(|error| describe(&error, text))
}

pub(super) fn settings_in(mut table: Table) -> Result<Vec<(Key, String)>, FileError> {
    let devices = table.remove("device");
    let mut settings = entries(&table)?;
    let Some(devices) = devices else {
        return Ok(settings);
    };
    let devices = devices.as_table().ok_or(FileError::DeviceShape)?;
    if devices.len() > MAX_DEVICE_TABLES {
        return Err(FileError::TooManyDevices);
    }
    for (device, table) in devices {
        let table = table.as_table().ok_or(FileError::DeviceShape)?;
        let device = Selector::parse(device)?;
        for (key, value) in entries(table)? {
            if !key.is_per_device() {
                return Err(FileError::NotPerDevice(key.name(), device));
            }
            if value.contains(',') {
                return Err(FileError::ListPerDevice(key.name(), device));
            }
            settings.push((key, format!("{device}={value}")));
        }
    }
    Ok(settings)
}

fn entries(table: &Table) -> Result<Vec<(Key, String)>, FileError> {
    let entry = |(name, value): (&String, &Value)| {
        let key = match Key::named(name) {
            Some(Key::Config) => return Err(FileError::NamesAnother),
            Some(key) => key,
            None if value.is_table() => return Err(FileError::UnknownTable(abridged(name))),
            None => return Err(FileError::UnknownKey(abridged(name))),
        };
        match value {
            Value::String(text) => Ok((key, text.clone())),
            Value::Boolean(truth) if key.value_name() == "BOOL" => Ok((key, truth.to_string())),
            Value::Integer(number) => Ok((key, number.to_string())),
            Value::Float(number) => Ok((key, format!("{number:?}"))),
            other => Err(FileError::NotQuoted(key.name(), other.type_str())),
        }
    };
    table.iter().map(entry).collect()
}

/// A syntax error on one line, with the line that it is about.
fn describe(error: &toml::de::Error, text: &str) -> FileError {
    let before = error
        .span()
        .and_then(|span| text.get(..span.start))
        .unwrap_or_default();
    let index = before.matches('\n').count();
    let line = text.lines().nth(index).unwrap_or_default();
    // What a web page or a word processor puts in looks right on the screen.
    let cause = match line.chars().find(|c| !c.is_ascii() && !c.is_alphanumeric()) {
        Some(odd) => format!(
            "{}; the line holds U+{:04X}: retype it with plain spaces and quotes",
            error.message(),
            u32::from(odd)
        ),
        None => error.message().into(),
    };
    FileError::Syntax(index + 1, abridged(line.trim()), cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_encodings_read_alike() {
        let text = "\u{feff}limit = \"8GiB\"\r\n[device.1]\r\nlimit = \"4GiB\"\r\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big] {
            let settings = parse(&decode(bytes).unwrap())
                .and_then(settings_in)
                .unwrap();
            assert_eq!(
                settings,
                [(Key::Limit, "8GiB".into()), (Key::Limit, "1=4GiB".into())]
            );
        }
    }

    #[test]
    fn other_encodings_are_not_guessed_at() {
        assert_eq!(decode(b"l\0i\0m\0"), None);
        assert_eq!(decode(b"label = \"caf\xe9\""), None);
    }

    #[test]
    fn mistakes_name_their_cause() {
        for (text, cause) in [
            ("limt = \"1G\"", "did you mean \"limit\""),
            ("\nlimit = 8GiB", "line 2 (limit = 8GiB)"),
            ("limit =\u{a0}\"1G\"", "U+00A0"),
            ("limit = \u{201c}1G\u{201d}", "U+201C"),
            ("limit = true", "limit must be text"),
            ("[device.0]\ngroup = \"a\"", "group cannot be set under"),
            ("[device]\nlimit = \"1G\"", "[device.0]"),
        ] {
            let error = parse(text).and_then(settings_in).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
