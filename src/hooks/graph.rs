//! Graphs, and the captures that make them.

use super::Call;
use super::arguments::Out;
use super::state::{existing_process, if_started, started_process};
use crate::driver::Outcome;
use crate::driver::abi::*;

pub(super) fn instantiate(
    call: impl Call,
    executable: Out<CUgraphExec>,
    graph: CUgraph,
) -> Outcome {
    started_process()?
        .graphs
        .instantiate(graph, false, || call().map(|()| executable.read() as usize))
}

pub(super) fn instantiate_with(
    call: impl Call,
    executable: Out<CUgraphExec>,
    graph: CUgraph,
    parameters: Out<CUDA_GRAPH_INSTANTIATE_PARAMS>,
) -> Outcome {
    let Some(given) = parameters.get() else {
        return call();
    };
    let uploads = given.flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD != 0;
    let reached_driver = std::cell::Cell::new(false);
    let result = started_process()?.graphs.instantiate(graph, uploads, || {
        reached_driver.set(true);
        call().map(|()| executable.read() as usize)
    });
    if !reached_driver.get() {
        parameters.set(CUDA_GRAPH_INSTANTIATE_PARAMS {
            hErrNode_out: 0,
            result_out: CUDA_GRAPH_INSTANTIATE_ERROR,
            ..given
        });
    }
    result
}

pub(super) fn launch(call: impl Call, executable: CUgraphExec) -> Outcome {
    if_started(call, |it| it.graphs.launch(executable, call))
}

pub(super) fn destroy(call: impl Call, executable: CUgraphExec) -> Outcome {
    if_started(call, |it| it.graphs.destroy(executable, call))
}

pub(super) fn trim(call: impl Call, device: CUdevice) -> Outcome {
    if_started(call, |it| it.graphs.trim_by(device, call))
}

/// Freeing a spilled block waits for its context, which would break a capture.
pub(super) fn begin_capture(call: impl Call) -> Outcome {
    if_started(call, |it| {
        it.spill.blocks.capture_began();
        call().inspect_err(|_| it.spill.blocks.capture_ended())
    })
}

pub(super) fn end_capture(call: impl Call) -> Outcome {
    let result = call();
    // Of the capture errors, only being on the wrong thread leaves the capture going.
    if result.err().is_none_or(|code| {
        (CUDA_ERROR_STREAM_CAPTURE_INVALIDATED..CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)
            .contains(&code)
    }) {
        existing_process().inspect(|it| it.spill.blocks.capture_ended());
    }
    result
}
