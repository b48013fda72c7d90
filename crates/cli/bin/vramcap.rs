//! The executable: the command, with the files that the root's `build.rs` has built.

use std::process::ExitCode;

use vramcap_cli::Embedded;

macro_rules! built {
    ($name:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/", $name))
    };
}

static EMBEDDED: Embedded = Embedded {
    version_folder: concat!(env!("CARGO_PKG_VERSION"), "-", env!("EMBEDDED_HASH")),
    preload: built!("libvramcap.so"),
    driver: built!("libvramcap_sim_cuda.so"),
    nvml: built!("libvramcap_sim_nvml.so"),
    wsl_loader: built!("libvramcap_sim_wsl.so"),
    machine: built!("libvramcap_sim_machine.so"),
    runtime: built!("libvramcap_sim_runtime.so"),
    fronts: &[
        ("cudart-13.so", built!("cudart-13.so")),
        ("cudart-12.so", built!("cudart-12.so")),
        ("cublas-13.so", built!("cublas-13.so")),
        ("cublas-12.so", built!("cublas-12.so")),
        ("cublasLt-13.so", built!("cublasLt-13.so")),
        ("cublasLt-12.so", built!("cublasLt-12.so")),
    ],
    hook: include!(concat!(env!("OUT_DIR"), "/hook.rs")),
};

fn main() -> ExitCode {
    vramcap_cli::main(&EMBEDDED)
}
