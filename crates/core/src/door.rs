//! How a process that has changed user stays in its group: the `run` that started it opens the
//! group's files, and hands them over a socket. No file is ever opened to other users.
//!
//! The guest sends the secret from its environment. It gets three files for each ledger, and then
//! the ledgers' names.

use std::fs::File;
use std::io::{self, Read};
use std::mem::zeroed;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use crate::ledger::state_file::StateFile;
use crate::ledger::{Chain, Ledger};
use crate::{group, os};

const PATIENCE: Duration = Duration::from_secs(10);
const MOST_NAME_BYTES: u64 = 1 << 16;

pub struct Door {
    listener: UnixListener,
    /// The socket's name, and the secret.
    pub address: (String, String),
}

impl Door {
    pub fn open() -> io::Result<Self> {
        let name = format!("vramcap-{}", group::unique_suffix());
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        Ok(Self {
            listener: UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?,
            address: (name, format!("{:032x}", u128::from_le_bytes(random))),
        })
    }

    pub fn next_caller(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept()?.0)
    }

    /// Hands the chain's groups and trees to a caller that knows the secret.
    pub fn answer(&self, mut caller: UnixStream, chain: &Chain) -> io::Result<()> {
        let (secret, mut given) = (self.address.1.as_bytes(), [0; 32]);
        caller.set_read_timeout(Some(Duration::from_secs(1)))?;
        caller.read_exact(&mut given)?;
        if secret
            .iter()
            .zip(given)
            .fold(0, |differs, (a, b)| differs | (a ^ b))
            != 0
        {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        for ledger in chain.ledgers() {
            for file in ledger.open_for_guest()? {
                send(&caller, b"f", Some(&file))?;
            }
        }
        let names: Vec<&str> = chain.ledgers().filter_map(Ledger::group).collect();
        send(&caller, format!(" {}", names.join(" ")).as_bytes(), None)
    }
}

/// Enters the groups and the trees of `user`'s run.
pub(crate) fn knock(
    (name, secret): &(String, String),
    user: u32,
) -> io::Result<(Vec<Ledger>, Vec<Ledger>)> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    send(&socket, secret.as_bytes(), None)?;
    let (mut files, mut names) = (Vec::new(), String::new());
    while let Some(file) = receive(&socket)? {
        files.push(os::above_stdio(file)?);
    }
    socket.take(MOST_NAME_BYTES).read_to_string(&mut names)?;
    let mut files = files.into_iter();
    let enter = |name| {
        let three: Vec<File> = files.by_ref().take(3).collect();
        let three = three
            .try_into()
            .map_err(|_| io::Error::other("it did not answer"))?;
        StateFile::enter_as_guest(name, user, three)
    };
    let ledgers = names
        .split(' ')
        .map(enter)
        .collect::<io::Result<Vec<_>>>()?;
    let is_group = |it: &Ledger| {
        it.group()
            .is_some_and(|name| !name.starts_with(group::TREE_PREFIX))
    };
    Ok(ledgers.into_iter().partition(is_group))
}

/// A control message that holds one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: RawFd,
}

const RIGHTS_LENGTH: usize = size_of::<libc::cmsghdr>() + size_of::<RawFd>();

fn message(bytes: &mut libc::iovec, rights: Option<&mut Rights>) -> libc::msghdr {
    // SAFETY: zeroes are a valid `msghdr`.
    let mut message: libc::msghdr = unsafe { zeroed() };
    (message.msg_iov, message.msg_iovlen) = (bytes, 1);
    if let Some(rights) = rights {
        (message.msg_control, message.msg_controllen) =
            ((&raw mut *rights).cast(), size_of::<Rights>());
    }
    message
}

/// Never raises SIGPIPE.
fn send(socket: &UnixStream, bytes: &[u8], file: Option<&File>) -> io::Result<()> {
    let mut rights = file.map(|file| Rights {
        header: libc::cmsghdr {
            cmsg_len: RIGHTS_LENGTH,
            cmsg_level: libc::SOL_SOCKET,
            cmsg_type: libc::SCM_RIGHTS,
        },
        descriptor: file.as_raw_fd(),
    });
    let mut bytes = libc::iovec {
        iov_base: bytes.as_ptr().cast_mut().cast(),
        iov_len: bytes.len(),
    };
    let message = message(&mut bytes, rights.as_mut());
    // SAFETY: the message points to locals that outlive the call, and only reads them.
    os::check(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) } as _)
}

/// Takes one byte, and the file that came with it.
fn receive(socket: &UnixStream) -> io::Result<Option<File>> {
    // SAFETY: zeroes are a valid control message, with nothing in it.
    let (mut byte, mut rights) = (0u8, unsafe { zeroed::<Rights>() });
    let mut bytes = libc::iovec {
        iov_base: (&raw mut byte).cast(),
        iov_len: 1,
    };
    let mut message = message(&mut bytes, Some(&mut rights));
    loop {
        // SAFETY: the message points to locals that outlive the call.
        let length =
            unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) };
        match os::check(length as _) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => break result?,
        }
    }
    let has_file =
        rights.header.cmsg_type == libc::SCM_RIGHTS && rights.header.cmsg_len >= RIGHTS_LENGTH;
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(has_file.then(|| unsafe { File::from_raw_fd(rights.descriptor) }))
}
