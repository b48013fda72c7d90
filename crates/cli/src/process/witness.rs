//! Processes that tell whom a signal was sent to.
//!
//! The command stays in our process group, so that pipelines, the terminal and `kill -9` on the group
//! work as ever. A signal to the group has then reached it, and one to our pid has not; but the two
//! look alike. Only a signal to the group reaches a witness inside the group and spares one outside
//! it. Every other is passed on, so that none is ever lost.
//!
//! A witness also wakes us, when we have stopped with the command and only the command is continued.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::ptr::null_mut;
use std::time::Duration;

use libc::{c_int, pid_t};

use super::descriptors;
use super::signals::{self, Signal};
use super::tree::{is_stopped, parent, send};

/// Makes this executable the witness.
const VARIABLE: &str = "VRAMCAP_SIGNAL_WITNESS";
const NAME: &CStr = c"signal-witness";

/// Whoever signals processes one after another may come to us first.
const GRACE: Duration = Duration::from_millis(20);
/// How often a stopped process is looked at.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);
/// A signal that we have not asked about for so long was sent to the witness alone.
const SIGNAL_LIFETIME: Duration = Duration::from_secs(2);

/// A request is a number and a pid: a signal and its sender, or one of these and the command.
const WATCH: c_int = 0;
const STOP_WATCHING: c_int = -1;

pub struct Witness {
    pid: pid_t,
    socket: UnixStream,
}

impl Witness {
    /// To `pkill`, `killall` and `pidof` it looks like `command`, and not like us: it takes the
    /// command's words, and the loader is its executable.
    pub(super) fn start(command: &Command, is_in_our_group: bool) -> io::Result<Self> {
        let (socket, its_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(WATCH_INTERVAL))?;
        let mut witness = Command::new(loader()?);
        witness
            .arg0(OsStr::from_bytes(NAME.to_bytes()))
            .arg("/proc/self/fd/1")
            .arg(command.get_program())
            .args(command.get_args())
            .env(VARIABLE, "1")
            .env_remove("LD_PRELOAD")
            .stdin(OwnedFd::from(its_end))
            .stdout(File::open("/proc/self/exe")?)
            .stderr(Stdio::null());
        if !is_in_our_group {
            witness.process_group(0);
        }
        let all = signals::all_but(&[]);
        // SAFETY: sigprocmask is async-signal-safe, and the set is valid for reading.
        unsafe {
            witness.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &all, null_mut());
                Ok(())
            })
        };
        let pid = witness.spawn()?.id() as pid_t;
        Ok(Self { pid, socket })
    }

    pub(super) fn pid(&self) -> pid_t {
        self.pid
    }

    /// Whether it got `signal` too. False if it has been killed.
    pub(super) fn saw(&self, signal: &Signal) -> bool {
        self.request(signal.number(), signal.sender());
        let mut answer = [0];
        while (&self.socket).read(&mut answer).is_err_and(is_timeout) {
            // The group may have been stopped, and only we continued.
            if is_stopped(self.pid) {
                send(self.pid, libc::SIGCONT);
            }
        }
        answer == [1]
    }

    /// For as long as `stop` takes, we get SIGCONT whenever `command` is not stopped.
    pub(super) fn watching(&self, command: pid_t, stop: impl FnOnce()) {
        self.request(WATCH, command);
        stop();
        self.request(STOP_WATCHING, command);
    }

    fn request(&self, number: c_int, pid: pid_t) {
        let _ = (&self.socket).write_all([number, pid].map(i32::to_ne_bytes).as_flattened());
    }

    pub fn is_this_process() -> bool {
        std::env::var_os(VARIABLE).is_some()
    }

    /// Answers requests until the other end is closed.
    pub fn serve() -> io::Result<()> {
        // SAFETY: the name is terminated.
        unsafe { libc::prctl(libc::PR_SET_NAME, NAME.as_ptr()) };
        descriptors::release_all_but(libc::STDIN_FILENO);
        let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let supervisor = parent().ok_or(ErrorKind::NotFound)?;
        let (mut watched, mut unclaimed) = (None, Vec::new());
        loop {
            socket.set_read_timeout(Some(watched.map_or(SIGNAL_LIFETIME, |_| WATCH_INTERVAL)))?;
            let mut request = [[0; 4]; 2];
            match (socket.read_exact(request.as_flattened_mut()), watched) {
                (Ok(()), _) => unclaimed.clear(),
                (Err(error), _) if error.kind() != ErrorKind::WouldBlock => return Ok(()),
                (Err(_), Some(command)) => {
                    if !is_stopped(command) {
                        send(supervisor, libc::SIGCONT);
                    }
                    continue;
                }
                (Err(_), None) => {
                    unclaimed.into_iter().for_each(discard);
                    let numbers = 1..=libc::SIGRTMAX();
                    unclaimed = numbers
                        .filter(|number| signals::is_pending(*number))
                        .collect();
                    continue;
                }
            }
            match request.map(i32::from_ne_bytes) {
                [WATCH, command] => {
                    // An earlier one must not be taken for the one that ends this stop.
                    discard(libc::SIGCONT);
                    watched = Some(command);
                }
                [STOP_WATCHING, _] => watched = None,
                [number, sender] => {
                    let saw = Signal::take(number, GRACE).is_some_and(|got| got.sender() == sender);
                    socket.write_all(&[saw.into()])?;
                }
            }
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // SAFETY: the status may be null.
        let wait = |flags| unsafe { libc::waitpid(self.pid, null_mut(), flags) };
        // If it has been reaped already, its pid may be another's.
        if wait(libc::WNOHANG) == 0 {
            send(self.pid, libc::SIGKILL);
            wait(0);
        }
    }
}

fn discard(number: c_int) {
    Signal::take(number, Duration::ZERO);
}

fn is_timeout(error: io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// The dynamic loader that started us.
fn loader() -> io::Result<&'static OsStr> {
    // SAFETY: zeroes are a valid Dl_info. On success its name is terminated, and lasts as long as
    // the loader.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        match libc::dladdr(libc::getauxval(libc::AT_BASE) as *const _, &mut info) {
            0 => Err(ErrorKind::NotFound.into()),
            _ => Ok(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())),
        }
    }
}
