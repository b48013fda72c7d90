//! Streams, and keeping our own calls from breaking a capture.

use super::abi::*;
use super::calls::cuda::*;
use super::{Outcome, context, output};

/// Runs `work` in relaxed capture mode. In any other, even reading a pool's size would
/// invalidate a capture, whichever thread has begun it.
pub fn relaxed<T>(work: impl FnOnce() -> T) -> T {
    let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    let exchanged = cuThreadExchangeStreamCaptureMode(&mut mode).is_ok();
    let result = work();
    if exchanged {
        let _ = cuThreadExchangeStreamCaptureMode(&mut mode);
    }
    result
}

/// Also true of the legacy stream while using it would break a capture.
pub fn is_capturing(stream: CUstream) -> bool {
    match output(|status| cuStreamIsCapturing(stream, status)) {
        Ok(status) => status != CU_STREAM_CAPTURE_STATUS_NONE,
        Err(code) => is_capture_error(code),
    }
}

/// Whether this very stream is in a capture.
pub fn is_captured(stream: CUstream) -> bool {
    output(|status| cuStreamIsCapturing(stream, status))
        .is_ok_and(|it| it != CU_STREAM_CAPTURE_STATUS_NONE)
}

pub fn is_capture_error(code: CUresult) -> bool {
    (CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED..=CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD).contains(&code)
}

/// Lets the driver notice the frees that the stream has completed, without waiting for any.
pub fn poll(stream: CUstream) {
    let _ = relaxed(|| cuStreamQuery(stream));
}

pub fn context_of(stream: CUstream) -> Option<CUcontext> {
    let is_named = stream > CU_STREAM_PER_THREAD;
    is_named
        .then(|| output(|context| cuStreamGetCtx(stream, context)).ok())
        .flatten()
        .or_else(context::current)
}

/// A number that no other living stream of the context has. Each thread's own stream has one handle.
pub fn identity(stream: CUstream) -> usize {
    match stream {
        // SAFETY: pthread_self has no preconditions.
        CU_STREAM_PER_THREAD => unsafe { libc::pthread_self() as usize },
        _ => stream,
    }
}

/// A point in a stream's work.
pub struct Mark(CUevent);

impl Mark {
    pub fn at_end_of(stream: CUstream) -> Outcome<Self> {
        relaxed(|| {
            let event = output(|event| cuEventCreate(event, CU_EVENT_DISABLE_TIMING))?;
            cuEventRecord(event, stream)
                .map(|()| Self(event))
                .inspect_err(|_| Self(event).destroy())
        })
    }

    /// Does not wait.
    pub fn is_reached(&self) -> bool {
        relaxed(|| cuEventQuery(self.0)) != Err(CUDA_ERROR_NOT_READY)
    }

    /// Not `Drop`, because an event ends by itself with its context.
    pub fn destroy(&self) {
        let _ = relaxed(|| cuEventDestroy_v2(self.0));
    }
}
