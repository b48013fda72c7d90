//! Blocks: plain, pitched, managed, stream-ordered and pinned; and their pools.

use vramcap_core::units::Kind;

use super::Call;
use super::arguments::{In, Out, Word};
use super::state::{after, if_started, if_started_to_free, started_process, traced, watch};
use crate::driver::Outcome;
use crate::driver::abi::*;
use crate::policy::Granted;

/// What the driver is expected to round a row to, and what a spilled row is rounded to.
const PITCH_ALIGNMENT: u64 = 512;

impl<T: Word> Out<T> {
    pub(super) fn deliver(self, granted: Granted<u64>) {
        if let Granted::Spilled(value) = granted {
            self.write(value);
        }
    }
}

pub(super) fn allocate<P: Word>(
    call: impl Call,
    pointer: Out<P>,
    size: impl Word,
    kind: Kind,
) -> Outcome {
    if pointer.is_null() {
        return call();
    }
    // A stand-in's address does not fit the legacy ABI.
    let may_spill = kind == Kind::Plain && size_of::<P>() == 8;
    let placed = || call().map(|()| (pointer.read(), size.widen()));
    traced(
        size.widen(),
        || pointer.read(),
        |it| {
            it.requests
                .allocate(size.widen(), kind, may_spill, placed)
                .map(|granted| pointer.deliver(granted))
        },
    )
}

pub(super) fn allocate_pitched<P: Word, S: Word>(
    call: impl Call,
    pointer: Out<P>,
    pitch: Out<S>,
    width: S,
    height: S,
    element_size: u32,
) -> Outcome {
    if pointer.is_null() || pitch.is_null() {
        return call();
    }
    let expected_pitch = width
        .widen()
        .checked_next_multiple_of(PITCH_ALIGNMENT)
        .unwrap_or(u64::MAX);
    let may_spill = size_of::<P>() == 8 && [4, 8, 16].contains(&element_size);
    let size = expected_pitch.saturating_mul(height.widen());
    let placed = || call().map(|()| (pointer.read(), pitch.read().saturating_mul(height.widen())));
    traced(
        size,
        || pointer.read(),
        |it| {
            if let Granted::Spilled(address) =
                it.requests.allocate(size, Kind::Plain, may_spill, placed)?
            {
                pointer.write(address);
                pitch.write(expected_pitch);
            }
            Ok(())
        },
    )
}

pub(super) fn allocate_async(
    call: impl Call,
    pointer: Out<CUdeviceptr>,
    size: usize,
    pool: Option<CUmemoryPool>,
    stream: CUstream,
) -> Outcome {
    if pointer.is_null() {
        return call();
    }
    let placed = || call().map(|()| pointer.read());
    traced(
        size as u64,
        || pointer.read(),
        |it| {
            it.requests
                .allocate_async(size as u64, pool, stream, placed)
                .map(|granted| pointer.deliver(granted))
        },
    )
}

pub(super) fn free(call: impl Call, pointer: impl Word, stream: Option<CUstream>) -> Outcome {
    if_started_to_free(call, |it| {
        it.trace.freeing(pointer.widen(), 0);
        it.requests.free(pointer.widen(), stream, call)
    })
}

pub(super) fn allocate_pinned(call: impl Call, pointer: Out<usize>, size: impl Word) -> Outcome {
    let placed = || call().map(|()| pointer.get().unwrap_or(0));
    if_started(call, |it| it.requests.pin(size.widen(), placed))
}

pub(super) fn pin(call: impl Call, address: usize, size: usize) -> Outcome {
    if_started(call, |it| {
        it.requests.pin(size as u64, || call().map(|()| address))
    })
}

pub(super) fn unpin(call: impl Call, address: usize) -> Outcome {
    if_started(call, |it| it.memory.pinned.remove(address, call))
}

pub(super) fn create_pool(
    call: impl Call,
    pool: Out<CUmemoryPool>,
    properties: In<CUmemPoolProps>,
) -> Outcome {
    let process = started_process()?;
    watch(call)?;
    pool.get()
        .zip(properties.get())
        .map_or(Ok(()), |(pool, properties)| {
            process.requests.pool_created(pool, &properties)
        })
}

pub(super) fn destroy_pool(call: impl Call, pool: CUmemoryPool) -> Outcome {
    if_started_to_free(call, |it| it.memory.pools.destroy(pool, call))
}

pub(super) fn trim(call: impl Call, pool: CUmemoryPool) -> Outcome {
    after(call, |it| it.memory.pools.trimmed(pool))
}

pub(super) fn synchronise(call: impl Call) -> Outcome {
    let call = move || watch(call);
    after(call, |it| {
        it.reclaimer.synchronised();
        it.requests.synchronised();
    })
}
