//! A simulated `libnvidia-ml.so.1`. It numbers cards physically.

mod absent;
mod calls;
mod processes;
mod session;

use std::ffi::{CStr, c_char};

use calls::{MemoryV1, MemoryV2, PciInfo};
use processes::{DetailList, ProcessV1, ProcessV2};
use vramcap_sim_api::{Handle, Out, Text};
use vramcap_sim_card::log_call;

/// A failing `nvmlReturn_t`.
#[derive(Clone, Copy)]
enum Error {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    VersionMismatch = 25,
}

/// The pointer wrappers fail only on a bad argument.
impl From<vramcap_sim_api::Error> for Error {
    fn from(_: vramcap_sim_api::Error) -> Self {
        Error::InvalidArgument
    }
}

type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! exports {
    ($([$($name:ident),*] $arguments:tt => $handler:path;)*) => {
        $($(exports!(@one $name $arguments $handler);)*)*
    };
    (@one $name:ident ($device:ident: Handle $(, $argument:ident: $type:ty)*) $handler:path) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($device: Handle $(, $argument: $type)*) -> i32 {
            calls::enter(stringify!($name), $device);
            $handler($device $(, $argument)*).map_or_else(|error| error as i32, |()| 0)
        }
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $handler:path) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            log_call(stringify!($name), None);
            $handler($($argument),*).map_or_else(|error| error as i32, |()| 0)
        }
    };
}

exports! {
    [nvmlInit, nvmlInit_v2] () => session::init;
    [nvmlInitWithFlags] (flags: u32) => session::init_with_flags;
    [nvmlShutdown] () => session::shutdown;
    [nvmlSystemGetDriverVersion] (text: Out<u8>, capacity: u32) => calls::driver_version;
    [nvmlSystemGetNVMLVersion] (text: Out<u8>, capacity: u32) => calls::nvml_version;
    [nvmlSystemGetCudaDriverVersion, nvmlSystemGetCudaDriverVersion_v2]
        (version: Out<i32>) => calls::cuda_version;
    [nvmlDeviceGetCount, nvmlDeviceGetCount_v2] (count: Out<u32>) => calls::count;
    [nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2]
        (index: u32, device: Out<Handle>) => calls::by_index;
    [nvmlDeviceGetHandleByUUID] (uuid: Text, device: Out<Handle>) => calls::by_uuid;
    [nvmlDeviceGetHandleByPciBusId, nvmlDeviceGetHandleByPciBusId_v2]
        (id: Text, device: Out<Handle>) => calls::by_bus_id;
    [nvmlDeviceGetIndex] (device: Handle, index: Out<u32>) => calls::index;
    [nvmlDeviceGetUUID] (device: Handle, text: Out<u8>, capacity: u32) => calls::uuid;
    [nvmlDeviceGetName] (device: Handle, text: Out<u8>, capacity: u32) => calls::name;
    [nvmlDeviceGetMinorNumber] (device: Handle, number: Out<u32>) => calls::minor_number;
    [nvmlDeviceGetPciInfo_v3] (device: Handle, info: Out<PciInfo>) => calls::pci;
    [nvmlDeviceGetCudaComputeCapability]
        (device: Handle, major: Out<i32>, minor: Out<i32>) => calls::compute_capability;
    [nvmlDeviceGetMemoryInfo] (device: Handle, memory: Out<MemoryV1>) => calls::memory_v1;
    [nvmlDeviceGetMemoryInfo_v2] (device: Handle, memory: Out<MemoryV2>) => calls::memory_v2;
    [nvmlDeviceGetComputeRunningProcesses]
        (device: Handle, count: Out<u32>, list: Out<ProcessV1>) => processes::compute;
    [nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses_v3]
        (device: Handle, count: Out<u32>, list: Out<ProcessV2>) => processes::compute;
    [nvmlDeviceGetGraphicsRunningProcesses, nvmlDeviceGetMPSComputeRunningProcesses]
        (device: Handle, count: Out<u32>, list: Out<ProcessV1>) => processes::others;
    [
        nvmlDeviceGetGraphicsRunningProcesses_v2, nvmlDeviceGetMPSComputeRunningProcesses_v2,
        nvmlDeviceGetGraphicsRunningProcesses_v3, nvmlDeviceGetMPSComputeRunningProcesses_v3
    ] (device: Handle, count: Out<u32>, list: Out<ProcessV2>) => processes::others;
    [nvmlDeviceGetRunningProcessDetailList]
        (device: Handle, list: Out<DetailList>) => processes::details;
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: i32) -> *const c_char {
    log_call("nvmlErrorString", None);
    let text: &CStr = match code {
        0 => c"Success",
        1 => c"Uninitialized",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        4 => c"Insufficient Permissions",
        6 => c"Not Found",
        7 => c"Insufficient Size",
        9 => c"Driver Not Loaded",
        25 => c"Argument Version Mismatch",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}
