//! NVML, as the command uses it.

use std::ffi::{CString, c_char};
use std::mem::{ManuallyDrop, transmute};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, anyhow};
use nvml_wrapper_sys::bindings::{
    NvmlLib, nvmlDevice_t, nvmlMemory_t, nvmlMemory_v2_t, nvmlProcessInfo_v2_t,
};

use super::api::{Api, check, text};

const NVML: &str = "libnvidia-ml.so.1";
const MOST_PROCESSES: usize = 4096;
const MEMORY_V2: u32 = 2 << 24 | size_of::<nvmlMemory_v2_t>() as u32;

/// Pointers among the arguments must be valid. `NvmlLib`'s methods would panic in an old NVML.
macro_rules! call {
    ($nvml:expr, $name:ident $arguments:tt) => {
        match $nvml.0.$name {
            // SAFETY: whoever uses the macro keeps to the rule above.
            Ok(function) => check(stringify!($name), unsafe { function $arguments }),
            Err(_) => Err(anyhow!("the driver has no {}", stringify!($name))),
        }
    };
}

/// It stays loaded, as the driver does.
pub struct Nvml(ManuallyDrop<NvmlLib>);

pub struct Device<'a> {
    nvml: &'a Nvml,
    handle: nvmlDevice_t,
}

impl Nvml {
    pub fn start() -> Result<Self> {
        // SAFETY: NVML is made to be loaded this way.
        let nvml = Self(ManuallyDrop::new(unsafe { NvmlLib::new(NVML) }?));
        call!(nvml, nvmlInit_v2())?;
        Ok(nvml)
    }

    pub fn driver_version(&self) -> Option<String> {
        let mut version = [0u8; 96];
        let (start, length) = (version.as_mut_ptr().cast(), version.len() as u32);
        call!(self, nvmlSystemGetDriverVersion(start, length)).ok()?;
        Some(text(&version))
    }

    pub fn devices(&self) -> impl Iterator<Item = Device<'_>> {
        let mut count = 0;
        let _ = call!(self, nvmlDeviceGetCount_v2(&mut count));
        (0..count).filter_map(|index| {
            let mut handle = std::ptr::null_mut();
            call!(self, nvmlDeviceGetHandleByIndex_v2(index, &mut handle)).ok()?;
            Some(Device { nvml: self, handle })
        })
    }

    pub fn device(&self, uuid: &str) -> Result<Device<'_>> {
        let (uuid, mut handle) = (CString::new(uuid)?, std::ptr::null_mut());
        call!(self, nvmlDeviceGetHandleByUUID(uuid.as_ptr(), &mut handle))?;
        Ok(Device { nvml: self, handle })
    }

    /// The card or the MIG instance with a UUID from CUDA, which does not say which it is.
    pub fn device_with_digits(&self, digits: &str) -> Result<Device<'_>> {
        let card = self.device(&format!("GPU-{digits}"));
        card.or_else(|_| self.device(&format!("MIG-{digits}")))
    }
}

impl Device<'_> {
    pub fn uuid(&self) -> Option<String> {
        let mut uuid = [0u8; 96];
        let (start, length) = (uuid.as_mut_ptr().cast(), uuid.len() as u32);
        call!(self.nvml, nvmlDeviceGetUUID(self.handle, start, length)).ok()?;
        Some(text(&uuid))
    }

    /// As `nvidia-smi` shows it; for a MIG instance, its card's.
    pub fn index(&self) -> Option<u32> {
        let (mut parent, mut index) = (std::ptr::null_mut(), 0);
        let found = call!(
            self.nvml,
            nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self.handle, &mut parent)
        );
        let card = found.map_or(self.handle, |()| parent);
        call!(self.nvml, nvmlDeviceGetIndex(card, &mut index)).ok()?;
        Some(index)
    }

    /// Each process's PID and what it holds. Early 535 drivers overrun the buffer of the `_v3` call.
    pub fn processes(&self) -> Result<Vec<(u32, u64)>> {
        // SAFETY: an entry is plain numbers.
        let mut list = vec![unsafe { std::mem::zeroed::<nvmlProcessInfo_v2_t>() }; MOST_PROCESSES];
        let (mut count, start) = (list.len() as u32, list.as_mut_ptr());
        call!(
            self.nvml,
            nvmlDeviceGetComputeRunningProcesses_v2(self.handle, &mut count, start)
        )?;
        list.truncate(count as usize);
        Ok(list.iter().map(|it| (it.pid, it.usedGpuMemory)).collect())
    }

    pub fn memory(&self) -> Result<nvmlMemory_t> {
        let mut memory = nvmlMemory_t {
            total: 0,
            free: 0,
            used: 0,
        };
        call!(self.nvml, nvmlDeviceGetMemoryInfo(self.handle, &mut memory))?;
        Ok(memory)
    }

    pub fn free(&self) -> Option<u64> {
        let mut memory = nvmlMemory_v2_t {
            version: MEMORY_V2,
            total: 0,
            reserved: 0,
            free: 0,
            used: 0,
        };
        match call!(
            self.nvml,
            nvmlDeviceGetMemoryInfo_v2(self.handle, &mut memory)
        ) {
            Ok(()) => Some(memory.free),
            Err(_) => self.memory().ok().map(|memory| memory.free),
        }
    }

    /// NVIDIA's own hard limit on a cgroup. The call is newer than `nvml-wrapper-sys`.
    pub fn hard_limit(&self, cgroup: &Path) -> Option<u64> {
        /// `nvmlGetMemoryLimits_v1_t`.
        #[repr(C)]
        struct Limits {
            cgroup: *const c_char,
            soft: u64,
            hard: u64,
            used: u64,
        }
        type GetLimits = unsafe extern "C" fn(nvmlDevice_t, *mut Limits) -> u32;

        let address = Api::open(NVML)
            .ok()?
            .address("nvmlDeviceGetMemoryLimits_v1")
            .ok()?;
        let path = CString::new(cgroup.as_os_str().as_bytes()).ok()?;
        let mut limits = Limits {
            cgroup: path.as_ptr(),
            soft: 0,
            hard: u64::MAX,
            used: 0,
        };
        // SAFETY: this is the signature in nvml.h, and the path outlives the call.
        let code = unsafe { transmute::<usize, GetLimits>(address)(self.handle, &mut limits) };
        (code == 0 && limits.hard != u64::MAX).then_some(limits.hard)
    }
}
