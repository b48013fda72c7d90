//! Asks for more than the cap, by each way that a program can reach the driver.

use std::ffi::{CString, c_char, c_void};
use std::mem::transmute;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute::*};
use cudarc::runtime::sys as runtime;
use serde::{Deserialize, Serialize};

use super::{CAP, plugin};
use crate::cards::api::{Api, call, check, code, code_at};
use crate::cards::cuda::{Cuda, DRIVER, ON_FIRST_DEVICE};
use crate::cards::nvml::Nvml;

const RUNTIMES: [&str; 4] = [
    "libcudart.so.13",
    "libcudart.so.12",
    "libcudart.so.11.0",
    "libcudart.so",
];
const PER_THREAD_STREAM: u64 =
    sys::CUdriverProcAddress_flags::CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM as u64;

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
    Code(u32),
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
                unsafe {
                    transmute::<usize, Dlsym>(imports.dlsym)(handle()?, c"cuMemAlloc_v2".as_ptr())
                }
            }
            (_, Some(imports)) => imports.alloc,
            (Self::AbsolutePath, _) => {
                let path = cuda.path().context("the driver's path is unknown")?;
                Api::open(&path)?.address("cuMemAlloc_v2")?
            }
            (Self::Dlvsym, _) => {
                let (name, version) = (c"cuMemAlloc_v2".as_ptr(), c"libcuda.so.1".as_ptr());
                // SAFETY: the handle is open, and both names are terminated.
                match unsafe { libc::dlvsym(handle()?, name, version) } as usize {
                    0 => return absent("the driver's symbols have no version"),
                    address => address,
                }
            }
            (Self::GetProcAddressV2, _) if cuda.address("cuGetProcAddress_v2").is_err() => {
                return absent("it came with CUDA 12");
            }
            (Self::GetProcAddress | Self::GetProcAddressV2, _) => self.look_up(&cuda)?,
            (Self::PerThreadStream, _)
                if !cuda.supports(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) =>
            {
                return absent("the card has no memory pools");
            }
            (Self::PerThreadStream, _) => return from_a_pool(self.look_up(&cuda)?),
            (Self::VirtualMemory, _)
                if !cuda.supports(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED) =>
            {
                return absent("the card has no virtual memory management");
            }
            (Self::VirtualMemory, _) => return as_virtual_memory(&cuda),
            (Self::Runtime, _) if cuda.is_simulated() => {
                return absent("it cannot run on the simulated card");
            }
            (Self::Runtime, _) => return through_the_runtime(),
            (Self::Nvml, _) => return total_in_nvml(&cuda),
            _ => cuda.address("cuMemAlloc_v2")?,
        };
        ensure!(alloc != 0, "cuMemAlloc_v2 was not found");
        small_then_large(|size| Ok(code_at!(alloc, sys::cuMemAlloc_v2(&mut 0, size))))
    }

    fn look_up(self, cuda: &Cuda) -> Result<usize> {
        let (name, version, flags) = match self {
            Self::PerThreadStream => (c"cuMemAllocAsync".as_ptr(), 11_020i32, PER_THREAD_STREAM),
            _ => (c"cuMemAlloc".as_ptr(), 3020, 0),
        };
        let mut address = null_mut();
        if self == Self::GetProcAddressV2 {
            call!(
                cuda,
                sys::cuGetProcAddress_v2(name, &mut address, version, flags, null_mut())
            )?;
        } else {
            // `cudarc` declares only one version at a time.
            type First = unsafe extern "C" fn(*const c_char, *mut *mut c_void, i32, u64) -> u32;
            let first = cuda.address("cuGetProcAddress")?;
            // SAFETY: this is the signature in CUDA 11's header, and the name is terminated.
            let code =
                unsafe { transmute::<usize, First>(first)(name, &mut address, version, flags) };
            check("cuGetProcAddress", code)?;
        }
        ensure!(!address.is_null(), "the lookup found nothing");
        Ok(address as usize)
    }
}

fn handle() -> Result<*mut c_void> {
    let name = CString::new(DRIVER)?;
    // SAFETY: the name is terminated, and the driver is loaded already.
    let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    ensure!(!handle.is_null(), "the driver cannot be opened again");
    Ok(handle)
}

fn small_then_large(mut allocate: impl FnMut(usize) -> Result<u32>) -> Result<RouteAnswer> {
    check("a request within the cap", allocate(CAP as usize / 4)?)?;
    allocate(CAP as usize * 2).map(RouteAnswer::Code)
}

fn from_a_pool(alloc: usize) -> Result<RouteAnswer> {
    small_then_large(|size| {
        Ok(code_at!(
            alloc,
            sys::cuMemAllocAsync(&mut 0, size, null_mut())
        ))
    })
}

fn as_virtual_memory(cuda: &Cuda) -> Result<RouteAnswer> {
    small_then_large(|size| code!(cuda, sys::cuMemCreate(&mut 0, size, &ON_FIRST_DEVICE, 0)))
}

fn through_the_runtime() -> Result<RouteAnswer> {
    const DRIVER_TOO_OLD: u32 = runtime::cudaError::cudaErrorInsufficientDriver as u32;
    for api in RUNTIMES.into_iter().flat_map(Api::open) {
        if code!(api, runtime::cudaFree(null_mut()))? != DRIVER_TOO_OLD {
            return small_then_large(|size| code!(api, runtime::cudaMalloc(&mut null_mut(), size)));
        }
    }
    let why = "no libcudart for this driver is on the library path";
    Ok(RouteAnswer::Absent(why.into()))
}

fn total_in_nvml(cuda: &Cuda) -> Result<RouteAnswer> {
    let read = || {
        anyhow::Ok(
            Nvml::start()?
                .device_with_digits(&cuda.uuid_digits(0)?)?
                .memory()?
                .total,
        )
    };
    Ok(read().map_or_else(
        |error| RouteAnswer::Absent(format!("{error:#}")),
        RouteAnswer::Total,
    ))
}
