//! Graphs, and the captures that make them.

use std::cell::Cell;

use super::Call;
use super::arguments::Out;
use super::state::{after, if_started, started_process, watch};
use crate::driver::Outcome;
use crate::driver::abi::*;

/// An executable graph takes some memory of its own, as a module does.
pub(super) fn instantiate(
    call: impl Call,
    executable: Out<CUgraphExec>,
    graph: CUgraph,
    upload_in: Option<CUstream>,
) -> Outcome {
    let process = started_process()?;
    let make = || call().map(|()| executable.read() as usize);
    let make = || process.graphs.instantiate(graph, upload_in, make);
    process.lifecycle.load_graph(!executable.is_null(), make)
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
    let reached_driver = &Cell::new(false);
    let call = move || {
        reached_driver.set(true);
        call()
    };
    let result = instantiate(
        call,
        executable,
        graph,
        uploads.then_some(given.hUploadStream),
    );
    if !reached_driver.get() {
        parameters.set(CUDA_GRAPH_INSTANTIATE_PARAMS {
            hErrNode_out: 0,
            result_out: CUDA_GRAPH_INSTANTIATE_ERROR,
            ..given
        });
    }
    result
}

pub(super) fn update(call: impl Call, executable: CUgraphExec, graph: CUgraph) -> Outcome {
    let update = || call().map(|()| executable);
    if_started(call, |it| {
        it.graphs.instantiate(graph, None, update).map(drop)
    })
}

pub(super) fn launch(
    call: impl Call,
    executable: CUgraphExec,
    stream: CUstream,
    only_uploads: bool,
) -> Outcome {
    if_started(call, |it| {
        it.graphs.launch(executable, stream, only_uploads, call)
    })
}

pub(super) fn destroy(call: impl Call, executable: CUgraphExec) -> Outcome {
    if_started(call, |it| {
        it.graphs
            .destroy(executable, call)
            .inspect(|()| it.lifecycle.unloaded(executable))
    })
}

pub(super) fn trim(call: impl Call, device: CUdevice) -> Outcome {
    if_started(call, |it| it.graphs.trim_by(device, call))
}

/// Begins or ends one. Freeing a spilled block waits for its context, which would break a capture.
pub(super) fn capture(call: impl Call, stream: CUstream) -> Outcome {
    if_started(call, |it| {
        it.spill.blocks.change_capture(stream, || watch(call))
    })
}

pub(super) fn destroy_stream(call: impl Call, stream: CUstream) -> Outcome {
    after(call, |it| it.spill.blocks.stream_destroyed(stream))
}
