//! Versions, and the driver's entry points for a program that asks the runtime for them.

use vramcap_sim_api::{Address, Out, Text};

use crate::driver::Driver;
use crate::errors::Result;

pub fn number<const VERSION: u64>() -> u64 {
    VERSION
}

pub fn of_runtime<const VERSION: i32>(version: Out<i32>) -> Result {
    Ok(version.set(VERSION)?)
}

pub fn of_driver(version: Out<i32>) -> Result {
    Driver::UNSTARTED.cuDriverGetVersion(version)
}

pub fn entry_point<const VERSION: u32>(
    d: Driver,
    name: Text,
    found: Out<Address>,
    flags: u64,
    status: Out<u32>,
) -> Result {
    entry_point_at(d, name, found, VERSION, flags, status)
}

pub fn entry_point_at(
    d: Driver,
    name: Text,
    found: Out<Address>,
    version: u32,
    flags: u64,
    status: Out<u32>,
) -> Result {
    let flags = if flags == 0 { d.lookup_flags() } else { flags };
    d.cuGetProcAddress_v2(name, found, version as i32, flags, status)
}
