//! `cudaDeviceProp`, filled in from the driver. Texture and surface limits stay 0.

use vramcap_sim_api::{Ordinal, Out};

use crate::device::attribute;
use crate::driver::Driver;
use crate::errors::{Code, Result};
use crate::layouts::Untyped;

const NAME_BYTES: i32 = 256;
const UUID_AT: usize = 256;
const TOTAL_AT: usize = 288;

/// For CUDA 12 and 13.
const SIZES: [usize; 2] = [1032, 1008];
/// CUDA 13 has dropped the field.
const GONE: usize = 0;

/// A device attribute, and where CUDA 12 and 13 keep it. Every value fits in 32 bits, so a `size_t`
/// field takes it in its low half.
const FIELDS: &[(u32, [usize; 2])] = &[
    (8, [296, 296]),   // sharedMemPerBlock
    (12, [304, 304]),  // regsPerBlock
    (10, [308, 308]),  // warpSize
    (11, [312, 312]),  // memPitch
    (1, [320, 320]),   // maxThreadsPerBlock
    (2, [324, 324]),   // maxThreadsDim[0]
    (3, [328, 328]),   // maxThreadsDim[1]
    (4, [332, 332]),   // maxThreadsDim[2]
    (5, [336, 336]),   // maxGridSize[0]
    (6, [340, 340]),   // maxGridSize[1]
    (7, [344, 344]),   // maxGridSize[2]
    (13, [348, GONE]), // clockRate
    (9, [352, 352]),   // totalConstMem
    (75, [360, 360]),  // major
    (76, [364, 364]),  // minor
    (14, [368, 368]),  // textureAlignment
    (51, [376, 376]),  // texturePitchAlignment
    (15, [384, GONE]), // deviceOverlap
    (16, [388, 384]),  // multiProcessorCount
    (18, [396, 388]),  // integrated
    (19, [400, 392]),  // canMapHostMemory
    (31, [576, 560]),  // concurrentKernels
    (33, [584, 568]),  // pciBusID
    (40, [600, 584]),  // asyncEngineCount
    (41, [604, 588]),  // unifiedAddressing
    (36, [608, GONE]), // memoryClockRate
    (37, [612, 592]),  // memoryBusWidth
    (38, [616, 596]),  // l2CacheSize
    (39, [624, 604]),  // maxThreadsPerMultiProcessor
    (78, [628, 608]),  // streamPrioritiesSupported
    (81, [640, 624]),  // sharedMemPerMultiprocessor
    (82, [648, 632]),  // regsPerMultiprocessor
    (83, [652, 636]),  // managedMemory
    (89, [676, 656]),  // concurrentManagedAccess
    (91, [684, 664]),  // canUseHostPointerForRegisteredMem
    (95, [688, 668]),  // cooperativeLaunch
    (97, [696, 672]),  // sharedMemPerBlockOptin
    (106, [712, 688]), // maxBlocksPerMultiProcessor
    (99, [728, 704]),  // hostRegisterSupported
    (112, [732, 708]), // sparseCudaArraySupported
    (115, [744, 720]), // memoryPoolsSupported
    (119, [760, 736]), // memoryPoolSupportedHandleTypes
    (121, [764, 740]), // deferredMappingCudaArraySupported
];

fn fill(d: Driver, out: Out<Untyped>, device: Ordinal, layout: usize) -> Result {
    (0..SIZES[layout]).try_for_each(|at| out.set_at(at, 0))?;
    d.cuDeviceGetName(out, NAME_BYTES, device)?;
    d.cuDeviceGetUuid_v2(out.field(UUID_AT), device)?;
    d.cuDeviceTotalMem_v2(out.field(TOTAL_AT), device)?;
    for (number, places) in FIELDS.iter().filter(|(_, places)| places[layout] != GONE) {
        let value = attribute(d, *number, device)?;
        out.field(places[layout]).set(value)?;
    }
    Ok(())
}

pub fn of_cuda_12(d: Driver, out: Out<Untyped>, device: Ordinal) -> Result {
    fill(d, out, device, 0)
}

/// CUDA 11 has the same name for a smaller struct, and vramcap's shim, which has no symbol version,
/// sends its calls here too.
pub fn of_cuda_13(d: Driver, out: Out<Untyped>, device: Ordinal) -> Result {
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
    // SAFETY: the name is terminated, and `RTLD_NOLOAD` runs no constructor.
    if !unsafe { libc::dlopen(c"libcudart.so.11.0".as_ptr(), flags) }.is_null() {
        return Err(Code::INSUFFICIENT_DRIVER);
    }
    // SAFETY: this only clears the error that the lookup may have left.
    unsafe { libc::dlerror() };
    fill(d, out, device, 1)
}
