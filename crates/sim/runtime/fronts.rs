//! Part of vramcap's build script: links the fronts of the simulated runtime.
//!
//! A front stands in for one of NVIDIA's libraries. It has that library's soname and symbol
//! version, which `rustc` cannot give to a `cdylib`, and each of its functions is one jump into the
//! simulated runtime.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

#[macro_use]
#[path = "src/table.rs"]
mod table;

macro_rules! names {
    ($($section:ident { $([$($name:ident),*] $arguments:tt => $needs:ident $handler:path;)* })*) => {
        &[$($($((stringify!($section), stringify!($name)),)*)*)*]
    };
}

/// Each function of the table, after its section.
const SIMULATED: &[(&str, &str)] = with_runtime_exports!(names);
const COMPUTING: &str = include_str!("names/cublas-computing.txt");
const MISSING: [(&str, &str); 3] = [
    ("cudart", include_str!("names/cudart-missing.txt")),
    ("cublas", include_str!("names/cublas-missing.txt")),
    ("cublasLt", include_str!("names/cublasLt-missing.txt")),
];

/// Leaves each front in `folder`, named like `cudart-13.so`.
pub fn link_all(runtime: &Path, folder: &Path) -> Vec<PathBuf> {
    let mut fronts = Vec::new();
    for (library, missing) in MISSING {
        for major in [12, 13] {
            let stem = folder.join(format!("{library}-{major}"));
            let soname = format!("lib{library}.so.{major}");
            fronts.push(link(
                &assembly(library, major, missing),
                &soname,
                runtime,
                &stem,
            ));
        }
    }
    fronts
}

fn names_in(list: &str) -> impl Iterator<Item = &str> {
    let lines = list.lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_whitespace)
}

fn assembly(library: &str, major: u32, missing: &str) -> String {
    let function = |name: &str, body: &str| {
        format!(".text\n.globl {name}\n.type {name}, @function\n{name}: {body}\n")
    };
    let mut text = String::from(".section .note.GNU-stack, \"\", @progbits\n");
    let mut simulated = SIMULATED.to_vec();
    simulated.retain(|(section, _)| [library, &format!("{library}_{major}")].contains(section));
    for (section, name) in &simulated {
        text += &function(name, &format!("jmp vramcap_{section}_{name}@PLT"));
    }
    for name in names_in(COMPUTING).filter(|_| library == "cublas") {
        text += &function(name, "jmp vramcap_cublas_compute@PLT");
    }
    for name in names_in(missing).filter(|name| simulated.iter().all(|(_, it)| it != name)) {
        // The arguments: a flag that says whether it was called before, and its name.
        text += &format!(".data\n1: .byte 0\n2: .asciz \"{name}\"\n");
        let arguments = "lea 1b(%rip), %rdi; lea 2b(%rip), %rsi";
        let body = format!("{arguments}; jmp vramcap_{library}_missing@PLT");
        text += &function(name, &body);
    }
    text
}

fn link(assembly: &str, soname: &str, runtime: &Path, stem: &Path) -> PathBuf {
    let [source, versions, front] = ["s", "map", "so"].map(|kind| stem.with_extension(kind));
    fs::write(&source, assembly).expect("OUT_DIR is writable");
    let script = format!("{soname} {{ global: cu*; __cuda*; local: *; }};");
    fs::write(&versions, script).expect("OUT_DIR is writable");
    let linked = Command::new("cc")
        .args(["-shared", "-nostdlib", "-s", "-Wl,-rpath,$ORIGIN"])
        .arg(format!("-Wl,-soname,{soname}"))
        .args(["-Xlinker", "--version-script", "-Xlinker"])
        .args([&versions, &source, runtime])
        .arg("-o")
        .arg(&front)
        .status();
    assert!(linked.expect("cc runs").success(), "{soname} did not link");
    front
}
