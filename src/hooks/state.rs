//! Starts the policy on first use. If it cannot start, neither can CUDA.

use tracing::error;
use vramcap_core::report::Report;

use super::Call;
use super::entry::guarded;
use crate::driver::Outcome;
use crate::driver::abi::{CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_INITIALIZED};
use crate::guest::lifetime::{self, ProcessState};
use crate::guest::{caller, log};
use crate::policy::Process;

struct Started(Result<Process, String>);

// SAFETY: nothing else implements the trait.
unsafe impl ProcessState for Started {
    fn make() -> Self {
        let started = Process::start();
        match &started {
            Ok(process) if process.settings.report.is_some() => lifetime::at_exit(write_report),
            Ok(_) => {}
            Err(cause) => log::say(cause),
        }
        Self(started)
    }
}

/// Writes the ledger as it stands. An enclosing `vramcap run` has the last word.
extern "C" fn write_report() {
    let write = |process: &Process| {
        if let Some(path) = &process.settings.report
            && let Err(cause) = Report::of(process.ledger).and_then(|report| report.write(path))
        {
            error!("cannot write the report to {path:?}: {cause}");
        }
    };
    if guarded(|| existing_process().map(write)).is_none() {
        error!("the report could not be made");
    }
}

/// An error is why vramcap could not start.
pub fn process() -> Result<&'static Process, &'static str> {
    let started = Started::existing().unwrap_or_else(|| {
        caller::prepare();
        Started::get_or_make()
    });
    started.0.as_ref().map_err(String::as_str)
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
    let is_first = Started::existing().is_none();
    let process = process().map_err(|_| CUDA_ERROR_INVALID_VALUE)?;
    call()?;
    if is_first {
        process
            .cards
            .warn_of_unknown_devices(&process.settings.budget);
    }
    Ok(())
}
