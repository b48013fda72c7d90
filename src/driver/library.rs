//! Finds the driver and NVML. Once found, each stays loaded: we hold pointers into it.

use std::ffi::CStr;

use super::abi::*;
use crate::guest::address::Address;
use crate::guest::elf::{self, Object};
use crate::guest::loader::Handle;

pub struct Library {
    soname: &'static CStr,
    /// What its files are called, whatever version follows.
    pub stem: &'static str,
    /// What a call gives when the library is not installed, and when it lacks the function.
    pub absent: CUresult,
    pub lacks_function: CUresult,
    handle: Address,
}

pub static CUDA: Library = Library {
    soname: c"libcuda.so.1",
    stem: "libcuda.so",
    absent: CUDA_ERROR_NO_DEVICE,
    lacks_function: CUDA_ERROR_NOT_FOUND,
    handle: Address::new(),
};

pub static NVML: Library = Library {
    soname: c"libnvidia-ml.so.1",
    stem: "libnvidia-ml.so",
    absent: NVML_ERROR_LIBRARY_NOT_FOUND,
    lacks_function: NVML_ERROR_FUNCTION_NOT_FOUND,
    handle: Address::new(),
};

impl Library {
    fn or_remember(&self, find: impl FnOnce() -> Option<Handle>) -> Option<Handle> {
        self.handle.get_or_find(|| Some(find()?.0)).map(Handle)
    }

    /// The library, if the process has loaded it.
    pub fn loaded(&self) -> Option<Handle> {
        self.or_remember(|| Handle::loaded(self.soname))
    }

    pub fn load(&self) -> Option<Handle> {
        self.or_remember(|| Handle::load(self.soname))
    }

    pub fn load_from(&self, path: &CStr) -> Option<Handle> {
        self.or_remember(|| Handle::load(path))
    }

    /// Takes `object`, which the program opened by path, for the library unless one is known.
    pub fn adopt(&self, object: &Object) -> Option<Handle> {
        self.or_remember(|| Handle::loaded(object.path()))
    }

    /// Gives up the library that was found, before anything has been called in it.
    pub fn let_go(&self) {
        self.handle.forget().map(Handle).inspect(|it| it.close());
    }

    /// Whether `object` is this library, a copy of it, or the one behind WSL's thin loader.
    pub fn includes(&self, object: &Object) -> bool {
        elf::file_name(object.path()).starts_with(self.stem.as_bytes())
    }
}
