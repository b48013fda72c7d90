//! The driver's and NVML's own figures, read with no preload and no context.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use cudarc::driver::sys;
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use vramcap_core::os::host_memory::MachineMemory;
use vramcap_core::units::Identity;

use super::api::{call, code, text};
use super::cuda::Cuda;
use super::nvml::{Device, Nvml};
use crate::process::tree;

const NO_DEVICE: u32 = sys::CUresult::CUDA_ERROR_NO_DEVICE as u32;
const STUB_LIBRARY: u32 = sys::CUresult::CUDA_ERROR_STUB_LIBRARY as u32;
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
    /// The index and UUID of each card that NVML has, whether CUDA can see it or not.
    pub installed: Option<Vec<(u32, String)>>,
}

#[derive(Serialize, Deserialize)]
pub struct Card {
    pub uuid: String,
    /// As `nvidia-smi` shows it.
    pub index: u32,
    pub name: String,
    pub total: u64,
    /// Its memory is the machine's.
    pub integrated: bool,
    /// What other programs hold now, if NVML or the kernel says.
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
            is_integrated: self.integrated,
        }
    }
}

/// The driver, its version, and how many devices it has.
fn start_driver() -> Result<(Cuda, i32, i32)> {
    let cuda = Cuda::load()?;
    match code!(cuda, sys::cuInit(0))? {
        0 => {}
        NO_DEVICE => match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => bail!("the driver finds no device, with CUDA_VISIBLE_DEVICES={list:?}"),
            Err(_) => bail!("the driver finds no device"),
        },
        STUB_LIBRARY => bail!("libcuda.so.1 is the toolkit's stub: check LD_LIBRARY_PATH"),
        code => bail!("the driver does not start: cuInit gave error {code}"),
    }
    let (mut version, mut count) = (0i32, 0i32);
    call!(cuda, sys::cuDriverGetVersion(&mut version))?;
    call!(cuda, sys::cuDeviceGetCount(&mut count))?;
    ensure!(count > 0, "the driver finds no device");
    Ok((cuda, version, count))
}

pub fn take() -> Result<Survey> {
    let (cuda, version, count) = start_driver()?;
    let nvml = Nvml::start().ok();
    let cards = (0..count).map(|device| card(&cuda, nvml.as_ref(), device));
    // There, libcuda.so.1 is a thin loader in front of libcuda.so.1.1.
    let is_of_wsl = |it: &Path| it.ends_with("libcuda.so.1.1") || it.starts_with("/usr/lib/wsl");
    let mapped = Process::myself().map_or(Vec::new(), |it| tree::mapped_files(it.pid));
    Ok(Survey {
        library: cuda.path(),
        version: nvml.as_ref().and_then(Nvml::driver_version),
        cuda_version: format!("{}.{}", version / 1000, version % 1000 / 10),
        simulated: cuda.is_simulated(),
        wsl: mapped.iter().any(|it| is_of_wsl(it)),
        cards: cards.collect::<Result<_>>()?,
        installed: nvml.as_ref().map(|nvml| {
            let names = |it: Device| it.index().zip(it.uuid());
            nvml.devices().filter_map(names).collect()
        }),
    })
}

/// The UUIDs of the cards that CUDA can see, in its order.
pub fn visible() -> Result<Vec<String>> {
    let ((cuda, _, count), nvml) = (start_driver()?, Nvml::start().ok());
    let uuid = |device| Ok(identify(&cuda, nvml.as_ref(), device)?.0);
    (0..count).map(uuid).collect()
}

/// The same for those whose memory is the machine's.
pub fn integrated() -> Result<Vec<String>> {
    let ((cuda, _, count), nvml) = (start_driver()?, Nvml::start().ok());
    let devices = (0..count).filter(|it| is_integrated(&cuda, *it));
    let uuid = |device| Ok(identify(&cuda, nvml.as_ref(), device)?.0);
    devices.map(uuid).collect()
}

fn is_integrated(cuda: &Cuda, device: i32) -> bool {
    let (mut value, attribute) = (0, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED);
    call!(
        cuda,
        sys::cuDeviceGetAttribute(&mut value, attribute, device)
    )
    .is_ok()
        && value == 1
}

/// A device's UUID, spelled as the preloaded library spells it in a ledger, and the device in NVML.
fn identify<'a>(
    cuda: &Cuda,
    nvml: Option<&'a Nvml>,
    device: i32,
) -> Result<(String, Option<Device<'a>>)> {
    let digits = cuda.uuid_digits(device)?;
    let in_nvml = nvml.and_then(|it| it.device_with_digits(&digits).ok());
    let uuid = in_nvml.as_ref().and_then(Device::uuid);
    Ok((uuid.unwrap_or(format!("GPU-{digits}")), in_nvml))
}

fn card(cuda: &Cuda, nvml: Option<&Nvml>, device: i32) -> Result<Card> {
    let (mut name, mut total) = ([0u8; 256], 0);
    let (start, length) = (name.as_mut_ptr().cast(), name.len() as i32);
    call!(cuda, sys::cuDeviceGetName(start, length, device))?;
    call!(cuda, sys::cuDeviceTotalMem_v2(&mut total, device))?;
    let ((uuid, in_nvml), total) = (identify(cuda, nvml, device)?, total as u64);
    let (in_nvml, integrated) = (in_nvml.as_ref(), is_integrated(cuda, device));
    let free = match integrated {
        true => MachineMemory::read().map(|it| it.available),
        false => in_nvml.and_then(Device::free),
    };
    Ok(Card {
        uuid,
        index: in_nvml.and_then(Device::index).unwrap_or(device as u32),
        name: text(&name),
        total,
        integrated,
        others: free.map(|free| total.saturating_sub(free)),
        cgroup_limit: in_nvml.and_then(cgroup_limit),
    })
}

/// The lowest hard limit on this process's cgroup and those around it.
fn cgroup_limit(device: &Device) -> Option<u64> {
    let cgroups = Process::myself().and_then(|it| it.cgroups());
    let own = cgroups.into_iter().flatten().find(|it| it.hierarchy == 0);
    let own = own.map(|it| it.pathname).unwrap_or_default();
    let enclosing = Path::new(own.trim_start_matches('/')).ancestors();
    let hard_limit = |cgroup| device.hard_limit(&Path::new(CGROUP_ROOT).join(cgroup));
    enclosing.filter_map(hard_limit).min()
}
