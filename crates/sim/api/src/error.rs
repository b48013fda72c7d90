//! The `CUresult` codes that the simulated driver gives or can name.

use std::ffi::CStr;

/// What a driver call comes to.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

macro_rules! errors {
    ($($variant:ident $code:literal $name:literal $text:literal,)*) => {
        /// A failing `CUresult`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Error { $($variant = $code,)* }

        impl Error {
            /// The name and the description of a result code.
            pub fn describe(code: i32) -> Option<(&'static CStr, &'static CStr)> {
                match code {
                    0 => Some((c"CUDA_SUCCESS", c"no error")),
                    $($code => Some(($name, $text)),)*
                    _ => None,
                }
            }
        }
    };
}

errors! {
    InvalidValue 1 c"CUDA_ERROR_INVALID_VALUE" c"invalid argument",
    OutOfMemory 2 c"CUDA_ERROR_OUT_OF_MEMORY" c"out of memory",
    NotInitialized 3 c"CUDA_ERROR_NOT_INITIALIZED" c"not initialised",
    Deinitialized 4 c"CUDA_ERROR_DEINITIALIZED" c"shutting down",
    NoDevice 100 c"CUDA_ERROR_NO_DEVICE" c"no device",
    InvalidDevice 101 c"CUDA_ERROR_INVALID_DEVICE" c"no such device",
    InvalidContext 201 c"CUDA_ERROR_INVALID_CONTEXT" c"invalid context",
    FileNotFound 301 c"CUDA_ERROR_FILE_NOT_FOUND" c"file not found",
    OperatingSystem 304 c"CUDA_ERROR_OPERATING_SYSTEM" c"a system call failed",
    InvalidHandle 400 c"CUDA_ERROR_INVALID_HANDLE" c"invalid handle",
    IllegalState 401 c"CUDA_ERROR_ILLEGAL_STATE" c"not possible in this state",
    NotFound 500 c"CUDA_ERROR_NOT_FOUND" c"not found",
    NotReady 600 c"CUDA_ERROR_NOT_READY" c"device not ready",
    IllegalAddress 700 c"CUDA_ERROR_ILLEGAL_ADDRESS" c"illegal memory access",
    PeerEnabled 704 c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED" c"peer access is already on",
    PeerNotEnabled 705 c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED" c"peer access is off",
    ContextDestroyed 709 c"CUDA_ERROR_CONTEXT_IS_DESTROYED" c"context is destroyed",
    Registered 712 c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED" c"already registered",
    NotRegistered 713 c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED" c"not registered",
    LaunchFailed 719 c"CUDA_ERROR_LAUNCH_FAILED" c"launch failed",
    NotPermitted 800 c"CUDA_ERROR_NOT_PERMITTED" c"not permitted",
    NotSupported 801 c"CUDA_ERROR_NOT_SUPPORTED" c"not supported",
    CaptureUnsupported 900 c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED" c"not allowed during capture",
    CaptureInvalidated 901 c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED" c"the capture has failed",
    CaptureMerge 902 c"CUDA_ERROR_STREAM_CAPTURE_MERGE" c"would merge two captures",
    CaptureUnmatched 903 c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED" c"the capture began elsewhere",
    CaptureUnjoined 904 c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED" c"a stream has not rejoined",
    CaptureIsolation 905 c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION" c"would cross a capture's edge",
    CaptureImplicit 906 c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT" c"legacy stream used during capture",
    CapturedEvent 907 c"CUDA_ERROR_CAPTURED_EVENT" c"the event belongs to a capture",
    CaptureWrongThread 908 c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD" c"another thread's capture",
    Unknown 999 c"CUDA_ERROR_UNKNOWN" c"unknown error",
}

impl From<std::io::Error> for Error {
    fn from(_: std::io::Error) -> Self {
        Error::OperatingSystem
    }
}
