//! A log of the driver's and NVML's calls, by which anybody outside a process can count them.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::{RacyOnce, complain};

struct Log {
    path: PathBuf,
    program: String,
}

impl Log {
    fn from_env() -> Option<Self> {
        let path = std::env::var_os("VRAMCAP_SIM_CALLS").filter(|path| !path.is_empty())?;
        let program = std::fs::read_to_string("/proc/self/comm").unwrap_or_default();
        Some(Self {
            path: std::path::absolute(path).ok()?,
            program: program.trim_end().replace('\n', " "),
        })
    }
}

/// Appends `PID FUNCTION CARD PROGRAM` to the file that `VRAMCAP_SIM_CALLS` names, if it names one.
pub fn log_call(function: &str, card: Option<usize>) {
    static LOG: RacyOnce<Option<Log>> = RacyOnce::empty();
    static COMPLAINED: AtomicBool = AtomicBool::new(false);
    let Some(Log { path, program }) = LOG.get_or_init(Log::from_env) else {
        return;
    };
    let card = card.map_or("-".into(), |card| card.to_string());
    let line = format!("{} {function} {card} {program}\n", std::process::id());
    // It is opened each time, because the program could close a descriptor that we kept.
    let file = File::options().append(true).create(true).open(path);
    if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes()))
        && !COMPLAINED.swap(true, Relaxed)
    {
        complain(&format!("cannot write VRAMCAP_SIM_CALLS {path:?}: {error}"));
    }
}
