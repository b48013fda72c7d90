//! `--trace`: takes what the Python hook has found into a report.

use std::cmp::Reverse;

use serde::Deserialize;
use vramcap_report::{Report, Trace};

use vramcap_core::settings::LogLevel;

use super::inbox::Inbox;

use crate::stderr::say;

/// For each card.
const MOST_TRACES: usize = 32;
pub const VARIABLE: &str = "VRAMCAP_TRACE";
const NOTHING_TRACED: &str =
    "--trace saw no Python process take GPU memory. It needs Python 3.9 or later.";

#[derive(Clone, Copy, clap::Args)]
pub struct Tracing {
    /// Put GPU memory down to lines of Python; this runs code of ours in each Python process
    #[arg(long, env = VARIABLE, value_parser = clap::builder::FalseyValueParser::new())]
    pub trace: bool,
}

impl Tracing {
    /// Says so, and notes it in the report, if GPU memory was used and none of it was traced.
    pub fn check(self, report: &mut Report, log: LogLevel) {
        if self.trace && !is_in(report) && report.devices.iter().any(|it| it.peak > 0) {
            report.notes.push(NOTHING_TRACED.into());
            if log >= LogLevel::Warn {
                say(NOTHING_TRACED);
            }
        }
    }
}

#[derive(Deserialize)]
struct OnCard {
    /// The hex digits of the card's UUID.
    uuid: String,
    #[serde(flatten)]
    trace: Trace,
}

/// Adds the deaths, and of the traces those that failed, and then the largest.
pub fn add<'a>(report: &mut Report, inboxes: impl IntoIterator<Item = &'a Inbox>) {
    let inboxes = Vec::from_iter(inboxes);
    report.died_out_of_memory = inboxes.iter().flat_map(|it| it.deaths()).collect();
    let files = inboxes.iter().flat_map(|it| it.read_all("trace"));
    let parse = |json: Vec<u8>| serde_json::from_slice::<Vec<OnCard>>(&json).unwrap_or_default();
    for OnCard { uuid, trace } in files.flat_map(parse) {
        let mut devices = report.devices.iter_mut();
        let device = devices.find(|it| it.uuid.replace('-', "").ends_with(&uuid));
        // A nested run's processes write to two inboxes.
        if let Some(device) = device.filter(|it| !it.traces.contains(&trace)) {
            device.traces.push(trace);
            let failed_at = |it: &Trace| it.failure.as_ref().map(|it| it.at_unix_ms);
            device
                .traces
                .sort_by_key(|it| Reverse((failed_at(it), it.peak.live)));
            device.traces.truncate(MOST_TRACES);
        }
    }
}

pub fn is_in(report: &Report) -> bool {
    report.devices.iter().any(|it| !it.traces.is_empty())
}
