//! The machine's list of preloads, which glibc's loader reads for every program.
//!
//! A library in it that does not load can keep every program from starting, `sudo` and an editor too.
//! So the library is tried first, and the list is replaced in one step.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::libraries::{self, PRELOAD_NAME};

pub const LIST: &str = "/etc/ld.so.preload";

/// What lies between the entries.
const SEPARATORS: [char; 3] = [' ', '\t', ':'];

fn read() -> Result<String> {
    match fs::read_to_string(LIST) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        text => text.with_context(|| format!("cannot read {LIST}")),
    }
}

fn entries(line: &str) -> impl Iterator<Item = &str> {
    let before_comment = line.split('#').next().unwrap_or_default();
    before_comment.split(SEPARATORS)
}

fn is_ours(entry: &&str) -> bool {
    Path::new(entry).ends_with(PRELOAD_NAME)
}

/// The first copy of our library that it names.
pub fn listed() -> Result<Option<String>> {
    Ok(read()?
        .lines()
        .flat_map(entries)
        .find(is_ours)
        .map(str::to_owned))
}

/// Makes `library` the only copy that it names. All else in it stays.
pub fn list(library: Option<&Path>) -> Result<()> {
    library.map_or(Ok(()), try_out)?;
    let without_ours = |line: &str| {
        let mut ours = entries(line).filter(is_ours).peekable();
        let had_any = ours.peek().is_some();
        let rest = ours.fold(line.to_owned(), |line, it| line.replacen(it, "", 1));
        (!had_any || !rest.trim_matches(SEPARATORS).is_empty()).then(|| rest + "\n")
    };
    let mut text: String = read()?.lines().filter_map(without_ours).collect();
    text.extend(library.map(|it| format!("{}\n", it.display())));
    let written = match text.is_empty() {
        true if !Path::new(LIST).exists() => Ok(()),
        true => fs::remove_file(LIST).map_err(Into::into),
        false => libraries::write_unless_there(LIST.as_ref(), text.as_bytes()),
    };
    written.with_context(|| format!("cannot change {LIST}"))
}

/// The loader only warns of a preload that it cannot open, so a warning is a failure too.
fn try_out(library: &Path) -> Result<()> {
    let mut shell = Command::new("/bin/sh");
    let tried = shell
        .args(["-c", ":"])
        .env_clear()
        .env("LD_PRELOAD", library)
        .output();
    let tried = tried.context("cannot try the library with /bin/sh")?;
    let said = String::from_utf8_lossy(&tried.stderr);
    ensure!(
        tried.status.success() && !said.contains(&*library.to_string_lossy()),
        "/bin/sh does not start with {library:?} preloaded, so {LIST} is left as it was: {:?}",
        said.trim()
    );
    Ok(())
}
