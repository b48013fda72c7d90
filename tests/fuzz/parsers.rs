//! Gives libFuzzer's inputs to the check that `PARSER` names.

#![no_main]

#[path = "../../crates/core/tests/parsers/checks.rs"]
mod checks;

use std::sync::OnceLock;
use std::{env, fs};

type Check = fn(&[u8]) -> bool;

static CHECK: OnceLock<Check> = OnceLock::new();

/// The check, and one good input to start from.
fn parser(name: &str) -> (Check, Vec<u8>) {
    match name {
        "size" => (checks::size, b"7.5 GiB".into()),
        "device_list" => (checks::device_list, b"6GiB,1=50%,GPU-ab12=none".into()),
        "budget" => (
            checks::budget,
            b"limit=4G,0=75%;headroom=0;spill=off".into(),
        ),
        "config_file" => (
            checks::config_file,
            b"limit = \"8GiB\"\nlog = \"info\"\nreport = \"r\"\n[device.1]\nheadroom = 0\n".into(),
        ),
        "group_state" => (checks::group_state, vec![0x7f; 40]),
        "report" => (checks::report, checks::sample_report()),
        _ => panic!("no parser is named {name:?}"),
    }
}

fn prepare() {
    let (check, seed) = parser(&env::var("PARSER").expect("scripts/fuzz sets PARSER"));
    fs::write("corpus/seed", seed).expect("scripts/fuzz makes the corpus folder");
    CHECK.get_or_init(|| check);
}

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| {
    CHECK.wait()(input);
});
