//! How a process that has changed user, or is in a container, stays in its group: the `run` that
//! started it opens the ledgers' files, and hands them over a socket. No file is ever opened to
//! other users.
//!
//! The process sends the secret from its environment. It gets a JSON list of the ledgers, with two
//! openings of each one's file: one to keep, and one for its lock.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Result, Store};
use crate::os::{self, Host};

const PATIENCE: Duration = Duration::from_secs(10);
const MOST_LIST_BYTES: u64 = 1 << 16;
/// That of the socket in a job's folder.
pub const HANDOVER_NAME: &str = "handover";

/// Any name but a path is abstract, and known only within one network namespace.
fn address_of(name: &str) -> io::Result<SocketAddr> {
    match name.starts_with('/') {
        true => SocketAddr::from_pathname(name),
        false => SocketAddr::from_abstract_name(name),
    }
}

pub struct Handover {
    listener: UnixListener,
    /// The socket's name, and the secret.
    pub address: (String, String),
}

impl Handover {
    pub fn open() -> io::Result<Self> {
        let name = format!("vramcap-{}", os::unique_suffix());
        Self::of(UnixListener::bind_addr(&address_of(&name)?)?, name)
    }

    /// One for a container that has `folder` mounted as the [job's](os::JOB_FOLDER).
    pub fn open_in(folder: &Path) -> io::Result<Self> {
        // A socket's path has room for about a hundred bytes, which the folder's own may not leave.
        let folder = File::open(folder)?;
        let path = format!("/proc/self/fd/{}/{HANDOVER_NAME}", folder.as_raw_fd());
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Self::of(listener, format!("{}/{HANDOVER_NAME}", os::JOB_FOLDER))
    }

    fn of(listener: UnixListener, name: String) -> io::Result<Self> {
        let mut random = [0; 16];
        getrandom::fill(&mut random)?;
        let address = (name, format!("{:032x}", u128::from_le_bytes(random)));
        Ok(Self { listener, address })
    }

    pub fn next_caller(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept()?.0)
    }

    /// Hands `stores` to a caller that knows the secret.
    pub(crate) fn answer(&self, mut caller: UnixStream, stores: &[&Store]) -> io::Result<()> {
        let (secret, mut given) = (self.address.1.bytes(), [0; 32]);
        caller.set_read_timeout(Some(Duration::from_secs(1)))?;
        caller.read_exact(&mut given)?;
        // Every byte is compared, so that the time taken says nothing of the secret.
        let difference = secret.zip(given).fold(0, |bits, (a, b)| bits | (a ^ b));
        if difference != 0 {
            return Err(ErrorKind::PermissionDenied.into());
        }
        let (mut list, mut opened) = (Vec::new(), Vec::new());
        for store in stores {
            let file = store.shared()?;
            list.push((&file.name, file.path.to_string_lossy()));
            opened.extend([file.reopen()?, file.reopen()?]);
        }
        os::send_files(&caller, &serde_json::to_vec(&list)?, &opened)
    }

    /// Enters the ledgers of `user`'s run.
    pub(crate) fn ask((name, secret): &(String, String), user: u32) -> Result<Vec<Store>> {
        let user = Host::user_here().unwrap_or(user);
        let socket = UnixStream::connect_addr(&address_of(name)?)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        os::send_files(&socket, secret.as_bytes(), &[])?;
        let (first, files) = os::receive_files(&socket)?;
        let list = serde_json::from_reader([first].chain(socket.take(MOST_LIST_BYTES)));
        let list: Vec<(String, PathBuf)> = list.map_err(io::Error::from)?;
        let mut files = files.into_iter();
        let enter = |(name, path): &(String, PathBuf)| {
            let file = files
                .next()
                .ok_or(io::Error::from(ErrorKind::UnexpectedEof))?;
            let mut store = Store::load((name, path), user, file)?;
            store.enter(files.next())?;
            Ok(store)
        };
        list.iter().map(enter).collect()
    }
}
