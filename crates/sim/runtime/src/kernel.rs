//! Registration and launches. Kernels compute nothing, so one kernel of one library stands for all
//! of a program's: the driver still sees each launch, and a capture still gets its node.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use vramcap_sim_api::{Address, Handle, In, Out, Text};

use crate::device;
use crate::driver::Driver;
use crate::errors::{Code, Result};
use crate::layouts::{Dim3, KernelAttributes, Launch};

const MAX_THREADS_PER_BLOCK: u32 = 1;
const SHARED_PER_BLOCK: u32 = 8;
const THREADS_PER_MULTIPROCESSOR: u32 = 39;
const SHARED_PER_MULTIPROCESSOR: u32 = 81;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 106;
const CAPABILITY_MAJOR: u32 = 75;
const CAPABILITY_MINOR: u32 = 76;
/// A launch's arguments are evaluated after its configuration is pushed, and may launch in turn.
const DEEPEST_NESTING: usize = 8;

thread_local! {
    // Arrays, since a `Vec` would be gone by the time that exit handlers launch.
    static PENDING: [Cell<Option<Launch>>; DEEPEST_NESTING] =
        const { [const { Cell::new(None) }; DEEPEST_NESTING] };
}

/// The program only hands the answer back to the functions that `ignore` it.
pub fn register(image: Address) -> u64 {
    image
}

pub fn ignore() -> Result {
    Ok(())
}

pub fn push_configuration(grid: Dim3, block: Dim3, shared: u64, stream: Handle) -> Result {
    PENDING.with(|pending| {
        let slot = pending.iter().find(|slot| slot.get().is_none());
        slot.ok_or(Code::NOT_SUPPORTED)?.set(Some(Launch {
            grid,
            block,
            shared,
            stream,
            ..Launch::default()
        }));
        Ok(())
    })
}

pub fn pop_configuration(
    grid: Out<Dim3>,
    block: Out<Dim3>,
    shared: Out<u64>,
    stream: Out<Handle>,
) -> Result {
    let launch = PENDING.with(|pending| pending.iter().rev().find_map(Cell::take));
    let launch = launch.ok_or(Code::MISSING_CONFIGURATION)?;
    grid.set(launch.grid)?;
    block.set(launch.block)?;
    shared.set(launch.shared)?;
    Ok(stream.set(launch.stream)?)
}

pub fn handle_of(kernel: Out<Handle>, function: Address) -> Result {
    Ok(kernel.set(function)?)
}

/// Loaded at the first launch, as NVIDIA's runtime loads code.
fn the_kernel(d: Driver) -> Result<Handle> {
    static KERNEL: AtomicU64 = AtomicU64::new(0);
    if KERNEL.load(Relaxed) == 0 {
        let library = Out::receive(|library| {
            In::lend(&0, |image| {
                d.cuLibraryLoadData(library, image, 0, 0, 0, 0, 0, 0)
            })
        })?;
        let kernel = Out::receive(|out| d.cuLibraryGetKernel(out, library, Text::of(c"kernel")))?;
        if KERNEL
            .compare_exchange(0, kernel, Relaxed, Relaxed)
            .is_err()
        {
            d.cuLibraryUnload(library)?;
        }
    }
    Ok(KERNEL.load(Relaxed))
}

pub fn launch(
    d: Driver,
    _function: Address,
    grid: Dim3,
    block: Dim3,
    params: Address,
    shared: u64,
    stream: Handle,
) -> Result {
    let (g, b, shared) = (grid, block, shared as u32);
    if [g.x, g.y, g.z, b.x, b.y, b.z].contains(&0) {
        return Err(Code::INVALID_CONFIGURATION);
    }
    let kernel = the_kernel(d)?;
    d.cuLaunchKernel(
        kernel, g.x, g.y, g.z, b.x, b.y, b.z, shared, stream, params, 0,
    )
}

pub fn launch_with_config(
    d: Driver,
    config: In<Launch>,
    function: Address,
    params: Address,
) -> Result {
    let c = config.get()?;
    launch(d, function, c.grid, c.block, params, c.shared, c.stream)
}

pub fn attributes(d: Driver, out: Out<KernelAttributes>, _function: Address) -> Result {
    let device = device::current(d)?;
    let capability = 10 * device::attribute(d, CAPABILITY_MAJOR, device)?
        + device::attribute(d, CAPABILITY_MINOR, device)?;
    // PyTorch picks its kernels by this, and its wheels serve 8.9 with the code for 8.6, and
    // 12.1 with that for 12.0.
    let architecture = match capability {
        89 => 86,
        121 => 120,
        other => other,
    };
    Ok(out.set(KernelAttributes {
        max_threads: device::attribute(d, MAX_THREADS_PER_BLOCK, device)?,
        max_dynamic_shared: device::attribute(d, SHARED_PER_BLOCK, device)?,
        registers: 32,
        ptx_version: architecture,
        binary_version: architecture,
        ..KernelAttributes::default()
    })?)
}

pub fn set_attribute(_function: Address, _attribute: u32, _value: i32) -> Result {
    Ok(())
}

pub fn set_cache(_function: Address, _config: u32) -> Result {
    Ok(())
}

pub fn occupancy(d: Driver, blocks: Out<i32>, _: Address, threads: i32, shared: u64) -> Result {
    if threads <= 0 {
        return Err(Code::INVALID_VALUE);
    }
    let device = device::current(d)?;
    let limit = |attribute| device::attribute(d, attribute, device);
    let by_threads = limit(THREADS_PER_MULTIPROCESSOR)? / threads;
    let by_memory = (limit(SHARED_PER_MULTIPROCESSOR)? as u64 / shared.max(1)) as i32;
    Ok(blocks.set(
        limit(BLOCKS_PER_MULTIPROCESSOR)?
            .min(by_threads)
            .min(by_memory),
    )?)
}

pub fn occupancy_with_flags(
    d: Driver,
    blocks: Out<i32>,
    function: Address,
    threads: i32,
    shared: u64,
    _flags: u32,
) -> Result {
    occupancy(d, blocks, function, threads, shared)
}
