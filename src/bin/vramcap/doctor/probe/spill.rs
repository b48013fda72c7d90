//! Finds how much of each kind of request can spill, by making such requests with the cap full.

use anyhow::{Result, ensure};
use serde::Serialize;
use vramcap_core::size::MIB;

use super::CAP;
use super::cuda::{Cuda, ON_FIRST_DEVICE, call};

/// A multiple of any granularity, and of a pool's chunk.
const STEP: u64 = 64 * MIB;
const MARK: u64 = 0x7672_616d_6361_7021;
/// `CUmemAccessDesc`: the first device may read and write.
const READ_WRITE: [i32; 3] = [1, 0, 3];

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
            if self.holds(&cuda, steps * STEP)? {
                granted = steps;
            } else {
                refused = steps;
            }
            steps = granted.midpoint(refused);
        }
        Ok(granted * STEP)
    }

    /// False if the block is refused. One that is granted and does not work is an error.
    fn holds(self, cuda: &Cuda, size: u64) -> Result<bool> {
        let (mut address, mut handle, props) = (0u64, 0u64, ON_FIRST_DEVICE);
        let made = match self {
            Self::Plain => call!(cuda, cuMemAlloc_v2(&raw mut address, size)),
            Self::Vmm => call!(
                cuda,
                cuMemCreate(&raw mut handle, size, props.as_ptr(), 0u64)
            ),
            Self::Pool => call!(cuda, cuMemAllocAsync(&raw mut address, size, 0usize)),
        };
        if made.is_err() {
            return Ok(false);
        }
        if let Self::Vmm = self {
            let access = READ_WRITE;
            call!(
                cuda,
                cuMemAddressReserve(&raw mut address, size, 0u64, 0u64, 0u64)
            )?;
            call!(cuda, cuMemMap(address, size, 0u64, handle, 0u64))?;
            call!(cuda, cuMemSetAccess(address, size, access.as_ptr(), 1u64))?;
        }
        call!(cuda, cuCtxSynchronize())?;
        for place in [address, address + size - 8] {
            let (written, mut read) = (MARK, 0u64);
            call!(cuda, cuMemcpyHtoD_v2(place, &raw const written, 8u64))?;
            call!(cuda, cuMemcpyDtoH_v2(&raw mut read, place, 8u64))?;
            ensure!(read == written, "spilled memory did not keep its contents");
        }
        match self {
            Self::Plain => call!(cuda, cuMemFree_v2(address))?,
            Self::Pool => call!(cuda, cuMemFreeAsync(address, 0usize))?,
            Self::Vmm => {
                call!(cuda, cuMemUnmap(address, size))?;
                call!(cuda, cuMemRelease(handle))?;
                call!(cuda, cuMemAddressFree(address, size))?;
            }
        }
        call!(cuda, cuCtxSynchronize())?;
        Ok(true)
    }
}
