//! A simulated `libcuda.so.1`, described in `docs/development/simulator.md`.
//!
//! `exports` turns the table in `vramcap-sim-api` into C functions. Each passes through `faults`
//! and `entry`, and ends in an ordinary function that is handed the process's `Driver`.

mod arena;
mod array;
mod block;
mod capture;
mod context;
mod control;
mod copy;
mod device;
mod driver;
mod entry;
mod event;
mod exports;
mod extents;
mod faults;
mod function;
mod graph;
mod graph_exec;
mod graph_memory;
mod handles;
mod ipc;
mod legacy;
mod lookup;
mod mapping;
mod module;
mod physical;
mod pinned;
mod plain;
mod pointer;
mod pool;
mod pool_calls;
mod primary;
mod region;
mod shared_file;
mod stream;
mod tensor_map;
mod thread;
