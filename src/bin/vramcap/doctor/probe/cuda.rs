//! Just enough of the driver's interface for the probes.

use std::ffi::CStr;

use anyhow::{Context, Result, bail};
use libloading::os::unix::Library;

pub const DRIVER: &str = "libcuda.so.1";
pub const NVML: &str = "libnvidia-ml.so.1";

/// Calls a function of CUDA or NVML by name, and gives its code.
///
/// The arguments must have the C types that NVIDIA's header declares, and pointers must be valid.
macro_rules! code {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        // SAFETY: whoever uses the macro keeps to the rule above.
        unsafe {
            $api.library
                .get::<unsafe extern "C" fn($($crate::doctor::probe::cuda::code!(@infer $argument)),*) -> i32>(stringify!($name).as_bytes())
                .map(|function| function($($argument),*))
                .map_err(|_| anyhow::anyhow!("the driver has no {}", stringify!($name)))
        }
    };
    (@infer $argument:expr) => { _ };
}

/// As [`code`], where any code but 0 is an error.
macro_rules! call {
    ($api:expr, $name:ident $arguments:tt) => {
        $crate::doctor::probe::cuda::code!($api, $name $arguments)
            .and_then(|code| $crate::doctor::probe::cuda::check(stringify!($name), code))
    };
}

pub(super) use {call, code};

pub fn check(name: &str, code: i32) -> Result<()> {
    match code {
        0 => Ok(()),
        code => bail!("{name} gave error {code}"),
    }
}

/// A library that stays loaded: unloading the driver is not safe.
pub struct Api {
    pub library: std::mem::ManuallyDrop<Library>,
}

impl Api {
    pub fn open(name: &str, flags: i32) -> Result<Self> {
        // SAFETY: these are the libraries that any CUDA program loads, in a process of their own.
        let library = unsafe { Library::open(Some(name), libc::RTLD_NOW | flags) }?;
        Ok(Self {
            library: std::mem::ManuallyDrop::new(library),
        })
    }

    pub fn address(&self, name: &str) -> Option<usize> {
        // SAFETY: the symbol is taken only as an address.
        unsafe { self.library.get::<usize>(name.as_bytes()) }
            .ok()
            .map(|symbol| *symbol)
    }
}

/// `CUmemAllocationProp`, for pinned memory on a device.
pub type AllocationProps = [i32; 8];
pub const ON_FIRST_DEVICE: AllocationProps = [1, 0, 1, 0, 0, 0, 0, 0];

pub struct Cuda(Api);

impl std::ops::Deref for Cuda {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.0
    }
}

impl Cuda {
    pub fn load() -> Result<Self> {
        let api = Api::open(DRIVER, libc::RTLD_LOCAL);
        api.map(Self).context("NVIDIA's driver cannot be loaded")
    }

    pub fn with_context(device: i32) -> Result<Self> {
        let (cuda, mut context) = (Self::load()?, 0usize);
        call!(cuda, cuInit(0u32))?;
        call!(cuda, cuDevicePrimaryCtxRetain(&raw mut context, device))?;
        call!(cuda, cuCtxSetCurrent(context))?;
        Ok(cuda)
    }

    pub fn alloc(&self, size: u64) -> Result<u64> {
        let mut address = 0u64;
        call!(self, cuMemAlloc_v2(&raw mut address, size))?;
        Ok(address)
    }

    pub fn attribute(&self, attribute: i32, device: i32) -> bool {
        let mut value = 0i32;
        call!(
            self,
            cuDeviceGetAttribute(&raw mut value, attribute, device)
        )
        .is_ok()
            && value != 0
    }

    /// The file that the driver was loaded from.
    pub fn path(&self) -> Option<String> {
        // vramcap has no hook for this one, so the address is the driver's own.
        let address = self.address("cuDeviceGetName")?;
        // SAFETY: zeroes are a valid Dl_info, and on success its name is a terminated string.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address as *const _, &mut info) != 0)
                .then(|| CStr::from_ptr(info.dli_fname).to_string_lossy().into())
        }
    }
}

/// A terminated string that the driver wrote.
pub fn text(buffer: &[u8]) -> String {
    let written = CStr::from_bytes_until_nul(buffer).unwrap_or_default();
    written.to_string_lossy().into()
}
