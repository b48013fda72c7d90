//! The driver's and NVML's own figures, read with no preload and no context.

use std::ffi::{CString, c_char};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vramcap_core::per_device::Identity;

use super::cuda::{Api, Cuda, NVML, call, code, text};

const NO_DEVICE: i32 = 100;
const STUB_LIBRARY: i32 = 34;
const MEMORY_V2: u64 = 0x0200_0028;
const CGROUP_ROOT: &str = "/sys/fs/cgroup";

#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub library: Option<String>,
    /// Known only through NVML.
    pub version: Option<String>,
    pub cuda_version: String,
    pub simulated: bool,
    pub wsl: bool,
    /// In CUDA's order.
    pub cards: Vec<Card>,
}

#[derive(Serialize, Deserialize)]
pub struct Card {
    pub uuid: String,
    /// As `nvidia-smi` shows it.
    pub index: u32,
    pub name: String,
    pub total: u64,
    /// What other programs hold now, if NVML says.
    pub others: Option<u64>,
    /// NVIDIA's own limit on this process's cgroup.
    pub cgroup_limit: Option<u64>,
}

impl Card {
    pub fn identity(&self) -> Identity {
        Identity {
            uuid: self.uuid.clone(),
            index: self.index,
            name: self.name.clone(),
            real_total: self.total,
        }
    }
}

pub fn take() -> Result<Survey> {
    let cuda = Cuda::load()?;
    match code!(cuda, cuInit(0u32))? {
        0 => {}
        NO_DEVICE => match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => bail!("the driver finds no device, with CUDA_VISIBLE_DEVICES={list:?}"),
            Err(_) => bail!("the driver finds no device"),
        },
        STUB_LIBRARY => bail!("libcuda.so.1 is the toolkit's stub: check LD_LIBRARY_PATH"),
        code => bail!("the driver does not start: cuInit gave error {code}"),
    }
    let (mut version, mut count) = (0i32, 0i32);
    call!(cuda, cuDriverGetVersion(&raw mut version))?;
    call!(cuda, cuDeviceGetCount(&raw mut count))?;
    ensure!(count > 0, "the driver finds no device");
    let nvml = Api::open(NVML, libc::RTLD_LOCAL).ok();
    let nvml = nvml.filter(|nvml| call!(nvml, nvmlInit_v2()).is_ok());
    let cards = (0..count).map(|device| card(&cuda, nvml.as_ref(), device));
    let mapped = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    Ok(Survey {
        library: cuda.path(),
        version: nvml.as_ref().and_then(driver_version),
        cuda_version: format!("{}.{}", version / 1000, version % 1000 / 10),
        simulated: cuda.address("vramcapSimRead").is_some(),
        // There, libcuda.so.1 is a thin loader in front of this library.
        wsl: mapped.contains("/libcuda.so.1.1") || mapped.contains("/usr/lib/wsl/"),
        cards: cards.collect::<Result<_>>()?,
    })
}

fn driver_version(nvml: &Api) -> Option<String> {
    let mut version = [0u8; 96];
    call!(
        nvml,
        nvmlSystemGetDriverVersion(version.as_mut_ptr(), 96u32)
    )
    .ok()?;
    Some(text(&version))
}

pub fn uuid(cuda: &Cuda, device: i32) -> Result<String> {
    let mut bytes = [0u8; 16];
    call!(cuda, cuDeviceGetUuid_v2(bytes.as_mut_ptr(), device))
        .or_else(|_| call!(cuda, cuDeviceGetUuid(bytes.as_mut_ptr(), device)))?;
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    let parts = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]);
    Ok(format!("GPU-{}", parts.join("-")))
}

/// NVML's handle for the card.
pub fn in_nvml(nvml: &Api, uuid: &str) -> Result<usize> {
    let (uuid, mut handle) = (CString::new(uuid)?, 0usize);
    call!(
        nvml,
        nvmlDeviceGetHandleByUUID(uuid.as_ptr(), &raw mut handle)
    )?;
    Ok(handle)
}

fn card(cuda: &Cuda, nvml: Option<&Api>, device: i32) -> Result<Card> {
    let (mut name, mut total) = ([0u8; 256], 0u64);
    call!(cuda, cuDeviceGetName(name.as_mut_ptr(), 256i32, device))?;
    call!(cuda, cuDeviceTotalMem_v2(&raw mut total, device))?;
    let mut card = Card {
        uuid: uuid(cuda, device)?,
        index: device as u32,
        name: text(&name),
        total,
        others: None,
        cgroup_limit: None,
    };
    if let Some(nvml) = nvml
        && let Ok(handle) = in_nvml(nvml, &card.uuid)
    {
        // A MIG instance has no index, and keeps CUDA's.
        let _ = call!(nvml, nvmlDeviceGetIndex(handle, &raw mut card.index));
        card.others = free(nvml, handle).map(|free| total.saturating_sub(free));
        card.cgroup_limit = cgroup_limit(nvml, handle);
    }
    Ok(card)
}

fn free(nvml: &Api, handle: usize) -> Option<u64> {
    let (mut newer, mut older) = ([MEMORY_V2, 0, 0, 0, 0], [0u64; 3]);
    if call!(nvml, nvmlDeviceGetMemoryInfo_v2(handle, newer.as_mut_ptr())).is_ok() {
        return Some(newer[3]);
    }
    call!(nvml, nvmlDeviceGetMemoryInfo(handle, older.as_mut_ptr())).ok()?;
    Some(older[1])
}

/// The lowest hard limit on this process's cgroup and those around it.
fn cgroup_limit(nvml: &Api, handle: usize) -> Option<u64> {
    /// `nvmlGetMemoryLimits_v1_t`.
    #[repr(C)]
    struct Limits {
        cgroup: *const c_char,
        soft: u64,
        hard: u64,
        used: u64,
    }

    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::/"));
    let hard_limit = |cgroup: &Path| {
        let path = Path::new(CGROUP_ROOT).join(cgroup);
        let path = CString::new(path.as_os_str().as_bytes()).ok()?;
        let mut limits = Limits {
            cgroup: path.as_ptr(),
            soft: 0,
            hard: u64::MAX,
            used: 0,
        };
        call!(nvml, nvmlDeviceGetMemoryLimits_v1(handle, &raw mut limits)).ok()?;
        Some(limits.hard).filter(|hard| *hard != u64::MAX)
    };
    let enclosing = Path::new(own.unwrap_or_default()).ancestors();
    enclosing.filter_map(hard_limit).min()
}
