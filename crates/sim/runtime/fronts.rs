//! Part of vramcap's build script: links the fronts of the simulated runtime.
//!
//! A front stands in for one of NVIDIA's libraries. It has that library's soname and symbol
//! version, which `rustc` cannot give to a `cdylib`, and each of its functions is one jump into the
//! simulated runtime.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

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

/// The assembly that differs by processor.
struct Dialect {
    /// Jumps to `TARGET`, in another library.
    jump: &'static str,
    /// Makes the labels `1` and `2` before it the first two arguments.
    arguments: &'static str,
}

const X86_64: Dialect = Dialect {
    jump: "jmp TARGET@PLT",
    arguments: "lea 1b(%rip), %rdi; lea 2b(%rip), %rsi",
};
const AARCH64: Dialect = Dialect {
    jump: "b TARGET",
    arguments: "adrp x0, 1b; add x0, x0, :lo12:1b; adrp x1, 2b; add x1, x1, :lo12:2b",
};

/// Leaves each front in `folder`, named like `cudart-13.so`.
pub fn link_all(processor: &str, runtime: &Path, folder: &Path) -> Vec<PathBuf> {
    let dialect = if processor == "aarch64" {
        AARCH64
    } else {
        X86_64
    };
    let mut fronts = Vec::new();
    for (library, missing) in MISSING {
        for major in [12, 13] {
            let stem = folder.join(format!("{library}-{major}"));
            let soname = format!("lib{library}.so.{major}");
            fronts.push(link(
                &assembly(&dialect, library, major, missing),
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

fn assembly(dialect: &Dialect, library: &str, major: u32, missing: &str) -> String {
    let jump = |target: &str| dialect.jump.replace("TARGET", target);
    let function = |name: &str, body: &str| {
        format!(".text\n.balign 4\n.globl {name}\n.type {name}, @function\n{name}: {body}\n")
    };
    let mut text = String::from(".section .note.GNU-stack, \"\", @progbits\n");
    let mut simulated = SIMULATED.to_vec();
    simulated.retain(|(section, _)| [library, &format!("{library}_{major}")].contains(section));
    for (section, name) in &simulated {
        text += &function(name, &jump(&format!("vramcap_{section}_{name}")));
    }
    for name in names_in(COMPUTING).filter(|_| library == "cublas") {
        text += &function(name, &jump("vramcap_cublas_compute"));
    }
    for name in names_in(missing).filter(|name| simulated.iter().all(|(_, it)| it != name)) {
        // The arguments: a flag that says whether it was called before, and its name.
        text += &format!(".data\n1: .byte 0\n2: .asciz \"{name}\"\n");
        let onward = jump(&format!("vramcap_{library}_missing"));
        text += &function(name, &format!("{}; {onward}", dialect.arguments));
    }
    text
}

fn link(assembly: &str, soname: &str, runtime: &Path, stem: &Path) -> PathBuf {
    let [source, versions, front] = ["s", "map", "so"].map(|kind| stem.with_extension(kind));
    fs::write(&source, assembly).expect("OUT_DIR is writable");
    let script = format!("{soname} {{ global: cu*; __cuda*; local: *; }};");
    fs::write(&versions, script).expect("OUT_DIR is writable");
    let linked = Command::new(env::var_os("RUSTC_LINKER").unwrap_or("cc".into()))
        .args(["-shared", "-nostdlib", "-s", "-Wl,-rpath,$ORIGIN"])
        .arg(format!("-Wl,-soname,{soname}"))
        .args(["-Xlinker", "--version-script", "-Xlinker"])
        .args([&versions, &source, runtime])
        .arg("-o")
        .arg(&front)
        .status();
    assert!(
        linked.expect("the linker runs").success(),
        "{soname} did not link"
    );
    front
}
