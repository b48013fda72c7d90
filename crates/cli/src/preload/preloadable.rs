//! Spots a program that the loader will not preload into, before it runs uncapped.

use std::env;
use std::ffi::{CString, OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use elf::abi::{DT_SONAME, PT_INTERP};
use elf::endian::AnyEndian;
use elf::file::Class;
use vramcap_core::os;
use vramcap_core::processor::{ELF_MACHINE, PLATFORMS};

use super::embedded::embedded;
use super::libraries::PRELOAD_NAME;

/// As deep as the kernel follows `#!` lines.
const MOST_INTERPRETERS: usize = 4;
const LONGEST_FIRST_LINE: u64 = 256;

/// A warning, if `program` is known to ignore `LD_PRELOAD`.
pub fn warning(program: &OsStr) -> Option<String> {
    let path = executed(program)?;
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

/// musl's loader gives up on a program over a preload that needs glibc, but skips one that it cannot
/// find. Only glibc's expands `$PLATFORM`, so with that in the path a musl program starts, and the
/// glibc programs that it starts are capped.
pub fn hidden_from_musl(preloads: &OsStr) -> OsString {
    let hide = |path: PathBuf| {
        let (folder, name) = path.parent().zip(path.file_name())?;
        if !folder.ends_with(embedded().version_folder) {
            return None;
        }
        PLATFORMS
            .iter()
            .for_each(|it| _ = symlink(".", folder.join(it)));
        // glibc may know a platform that we do not, and would then skip the library too.
        let library = folder.join("$PLATFORM").join(PRELOAD_NAME);
        // SAFETY: when it is loaded, the library only reads the environment.
        unsafe { libloading::Library::new(library) }.ok()?;
        Some(folder.join("$PLATFORM").join(name))
    };
    let each = env::split_paths(preloads).map(|it| hide(it.clone()).unwrap_or(it));
    env::join_paths(each).unwrap_or(preloads.into())
}

/// The file that the kernel will load for `program`.
fn executed(program: &OsStr) -> Option<PathBuf> {
    let mut path = which::which(program).ok()?;
    for _ in 0..MOST_INTERPRETERS {
        match interpreter(&path) {
            Some(next) if next.is_file() => path = next,
            _ => break,
        }
    }
    Some(path)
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

fn needs_musl(path: &Path) -> bool {
    let loader = || {
        let file = File::open(path).ok()?;
        let elf = elf::ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
        let named = elf
            .segments()
            .iter()
            .find(|part| part.p_type == PT_INTERP)?;
        let mut name = vec![0; named.p_filesz.min(libc::PATH_MAX as u64) as usize];
        file.read_exact_at(&mut name, named.p_offset).ok()?;
        Some(String::from_utf8_lossy(&name).into_owned())
    };
    loader().is_some_and(|name| name.contains("/ld-musl-"))
}

fn cannot_load_us(path: &Path) -> Option<&'static str> {
    if needs_musl(path) {
        return Some("is linked to musl");
    }
    let mut file = elf::ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    if file.ehdr.class == Class::ELF32 {
        return Some("is a 32-bit program");
    }
    if file.ehdr.e_machine != ELF_MACHINE {
        return Some("is built for another processor");
    }
    let has_loader = file.segments().iter().any(|part| part.p_type == PT_INTERP);
    // The loader has no loader either, but unlike a static program it has a soname.
    let is_loader = matches!(
        file.dynamic(),
        Ok(Some(entries)) if entries.iter().any(|entry| entry.d_tag == DT_SONAME)
    );
    (!has_loader && !is_loader).then_some("is statically linked")
}
