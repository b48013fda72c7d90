//! Spots a program that the loader will not preload into, before it runs uncapped.

use std::env;
use std::ffi::{CString, OsStr};
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::abi::{DT_SONAME, PT_INTERP};
use elf::endian::AnyEndian;
use elf::file::Class;
use vramcap_core::os;

/// As deep as the kernel follows `#!` lines.
const MOST_INTERPRETERS: usize = 4;
const LONGEST_FIRST_LINE: u64 = 256;

/// A warning, if `program` is known to ignore `LD_PRELOAD`.
pub fn warning(program: &OsStr) -> Option<String> {
    let mut path = find(program)?;
    for _ in 0..MOST_INTERPRETERS {
        match interpreter(&path) {
            Some(next) if next.is_file() => path = next,
            _ => break,
        }
    }
    let (reason, children) = match raises_privileges(&path) {
        Some(reason) => (reason, "nor is anything that it starts"),
        None => (
            cannot_load_us(&path)?,
            "though the programs that it starts can be",
        ),
    };
    Some(format!(
        "warning: {path:?} {reason}, so it ignores LD_PRELOAD and is not capped, {children}"
    ))
}

fn find(program: &OsStr) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| {
        let found = path.metadata();
        found.is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
    };
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(is_executable);
    }
    let folders = env::var_os("PATH")?;
    let mut candidates = env::split_paths(&folders).map(|folder| folder.join(program));
    candidates.find(is_executable)
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    let mut file = File::open(script).ok()?.take(LONGEST_FIRST_LINE);
    file.read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.trim_ascii_start();
    let name = line.split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(name).into())
}

fn raises_privileges(path: &Path) -> Option<&'static str> {
    let found: Metadata = path.metadata().ok()?;
    let name = CString::new(path.as_os_str().as_bytes()).ok()?;
    let attribute = c"security.capability";
    // SAFETY: both strings are terminated, and a size of 0 asks only for the attribute's length.
    let (group_id, capabilities) = unsafe {
        let length = libc::getxattr(name.as_ptr(), attribute.as_ptr(), std::ptr::null_mut(), 0);
        (libc::getegid(), length > 0)
    };
    if found.mode() & libc::S_ISUID != 0 && found.uid() != os::user_id() {
        Some("is setuid")
    } else if found.mode() & libc::S_ISGID != 0 && found.gid() != group_id {
        Some("is setgid")
    } else {
        (capabilities && os::user_id() != 0).then_some("has file capabilities")
    }
}

fn cannot_load_us(path: &Path) -> Option<&'static str> {
    let mut file = elf::ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    if file.ehdr.class == Class::ELF32 {
        return Some("is a 32-bit program");
    }
    let has_loader = file.segments().iter().any(|part| part.p_type == PT_INTERP);
    // The loader has no loader either, but unlike a static program it has a soname.
    let is_loader = matches!(
        file.dynamic(),
        Ok(Some(entries)) if entries.iter().any(|entry| entry.d_tag == DT_SONAME)
    );
    (!has_loader && !is_loader).then_some("is statically linked")
}
