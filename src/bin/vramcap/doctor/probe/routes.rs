//! Asks for more than the cap, by each way that a program can reach the driver.

use std::ffi::{CString, c_char, c_void};
use std::mem::transmute;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::cuda::{Api, Cuda, DRIVER, NVML, ON_FIRST_DEVICE, call, check, code};
use super::{CAP, plugin};

const RUNTIMES: [&str; 4] = [
    "libcudart.so.13",
    "libcudart.so.12",
    "libcudart.so.11.0",
    "libcudart.so",
];
const PER_THREAD_STREAM: u64 = 2;
const HAS_VMM: i32 = 102;
const HAS_POOLS: i32 = 115;

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// linked to the driver
    Linked,
    /// dlopen by name, and dlsym
    Dlsym,
    /// dlopen by absolute path
    AbsolutePath,
    /// dlvsym
    Dlvsym,
    /// cuGetProcAddress
    GetProcAddress,
    /// cuGetProcAddress_v2
    GetProcAddressV2,
    /// per-thread stream (_ptsz), from a pool
    PerThreadStream,
    /// virtual memory (cuMemCreate)
    VirtualMemory,
    /// RTLD_DEEPBIND plugin, linked
    Deepbind,
    /// RTLD_DEEPBIND plugin, by dlsym
    DeepbindDlsym,
    /// the CUDA runtime
    Runtime,
    /// NVML's total
    Nvml,
}

#[derive(Serialize, Deserialize)]
pub enum RouteAnswer {
    /// This machine has no such route, for this reason.
    Absent(String),
    /// The code for a request of twice the cap, after a small one was granted.
    Code(i32),
    Total(u64),
}

impl Route {
    pub(super) fn go_past_the_cap(self) -> Result<RouteAnswer> {
        let absent = |why: &str| Ok(RouteAnswer::Absent(why.into()));
        // A plugin comes first, so that it is the one to bring the driver in.
        let imports = match self {
            Self::Linked => Some(plugin::load(libc::RTLD_LOCAL)),
            Self::Deepbind | Self::DeepbindDlsym => Some(plugin::load(libc::RTLD_DEEPBIND)),
            _ => None,
        };
        let cuda = Cuda::with_context(0)?;
        let alloc = match (self, imports.transpose()?) {
            (Self::DeepbindDlsym, Some(imports)) => {
                type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> usize;
                // SAFETY: the loader bound this word to a `dlsym`, and the name is terminated.
                Some(unsafe {
                    transmute::<usize, Dlsym>(imports.dlsym)(handle()?, c"cuMemAlloc_v2".as_ptr())
                })
            }
            (_, Some(imports)) => Some(imports.alloc),
            (Self::AbsolutePath, _) => {
                let path = cuda.path().context("the driver's path is unknown")?;
                Api::open(&path, libc::RTLD_LOCAL)?.address("cuMemAlloc_v2")
            }
            (Self::Dlvsym, _) => {
                let (name, version) = (c"cuMemAlloc_v2".as_ptr(), c"libcuda.so.1".as_ptr());
                // SAFETY: the handle is open, and both names are terminated.
                match unsafe { libc::dlvsym(handle()?, name, version) } as usize {
                    0 => return absent("the driver's symbols have no version"),
                    address => Some(address),
                }
            }
            (Self::GetProcAddressV2, _) if cuda.address("cuGetProcAddress_v2").is_none() => {
                return absent("it came with CUDA 12");
            }
            (Self::GetProcAddress | Self::GetProcAddressV2, _) => Some(self.look_up(&cuda)?),
            (Self::PerThreadStream, _) if !cuda.attribute(HAS_POOLS, 0) => {
                return absent("the card has no memory pools");
            }
            (Self::PerThreadStream, _) => return from_a_pool(self.look_up(&cuda)?),
            (Self::VirtualMemory, _) if !cuda.attribute(HAS_VMM, 0) => {
                return absent("the card has no virtual memory management");
            }
            (Self::VirtualMemory, _) => return as_virtual_memory(&cuda),
            (Self::Runtime, _) if cuda.address("vramcapSimRead").is_some() => {
                return absent("it cannot run on the simulated card");
            }
            (Self::Runtime, _) => return through_the_runtime(),
            (Self::Nvml, _) => return total_in_nvml(&cuda),
            _ => cuda.address("cuMemAlloc_v2"),
        };
        let alloc = alloc.filter(|address| *address != 0);
        let alloc = alloc.context("cuMemAlloc_v2 was not found")?;
        type Alloc = unsafe extern "C" fn(*mut u64, u64) -> i32;
        // SAFETY: each route above gives `cuMemAlloc_v2`, and the output is a live temporary.
        small_then_large(|size| Ok(unsafe { transmute::<usize, Alloc>(alloc)(&mut 0, size) }))
    }

