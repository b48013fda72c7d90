//! Finds how much of each kind of request can spill, by making such requests with the cap full.

use std::ptr::null_mut;

use anyhow::{Result, ensure};
use cudarc::driver::sys;
use serde::Serialize;
use vramcap_core::units::MIB;

use super::CAP;
use crate::cards::api::call;
use crate::cards::cuda::{Cuda, FIRST_DEVICE, ON_FIRST_DEVICE};

/// A multiple of any granularity, and of a pool's chunk.
const STEP: u64 = 64 * MIB;
const MARK: u64 = 0x7672_616d_6361_7021;
const READ_WRITE: sys::CUmemAccessDesc = sys::CUmemAccessDesc {
    location: FIRST_DEVICE,
    flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
};

#[derive(Clone, Copy, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum SpillKind {
    /// cudaMalloc
    Plain,
    /// cuMemCreate
    Vmm,
    /// cudaMallocAsync
    Pool,
}

impl SpillKind {
    /// The largest block up to `most` that was granted and held its bytes; 0 if none was.
    pub(super) fn largest(self, most: u64) -> Result<u64> {
        let cuda = Cuda::with_context(0)?;
        cuda.alloc(CAP)?;
        let (mut granted, mut refused) = (0, most / STEP + 1);
        let mut steps = most / STEP;
        while steps > granted {
            if self.holds(&cuda, (steps * STEP) as usize)? {
                granted = steps;
            } else {
                refused = steps;
            }
            steps = granted.midpoint(refused);
        }
        Ok(granted * STEP)
    }

    /// False if the block is refused. One that is granted and does not work is an error.
    fn holds(self, cuda: &Cuda, size: usize) -> Result<bool> {
        let (mut address, mut handle) = (0, 0);
        let made = match self {
            Self::Plain => call!(cuda, sys::cuMemAlloc_v2(&mut address, size)),
            Self::Vmm => call!(
                cuda,
                sys::cuMemCreate(&mut handle, size, &ON_FIRST_DEVICE, 0)
            ),
            Self::Pool => call!(cuda, sys::cuMemAllocAsync(&mut address, size, null_mut())),
        };
        if made.is_err() {
            return Ok(false);
        }
        if let Self::Vmm = self {
            call!(cuda, sys::cuMemAddressReserve(&mut address, size, 0, 0, 0))?;
            call!(cuda, sys::cuMemMap(address, size, 0, handle, 0))?;
            call!(cuda, sys::cuMemSetAccess(address, size, &READ_WRITE, 1))?;
        }
        call!(cuda, sys::cuCtxSynchronize())?;
        for place in [address, address + size as u64 - 8] {
            let (written, mut read) = (MARK, 0u64);
            call!(
                cuda,
                sys::cuMemcpyHtoD_v2(place, (&raw const written).cast(), 8)
            )?;
            call!(cuda, sys::cuMemcpyDtoH_v2((&raw mut read).cast(), place, 8))?;
            ensure!(read == written, "spilled memory did not keep its contents");
        }
        match self {
            Self::Plain => call!(cuda, sys::cuMemFree_v2(address))?,
            Self::Pool => call!(cuda, sys::cuMemFreeAsync(address, null_mut()))?,
            Self::Vmm => {
                call!(cuda, sys::cuMemUnmap(address, size))?;
                call!(cuda, sys::cuMemRelease(handle))?;
                call!(cuda, sys::cuMemAddressFree(address, size))?;
            }
        }
        call!(cuda, sys::cuCtxSynchronize())?;
        Ok(true)
    }
}
