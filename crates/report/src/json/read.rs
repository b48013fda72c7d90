//! Reading a report, which may come from anywhere.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;
use serde_json::error::Category;

use super::{FORMAT_VERSION, Report, migrate};
use vramcap_core::units::{Human, MIB};

/// Several times what the most cards and the longest timeline come to.
pub const MAX_BYTES: u64 = 64 * MIB;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{0}")]
    Io(io::Error),
    #[error("it is not a vramcap report: it is larger than {most}", most = Human(MAX_BYTES))]
    TooLarge,
    #[error("it is empty")]
    Empty,
    #[error("it is truncated: the JSON stops before its end")]
    Truncated,
    #[error("it is not a vramcap report; `vramcap run --report FILE -- CMD` writes one")]
    Foreign,
    #[error(
        "it has format {0}, which is newer than the format {FORMAT_VERSION} that this vramcap \
         reads; upgrade vramcap"
    )]
    Newer(u64),
    #[error("it is damaged: {0}")]
    Damaged(serde_json::Error),
}

/// What every format has, so that a newer report is never mistaken for a damaged one.
#[derive(Deserialize)]
struct Header {
    format_version: u64,
    devices: Option<serde::de::IgnoredAny>,
    vramcap_version: Option<String>,
}

impl Report {
    pub fn read(path: &Path) -> Result<Self, ReadError> {
        let mut json = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut json))
            .map_err(ReadError::Io)?;
        Self::parse(&json)
    }

    /// Checks the form only: the figures need not add up.
    pub fn parse(json: &[u8]) -> Result<Self, ReadError> {
        if json.len() as u64 > MAX_BYTES {
            return Err(ReadError::TooLarge);
        }
        // A BOM overrides UTF-8: `>` in Windows PowerShell writes UTF-16.
        let (json, ..) = encoding_rs::UTF_8.decode(json);
        match json.trim_ascii_start().bytes().next() {
            None => return Err(ReadError::Empty),
            Some(b'{') => {}
            Some(_) => return Err(ReadError::Foreign),
        }
        let header: Header =
            serde_json::from_str(&json).map_err(|error| match error.classify() {
                Category::Eof => ReadError::Truncated,
                Category::Syntax => ReadError::Damaged(error),
                Category::Data | Category::Io => ReadError::Foreign,
            })?;
        match header.format_version {
            _ if header.vramcap_version.is_none() && header.devices.is_none() => {
                Err(ReadError::Foreign)
            }
            0 => Err(ReadError::Foreign),
            1..=FORMAT_VERSION => {
                let mut report = serde_json::from_str(&json).map_err(ReadError::Damaged)?;
                migrate::bring_up_to_date(&mut report);
                Ok(report)
            }
            newer => Err(ReadError::Newer(newer)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    fn a_report_opens_in_each_encoding_that_has_a_bom() {
        let report = Report {
            format_version: FORMAT_VERSION,
            command: vec!["é 😀".into()],
            ..Report::default()
        };
        let text = format!("\u{feff}{}\r\n", serde_json::to_string(&report).unwrap());
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big] {
            assert_eq!(Report::parse(bytes).unwrap(), report);
        }
    }

    #[test]
    fn a_report_cut_anywhere_is_called_truncated() {
        let report = Report {
            format_version: FORMAT_VERSION,
            command: vec!["é \"quoted\"".into()],
            devices: vec![Device::default()],
            ..Report::default()
        };
        let json = serde_json::to_vec_pretty(&report).unwrap();
        assert_eq!(Report::parse(&json).unwrap(), report);
        for length in 1..json.len() {
            let cut = Report::parse(&json[..length]);
            assert!(
                matches!(cut, Err(ReadError::Truncated)),
                "{length}: {cut:?}"
            );
        }
    }
}