    fn look_up(self, cuda: &Cuda) -> Result<usize> {
        let (name, version, flags) = match self {
            Self::PerThreadStream => (c"cuMemAllocAsync".as_ptr(), 11_020i32, PER_THREAD_STREAM),
            _ => (c"cuMemAlloc".as_ptr(), 3020, 0),
        };
        let mut address = 0usize;
        let out = &raw mut address;
        if self == Self::GetProcAddressV2 {
            call!(cuda, cuGetProcAddress_v2(name, out, version, flags, 0usize))?;
        } else {
            call!(cuda, cuGetProcAddress(name, out, version, flags))?;
        }
        ensure!(address != 0, "the lookup found nothing");
        Ok(address)
    }
}

fn handle() -> Result<*mut c_void> {
    let name = CString::new(DRIVER)?;
    // SAFETY: the name is terminated, and the driver is loaded already.
    let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    ensure!(!handle.is_null(), "the driver cannot be opened again");
    Ok(handle)
}

fn small_then_large(mut allocate: impl FnMut(u64) -> Result<i32>) -> Result<RouteAnswer> {
    check("a request within the cap", allocate(CAP / 4)?)?;
    allocate(CAP * 2).map(RouteAnswer::Code)
}

fn from_a_pool(alloc: usize) -> Result<RouteAnswer> {
    type Alloc = unsafe extern "C" fn(*mut u64, u64, usize) -> i32;
    // SAFETY: the lookup gave `cuMemAllocAsync_ptsz`, and the output is a live temporary.
    small_then_large(|size| Ok(unsafe { transmute::<usize, Alloc>(alloc)(&mut 0, size, 0) }))
}

fn as_virtual_memory(cuda: &Cuda) -> Result<RouteAnswer> {
    let (mut handle, props) = (0u64, ON_FIRST_DEVICE);
    small_then_large(|size| {
        code!(
            cuda,
            cuMemCreate(&raw mut handle, size, props.as_ptr(), 0u64)
        )
    })
}

fn through_the_runtime() -> Result<RouteAnswer> {
    const DRIVER_TOO_OLD: i32 = 35;
    for name in RUNTIMES {
        let Ok(runtime) = Api::open(name, libc::RTLD_LOCAL) else {
            continue;
        };
        if code!(runtime, cudaFree(0usize))? != DRIVER_TOO_OLD {
            let mut address = 0usize;
            return small_then_large(|size| code!(runtime, cudaMalloc(&raw mut address, size)));
        }
    }
    let why = "no libcudart for this driver is on the library path";
    Ok(RouteAnswer::Absent(why.into()))
}

fn total_in_nvml(cuda: &Cuda) -> Result<RouteAnswer> {
    let read = || {
        let nvml = Api::open(NVML, libc::RTLD_LOCAL)?;
        call!(nvml, nvmlInit_v2())?;
        let device = super::survey::in_nvml(&nvml, &super::survey::uuid(cuda, 0)?)?;
        let mut memory = [0u64; 3];
        call!(nvml, nvmlDeviceGetMemoryInfo(device, memory.as_mut_ptr()))?;
        anyhow::Ok(memory[0])
    };
    Ok(read().map_or_else(
        |error| RouteAnswer::Absent(format!("{error:#}")),
        RouteAnswer::Total,
    ))
}
