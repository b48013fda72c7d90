//! Why a request could not be spilled.

use std::fmt;

use vramcap_core::units::Human;

use crate::driver::abi::*;

#[derive(Clone, Copy)]
pub enum Obstacle {
    Bound {
        needed: u64,
        used: u64,
        bound: u64,
    },
    HostIsFull {
        needed: u64,
        available: u64,
    },
    /// The device has no host memory of the kind that this call needs.
    Unsupported(&'static str),
    NoPinnedMemory(CUresult),
    Driver(CUresult),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bound {
                needed,
                used,
                bound,
            } => {
                let [needed, used, bound] = [needed, used, bound].map(Human);
                write!(
                    out,
                    "it needs {needed} on the host, and {used} of spill {bound} is in use"
                )
            }
            Self::HostIsFull { needed, available } => {
                let [needed, available] = [needed, available].map(Human);
                write!(
                    out,
                    "it needs {needed} on the host, which can give only {available}"
                )
            }
            Self::Unsupported(what) => write!(
                out,
                "the driver offers no {what} here; spill_above can make room by sending plain allocations to the host"
            ),
            Self::NoPinnedMemory(code) => write!(
                out,
                "the driver offers no host VMM here, and not that much pinned memory (error {code})"
            ),
            Self::Driver(code) => write!(out, "the driver failed with error {code}"),
        }
    }
}

/// Whether the driver's answer means that it has no such memory, as opposed to none left.
pub fn is_unsupported(code: CUresult) -> bool {
    [
        CUDA_ERROR_INVALID_VALUE,
        CUDA_ERROR_INVALID_DEVICE,
        CUDA_ERROR_NOT_FOUND,
        CUDA_ERROR_NOT_PERMITTED,
        CUDA_ERROR_NOT_SUPPORTED,
    ]
    .contains(&code)
}
