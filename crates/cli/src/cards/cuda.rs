//! The driver, as the command uses it.

use std::ffi::CStr;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result};
use cudarc::driver::sys;

use super::api::{Api, call, check, code_at};
use crate::process::tree;

pub const DRIVER: &str = "libcuda.so.1";

pub const FIRST_DEVICE: sys::CUmemLocation = sys::CUmemLocation {
    type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
    __bindgen_anon_1: sys::CUmemLocation_st__bindgen_ty_1 { id: 0 },
};

pub const ON_FIRST_DEVICE: sys::CUmemAllocationProp = sys::CUmemAllocationProp {
    type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
    requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
    location: FIRST_DEVICE,
    win32HandleMetaData: null_mut(),
    // SAFETY: the flags are plain numbers.
    allocFlags: unsafe { std::mem::zeroed() },
};

/// Whether a file in a process's map is the driver, under any of its names.
pub fn is_driver(file: &Path) -> bool {
    file.to_string_lossy().contains("/libcuda.so")
}

pub fn is_loaded_in(pid: libc::pid_t) -> bool {
    tree::mapped_files(pid).iter().any(|it| is_driver(it))
}

pub struct Cuda(Api);

impl std::ops::Deref for Cuda {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.0
    }
}

impl Cuda {
    pub fn load() -> Result<Self> {
        let api = Api::open(DRIVER);
        api.map(Self).context("NVIDIA's driver cannot be loaded")
    }

    pub fn with_context(device: i32) -> Result<Self> {
        let (cuda, mut context) = (Self::load()?, null_mut());
        call!(cuda, sys::cuInit(0))?;
        call!(cuda, sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
        call!(cuda, sys::cuCtxSetCurrent(context))?;
        Ok(cuda)
    }

    pub fn is_simulated(&self) -> bool {
        self.address("vramcapSimRead").is_ok()
    }

    pub fn alloc(&self, size: u64) -> Result<()> {
        call!(self, sys::cuMemAlloc_v2(&mut 0, size as usize))
    }

    /// Whether the first device has this feature.
    pub fn supports(&self, feature: sys::CUdevice_attribute) -> bool {
        let mut value = 0;
        call!(self, sys::cuDeviceGetAttribute(&mut value, feature, 0)).is_ok() && value != 0
    }

    /// What follows `GPU-` or `MIG-` in its UUID.
    pub fn uuid_digits(&self, device: i32) -> Result<String> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // Before CUDA 11.4 there is only the first version, which has the same signature.
        let newer = self.address("cuDeviceGetUuid_v2");
        let address = newer.or_else(|_| self.address("cuDeviceGetUuid"))?;
        let code = code_at!(address, sys::cuDeviceGetUuid_v2(&mut uuid, device));
        check("cuDeviceGetUuid", code)?;
        let number = u128::from_be_bytes(uuid.bytes.map(|byte| byte as u8));
        let digits = format!("{number:032x}");
        let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]);
        Ok(parts.join("-"))
    }

    /// The file that the driver was loaded from.
    pub fn path(&self) -> Option<String> {
        // vramcap has no hook for this one, so the address is the driver's own.
        let address = self.address("cuDeviceGetName").ok()?;
        // SAFETY: zeroes are a valid Dl_info, and on success its name is a terminated string.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address as *const _, &mut info) != 0)
                .then(|| CStr::from_ptr(info.dli_fname).to_string_lossy().into())
        }
    }
}
