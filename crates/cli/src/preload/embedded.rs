//! The files that travel inside the executable.
//!
//! The executable hands them in, so that this crate compiles without waiting for the libraries.

use std::sync::OnceLock;

/// A file's name and contents.
pub type File = (&'static str, &'static [u8]);

pub struct Embedded {
    /// The name of the folder that this build's files are written to.
    pub version_folder: &'static str,
    pub preload: &'static [u8],
    pub driver: &'static [u8],
    pub nvml: &'static [u8],
    pub wsl_loader: &'static [u8],
    /// What simulates `/proc/meminfo`.
    pub machine: &'static [u8],
    pub runtime: &'static [u8],
    /// The simulated runtime's fronts, the newest first, for a lookup that names no version.
    pub fronts: &'static [File],
    /// Every file in python/hook.
    pub hook: &'static [File],
}

static REGISTERED: OnceLock<&Embedded> = OnceLock::new();

impl Embedded {
    pub(crate) fn register(&'static self) {
        REGISTERED.get_or_init(|| self);
    }
}

pub fn embedded() -> &'static Embedded {
    REGISTERED.get().expect("`main` registers them first")
}
