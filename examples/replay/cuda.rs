//! What the replays ask of the driver, through `cudarc`.

use std::fmt;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, CUmemPool_attribute::*, CUresult};

const DEVICE: i32 = 0;
const DEFAULT_STREAM: sys::CUstream = null_mut();
/// `cudarc` panics at a function that the driver lacks, and pools came last of those used here.
const FIRST_WITH_POOLS: i32 = 11_020;

const LOCATION: sys::CUmemLocation = sys::CUmemLocation {
    type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
    __bindgen_anon_1: sys::CUmemLocation_st__bindgen_ty_1 { id: DEVICE },
};
const ON_DEVICE: sys::CUmemAllocationProp = sys::CUmemAllocationProp {
    type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
    requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
    location: LOCATION,
    win32HandleMetaData: null_mut(),
    // SAFETY: the flags are plain numbers.
    allocFlags: unsafe { std::mem::zeroed() },
};
const READ_WRITE: sys::CUmemAccessDesc = sys::CUmemAccessDesc {
    location: LOCATION,
    flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
};

#[derive(Debug)]
pub struct Error {
    function: &'static str,
    code: CUresult,
}

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        self.code == CUresult::CUDA_ERROR_OUT_OF_MEMORY
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let function = self.function.trim_end_matches("_v2");
        if self.is_out_of_memory() {
            write!(out, "{function}: out of memory")
        } else {
            write!(out, "{function}: CUDA error {}", self.code as u32)
        }
    }
}

impl std::error::Error for Error {}

/// Calls the driver, and names the function if it fails.
macro_rules! call {
    ($name:ident $arguments:tt) => {
        // SAFETY: each host pointer in this file comes from a reference of the length given. The
        // driver checks handles and device addresses.
        match unsafe { sys::$name $arguments } {
            CUresult::CUDA_SUCCESS => Ok(()),
            code => Err(Error { function: stringify!($name), code }),
        }
    };
}

/// What `call` writes to its argument.
fn output<T: Default>(call: impl FnOnce(*mut T) -> Result<(), Error>) -> Result<T, Error> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// A `cuMemCreate` handle, and where it is mapped.
pub struct Mapping {
    address: u64,
    size: usize,
    handle: u64,
}

/// Shows that the driver has started.
pub struct Cuda(());

impl Cuda {
    /// Loads the driver, and makes the first device's primary context current.
    pub fn start() -> Result<Self> {
        // SAFETY: the driver is made to be loaded this way.
        let _driver = unsafe { libloading::Library::new("libcuda.so.1") }
            .context("no NVIDIA driver; `vramcap run --simulate SIZE` needs none")?;
        call!(cuInit(0))?;
        let version = output(|out| call!(cuDriverGetVersion(out)))?;
        ensure!(
            version >= FIRST_WITH_POOLS,
            "the driver is older than CUDA 11.2"
        );
        let context = output(|out| call!(cuDevicePrimaryCtxRetain(out, DEVICE)))?;
        call!(cuCtxSetCurrent(context))?;
        Ok(Self(()))
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(u64, u64), Error> {
        let (mut free, mut total) = (0, 0);
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok((free as u64, total as u64))
    }

    pub fn alloc(&self, size: u64) -> Result<u64, Error> {
        output(|out| call!(cuMemAlloc_v2(out, size as usize)))
    }

    /// Allocates what the job keeps to its end, and says so.
    pub fn hold(&self, what: &str, size: u64) -> Result<()> {
        self.alloc(size)
            .with_context(|| format!("{size} bytes for {what}"))?;
        crate::say(format_args!("{} MiB for {what}", size / crate::MIB));
        Ok(())
    }

    pub fn free(&self, address: u64) -> Result<(), Error> {
        call!(cuMemFree_v2(address))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        call!(cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()))
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        call!(cuMemcpyDtoH_v2(
            bytes.as_mut_ptr().cast(),
            address,
            bytes.len()
        ))
    }

    pub fn clear(&self, address: u64, size: usize) -> Result<(), Error> {
        call!(cuMemsetD8_v2(address, 0, size))
    }

    pub fn alloc_async(&self, size: u64) -> Result<u64, Error> {
        output(|out| call!(cuMemAllocAsync(out, size as usize, DEFAULT_STREAM)))
    }

    pub fn free_async(&self, address: u64) -> Result<(), Error> {
        call!(cuMemFreeAsync(address, DEFAULT_STREAM))
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        call!(cuStreamSynchronize(DEFAULT_STREAM))
    }

    fn pool(&self) -> Result<sys::CUmemoryPool, Error> {
        output(|out| call!(cuDeviceGetDefaultMemPool(out, DEVICE)))
    }

    /// Tells the default pool to keep all that it has ever reserved.
    pub fn never_release_pool(&self) -> Result<(), Error> {
        let (pool, attribute) = (self.pool()?, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
        let mut all = u64::MAX;
        call!(cuMemPoolSetAttribute(
            pool,
            attribute,
            (&raw mut all).cast()
        ))
    }

    pub fn pool_reserved(&self) -> Result<u64, Error> {
        let (pool, attribute) = (self.pool()?, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
        output(|out: *mut u64| call!(cuMemPoolGetAttribute(pool, attribute, out.cast())))
    }

    pub fn granularity(&self) -> Result<u64, Error> {
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let bytes = output(|out| call!(cuMemGetAllocationGranularity(out, &ON_DEVICE, least)))?;
        Ok(bytes as u64)
    }

    pub fn reserve(&self, size: u64) -> Result<u64, Error> {
        output(|out| call!(cuMemAddressReserve(out, size as usize, 0, 0, 0)))
    }

    pub fn unreserve(&self, address: u64, size: u64) -> Result<(), Error> {
        call!(cuMemAddressFree(address, size as usize))
    }

    /// Puts new memory behind a reserved range.
    pub fn map(&self, address: u64, size: u64) -> Result<Mapping, Error> {
        let size = size as usize;
        let handle = output(|out| call!(cuMemCreate(out, size, &ON_DEVICE, 0)))?;
        call!(cuMemMap(address, size, 0, handle, 0))?;
        call!(cuMemSetAccess(address, size, &READ_WRITE, 1))?;
        Ok(Mapping {
            address,
            size,
            handle,
        })
    }

    pub fn unmap(&self, mapping: Mapping) -> Result<(), Error> {
        call!(cuMemUnmap(mapping.address, mapping.size))?;
        call!(cuMemRelease(mapping.handle))
    }
}
