//! What NVML says of a device. It may be missing, or have no figures, so every answer is optional.

use std::ffi::CString;

use vramcap_core::overhead::Processes;
use vramcap_core::units::{Identity, uuid_digits};

use super::abi::*;
use super::calls::nvml::*;
use super::{output, text};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device(pub nvmlDevice_t);

/// Takes a reference that is never given up, so that the program's shutdown leaves our handles valid.
pub fn start() -> bool {
    nvmlInit_v2().is_ok()
}

pub fn devices() -> impl Iterator<Item = Device> {
    let indices = 0..output(nvmlDeviceGetCount_v2).unwrap_or(0);
    indices
        .filter_map(|index| output(|device| nvmlDeviceGetHandleByIndex_v2(index, device)).ok())
        .map(Device)
}

impl Device {
    pub fn with_uuid(digits: &str) -> Option<Self> {
        let by_prefix = |prefix: &str| {
            let uuid = CString::new(format!("{prefix}-{digits}")).ok()?;
            // SAFETY: `uuid` is a C string.
            output(|device| unsafe { nvmlDeviceGetHandleByUUID(uuid.as_ptr(), device) })
                .ok()
                .map(Self)
        };
        let matches = |device: &Self| {
            device
                .uuid()
                .is_some_and(|uuid| uuid_digits(&uuid) == Some(digits))
        };
        by_prefix("GPU")
            .or_else(|| by_prefix("MIG"))
            .or_else(|| devices().find(matches))
    }

    pub fn uuid(self) -> Option<String> {
        // SAFETY: the length is the buffer's.
        text(|uuid| unsafe {
            nvmlDeviceGetUUID(self.0, uuid.as_mut_ptr().cast(), uuid.len() as u32)
        })
        .ok()
    }

    /// The index that `nvidia-smi` shows; for a MIG instance, its card's.
    pub fn index(self) -> Option<u32> {
        let card = output(|card| nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self.0, card))
            .unwrap_or(self.0);
        output(|index| nvmlDeviceGetIndex(card, index))
            .ok()
            .or_else(|| Some(devices().position(|device| device.0 == card)? as u32))
    }

    /// None where NVML has no figures for it.
    pub fn identity(self) -> Option<Identity> {
        Some(Identity {
            real_total: self.cuda_total()?,
            ..self.names()?
        })
    }

    /// What a setting can call it by.
    pub fn names(self) -> Option<Identity> {
        // SAFETY: the length is the buffer's.
        let name = text(|name| unsafe {
            nvmlDeviceGetName(self.0, name.as_mut_ptr().cast(), name.len() as u32)
        });
        Some(Identity {
            uuid: self.uuid()?,
            index: self.index()?,
            name: name.unwrap_or_default(),
            ..Identity::default()
        })
    }

    /// NVML's total, less the reserve that CUDA never sees.
    fn cuda_total(self) -> Option<u64> {
        let mut memory = nvmlMemory_v2_t {
            version: nvmlMemory_v2,
            ..<_>::default()
        };
        match nvmlDeviceGetMemoryInfo_v2(self.0, &mut memory) {
            Ok(()) => memory.total.checked_sub(memory.reserved),
            Err(_) => self.memory().map(|memory| memory.total),
        }
    }

    fn memory(self) -> Option<nvmlMemory_t> {
        output(|memory| nvmlDeviceGetMemoryInfo(self.0, memory))
            .ok()
            .filter(|memory| memory.total > 0)
    }

    pub fn free(self) -> Option<u64> {
        self.memory().map(|memory| memory.free)
    }

    /// Each process's PID and what it holds. In a container the PIDs may be the host's.
    pub fn processes(self) -> Option<Processes> {
        let mut room = 64;
        // The list can grow between two calls.
        for _ in 0..4 {
            let (mut count, mut processes) =
                (room, vec![nvmlProcessInfo_v2_t::default(); room as usize]);
            // SAFETY: the array holds `count` entries.
            match unsafe {
                nvmlDeviceGetComputeRunningProcesses_v2(self.0, &mut count, processes.as_mut_ptr())
            } {
                Err(NVML_ERROR_INSUFFICIENT_SIZE) => room = count.min(1 << 16) * 2,
                result => {
                    result.ok()?;
                    let listed = processes.iter().take(count as usize);
                    return Some(listed.map(|it| (it.pid, it.usedGpuMemory)).collect());
                }
            }
        }
        None
    }
}
