//! Sizes, settings and the ledger: everything that needs no driver.
//!
//! The preloaded library writes the ledger; the command only reads it, apart from its budget.
//! Imports run one way: `reserve`, `join` and `warnings`, `in_force` and `door`, `report` and `settings`,
//! `snapshot` and `group`, `ledger`, `budget`, `key`, then sizes, text, `brief` and `os`.

#![deny(unsafe_code)]

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("vramcap runs on x86-64 Linux with glibc only (WSL included)");

pub mod brief;
pub mod budget;
#[allow(unsafe_code)]
pub mod door;
pub mod group;
pub mod host_memory;
pub mod in_force;
pub mod join;
mod key;
pub mod label;
pub mod ledger;
#[allow(unsafe_code)]
pub mod os;
pub mod overhead;
pub mod per_device;
pub mod report;
pub mod reserve;
pub mod settings;
pub mod size;
pub mod snapshot;
pub mod text;
pub mod warnings;
