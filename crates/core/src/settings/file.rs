//! Reads a config file into keys and their text, however an editor saved it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::{Table, Value};

use crate::key::Key;
use crate::per_device::Selector;
use crate::size::MIB;
use crate::text::abridged;

pub const SYSTEM_FILE: &str = "/etc/vramcap/config.toml";
/// Far more than a machine has; every program that uses CUDA pays for reading them.
const MAX_DEVICE_TABLES: usize = 256;

/// The file's settings, weakest first: a `[device.N]` table overrides the top level.
pub fn read(path: &Path) -> Result<Vec<(Key, String)>, String> {
    let mut table = read_table(path)?;
    if table.remove("user").is_some() && path != Path::new(SYSTEM_FILE) {
        return Err(format!(
            "[user] tables are the machine's policy, and count only in {SYSTEM_FILE}"
        ));
    }
    settings_in(table)
}

pub(super) fn read_table(path: &Path) -> Result<Table, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MIB + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MIB {
        return Err("it is larger than 1 MiB".into());
    }
    parse(&decode(&bytes).ok_or("it is neither UTF-8 nor UTF-16 text")?)
}

fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).ok()?,
    };
    let text = text.trim_start_matches('\u{feff}');
    Some(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn parse(text: &str) -> Result<Table, String> {
    text.parse().map_err(|error| describe(&error, text))
}

pub(super) fn settings_in(mut table: Table) -> Result<Vec<(Key, String)>, String> {
    let devices = table.remove("device");
    let mut settings = entries(&table)?;
    let Some(devices) = devices else {
        return Ok(settings);
    };
    const SHAPE: &str = "device holds a table for each card, such as [device.0]";
    let devices = devices.as_table().ok_or(SHAPE)?;
    if devices.len() > MAX_DEVICE_TABLES {
        return Err(format!("it names more than {MAX_DEVICE_TABLES} devices"));
    }
    for (device, table) in devices {
        let table = table.as_table().ok_or(SHAPE)?;
        let device = Selector::parse(device)?;
        for (key, value) in entries(table)? {
            if !key.is_per_device() {
                return Err(format!(
                    "{} cannot be set under [device.{device}]",
                    key.name()
                ));
            }
            if value.contains(',') {
                return Err(format!(
                    "{} under [device.{device}] takes one size, with no comma",
                    key.name()
                ));
            }
            settings.push((key, format!("{device}={value}")));
        }
    }
    Ok(settings)
}

fn entries(table: &Table) -> Result<Vec<(Key, String)>, String> {
    let entry = |(name, value): (&String, &Value)| {
        let name = &abridged(name);
        let key = match Key::named(name) {
            Some(Key::Config) => return Err("one config file cannot name another".into()),
            Some(key) => key,
            None if value.is_table() => {
                return Err(format!(
                    "unknown table {name:?}; only [device.N] and [user.NAME] tables are known"
                ));
            }
            None => {
                let nearest = Key::nearest(name).0.name();
                return Err(format!("unknown key {name:?}; did you mean {nearest:?}?"));
            }
        };
        match value {
            Value::String(text) => Ok((key, text.clone())),
            Value::Boolean(truth) if key.value_name() == "BOOL" => Ok((key, truth.to_string())),
            Value::Integer(number) => Ok((key, number.to_string())),
            Value::Float(number) => Ok((key, format!("{number:?}"))),
            other => Err(format!(
                "{name} must be text in quotes, not {}",
                other.type_str()
            )),
        }
    };
    table.iter().map(entry).collect()
}

/// A syntax error on one line, with the line that it is about.
fn describe(error: &toml::de::Error, text: &str) -> String {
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
    format!("line {} ({}): {cause}", index + 1, abridged(line.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_encodings_read_alike() {
        let text = "\u{feff}limit = \"8GiB\"\r\n[device.1]\r\nlimit = \"4GiB\"\r\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &little[2..], &big] {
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
            assert!(error.contains(cause), "{error}");
        }
    }
}
