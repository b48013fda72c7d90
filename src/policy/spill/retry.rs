//! `spill_on`: a program that answers a refusal by flushing its cache gets that chance first.

use std::cell::Cell;

use vramcap_core::ledger::Kind;
use vramcap_core::settings::SpillOn;

use crate::guest::caller;
use crate::policy::admit::Request;

thread_local! {
    /// The size that this thread was refused on purpose, until the request has been made again.
    static REFUSED: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Whether the request should be refused once before it spills.
pub fn is_due(spill_on: SpillOn, request: &Request) -> bool {
    // With `cudaMallocAsync`, or with no cache, PyTorch does not ask again.
    let is_pytorchs_cache = || {
        request.kind != Kind::Pool
            && std::env::var_os("PYTORCH_NO_CUDA_MEMORY_CACHING").is_none()
            && caller::library(&[], |file| file.starts_with(b"libc10_cuda")) == Some(true)
    };
    REFUSED.get() != Some(request.size)
        && (spill_on == SpillOn::Retry || (spill_on == SpillOn::Auto && is_pytorchs_cache()))
}

pub fn await_again(size: u64) {
    REFUSED.set(Some(size));
}

/// A request has had its last piece.
pub fn request_ended() {
    REFUSED.set(None);
}
