//! The driver, reached as the CUDA runtime reaches it: `dlopen`, one `dlsym`, and then
//! `cuGetProcAddress` for each function, at the version that introduced it.

use std::ffi::{CString, c_char, c_void};
use std::{fmt, mem, ptr};

use anyhow::{Context, Result, ensure};
use libloading::Library;

type Lookup = unsafe extern "C" fn(*const c_char, &mut *mut c_void, i32, u64, &mut u32) -> i32;

const OUT_OF_MEMORY: i32 = 2;
const DEVICE: i32 = 0;
const DEFAULT_STREAM: u64 = 0;
const POOL_RELEASE_THRESHOLD: u32 = 4;
const POOL_RESERVED: u32 = 5;

#[derive(Debug)]
pub struct Error {
    function: &'static str,
    code: i32,
}

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        self.code == OUT_OF_MEMORY
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            OUT_OF_MEMORY => write!(out, "{}: out of memory", self.function),
            code => write!(out, "{}: CUDA error {code}", self.function),
        }
    }
}

impl std::error::Error for Error {}

/// `CUmemAllocationProp`: pinned, not exportable, on the device.
const ON_DEVICE: [i32; 8] = [1, 0, 1, DEVICE, 0, 0, 0, 0];
/// `CUmemAccessDesc`: the device may read and write.
const READ_WRITE: [i32; 3] = [1, DEVICE, 3];

