//! Sizes, settings and the shared books: everything that needs no driver.
//!
//! Each part imports only from those that are declared above it. The architecture page has a
//! glossary of the words that they use.

#![deny(unsafe_code)]

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_env = "gnu"
)))]
compile_error!("vramcap runs on x86-64 or aarch64 Linux with glibc only (WSL included)");

pub mod units;

#[allow(unsafe_code)]
pub mod processor;

#[allow(unsafe_code)]
pub mod os;

pub mod overhead;
pub mod settings;

pub mod rule;

pub mod standing;

pub mod store;

pub mod ledger;

pub mod history;

pub mod account;

pub mod group;
