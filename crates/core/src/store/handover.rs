//! How a process that has changed user stays in its group: the `run` that started it opens the
//! ledgers' files, and hands them over a socket. No file is ever opened to other users.
//!
//! The process sends the secret from its environment. It gets a JSON list of the ledgers, with two
//! openings of each one's file: one to keep, and one for its lock.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use super::{Result, Store};
use crate::os::{self, Host};

const PATIENCE: Duration = Duration::from_secs(10);
const MOST_LIST_BYTES: u64 = 1 << 16;
/// Begins the name of a socket that is a file in `/dev/shm`. Any other name is abstract, and known only
/// within one network namespace.
const FILE_PREFIX: &str = "vramcap-handover-";

fn file_of(name: &str) -> Option<PathBuf> {
    name.starts_with(FILE_PREFIX)
        .then(|| os::shared_memory().join(name))
}

fn address_of(name: &str) -> io::Result<SocketAddr> {
    file_of(name).map_or_else(
        || SocketAddr::from_abstract_name(name),
        SocketAddr::from_pathname,
    )
}

/// Removes those whose `run` was killed.
fn tidy_files() {
    let entries = fs::read_dir(os::shared_memory())
        .into_iter()
        .flatten()
        .flatten();
    // Calling another user's could keep us waiting.
    let own = entries.filter(|it| it.metadata().is_ok_and(|it| it.uid() == os::user_id()));
    for file in own.filter_map(|it| file_of(it.file_name().to_str()?)) {
        if UnixStream::connect(&file).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused) {
            let _ = fs::remove_file(file);
        }
    }
}

/// Removes a socket's file. The [`Handover`] cannot: the thread that waits on it never drops it.
pub struct HandoverFile(PathBuf);

impl Drop for HandoverFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub struct Handover {
    listener: UnixListener,
    /// The socket's name, and the secret.
    pub address: (String, String),
}

impl Handover {
    pub fn open() -> io::Result<Self> {
        Self::open_as(format!("vramcap-{}", os::unique_suffix()))
    }

    /// One that a container can reach, for as long as its file is kept.
    pub fn open_to_containers() -> io::Result<(Self, HandoverFile)> {
        tidy_files();
        let name = format!("{FILE_PREFIX}{}", os::unique_suffix());
        let file = HandoverFile(os::shared_memory().join(&name));
        let handover = Self::open_as(name)?;
        fs::set_permissions(&file.0, Permissions::from_mode(0o666))?;
        Ok((handover, file))
    }

    fn open_as(name: String) -> io::Result<Self> {
        let (listener, mut random) = (UnixListener::bind_addr(&address_of(&name)?)?, [0; 16]);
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