macro_rules! driver {
    ($($name:ident $version:literal ($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Cuda {
            $($name: extern "C" fn($($type),*) -> i32,)*
        }

        #[allow(non_snake_case)]
        impl Cuda {
            fn look_up(lookup: Lookup) -> Result<Self> {
                Ok(Self {$($name: {
                    let address = find(lookup, stringify!($name), $version)?;
                    // SAFETY: this is the function's signature at that version.
                    unsafe { mem::transmute::<*mut c_void, extern "C" fn($($type),*) -> i32>(address) }
                },)*})
            }

            $(fn $name(&self, $($argument: $type),*) -> Result<(), Error> {
                match (self.$name)($($argument),*) {
                    0 => Ok(()),
                    code => Err(Error { function: stringify!($name), code }),
                }
            })*
        }
    };
}

driver! {
    cuInit 2000 (flags: u32);
    cuDevicePrimaryCtxRetain 7000 (context: &mut u64, device: i32);
    cuCtxSetCurrent 4000 (context: u64);
    cuStreamSynchronize 2000 (stream: u64);
    cuMemGetInfo 3020 (free: &mut u64, total: &mut u64);
    cuMemAlloc 3020 (address: &mut u64, size: u64);
    cuMemFree 3020 (address: u64);
    cuMemcpyHtoD 3020 (to: u64, from: *const u8, size: usize);
    cuMemcpyDtoH 3020 (to: *mut u8, from: u64, size: usize);
    cuMemsetD8 3020 (to: u64, value: u8, size: usize);
    cuMemAllocAsync 11020 (address: &mut u64, size: u64, stream: u64);
    cuMemFreeAsync 11020 (address: u64, stream: u64);
    cuDeviceGetDefaultMemPool 11020 (pool: &mut u64, device: i32);
    cuMemPoolGetAttribute 11020 (pool: u64, attribute: u32, value: &mut u64);
    cuMemPoolSetAttribute 11020 (pool: u64, attribute: u32, value: &u64);
    cuMemGetAllocationGranularity 10020 (size: &mut u64, properties: &[i32; 8], option: u32);
    cuMemAddressReserve 10020 (address: &mut u64, size: u64, alignment: u64, hint: u64, flags: u64);
    cuMemAddressFree 10020 (address: u64, size: u64);
    cuMemCreate 10020 (handle: &mut u64, size: u64, properties: &[i32; 8], flags: u64);
    cuMemRelease 10020 (handle: u64);
    cuMemMap 10020 (address: u64, size: u64, offset: u64, handle: u64, flags: u64);
    cuMemUnmap 10020 (address: u64, size: u64);
    cuMemSetAccess 10020 (address: u64, size: u64, grant: &[i32; 3], count: usize);
}

fn find(lookup: Lookup, name: &str, version: i32) -> Result<*mut c_void> {
    let (text, mut address) = (CString::new(name)?, ptr::null_mut());
    // SAFETY: the name ends in NUL, and both outputs are writable.
    let code = unsafe { lookup(text.as_ptr(), &mut address, version, 0, &mut 0) };
    ensure!(code == 0 && !address.is_null(), "the driver has no {name}");
    Ok(address)
}

/// What `call` writes to its first argument.
fn output(call: impl FnOnce(&mut u64) -> Result<(), Error>) -> Result<u64, Error> {
    let mut value = 0;
    call(&mut value).map(|()| value)
}

/// A `cuMemCreate` handle, and where it is mapped.
pub struct Mapping {
    address: u64,
    size: u64,
    handle: u64,
}

impl Cuda {
    /// Loads the driver, and makes the first device's primary context current.
    pub fn start() -> Result<Self> {
        // SAFETY: the driver is made to be loaded this way.
        let library = unsafe { Library::new("libcuda.so.1") }
            .context("no NVIDIA driver; `vramcap run --simulate SIZE` needs none")?;
        let library = Box::leak(Box::new(library));
        // SAFETY: `Lookup` is this symbol's signature, and the library stays loaded.
        let lookup = unsafe { library.get::<Lookup>(b"cuGetProcAddress_v2") }
            .context("the driver is older than CUDA 12")?;
        let cuda = Self::look_up(*lookup)?;
        cuda.cuInit(0)?;
        cuda.cuCtxSetCurrent(output(|out| cuda.cuDevicePrimaryCtxRetain(out, DEVICE))?)?;
        Ok(cuda)
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(u64, u64), Error> {
        let (mut free, mut total) = (0, 0);
        self.cuMemGetInfo(&mut free, &mut total)?;
        Ok((free, total))
    }

    pub fn alloc(&self, size: u64) -> Result<u64, Error> {
        output(|out| self.cuMemAlloc(out, size))
    }

    /// Allocates what the job keeps to its end, and says so.
    pub fn hold(&self, what: &str, size: u64) -> Result<()> {
        self.alloc(size)
            .with_context(|| format!("{size} bytes for {what}"))?;
        crate::say(format_args!("{} MiB for {what}", size / crate::MIB));
        Ok(())
    }

    pub fn free(&self, address: u64) -> Result<(), Error> {
        self.cuMemFree(address)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        self.cuMemcpyHtoD(address, bytes.as_ptr(), bytes.len())
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        self.cuMemcpyDtoH(bytes.as_mut_ptr(), address, bytes.len())
    }

    pub fn clear(&self, address: u64, size: usize) -> Result<(), Error> {
        self.cuMemsetD8(address, 0, size)
    }

    pub fn alloc_async(&self, size: u64) -> Result<u64, Error> {
        output(|out| self.cuMemAllocAsync(out, size, DEFAULT_STREAM))
    }

    pub fn free_async(&self, address: u64) -> Result<(), Error> {
        self.cuMemFreeAsync(address, DEFAULT_STREAM)
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        self.cuStreamSynchronize(DEFAULT_STREAM)
    }

    fn pool(&self) -> Result<u64, Error> {
        output(|out| self.cuDeviceGetDefaultMemPool(out, DEVICE))
    }

    /// Tells the default pool to keep all that it has ever reserved.
    pub fn never_release_pool(&self) -> Result<(), Error> {
        self.cuMemPoolSetAttribute(self.pool()?, POOL_RELEASE_THRESHOLD, &u64::MAX)
    }

    pub fn pool_reserved(&self) -> Result<u64, Error> {
        output(|out| self.cuMemPoolGetAttribute(self.pool()?, POOL_RESERVED, out))
    }

    pub fn granularity(&self) -> Result<u64, Error> {
        output(|out| self.cuMemGetAllocationGranularity(out, &ON_DEVICE, 0))
    }

    pub fn reserve(&self, size: u64) -> Result<u64, Error> {
        output(|out| self.cuMemAddressReserve(out, size, 0, 0, 0))
    }

    pub fn unreserve(&self, address: u64, size: u64) -> Result<(), Error> {
        self.cuMemAddressFree(address, size)
    }

    /// Puts new memory behind a reserved range.
    pub fn map(&self, address: u64, size: u64) -> Result<Mapping, Error> {
        let handle = output(|out| self.cuMemCreate(out, size, &ON_DEVICE, 0))?;
        self.cuMemMap(address, size, 0, handle, 0)?;
        self.cuMemSetAccess(address, size, &READ_WRITE, 1)?;
        Ok(Mapping {
            address,
            size,
            handle,
        })
    }

    pub fn unmap(&self, mapping: Mapping) -> Result<(), Error> {
        self.cuMemUnmap(mapping.address, mapping.size)?;
        self.cuMemRelease(mapping.handle)
    }
}
