//! Builds the preload and the simulated card for the command to embed, so that an installed
//! executable is complete. The inner build has no `cli` feature, which ends the recursion.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

#[path = "crates/sim/runtime/fronts.rs"]
mod fronts;

const PACKAGES: [&str; 6] = [
    "vramcap",
    "vramcap-sim-cuda",
    "vramcap-sim-machine",
    "vramcap-sim-nvml",
    "vramcap-sim-runtime",
    "vramcap-sim-wsl",
];

const HEADER: &str = "include/vramcap.h";
const HOOK: &str = "python/hook";
const INPUTS: [&str; 8] = [
    "Cargo.toml",
    "Cargo.lock",
    "src",
    "crates/core",
    "crates/report",
    "crates/sim",
    HEADER,
    HOOK,
];

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"))
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The address of a hook must be our own, even behind a preload that exports the same name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    let [processor, system, libc] =
        ["ARCH", "OS", "ENV"].map(|part| variable(&format!("CARGO_CFG_TARGET_{part}")));
    if !matches!(
        (&*processor, &*system, &*libc),
        ("x86_64" | "aarch64", "linux", "gnu")
    ) {
        let target = variable("TARGET");
        println!(
            "cargo::error=vramcap needs x86-64 or aarch64 Linux with glibc (WSL will do), not {target}"
        );
        return;
    }
    if env::var_os("CARGO_FEATURE_CLI").is_none() {
        return;
    }
    for path in INPUTS {
        println!("cargo::rerun-if-changed={path}");
    }

    let out_dir = PathBuf::from(variable("OUT_DIR"));
    // The wheel takes the header and the preload from here.
    fs::copy(HEADER, out_dir.join("vramcap.h")).expect("OUT_DIR is writable");
    let built = build_libraries(&out_dir);
    let mut libraries = Vec::new();
    for package in PACKAGES {
        let name = format!("lib{}.so", package.replace('-', "_"));
        libraries.push(out_dir.join(&name));
        fs::copy(built.join(&name), out_dir.join(name))
            .expect("the inner build left its libraries");
    }
    let runtime = out_dir.join("libvramcap_sim_runtime.so");
    libraries.extend(fronts::link_all(&processor, &runtime, &out_dir));
    libraries.extend(list_hook(&out_dir));
    let mut contents = DefaultHasher::new();
    for library in libraries {
        contents.write(&fs::read(library).expect("it was just written"));
    }
    println!("cargo::rustc-env=EMBEDDED_HASH={:016x}", contents.finish());
}

/// Writes the table that embeds the Python hook, and returns its files.
fn list_hook(out_dir: &Path) -> Vec<PathBuf> {
    let folder = Path::new(&variable("CARGO_MANIFEST_DIR")).join(HOOK);
    let entries = fs::read_dir(folder)
        .expect("the hook is readable")
        .flatten();
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    files.retain(|path| path.extension().is_some_and(|it| it == "py"));
    files.sort();
    let row = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default();
        format!("({name:?}, include_bytes!({path:?}))")
    };
    let rows: Vec<String> = files.iter().map(row).collect();
    fs::write(out_dir.join("hook.rs"), format!("&[{}]", rows.join(", ")))
        .expect("OUT_DIR is writable");
    files
}

/// Returns the folder that holds the libraries.
fn build_libraries(out_dir: &Path) -> PathBuf {
    // Above OUT_DIR, so that `build`, `test` and `clippy` share one inner build.
    let target_dir = out_dir
        .ancestors()
        .nth(3)
        .unwrap_or(out_dir)
        .join("embedded");
    let target = variable("TARGET");
    let profile = if variable("PROFILE") == "release" {
        "release"
    } else {
        "embedded-dev"
    };
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args([
        "build",
        "--lib",
        "--no-default-features",
        "--profile",
        profile,
    ]);
    cargo.args(PACKAGES.iter().flat_map(|package| ["--package", package]));
    cargo
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir);
    // A shared build folder would be locked by the outer Cargo.
    cargo
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    // A linker that was named with `--config` is not inherited.
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        let target = target.to_uppercase().replace('-', "_");
        cargo.env(format!("CARGO_TARGET_{target}_LINKER"), linker);
    }
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().starts_with("CARGO_FEATURE_") {
            cargo.env_remove(name);
        }
    }
    assert!(
        cargo.status().expect("Cargo runs").success(),
        "the libraries did not build"
    );
    target_dir.join(target).join(profile)
}
