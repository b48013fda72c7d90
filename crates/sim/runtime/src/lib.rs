//! A simulated CUDA runtime, and a cuBLAS that computes nothing, described in `docs/development/simulator.md`.
//!
//! Programs call it through the fronts that `fronts.rs` links. It keeps no account of memory: each
//! call goes to the driver, which it finds as NVIDIA's runtime does.

#[macro_use]
mod table;

mod blas;
mod device;
mod driver;
mod errors;
mod exports;
mod kernel;
mod layouts;
mod memory;
mod properties;
mod stream;
mod version;
