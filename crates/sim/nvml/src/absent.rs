//! Queries about what a simulated card does not have: sensors, clocks, NVLink and MIG. Monitors
//! expect the functions to exist, and know "not supported" from cards that lack the feature.

use vramcap_sim_api::Handle;

use crate::Error;
use crate::calls::{card_of, enter};

/// Each takes a device first, and the arguments after it are never read.
macro_rules! absent {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(device: Handle) -> i32 {
            enter(stringify!($name), device);
            card_of(device).err().unwrap_or(Error::NotSupported) as i32
        }
    )*};
}

absent! {
    nvmlDeviceGetBAR1MemoryInfo nvmlDeviceGetClockInfo nvmlDeviceGetComputeInstanceId
    nvmlDeviceGetComputeMode nvmlDeviceGetConfComputeMemSizeInfo nvmlDeviceGetDecoderUtilization
    nvmlDeviceGetDeviceHandleFromMigDeviceHandle nvmlDeviceGetDisplayActive nvmlDeviceGetDisplayMode
    nvmlDeviceGetDriverModel nvmlDeviceGetDriverModel_v2 nvmlDeviceGetEncoderUtilization
    nvmlDeviceGetEnforcedPowerLimit nvmlDeviceGetFanSpeed nvmlDeviceGetFieldValues
    nvmlDeviceGetGpuFabricInfoV nvmlDeviceGetGpuInstanceId nvmlDeviceGetMaxClockInfo
    nvmlDeviceGetMaxMigDeviceCount nvmlDeviceGetMigDeviceHandleByIndex nvmlDeviceGetMigMode
    nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlDeviceGetNvLinkState
    nvmlDeviceGetP2PStatus nvmlDeviceGetPcieThroughput nvmlDeviceGetPerformanceState
    nvmlDeviceGetPersistenceMode nvmlDeviceGetPowerManagementLimit nvmlDeviceGetPowerUsage
    nvmlDeviceGetProcessUtilization nvmlDeviceGetSerial nvmlDeviceGetTemperature
    nvmlDeviceGetTemperatureV nvmlDeviceGetTotalEccErrors nvmlDeviceGetUtilizationRates
    nvmlDeviceIsMigDeviceHandle
}
