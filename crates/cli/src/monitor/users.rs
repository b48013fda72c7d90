//! Running this command as another user, for root.
//!
//! Another user's state is never opened by this process. A child with that user's rights and none
//! of root's reads it, so the worst that it can do is to give a wrong answer, or none in time.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::{Uid, User};
use vramcap_core::os;

const PATIENCE: Duration = Duration::from_secs(3);
const MOST_OUTPUT: usize = 16 << 20;
const NOBODY: u32 = 65534;

/// By name or by number.
pub fn find(name: &str) -> Result<u32> {
    os::find_user(name).ok_or_else(|| anyhow!("there is no user {name:?}"))
}

pub fn require_root(flag: &str) -> Result<()> {
    ensure!(os::user_id() == 0, "{flag} needs root");
    Ok(())
}

/// Those who have a folder in `state_dir`.
pub fn with_state_in(state_dir: &Path) -> BTreeSet<u32> {
    let owner =
        |entry: fs::DirEntry| Some(entry.metadata().ok().filter(fs::Metadata::is_dir)?.uid());
    let entries = fs::read_dir(state_dir).into_iter().flatten().flatten();
    entries.filter_map(owner).collect()
}

pub struct Answer {
    pub code: u8,
    pub stdout: String,
    pub stderr: String,
}

pub fn run_as(user: u32, arguments: &[OsString]) -> Result<Answer> {
    let group_id = User::from_uid(Uid::from_raw(user))
        .ok()
        .flatten()
        .map(|it| it.gid.as_raw());
    // Unlike a pipe, a socket can be read with a time limit.
    let ((stdout, its_stdout), (stderr, its_stderr)) = (UnixStream::pair()?, UnixStream::pair()?);
    // The user may have no way into the folder that the command lies in.
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("vramcap")
        .args(arguments)
        .env_clear()
        .current_dir("/");
    command
        .uid(user)
        .gid(group_id.unwrap_or(NOBODY))
        .stdin(Stdio::null());
    command
        .stdout(OwnedFd::from(its_stdout))
        .stderr(OwnedFd::from(its_stderr));
    // SAFETY: setsid is async-signal-safe. It keeps root's terminal out of the user's reach.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let mut child = command
        .spawn()
        .context("cannot start a reader as that user")?;
    drop(command);
    let deadline = Instant::now() + PATIENCE;
    let output =
        read_until(stdout, deadline).and_then(|it| Ok((it, read_until(stderr, deadline)?)));
    if output.is_err() {
        let _ = child.kill();
    }
    let grace = Instant::now() + PATIENCE / 10;
    while child.try_wait()?.is_none() && Instant::now() < deadline.max(grace) {
        std::thread::sleep(Duration::from_millis(1));
    }
    let (stdout, stderr) = output.context("its state could not be read in time")?;
    let code = child.try_wait()?.and_then(|status| status.code());
    let code = code.context("its state is damaged: the reader crashed")? as u8;
    Ok(Answer {
        code,
        stdout,
        stderr,
    })
}

fn read_until(mut socket: UnixStream, deadline: Instant) -> io::Result<String> {
    let (mut output, mut buffer) = (Vec::new(), [0; 1 << 14]);
    while output.len() <= MOST_OUTPUT && Instant::now() < deadline {
        socket.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match socket.read(&mut buffer)? {
            0 => return Ok(String::from_utf8_lossy(&output).into()),
            length => output.extend(&buffer[..length]),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}
