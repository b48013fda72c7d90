//! The files through which memory is shown to another process. Only exported memory gets one.
//!
//! With shared cards it is named in their folder, so it needs no descriptor and works across PID
//! namespaces. With private cards it is anonymous, and reached through `/proc`.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use vramcap_sim_api::{Error, Location, Result};
use vramcap_sim_card::Account;

use crate::driver::{Driver, ON_DEVICE, require};

pub struct SharedFile {
    /// What another process needs to open it; see [`Driver::path_of`].
    pub name: [u64; 2],
    /// The bytes of memory in it, which a label may follow.
    pub size: u64,
    path: PathBuf,
    inode: u64,
    anonymous: Option<i32>,
}

/// What an exported descriptor stands for.
#[derive(Clone, Copy)]
pub enum Content {
    Physical = 0x7663_7068,
    Pool = 0x7663_706f,
}

/// The content, the handle types, the kind of location, and the card.
const LABEL_SIZE: u64 = 16;

impl Driver {
    pub fn path_of(&self, [owner, number]: [u64; 2]) -> PathBuf {
        match self.cards.folder() {
            Some(folder) => folder.join(format!("export-{owner}-{number}")),
            None => format!("/proc/{owner}/fd/{number}").into(),
        }
    }

    /// The first half of the name of every file that this process exports.
    pub fn exporter_id(&self) -> u64 {
        self.cards
            .folder()
            .map_or(std::process::id().into(), |_| self.member.ticket())
    }

    pub fn new_shared_file(&mut self, size: u64) -> Result<SharedFile> {
        let (number, anonymous) = if self.cards.folder().is_some() {
            (self.next_serial(), None)
        } else {
            // SAFETY: the name is a terminated string.
            let fd = unsafe { libc::memfd_create(c"vramcap-sim".as_ptr(), libc::MFD_CLOEXEC) };
            (
                u64::try_from(fd).map_err(|_| Error::OperatingSystem)?,
                Some(fd),
            )
        };
        let name = [self.exporter_id(), number];
        let path = self.path_of(name);
        let file = File::create(&path)?;
        let shared = SharedFile {
            name,
            size,
            path,
            inode: file.metadata()?.ino(),
            anonymous,
        };
        file.set_len(size)?;
        Ok(shared)
    }

    /// Reads the label of a descriptor that the program lends us.
    pub fn inspect_export(&self, fd: u64, content: Content) -> Result<Imported> {
        let fd = i32::try_from(fd).map_err(|_| Error::InvalidValue)?;
        // SAFETY: the descriptor is only borrowed: `ManuallyDrop` never closes it.
        let file = ManuallyDrop::new(unsafe { File::from_raw_fd(fd) });
        let length = file.metadata().map_err(|_| Error::InvalidValue)?.len();
        let size = length.checked_sub(LABEL_SIZE).ok_or(Error::InvalidValue)?;
        let mut label = [0; LABEL_SIZE as usize];
        file.read_exact_at(&mut label, size)
            .map_err(|_| Error::InvalidValue)?;
        let word = |index: usize| u32::from_ne_bytes(label.as_chunks().0[index]);
        require(word(0) == content as u32)?;
        let (account, id) = match word(2) {
            ON_DEVICE => (
                Account::Device(word(3) as usize),
                self.ordinal(word(3) as usize)?,
            ),
            _ => (Account::Host, 0),
        };
        let location = Location { kind: word(2), id };
        Ok(Imported {
            file,
            size,
            account,
            handle_types: word(1),
            location,
        })
    }
}

/// An exported descriptor, as its importer sees it.
pub struct Imported {
    pub file: ManuallyDrop<File>,
    pub size: u64,
    pub account: Account,
    pub handle_types: u32,
    pub location: Location,
}

impl SharedFile {
    pub fn open(&self) -> Result<File> {
        let file = File::options().read(true).write(true).open(&self.path)?;
        // The program may have closed our descriptor, and opened another file under its number.
        if file.metadata()?.ino() == self.inode {
            Ok(file)
        } else {
            Err(Error::OperatingSystem)
        }
    }

    /// Gives the program a labelled descriptor. Its lock lasts while any copy or mapping of it does.
    pub fn export(
        &self,
        content: Content,
        handle_types: u32,
        place: Location,
        account: Account,
    ) -> Result<i32> {
        let file = self.open()?;
        let (kind, card) = account
            .card()
            .map_or((place.kind, 0), |card| (ON_DEVICE, card as u32));
        let label = [content as u32, handle_types, kind, card].map(u32::to_ne_bytes);
        file.write_all_at(label.as_flattened(), self.size)?;
        lock_call(&file, libc::F_OFD_SETLK, libc::F_RDLCK).ok_or(Error::OperatingSystem)?;
        Ok(file.into_raw_fd())
    }

    /// Whether an exported descriptor is still open or imported, in any process.
    pub fn is_held(&self) -> bool {
        let blocker = self
            .open()
            .ok()
            .and_then(|file| lock_call(&file, libc::F_OFD_GETLK, libc::F_WRLCK));
        blocker.is_some_and(|kind| kind != libc::F_UNLCK)
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        match self.anonymous {
            None => drop(std::fs::remove_file(&self.path)),
            // SAFETY: the descriptor has just been seen to be still ours.
            Some(fd) if self.open().is_ok() => drop(unsafe { File::from_raw_fd(fd) }),
            Some(_) => {}
        }
    }
}

fn lock_call(file: &File, command: i32, kind: i32) -> Option<i32> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: 0,
        l_start: 0,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both lock commands take a pointer to a `flock`.
    (unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } == 0)
        .then_some(lock.l_type.into())
}
