//! Starts the policy on first use. If it cannot start, neither can CUDA.

use tracing::error;
use vramcap_core::settings::{Settings, SettingsError, UserBudget};
use vramcap_report::Report;

use super::Call;
use super::entry::{guarded, is_inside_hook};
use crate::driver::Outcome;
use crate::driver::abi::{
    CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_INITIALIZED, CUDA_ERROR_OUT_OF_MEMORY, CUdevice,
};
use crate::guest::lifetime::{self, ProcessState};
use crate::guest::{caller, log, startup};
use crate::policy::Process;

/// An error is kept as its message, which the C API gives out.
struct Started(Result<Process, String>);

// SAFETY: nothing else implements the trait.
unsafe impl ProcessState for Started {}

fn start(settings: Result<(Settings, UserBudget), SettingsError>) -> Started {
    let started = match settings {
        Ok((settings, policy)) => Process::start(settings, policy).map_err(|it| it.to_string()),
        Err(error) => Err(error.to_string()),
    };
    match &started {
        Ok(_) => lifetime::at_exit(finish),
        Err(cause) => log::say(cause),
    }
    Started(started)
}

extern "C" fn finish() {
    let finish = |process: &Process| {
        // A signal handler that exits may have interrupted a hook, which holds its locks.
        if !is_inside_hook() {
            guarded(|| process.finish());
        }
        let save = |path| Report::save(process.member.ledger(), path);
        match guarded(|| process.settings.report.as_deref().map_or(Ok(()), save)) {
            Some(Ok(())) => {}
            Some(Err(cause)) => error!("{cause}"),
            None => error!("the report could not be made"),
        }
    };
    existing_process().into_iter().for_each(finish);
}

/// An error is why vramcap could not start.
pub fn process() -> Result<&'static Process, &'static str> {
    let started = Started::existing().unwrap_or_else(|| {
        caller::prepare();
        let settings = Settings::load_over(&[], startup::variables());
        let settings = settings.and_then(|settings| Ok((settings, UserBudget::load()?)));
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
pub fn existing_process() -> Option<&'static Process> {
    Started::existing()?.0.as_ref().ok()
}

/// Makes a request for `size`, and tells the tracer how it ended.
pub(super) fn traced(
    size: u64,
    address: impl FnOnce() -> u64,
    request: impl FnOnce(&'static Process) -> Outcome,
) -> Outcome {
    let process = started_process()?;
    let result = request(process);
    process.trace.asked(result, size, address);
    result
}

/// Runs `handle` if there is anything on record, and otherwise just the call.
pub(super) fn if_started(
    call: impl Call,
    handle: impl FnOnce(&'static Process) -> Outcome,
) -> Outcome {
    existing_process().map_or_else(call, handle)
}

/// The same for a call that may give memory back.
pub(super) fn if_started_to_free(
    call: impl Call,
    handle: impl FnOnce(&'static Process) -> Outcome,
) -> Outcome {
    existing_process().inspect(|it| it.reclaimer.before_shrinking());
    if_started(call, handle)
}

/// Makes the call, and if it succeeds tells whatever is on record.
pub(super) fn after(call: impl Call, tell: impl FnOnce(&'static Process)) -> Outcome {
    call().map(|()| existing_process().map_or((), tell))
}

/// Records it if `outcome` is the driver's running out of memory, on `device` or else in the current
/// context. It is for calls that ask for no block.
pub(super) fn watched(device: Option<CUdevice>, outcome: Outcome) -> Outcome {
    if let (Err(code), Some(process)) = (outcome, existing_process()) {
        process.requests.call_failed(device, code);
    }
    outcome
}

/// The handler of a call that is hooked for that alone.
pub(super) fn watch(call: impl Call) -> Outcome {
    watched(None, call())
}

pub(super) fn init(call: impl Call) -> Outcome {
    let process = process().map_err(|_| CUDA_ERROR_INVALID_VALUE)?;
    call()?;
    process.trace.start();
    process
        .start
        .after_init()
        .inspect_err(|cause| log::say(cause.as_refusal()))
        .map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)
}
