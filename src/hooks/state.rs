//! Starts the policy on first use. If it cannot start, neither can CUDA.

use tracing::error;
use vramcap_core::report::Report;
use vramcap_core::settings::{Policy, Settings, SettingsError};

use super::Call;
use super::entry::guarded;
use crate::driver::Outcome;
use crate::driver::abi::{
    CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_INITIALIZED, CUDA_ERROR_OUT_OF_MEMORY,
};
use crate::guest::lifetime::{self, ProcessState};
use crate::guest::{caller, log, startup};
use crate::policy::Process;

struct Started(Result<Process, String>);

// SAFETY: nothing else implements the trait.
unsafe impl ProcessState for Started {}

fn start(settings: Result<(Settings, Policy), SettingsError>) -> Started {
    let started = settings.map_err(|error| error.to_string());
    let started = started.and_then(|(settings, policy)| Process::start(settings, policy));
    match &started {
        Ok(process) if process.settings.report.is_some() => lifetime::at_exit(write_report),
        Ok(_) => {}
        Err(cause) => log::say(cause),
    }
    Started(started)
}

extern "C" fn write_report() {
    let write = |process: &Process| {
        let saved = Report::save(process.member.ledger(), process.settings.report.as_ref()?);
        saved.inspect_err(|cause| error!("{cause}")).ok()
    };
    if guarded(|| existing_process().map(write)).is_none() {
        error!("the report could not be made");
    }
}

/// An error is why vramcap could not start.
pub fn process() -> Result<&'static Process, &'static str> {
    let started = Started::existing().unwrap_or_else(|| {
        caller::prepare();
        let settings = Settings::load_over(&[], startup::variables());
        let settings = settings.and_then(|settings| Ok((settings, Policy::load()?)));
        Started::get_or_make(|| start(settings))
    });
    started.0.as_ref().map_err(String::as_str)
}

pub fn has_started() -> bool {
    Started::existing().is_some()
}

/// For calls that may take memory, which fail closed.
pub(super) fn started_process() -> Outcome<&'static Process> {
    process().map_err(|_| CUDA_ERROR_NOT_INITIALIZED)
}

/// For calls that only concern what is on record already.
pub(super) fn existing_process() -> Option<&'static Process> {
    Started::existing()?.0.as_ref().ok()
}

/// Runs `handle` if there is anything on record, and otherwise just the call.
pub(super) fn if_started(
    call: impl Call,
    handle: impl FnOnce(&'static Process) -> Outcome,
) -> Outcome {
    existing_process().map_or_else(call, handle)
}

/// Makes the call, and if it succeeds tells whatever is on record.
pub(super) fn after(call: impl Call, tell: impl FnOnce(&'static Process)) -> Outcome {
    call().map(|()| existing_process().map_or((), tell))
}

pub(super) fn init(call: impl Call) -> Outcome {
    let process = process().map_err(|_| CUDA_ERROR_INVALID_VALUE)?;
    call()?;
    process
        .start
        .after_init()
        .inspect_err(|cause| log::say(cause))
        .map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)
}
